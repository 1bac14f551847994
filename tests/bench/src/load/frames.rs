//! Ethernet frames of the least size, each with a UDP datagram.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result, bail};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use proxy_lab::Host;
use serde_json::Value;

pub type Frame = [u8; 60];
const PAYLOAD: [u8; 18] = [0; 18];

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
    pub fn frame_from(&self, sender: &Self, from: SocketAddrV4, to: SocketAddrV4) -> Frame {
        let mut frame = [0; _];
        PacketBuilder::ethernet2(sender.mac, self.mac)
            .ipv4(from.ip().octets(), to.ip().octets(), 64)
            .udp(from.port(), to.port())
            .write(&mut frame.as_mut_slice(), &PAYLOAD)
            .expect("the headers and the payload make 60 bytes");
        frame
    }
}

/// The client of flow `number`, outside the cluster and beyond the router.
pub fn outside_client(number: u32) -> SocketAddrV4 {
    let (port, host) = (number / 250, number % 250);
    SocketAddrV4::new(
        Ipv4Addr::new(192, 0, 2, 1 + host as u8),
        40_000 + port as u16,
    )
}

/// A frame's source and destination.
pub fn ends(frame: &[u8]) -> Result<[SocketAddrV4; 2]> {
    let packet = SlicedPacket::from_ethernet(frame)?;
    let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Udp(udp))) = (packet.net, packet.transport)
    else {
        bail!("the frame is not UDP over IPv4");
    };
    Ok([
        SocketAddrV4::new(ip.header().source_addr(), udp.source_port()),
        SocketAddrV4::new(ip.header().destination_addr(), udp.destination_port()),
    ])
}
