//! What the rules need to know of this node: who is a pod, and where NodePorts are.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use proxy_common::Family;

use crate::netfilter::firewall::RulesAhead;
use crate::options::{NodeNetwork, NodePortAddresses, Options, PodDetection};

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub options: &'a Options,
    pub network: &'a NodeNetwork,
    /// A takeover from IPVS has yet to remove `kube-ipvs0`.
    pub has_ipvs_device: bool,
    /// Some Service has `port-ranges`. Until then, no connection pays for their rules.
    pub has_ranges: bool,
    /// Others have a filter chain in a forwarded packet's way, and so we may too.
    pub has_forward_rules: bool,
    /// Those whose invalid packets we are to drop, and have no chain in iptables for.
    pub drops_invalid: &'a [Family],
    pub rules_ahead: &'a [RulesAhead],
}

pub enum PodSign {
    Source(IpNet),
    /// How the name of its device starts. A whole name ends in a NUL.
    Device(Vec<u8>),
}

impl Settings<'_> {
    /// Any one of these shows that a packet is a pod's.
    pub fn pod_signs(self, family: Family) -> Vec<PodSign> {
        let ranges = match &self.options.pod_detection {
            PodDetection::ClusterCidr(ranges) => ranges,
            PodDetection::NodeCidr => &self.network.pod_cidrs,
            PodDetection::BridgeInterface(name) => {
                let mut name = name.clone().into_bytes();
                name.resize(libc::IFNAMSIZ, 0);
                return vec![PodSign::Device(name)];
            }
            PodDetection::InterfaceNamePrefix(start) => {
                return vec![PodSign::Device(start.clone().into_bytes())];
            }
        };
        let ranges = ranges.iter().filter(|it| Family::of(it.addr()) == family);
        ranges.copied().map(PodSign::Source).collect()
    }

    /// The local addresses in these serve NodePorts, loopback's aside.
    pub fn node_port_ranges(self, family: Family) -> Vec<IpNet> {
        let primary = self.network.primary_addresses.iter().map(|&ip| ip.into());
        let (mut ranges, is_strict): (Vec<IpNet>, _) = match &self.options.node_port_addresses {
            NodePortAddresses::All => (Vec::new(), false),
            NodePortAddresses::Primary => (primary.collect(), true),
            NodePortAddresses::Within(ranges) => {
                let primary = primary.filter(|_| self.options.node_ports_on_primary);
                (ranges.iter().copied().chain(primary).collect(), false)
            }
        };
        ranges.retain(|range| Family::of(range.addr()) == family);
        if ranges.is_empty() && !is_strict {
            ranges.push(match family {
                Family::V4 => IpNet::V4(Default::default()),
                Family::V6 => IpNet::V6(Default::default()),
            });
        }
        ranges
    }

    /// Whether the node itself reaches NodePorts on 127.0.0.1.
    pub fn serves_localhost(self) -> bool {
        let ranges = self.node_port_ranges(Family::V4);
        self.options.localhost_node_ports
            && (ranges.iter()).any(|range| range.contains(&IpAddr::V4(Ipv4Addr::LOCALHOST)))
    }
}
