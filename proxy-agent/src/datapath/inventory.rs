//! The node's devices and addresses, and what each device is to us.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use proxy_common::Family;
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use rtnetlink::packet_route::link::{
    InfoKind, InfoPortKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};

use super::netlink::Netlink;
use crate::interfaces::IPVS_DEVICE;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// By interface index.
    pub interfaces: BTreeMap<u32, Interface>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub mac: [u8; 6],
    /// `None` where our TC programs do not belong.
    pub framing: Option<Framing>,
    pub bridge: Option<u32>,
    pub peer_namespace: Option<u32>,
    pub addresses: Vec<BoundAddress>,
    kind: Option<InfoKind>,
    has_arp: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Loopback,
    Ethernet,
    /// Packets start with their IP header.
    Raw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BoundAddress {
    pub ip: IpAddr,
    /// The kernel may choose it as a source for other machines.
    is_source: bool,
    has_neighbours: bool,
}

impl Inventory {
    pub fn read(netlink: &mut Netlink) -> Result<Self> {
        let mut interfaces = BTreeMap::new();
        let links = netlink.dump(RouteNetlinkMessage::GetLink(LinkMessage::default()));
        for answer in links.context("cannot list the node's devices")? {
            if let RouteNetlinkMessage::NewLink(link) = answer {
                interfaces.insert(link.header.index, Interface::new(link));
            }
        }
        let addresses = netlink.dump(RouteNetlinkMessage::GetAddress(AddressMessage::default()));
        for answer in addresses.context("cannot list the node's addresses")? {
            if let RouteNetlinkMessage::NewAddress(address) = answer
                && let Some(interface) = interfaces.get_mut(&address.header.index)
                && interface.name != IPVS_DEVICE
            {
                interface.addresses.extend(BoundAddress::new(&address));
            }
        }
        Ok(Self { interfaces })
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.interfaces
            .values()
            .flat_map(|interface| &interface.addresses)
            .map(|address| address.ip)
    }
}

impl Interface {
    fn new(link: LinkMessage) -> Self {
        let (mut name, mut mac, mut controller, mut namespace) =
            (String::new(), [0; 6], None, None);
        let (mut kind, mut port_kind) = (None, None);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(value) => name = value,
                LinkAttribute::Address(value) => mac = value.try_into().unwrap_or_default(),
                LinkAttribute::Controller(value) => controller = Some(value),
                LinkAttribute::LinkNetNsId(value) => namespace = u32::try_from(value).ok(),
                LinkAttribute::LinkInfo(infos) => infos.into_iter().for_each(|info| match info {
                    LinkInfo::Kind(value) => kind = Some(value),
                    LinkInfo::PortKind(value) => port_kind = Some(value),
                    _ => {}
                }),
                _ => {}
            }
        }
        // Each packet must meet us once on its way in or out: at a bridge's ports rather than the
        // bridge, but at a bond rather than its members.
        let is_edge = !matches!(kind, Some(InfoKind::Bridge | InfoKind::Vrf | InfoKind::Ifb))
            && matches!(
                port_kind,
                None | Some(InfoPortKind::Bridge | InfoPortKind::Vrf)
            );
        Self {
            name,
            mac,
            framing: Framing::of(link.header.link_layer_type).filter(|_| is_edge),
            bridge: controller.filter(|_| port_kind == Some(InfoPortKind::Bridge)),
            peer_namespace: namespace
                .filter(|_| matches!(kind, Some(InfoKind::Veth | InfoKind::Netkit))),
            addresses: Vec::new(),
            kind,
            has_arp: !link.header.flags.contains(LinkFlags::Noarp),
        }
    }

    /// A network card, or what stands in for one, with the node's address on a network. A CNI's
    /// veth has no address, or only one of its own.
    pub fn is_uplink(&self) -> bool {
        self.framing == Some(Framing::Ethernet)
            && self.bridge.is_none()
            && match self.kind {
                None | Some(InfoKind::Bond) => {
                    self.addresses.iter().any(|address| address.is_source)
                }
                Some(InfoKind::Veth) => self
                    .addresses
                    .iter()
                    .any(|address| address.is_source && address.has_neighbours),
                Some(_) => false,
            }
    }

    /// Whether what the node sends here meets our programs only once a neighbour has answered.
    pub fn resolves_neighbours(&self) -> bool {
        self.framing == Some(Framing::Ethernet) && self.has_arp
    }

    pub fn source(&self, family: Family) -> Option<IpAddr> {
        let sources = self.addresses.iter().filter(|address| address.is_source);
        sources
            .map(|address| address.ip)
            .find(|&ip| Family::of(ip) == family)
    }
}

impl Framing {
    fn of(link_layer: LinkLayerType) -> Option<Self> {
        use LinkLayerType::*;
        match link_layer {
            Loopback => Some(Self::Loopback),
            Ether => Some(Self::Ethernet),
            None | Tunnel | Tunnel6 | Sit | Ipgre | Ip6gre | Rawip | Ppp => Some(Self::Raw),
            _ => Option::None,
        }
    }
}

impl BoundAddress {
    fn new(message: &AddressMessage) -> Option<Self> {
        // On a point-to-point link, `Address` is the peer's.
        let (_, ip) = (message.attributes.iter())
            .filter_map(|attribute| match *attribute {
                AddressAttribute::Local(ip) => Some((0, ip)),
                AddressAttribute::Address(ip) => Some((1, ip)),
                _ => None,
            })
            .min()?;
        let header = &message.header;
        let unfit = AddressHeaderFlags::Secondary
            | AddressHeaderFlags::Tentative
            | AddressHeaderFlags::Deprecated;
        Some(Self {
            ip,
            is_source: header.scope == AddressScope::Universe && !header.flags.intersects(unfit),
            has_neighbours: header.prefix_len < if ip.is_ipv4() { 32 } else { 128 },
        })
    }
}
