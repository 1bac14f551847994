//! The bridges on which `br_netfilter` does DNAT.

use std::io;

use ipnet::IpNet;
use libc::{IFLA_IFNAME, IFLA_INFO_DATA, IFLA_LINKINFO, IFLA_MASTER, IFLA_PROTINFO};
use proxy_common::Family;
use rtnetlink::packet_core::Emitable;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::RouteNetlinkMessage::GetLink;
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkHeader, LinkInfo, LinkMessage};

use super::netlink::{Attributes, Netlink, Raw};
use super::tunables;

/// `IFLA_BR_*`.
const VLAN_FILTERING: u16 = 7;
const CALLS_NETFILTER: [u16; 2] = [36, 37];
/// `IFLA_BRPORT_*`.
const ISOLATED: u16 = 33;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Bridge {
    pub device: u32,
    /// Those that it hands to netfilter.
    pub families: Vec<Family>,
    /// The setting by which it keeps some of its ports apart, in words.
    pub separation: Option<String>,
}

impl Bridge {
    pub fn all() -> io::Result<Vec<Self>> {
        let [Some(v4), Some(v6)] = Family::ALL.map(tunables::bridges_call_netfilter) else {
            return Ok(Vec::new());
        };
        let netlink = &mut Netlink::route()?;
        let mut bridges = LinkMessage::default();
        bridges.attributes = vec![LinkAttribute::LinkInfo(vec![LinkInfo::Kind(
            InfoKind::Bridge,
        )])];
        let mut found = Vec::new();
        for link in netlink.list(GetLink(bridges))? {
            let settings = attributes(&link)
                .nested(IFLA_LINKINFO)
                .nested(IFLA_INFO_DATA);
            let calls = |family: &Family| {
                let index = family.index() as usize;
                [v4, v6][index] || is_on(settings, CALLS_NETFILTER[index])
            };
            let name = attributes(&link).text(IFLA_IFNAME);
            found.push(Self {
                device: LinkHeader::parse(&link.payload)
                    .map_err(io::Error::other)?
                    .index,
                families: Family::ALL.into_iter().filter(calls).collect(),
                separation: is_on(settings, VLAN_FILTERING)
                    .then(|| format!("VLAN filtering on the bridge {}", name.escape_debug())),
            });
        }
        found.retain(|bridge| !bridge.families.is_empty());
        if !found.is_empty() {
            note_isolated_ports(netlink, &mut found)?;
        }
        Ok(found)
    }

    /// Whether netfilter sees the bridged packets for a range that is routed through a device.
    pub fn has(&self, range: IpNet, device: u32) -> bool {
        device == self.device && self.families.contains(&Family::of(range.addr()))
    }
}

fn note_isolated_ports(netlink: &mut Netlink, bridges: &mut [Bridge]) -> io::Result<()> {
    let mut ports = LinkMessage::default();
    ports.header.interface_family = AddressFamily::Bridge;
    for port in netlink.list(GetLink(ports))? {
        let port = attributes(&port);
        let master = port.array(IFLA_MASTER).map(u32::from_ne_bytes);
        if is_on(port.nested(IFLA_PROTINFO), ISOLATED)
            && let Some(bridge) = bridges.iter_mut().find(|it| Some(it.device) == master)
        {
            let name = port.text(IFLA_IFNAME);
            (bridge.separation)
                .get_or_insert_with(|| format!("the isolated bridge port {}", name.escape_debug()));
        }
    }
    Ok(())
}

fn attributes(link: &Raw) -> Attributes<'_> {
    link.attributes(LinkHeader::default().buffer_len())
}

fn is_on(settings: Attributes, setting: u16) -> bool {
    settings.array(setting) == Some([1])
}
