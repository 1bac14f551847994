//! The tunnel's device: VXLAN-GPE, with each packet's other end and VNI set by our programs.

use std::io;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use libc::{IFLA_INFO_DATA, IFLA_LINKINFO};
use nix::net::if_::if_nametoindex;
use proxy_common::tunnel::gateway;
use rtnetlink::packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVxlan, LinkAttribute,
    LinkFlags, LinkHeader, LinkInfo, LinkMessage,
};
use rtnetlink::packet_route::route::RouteMessage;

use crate::host::interfaces::TUNNEL_DEVICE;
use crate::host::inventory::Inventory;
use crate::host::kernel::{families, has_ipv6};
use crate::host::netlink::{Netlink, unless_gone};
use crate::host::routes::{route_through, set_destination};

/// What fits depends on the other end, so our programs check it and the device does not.
const MTU: u32 = 65_000;

pub fn index() -> io::Result<u32> {
    Ok(if_nametoindex(TUNNEL_DEVICE)?)
}

/// Makes it, down, unless it is there with this port. Returns whether it had to.
pub fn ensure(netlink: &mut Netlink, port: u16) -> Result<bool> {
    if current_port(netlink)? == Some(port) {
        return Ok(false);
    }
    remove()?;
    let data = vec![
        InfoVxlan::CollectMetadata(true),
        InfoVxlan::Gpe,
        InfoVxlan::Learning(false),
        InfoVxlan::Port(port),
        // The fast path sends no outer checksum.
        InfoVxlan::UDPZeroCsumRX(true),
    ];
    let kind = LinkAttribute::LinkInfo(vec![
        LinkInfo::Kind(InfoKind::Vxlan),
        LinkInfo::Data(InfoData::Vxlan(data)),
    ]);
    netlink
        .change(Message::NewLink(link([kind])), NLM_F_CREATE | NLM_F_EXCL)
        .with_context(|| {
            format!("cannot make the device {TUNNEL_DEVICE}, which needs the kernel's vxlan module")
        })?;
    Ok(true)
}

fn current_port(netlink: &mut Netlink) -> Result<Option<u16>> {
    const IFLA_VXLAN_PORT: u16 = 15;
    let links = netlink.list(Message::GetLink(Default::default()))?;
    let mut links = links
        .iter()
        .map(|link| link.attributes(LinkHeader::default().buffer_len()));
    let own = links.find(|link| link.text(libc::IFLA_IFNAME) == TUNNEL_DEVICE);
    let port = own.and_then(|link| {
        link.nested(IFLA_LINKINFO)
            .nested(IFLA_INFO_DATA)
            .array(IFLA_VXLAN_PORT)
    });
    Ok(port.map(u16::from_be_bytes))
}

pub fn is_up(netlink: &mut Netlink) -> Result<bool> {
    let interfaces = Inventory::read(netlink)?.interfaces;
    Ok(interfaces
        .values()
        .any(|interface| interface.is_tunnel() && interface.is_up))
}

pub fn bring_up(netlink: &mut Netlink, port: u16) -> Result<()> {
    set_up(netlink).with_context(|| {
        format!("cannot open UDP port {port}; if it is in use, choose another with --tunnel-port")
    })
}

/// Those by which our rules reach it. Returns the number of writes.
pub fn ensure_routes(netlink: &mut Netlink) -> Result<u64> {
    let mut writes = 0;
    for family in families() {
        let mut route = route_through(family, index()?, libc::RT_TABLE_LOCAL.into());
        set_destination(&mut route, gateway(family));
        writes += u64::from(
            add_route(netlink, route)
                .with_context(|| format!("cannot add a route through {TUNNEL_DEVICE}"))?,
        );
    }
    Ok(writes)
}

/// The routes go with it.
pub fn remove() -> Result<()> {
    unless_gone(Netlink::route()?.change(Message::DelLink(link([])), 0))
        .with_context(|| format!("cannot delete the device {TUNNEL_DEVICE}"))
}

/// With no address, and no neighbours to ask for.
fn set_up(netlink: &mut Netlink) -> io::Result<()> {
    let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    let no_address = has_ipv6().then(|| LinkAttribute::AfSpecUnspec(vec![no_address]));
    netlink.change(Message::SetLink(link(no_address)), 0)?;
    let mut up = link([LinkAttribute::Mtu(MTU)]);
    up.header.flags = LinkFlags::Up | LinkFlags::Noarp;
    up.header.change_mask = up.header.flags;
    netlink.change(Message::SetLink(up), 0)
}

fn link(attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.attributes
        .push(LinkAttribute::IfName(TUNNEL_DEVICE.into()));
    link.attributes.extend(attributes);
    link
}

/// Returns whether it was missing.
fn add_route(netlink: &mut Netlink, route: RouteMessage) -> io::Result<bool> {
    match netlink.change(Message::NewRoute(route), NLM_F_CREATE | NLM_F_EXCL) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        // `disable_ipv6` is set for new devices.
        Err(error) if error.raw_os_error() == Some(libc::EACCES) => Ok(false),
        added => added.map(|()| true),
    }
}
