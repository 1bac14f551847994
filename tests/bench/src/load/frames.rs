//! Ethernet frames of the least size that holds a UDP datagram in either family.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, bail};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use proxy_lab::{Family, Host};
use serde_json::Value;

pub type Frame = [u8; 62];

pub struct Device {
    pub index: u32,
    mac: [u8; 6],
}

impl Device {
    pub fn of(host: &Host, name: &str) -> Result<Self> {
        let links: Value = serde_json::from_str(&host.sh(format!("ip -json link show {name}"))?)?;
        let read = |link: &Value| {
            let octets = link["address"].as_str()?.split(':');
            let octets = octets.map(|octet| u8::from_str_radix(octet, 16).ok());
            Some(Self {
                index: link["ifindex"].as_u64()?.try_into().ok()?,
                mac: octets.collect::<Option<Vec<_>>>()?.try_into().ok()?,
            })
        };
        read(&links[0]).with_context(|| format!("{host} has no Ethernet device {name}"))
    }

    /// A frame that is sent to this device by `sender`.
    pub fn frame_from(&self, sender: &Self, from: SocketAddr, to: SocketAddr) -> Frame {
        let ethernet = PacketBuilder::ethernet2(sender.mac, self.mac);
        let (ip, payload): (_, &[u8]) = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                (ethernet.ipv4(from.octets(), to.octets(), 64), &[0; 20])
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                (ethernet.ipv6(from.octets(), to.octets(), 64), &[])
            }
            _ => panic!("{from} and {to} are of two families"),
        };
        let mut frame = [0; _];
        ip.udp(from.port(), to.port())
            .write(&mut frame.as_mut_slice(), payload)
            .expect("the headers and the payload fill the frame");
        frame
    }
}

/// The client of flow `number`, outside the cluster and beyond the router.
pub fn outside_client(family: Family, number: u32) -> SocketAddr {
    let (port, host) = (40_000 + (number / 250) as u16, 1 + (number % 250) as u8);
    let v6 = Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, host.into());
    SocketAddr::new(
        family.pick(Ipv4Addr::new(192, 0, 2, host).into(), v6.into()),
        port,
    )
}

/// A frame's source and destination.
pub fn ends(frame: &[u8]) -> Result<[SocketAddr; 2]> {
    let packet = SlicedPacket::from_ethernet(frame)?;
    let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Udp(udp))) = (packet.net, packet.transport)
    else {
        bail!("the frame is not UDP over IPv4");
    };
    Ok([
        (ip.header().source_addr(), udp.source_port()).into(),
        (ip.header().destination_addr(), udp.destination_port()).into(),
    ])
}
