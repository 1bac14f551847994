//! The node's devices and addresses, and what each device is to us.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use libc::{
    IFA_ADDRESS, IFA_LOCAL, IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_KIND, IFLA_INFO_SLAVE_KIND,
    IFLA_LINK, IFLA_LINK_NETNSID, IFLA_LINKINFO, IFLA_MASTER, IFLA_MTU,
};
use proxy_common::Family;
use rtnetlink::packet_core::{Emitable, NLM_F_ACK};
use rtnetlink::packet_route::RouteNetlinkMessage::{GetAddress, GetLink};
use rtnetlink::packet_route::address::{AddressHeader, AddressHeaderFlags, AddressScope};
use rtnetlink::packet_route::link::{
    LinkAttribute, LinkFlags, LinkHeader, LinkLayerType, LinkMessage,
};

use super::interfaces::{IPVS_DEVICE, OLD_VETH, TUNNEL_DEVICE};
use super::netlink::{Attributes, Netlink};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// By interface index.
    pub interfaces: BTreeMap<u32, Interface>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub is_up: bool,
    /// `None` where our TC programs do not belong.
    pub framing: Option<Framing>,
    /// The one that it is, or is a port of.
    pub bridge: Option<u32>,
    /// The one that it is a member of.
    pub bond: Option<u32>,
    pub peer_netns: Option<u32>,
    /// Only for a bridge's port.
    pub peer_mac: Option<[u8; 6]>,
    pub addresses: Vec<BoundAddress>,
    /// As `ip link add` calls it. Empty for a NIC.
    kind: String,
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
        let links = netlink.list(GetLink(Default::default()));
        for link in links.context("cannot list the node's devices")? {
            let header = LinkHeader::parse(&link.payload)?;
            let attributes = link.attributes(header.buffer_len());
            let mut interface = Interface::new(&header, attributes);
            if let Some(netns) = interface.bridge.and(interface.peer_netns)
                && let Some(peer) = attributes.array(IFLA_LINK).map(u32::from_ne_bytes)
            {
                interface.peer_mac = mac_in(netlink, netns, peer);
            }
            interfaces.insert(header.index, interface);
        }
        let addresses = netlink.list(GetAddress(Default::default()));
        for address in addresses.context("cannot list the node's addresses")? {
            let header = AddressHeader::parse(&address.payload)?;
            if let Some(interface) = interfaces.get_mut(&header.index)
                && interface.name != IPVS_DEVICE
            {
                let attributes = address.attributes(header.buffer_len());
                interface
                    .addresses
                    .extend(BoundAddress::new(&header, attributes));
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
    fn new(header: &LinkHeader, link: Attributes) -> Self {
        let info = link.nested(IFLA_LINKINFO);
        let (kind, port_kind) = (info.text(IFLA_INFO_KIND), info.text(IFLA_INFO_SLAVE_KIND));
        let master = link.array(IFLA_MASTER).map(u32::from_ne_bytes);
        let netns = link.array(IFLA_LINK_NETNSID).map(i32::from_ne_bytes);
        // Each packet must meet us once on its way in or out: at a bridge's ports rather than the
        // bridge, but at a bond rather than its members.
        let is_edge = !matches!(&*kind, "bridge" | "vrf" | "ifb")
            && matches!(&*port_kind, "" | "bridge" | "vrf");
        Self {
            name: link.text(IFLA_IFNAME),
            mac: link.array(IFLA_ADDRESS).unwrap_or_default(),
            mtu: link.array(IFLA_MTU).map_or(0, u32::from_ne_bytes),
            is_up: header.flags.contains(LinkFlags::Up),
            framing: Framing::of(header.link_layer_type).filter(|_| is_edge),
            bridge: match (&*kind, &*port_kind) {
                ("bridge", _) => Some(header.index),
                (_, "bridge") => master,
                _ => None,
            },
            bond: master.filter(|_| port_kind == "bond"),
            peer_netns: netns
                .and_then(|id| id.try_into().ok())
                .filter(|_| matches!(&*kind, "veth" | "netkit")),
            peer_mac: None,
            addresses: Vec::new(),
            kind,
            has_arp: !header.flags.contains(LinkFlags::Noarp),
        }
    }

    pub fn is_old_veth(&self) -> bool {
        OLD_VETH.contains(&&*self.name)
    }

    pub fn is_bond(&self) -> bool {
        self.kind == "bond"
    }

    pub fn is_tunnel(&self) -> bool {
        self.name == TUNNEL_DEVICE
    }

    pub fn is_pod_veth(&self) -> bool {
        self.peer_netns.is_some() && !self.is_uplink()
    }

    /// Whether what is sent here leaves the node, and passes none of its other devices.
    pub fn is_last(&self) -> bool {
        self.framing != Some(Framing::Loopback)
            && matches!(&*self.kind, "" | "veth" | "netkit" | "tun")
    }

    /// A NIC, or what stands in for one, with the node's address on a network. A CNI's
    /// veth has no address, or only one of its own.
    pub fn is_uplink(&self) -> bool {
        self.framing == Some(Framing::Ethernet)
            && self.bridge.is_none()
            && match &*self.kind {
                "" | "bond" => self.addresses.iter().any(|address| address.is_source),
                "veth" => self
                    .addresses
                    .iter()
                    .any(|address| address.is_source && address.has_neighbours),
                _ => false,
            }
    }

    /// Whether what the node sends here meets our programs only once a neighbour has answered.
    pub fn resolves_neighbours(&self) -> bool {
        self.has_arp && self.framing != Some(Framing::Loopback)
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
    fn new(header: &AddressHeader, address: Attributes) -> Option<Self> {
        let read = |kind| {
            address
                .array::<4>(kind)
                .map(IpAddr::from)
                .or(address.array::<16>(kind).map(IpAddr::from))
        };
        // On a point-to-point link, `IFA_ADDRESS` is the peer's.
        let ip = read(IFA_LOCAL).or(read(IFA_ADDRESS))?;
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

/// That of a device in another netns. `None` if either has just gone.
fn mac_in(netlink: &mut Netlink, netns: u32, device: u32) -> Option<[u8; 6]> {
    let (mut request, mut mac) = (LinkMessage::default(), None);
    request.header.index = device;
    request.attributes = vec![LinkAttribute::IfNetnsId(netns as i32)];
    let header_len = request.header.buffer_len();
    let outcome = netlink.exchange([(GetLink(request), NLM_F_ACK)], |link| {
        mac = link.attributes(header_len).array(IFLA_ADDRESS);
    });
    outcome.ok().and(mac)
}

/// The id of each XDP program, with its device's name.
pub fn xdp_programs(netlink: &mut Netlink) -> Result<Vec<(String, u32)>> {
    const PROGRAM_ID: u16 = 4;
    let links = netlink.list(GetLink(Default::default()))?;
    let links = links
        .iter()
        .map(|link| link.attributes(LinkHeader::default().buffer_len()));
    let program = |link: Attributes| {
        Some((
            link.text(IFLA_IFNAME),
            u32::from_ne_bytes(link.nested(libc::IFLA_XDP).array(PROGRAM_ID)?),
        ))
    };
    Ok(links.filter_map(program).collect())
}
