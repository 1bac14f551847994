//! kube-proxy's IPVS services, and the device that makes their addresses local.
//!
//! IPVS drops a connection whose service or address is gone, so each stays until it is idle.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;

use nix::net::if_::if_nametoindex;
use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::LinkMessage;
use rtnetlink::sys::protocols::NETLINK_GENERIC;

use super::frontends::Frontends;
use crate::host::interfaces::IPVS_DEVICE;
use crate::host::netlink::{Netlink, Raw, unless_gone};
use crate::host::{interfaces, proc_net};
use crate::netfilter::ipvs::{VirtualService, connections, services};

/// Removes what has no connection left, and returns how many connections the rest has.
pub fn retire(frontends: &Frontends) -> io::Result<u64> {
    let Ok(device) = if_nametoindex(IPVS_DEVICE) else {
        return Ok(0);
    };
    let bound = bound_addresses()?;
    let connections = open_connections()?;
    let (busy, idle): (Vec<_>, Vec<_>) = kube_proxys_services(Some(frontends), &bound)?
        .into_iter()
        .partition(|service| connections.contains_key(service));
    delete_services(&idle)?;

    // While an address is bound, the node's own sockets for it take it as their source.
    let mut sources = proc_net::source_addresses()?;
    sources.retain(|source| bound.contains(source));
    let open = sources.len() as u64 + busy.iter().map(|service| connections[service]).sum::<u64>();
    if open == 0 {
        delete_device(device)?;
    } else {
        let served = busy.iter().map(|service| service.address.ip());
        unbind(device, &bound - &served.chain(sources).collect())?;
    }
    Ok(open)
}

pub fn remove_all() -> io::Result<()> {
    let Ok(device) = if_nametoindex(IPVS_DEVICE) else {
        return Ok(());
    };
    delete_services(&kube_proxys_services(None, &HashSet::new())?)?;
    delete_device(device)
}

fn bound_addresses() -> io::Result<HashSet<IpAddr>> {
    let addresses = interfaces::addresses()?.into_iter();
    Ok(addresses
        .filter_map(|(name, address)| (name == IPVS_DEVICE).then_some(address))
        .collect())
}

/// Others, such as keepalived, may have services too. With no `frontends` to tell a NodePort by,
/// this takes them all, as `kube-proxy --cleanup` does.
fn kube_proxys_services(
    frontends: Option<&Frontends>,
    bound: &HashSet<IpAddr>,
) -> io::Result<Vec<VirtualService>> {
    let mut services = services()?;
    services.retain(|service| {
        bound.contains(&service.address.ip())
            || frontends.is_none_or(|ours| ours.contains(service.address, service.protocol as u8))
    });
    Ok(services)
}

fn delete_device(device: u32) -> io::Result<()> {
    let mut link = LinkMessage::default();
    link.header.index = device;
    let deleted = Netlink::route()?.change(RouteNetlinkMessage::DelLink(link), 0);
    unless_gone(deleted)
}

fn unbind(device: u32, addresses: HashSet<IpAddr>) -> io::Result<()> {
    let mut route = Netlink::route()?;
    for address in addresses {
        let mut message = AddressMessage::default();
        message.header.index = device;
        message.header.family = (family(address) as u8).into();
        message.header.prefix_len = ipnet::IpNet::from(address).prefix_len();
        message.attributes.push(AddressAttribute::Local(address));
        unless_gone(route.change(RouteNetlinkMessage::DelAddress(message), 0))?;
    }
    Ok(())
}

fn family(address: IpAddr) -> u16 {
    (if address.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    }) as u16
}

fn open_connections() -> io::Result<HashMap<VirtualService, u64>> {
    let mut counts = HashMap::new();
    for connection in connections()? {
        if connection.can_be_cut {
            *counts.entry(connection.service).or_default() += 1;
        }
    }
    Ok(counts)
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
        let service = DefaultNla::new(SERVICE | NLA_F_NESTED, identity(service));
        unless_gone(netlink.change(generic(ipvs, DEL_SERVICE, service), 0))?;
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
    emit(&attributes)
}

fn emit(attributes: &[DefaultNla]) -> Vec<u8> {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    bytes
}

/// A message of generic netlink, whose header is the command, a version and two reserved bytes.
fn generic(family: u16, command: u8, attribute: DefaultNla) -> Raw {
    Raw {
        kind: family,
        payload: [vec![command, 1, 0, 0], emit(&[attribute])].concat(),
    }
}

fn generic_family(netlink: &mut Netlink) -> io::Result<u16> {
    let name = DefaultNla::new(libc::CTRL_ATTR_FAMILY_NAME as u16, b"IPVS\0".into());
    let reply = netlink.request(generic(
        libc::GENL_ID_CTRL as u16,
        libc::CTRL_CMD_GETFAMILY as u8,
        name,
    ))?;
    let id = reply.and_then(|reply| {
        reply
            .attributes(size_of::<libc::genlmsghdr>())
            .array(libc::CTRL_ATTR_FAMILY_ID as u16)
    });
    id.map(u16::from_ne_bytes)
        .ok_or_else(|| io::Error::other("the kernel gave no netlink family for IPVS"))
}
