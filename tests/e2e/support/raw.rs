//! Packets that no socket would send by itself.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use etherparse::{
    IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, PacketBuilder,
    PacketBuilderStep,
};
use socket2::{Domain, Socket, Type};

use super::*;

const HOP_LIMIT: u8 = 64;

/// Sends whole IP packets, in this order.
pub fn send(host: &Host, to: IpAddr, packets: impl IntoIterator<Item = Vec<u8>>) -> Result<()> {
    let to = SocketAddr::new(to, 0);
    let socket = host.socket(
        Domain::for_address(to),
        Type::RAW,
        Some(libc::IPPROTO_RAW.into()),
    )?;
    packets
        .into_iter()
        .try_for_each(|packet| socket.send_to(&packet, &to.into()).map(drop))?;
    Ok(())
}

pub fn syn(from: SocketAddr, to: SocketAddr) -> Result<Vec<u8>> {
    let mut packet = Vec::new();
    ip(from, to)
        .tcp(from.port(), to.port(), 1000, 64240)
        .syn()
        .write(&mut packet, &[])?;
    Ok(packet)
}

pub fn syn_ack(from: SocketAddr, to: SocketAddr) -> Result<Vec<u8>> {
    let mut packet = Vec::new();
    let segment = ip(from, to).tcp(from.port(), to.port(), 5000, 64240);
    segment.syn().ack(1001).write(&mut packet, &[])?;
    Ok(packet)
}

pub fn ack(from: SocketAddr, to: SocketAddr, sequence: u32) -> Result<Vec<u8>> {
    let mut packet = Vec::new();
    let segment = ip(from, to).tcp(from.port(), to.port(), sequence, 64240);
    segment.ack(sequence).write(&mut packet, &[])?;
    Ok(packet)
}

/// What `server` would say of a datagram from `client`.
pub fn port_unreachable(client: SocketAddr, server: SocketAddr) -> Result<Vec<u8>> {
    let (mut packet, quote) = (Vec::new(), udp(client, server, &[])?);
    match client {
        SocketAddr::V4(_) => ip(server, client)
            .icmpv4_raw(3, 3, [0; 4])
            .write(&mut packet, &quote)?,
        SocketAddr::V6(_) => ip(server, client)
            .icmpv6_raw(1, 4, [0; 4])
            .write(&mut packet, &quote)?,
    }
    Ok(packet)
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Result<Vec<u8>> {
    let mut packet = Vec::new();
    ip(from, to)
        .udp(from.port(), to.port())
        .write(&mut packet, payload)?;
    Ok(packet)
}

/// A socket that writes whole frames to a device.
pub fn wire(host: &Host, device: &str) -> Result<Socket> {
    let index = host.sh(format!("ip -json link show {device} | jq '.[0].ifindex'"))?;
    let socket = host.socket(Domain::PACKET, Type::RAW, None)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_ifindex: index.trim().parse()?,
        sll_protocol: 0,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the pointer is valid for that length.
    let status = unsafe {
        libc::bind(
            socket.as_raw_fd(),
            (&raw const address).cast(),
            size_of_val(&address) as u32,
        )
    };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(socket)
}

/// One UDP datagram as fragments that each carry `size` bytes of it, first to last.
pub fn fragments(
    from: SocketAddr,
    to: SocketAddr,
    id: u16,
    size: usize,
    payload: &[u8],
) -> Result<Vec<Vec<u8>>> {
    let mut whole = Vec::new();
    ip(from, to)
        .udp(from.port(), to.port())
        .write(&mut whole, payload)?;
    let datagram = &whole[whole.len() - payload.len() - 8..];
    let fragment = |(index, piece): (usize, &[u8])| {
        let offset = IpFragOffset::try_new((index * size / 8).try_into()?)?;
        let more = (index + 1) * size < datagram.len();
        let headers = if from.is_ipv4() {
            let (mut header, _) = Ipv4Header::from_slice(&whole)?;
            (header.identification, header.dont_fragment) = (id, false);
            (header.fragment_offset, header.more_fragments) = (offset, more);
            header.set_payload_len(piece.len())?;
            header.header_checksum = header.calc_header_checksum();
            header.to_bytes().to_vec()
        } else {
            let (mut header, _) = Ipv6Header::from_slice(&whole)?;
            let extension =
                Ipv6FragmentHeader::new(IpNumber::UDP, offset, more, id.into()).to_bytes();
            header.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
            header.set_payload_length(extension.len() + piece.len())?;
            [&header.to_bytes()[..], &extension].concat()
        };
        Ok([&headers, piece].concat())
    };
    datagram.chunks(size).enumerate().map(fragment).collect()
}

fn ip(from: SocketAddr, to: SocketAddr) -> PacketBuilderStep<IpHeaders> {
    match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT)
        }
        _ => panic!("{from} and {to} are of two families"),
    }
}
