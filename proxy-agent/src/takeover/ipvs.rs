//! kube-proxy's IPVS services, and the device that makes their addresses local.
//!
//! IPVS drops a connection whose service or address is gone, so each stays until it is idle.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{fs, io};

use nix::net::if_::if_nametoindex;
use proxy_common::Protocol;
use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::LinkMessage;
use rtnetlink::sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};

use super::frontends::Frontends;
use super::netlink::{Generic, Netlink, unless_gone, value_of};
use crate::interfaces;

pub const DEVICE: &str = "kube-ipvs0";

#[derive(Debug, PartialEq, Eq)]
struct VirtualService {
    address: SocketAddr,
    protocol: Protocol,
    /// With those that are closing.
    connections: u64,
}

pub fn has_device() -> bool {
    if_nametoindex(DEVICE).is_ok()
}

/// Removes what has no connection left, and returns how many connections the rest has.
pub fn retire(frontends: &Frontends) -> io::Result<u64> {
    remove(
        |service| frontends.contains(service.address, service.protocol as u8),
        |service| service.connections > 0 && service.protocol != Protocol::Udp,
    )
}

/// With no maps to tell a NodePort by, this takes every service, as `kube-proxy --cleanup` does.
pub fn remove_all() -> io::Result<()> {
    remove(|_| true, |_| false).map(drop)
}

fn remove(
    is_node_port: impl Fn(&VirtualService) -> bool,
    is_busy: impl Fn(&VirtualService) -> bool,
) -> io::Result<u64> {
    let Ok(device) = if_nametoindex(DEVICE) else {
        return Ok(0);
    };
    let bound: HashSet<_> = (interfaces::addresses()?.into_iter())
        .filter_map(|(name, address)| (name == DEVICE).then_some(address))
        .collect();
    // Others, such as keepalived, may have services too.
    let is_kube_proxys =
        |service: &VirtualService| bound.contains(&service.address.ip()) || is_node_port(service);
    let listing = fs::read_to_string("/proc/thread-self/net/ip_vs").unwrap_or_default();
    let (busy, idle): (Vec<_>, Vec<_>) =
        (parse(&listing).into_iter().filter(is_kube_proxys)).partition(is_busy);
    delete_services(&idle)?;

    let mut route = Netlink::open(NETLINK_ROUTE)?;
    if busy.is_empty() {
        let mut link = LinkMessage::default();
        link.header.index = device;
        unless_gone(route.request(RouteNetlinkMessage::DelLink(link)).map(drop))?;
        return Ok(0);
    }
    let needed: HashSet<_> = busy.iter().map(|service| service.address.ip()).collect();
    for &address in bound.difference(&needed) {
        let mut message = AddressMessage::default();
        message.header.index = device;
        message.header.family = (family(address) as u8).into();
        message.header.prefix_len = ipnet::IpNet::from(address).prefix_len();
        message.attributes.push(AddressAttribute::Local(address));
        unless_gone(
            route
                .request(RouteNetlinkMessage::DelAddress(message))
                .map(drop),
        )?;
    }
    Ok(busy.iter().map(|service| service.connections).sum())
}

fn family(address: IpAddr) -> u16 {
    (if address.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    }) as u16
}

/// Reads `/proc/net/ip_vs`, where each service's line is followed by one for each of its backends.
fn parse(listing: &str) -> Vec<VirtualService> {
    let mut services = Vec::new();
    for line in listing.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["->", _, _, _, active, closing] => {
                if let Some(Some(VirtualService { connections, .. })) = services.last_mut() {
                    *connections += active.parse().unwrap_or(0) + closing.parse().unwrap_or(0);
                }
            }
            [protocol, address, ..] => services.push(parse_service(protocol, address)),
            _ => {}
        }
    }
    services.into_iter().flatten().collect()
}

fn parse_service(protocol: &str, address: &str) -> Option<VirtualService> {
    let protocol = match protocol {
        "TCP" => Protocol::Tcp,
        "UDP" => Protocol::Udp,
        "SCTP" => Protocol::Sctp,
        _ => return None,
    };
    let (ip, port) = address.rsplit_once(':')?;
    let ip = match ip.strip_prefix('[') {
        Some(v6) => v6.strip_suffix(']')?.parse().ok()?,
        None => IpAddr::from(Ipv4Addr::from(u32::from_str_radix(ip, 16).ok()?)),
    };
    let address = SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?);
    Some(VirtualService {
        address,
        protocol,
        connections: 0,
    })
}

fn delete_services(services: &[VirtualService]) -> io::Result<()> {
    const DEL_SERVICE: u8 = 3;
    const SERVICE: u16 = 1;
    if services.is_empty() {
        return Ok(());
    }
    let mut netlink = Netlink::open(NETLINK_GENERIC)?;
    let ipvs = generic_family(&mut netlink)?;
    for service in services {
        let attributes = vec![DefaultNla::new(SERVICE | NLA_F_NESTED, identity(service))];
        unless_gone(
            netlink
                .request(Generic {
                    family: ipvs,
                    command: DEL_SERVICE,
                    attributes,
                })
                .map(drop),
        )?;
    }
    Ok(())
}

/// The attributes `IPVS_SVC_ATTR_AF`, `PROTOCOL`, `ADDR` and `PORT`, which are numbered from 1.
fn identity(service: &VirtualService) -> Vec<u8> {
    let mut address = match service.address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    address.resize(16, 0);
    let values = [
        family(service.address.ip()).to_ne_bytes().into(),
        (service.protocol as u16).to_ne_bytes().into(),
        address,
        service.address.port().to_be_bytes().into(),
    ];
    let attributes: Vec<_> = (1..)
        .zip(values)
        .map(|(kind, value)| DefaultNla::new(kind, value))
        .collect();
    let mut bytes = vec![0; attributes.as_slice().buffer_len()];
    attributes.as_slice().emit(&mut bytes);
    bytes
}

fn generic_family(netlink: &mut Netlink) -> io::Result<u16> {
    let reply = netlink.request(Generic {
        family: libc::GENL_ID_CTRL as u16,
        command: libc::CTRL_CMD_GETFAMILY as u8,
        attributes: vec![DefaultNla::new(
            libc::CTRL_ATTR_FAMILY_NAME as u16,
            b"IPVS\0".into(),
        )],
    })?;
    let id = reply.and_then(|reply| {
        value_of(&reply.attributes, libc::CTRL_ATTR_FAMILY_ID as u16)?
            .try_into()
            .ok()
    });
    id.map(u16::from_ne_bytes)
        .ok_or_else(|| io::Error::other("the kernel gave no netlink family for IPVS"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_count_towards_their_own_service() {
        let listing = "IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  0A600001:01BB rr persistent 10800 FFFFFFFF
  -> C0000201:192B      Masq    1      3          1
  -> C0000202:192B      Masq    0      2          0
FWM  00000001 rr
  -> C0000203:0050      Route   1      9          9
UDP  [fd00:0096:0000:0000:0000:0000:0000:000a]:0035 rr
";
        let service = |address: &str, protocol, connections| VirtualService {
            address: address.parse().unwrap(),
            protocol,
            connections,
        };
        assert_eq!(
            parse(listing),
            [
                service("10.96.0.1:443", Protocol::Tcp, 6),
                service("[fd00:96::a]:53", Protocol::Udp, 0)
            ]
        );
    }
}
