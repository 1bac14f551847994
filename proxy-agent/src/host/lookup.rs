//! Asking the kernel which way a packet would take, and what it knows of its neighbours.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use nix::net::if_::if_nametoindex;
use proxy_common::{Family, Protocol};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::interfaces::IPVS_DEVICE;
use super::netlink::{Netlink, attribute, unless_absent};
use super::routes::{destination, exit, ip, netlink_family, set_destination};

#[derive(Clone, Copy)]
pub struct Question {
    pub to: IpAddr,
    /// The source of a packet that is to be forwarded, and the device that it arrives on.
    pub from: Option<(IpAddr, u32)>,
    pub mark: u32,
    pub port: Option<(Protocol, u16)>,
}

#[derive(Clone, Copy)]
pub struct Way {
    pub device: u32,
    pub gateway: Option<IpAddr>,
    /// What the node itself would send from.
    pub source: Option<IpAddr>,
    pub is_local: bool,
}

pub struct Neighbour {
    pub device: u32,
    /// `None` in a bridge's table.
    pub address: Option<IpAddr>,
    pub mac: Option<Vec<u8>>,
    pub state: NeighbourState,
}

impl Question {
    pub fn to(to: IpAddr) -> Self {
        Self {
            to,
            from: None,
            mark: 0,
            port: None,
        }
    }

    /// Fails as sending the packet would.
    pub fn ask(self) -> io::Result<Way> {
        let route = self.answer(RouteFlags::empty())?;
        let exit = exit(&route).ok_or(io::ErrorKind::NetworkUnreachable)?;
        Ok(Way {
            device: exit.device,
            gateway: gateway(&route),
            source: exit.source,
            is_local: route.header.kind == RouteType::Local,
        })
    }

    pub fn meets_only_the_default_route(self) -> bool {
        let route = self.answer(RouteFlags::FibMatch);
        route.is_ok_and(|route| route.header.destination_prefix_length == 0)
    }

    fn answer(self, flags: RouteFlags) -> io::Result<RouteMessage> {
        let mut question = RouteMessage::default();
        question.header.address_family = netlink_family(Family::of(self.to));
        question.header.flags = flags;
        set_destination(&mut question, self.to);
        question.attributes.push(RouteAttribute::Mark(self.mark));
        if let Some((source, device)) = self.from {
            question.header.source_prefix_length = IpNet::from(source).prefix_len();
            let origin = [
                RouteAttribute::Source(source.into()),
                RouteAttribute::Iif(device),
            ];
            question.attributes.extend(origin);
        }
        if let Some((protocol, port)) = self.port.filter(|(it, _)| *it != Protocol::Sctp) {
            const PROTOCOL: u16 = 27;
            const DESTINATION_PORT: u16 = 29;
            let other = |kind, bytes: &[u8]| {
                RouteAttribute::Other(rtnetlink::packet_core::DefaultNla::new(kind, bytes.into()))
            };
            question.attributes.extend([
                other(PROTOCOL, &[protocol as u8]),
                other(DESTINATION_PORT, &port.to_be_bytes()),
            ]);
        }
        match Netlink::route()?.request(Message::GetRoute(question))? {
            Some(Message::NewRoute(route)) => Ok(route),
            _ => Err(io::ErrorKind::NetworkUnreachable.into()),
        }
    }
}

fn is_on_link(route: &RouteMessage) -> bool {
    route.header.kind == RouteType::Unicast && gateway(route).is_none()
}

fn gateway(route: &RouteMessage) -> Option<IpAddr> {
    route
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            RouteAttribute::Gateway(address) => ip(address),
            RouteAttribute::Via(RouteVia::Inet(address)) => Some((*address).into()),
            RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
            _ => None,
        })
}

/// The ranges that lie right behind a device, by the routes of every table.
pub fn on_link_ranges() -> io::Result<Vec<(IpNet, u32)>> {
    ranges_of(is_on_link)
}

/// Those, and the ones behind a gateway.
pub fn routed_ranges() -> io::Result<Vec<(IpNet, u32)>> {
    ranges_of(|route| route.header.kind == RouteType::Unicast)
}

fn ranges_of(is_wanted: fn(&RouteMessage) -> bool) -> io::Result<Vec<(IpNet, u32)>> {
    let routes = Netlink::route()?.list_decodable(Message::GetRoute(RouteMessage::default()))?;
    let read = |answer| match answer {
        Message::NewRoute(route) if is_wanted(&route) => {
            let range = IpNet::new(destination(&route)?, route.header.destination_prefix_length);
            Some((range.ok()?, exit(&route)?.device))
        }
        _ => None,
    };
    Ok(routes.into_iter().filter_map(read).collect())
}

/// The addresses that are the node's: those of its devices, and those that a route makes local.
pub fn local_ranges() -> io::Result<Vec<IpNet>> {
    let ipvs = if_nametoindex(IPVS_DEVICE).ok();
    let read = |answer| match answer {
        Message::NewRoute(route) if exit(&route).is_none_or(|it| Some(it.device) != ipvs) => {
            IpNet::new(destination(&route)?, route.header.destination_prefix_length).ok()
        }
        _ => None,
    };
    let mut ranges = Vec::new();
    for family in Family::ALL {
        let mut question = RouteMessage::default();
        question.header.address_family = netlink_family(family);
        (question.header.table, question.header.kind) = (libc::RT_TABLE_LOCAL, RouteType::Local);
        let routes = Netlink::strict_route()?.list_decodable(Message::GetRoute(question));
        let is_of_family = |range: &IpNet| Family::of(range.addr()) == family;
        ranges.extend(
            unless_absent(routes)?
                .into_iter()
                .filter_map(read)
                .filter(is_of_family),
        );
    }
    Ok(ranges)
}

pub fn neighbours() -> io::Result<Vec<Neighbour>> {
    neighbours_in(AddressFamily::Unspec)
}

/// The port behind which each bridge has seen an Ethernet address.
pub fn bridge_entries() -> io::Result<Vec<Neighbour>> {
    neighbours_in(AddressFamily::Bridge)
}

fn neighbours_in(family: AddressFamily) -> io::Result<Vec<Neighbour>> {
    let mut question = NeighbourMessage::default();
    question.header.family = family;
    let entries = Netlink::route()?.list_decodable(Message::GetNeighbour(question))?;
    let read = |answer| {
        let Message::NewNeighbour(entry) = answer else {
            return None;
        };
        Some(Neighbour {
            device: entry.header.ifindex,
            address: match attribute!(entry.attributes, NeighbourAttribute::Destination) {
                Some(&NeighbourAddress::Inet(address)) => Some(address.into()),
                Some(&NeighbourAddress::Inet6(address)) => Some(address.into()),
                _ => None,
            },
            mac: attribute!(entry.attributes, NeighbourAttribute::LinkLayerAddress).cloned(),
            state: entry.header.state,
        })
    };
    Ok(entries.into_iter().filter_map(read).collect())
}
