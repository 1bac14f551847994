//! Firewall rules that would do something else under kube-proxy. Our DNAT is in TC, so netfilter
//! sees a forwarded packet only with its backend's address, and knows of no translation.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use proxy_common::{Family, FrontendKind, Protocol};

use crate::datapath::host::interfaces;
use crate::datapath::host::netfilter::expression::octets;
use crate::datapath::host::netfilter::ruleset::{self, Chain, Destination, Rule};
use crate::datapath::{PinnedMaps, has_links};
use crate::plan::Planner;
use crate::takeover::chains::is_leftover;

/// It asks for DNAT only to let in what `route_localnet` would, which we do not use.
const KUBELETS: &str = "KUBE-FIREWALL";
/// The API server's default, for the NodePorts that are yet to be given out.
const NODE_PORTS: [u16; 2] = [30000, 32767];

/// It has no way to match a mark.
const FIREWALLD: &str = "lets in what has had DNAT, and ours has not, to conntrack. With the pods' ranges as sources of the zone trusted, run \
    `firewall-cmd --permanent` with `--new-policy=services`, then with `--policy=services` and each of `--add-ingress-zone=ANY`, \
    `--add-egress-zone=trusted` and `--set-target=ACCEPT`, and reload. Open the ports of backends on the host's network";

#[derive(Default)]
struct Services {
    /// `None` before the first start.
    frontends: Option<Vec<(SocketAddr, Protocol)>>,
    node_ports: HashSet<u16>,
    backends: HashSet<(SocketAddr, Protocol)>,
    node_addresses: Vec<IpAddr>,
}

/// One sentence for each such rule.
pub fn rules(pin_path: &Path, mark: u32) -> Result<Vec<String>> {
    let services = Services::read(pin_path)
        .context("cannot read the Services to check the firewall against")?;
    let chains = ruleset::read(|chain| is_leftover(chain) || chain == KUBELETS)
        .context("cannot read the firewall's rules")?;
    let mut findings = Vec::new();
    for chain in &chains {
        for (rule, number) in chain.rules.iter().zip(1..) {
            let finding = services.judge(chain, rule, mark);
            findings
                .extend(finding.map(|finding| format!("{}, rule {number} {finding}", chain.place)));
        }
    }
    Ok(findings)
}

impl Services {
    fn read(pin_path: &Path) -> Result<Self> {
        let node_addresses = interfaces::addresses()?
            .into_iter()
            .map(|(_, address)| address)
            .collect();
        let mut services = Self {
            node_addresses,
            ..Self::default()
        };
        if !has_links(pin_path) {
            return Ok(services);
        }
        let mut frontends = Vec::new();
        for port in Planner::recover(&PinnedMaps::open(pin_path)?, [])?
            .ports()
            .map(|view| view.port)
        {
            let protocol = port.name.protocol;
            for frontend in &port.frontends {
                match frontend.kind {
                    FrontendKind::NodePort => services.node_ports.extend([frontend.address.port()]),
                    // It is left to its listener, with the rules that are there for that.
                    FrontendKind::ClusterIp
                        if services.node_addresses.contains(&frontend.address.ip()) => {}
                    _ => frontends.push((frontend.address, protocol)),
                }
            }
            let backends = port.cluster.iter().chain(&port.local);
            services
                .backends
                .extend(backends.map(|backend| (backend.address, protocol)));
        }
        services.frontends = Some(frontends);
        Ok(services)
    }

    fn judge(&self, chain: &Chain, rule: &Rule, mark: u32) -> Option<String> {
        let holds = |destination: &Destination, &(address, protocol): &(SocketAddr, Protocol)| {
            chain
                .family
                .is_none_or(|family| family == Family::of(address.ip()))
                && rule.protocol.is_none_or(|number| number == protocol as u8)
                && destination.address.holds(&octets(address.ip()))
                && destination.port.holds(&address.port().to_be_bytes())
        };
        let frontend = |destination: &Destination| {
            self.frontends
                .iter()
                .flatten()
                .find(|frontend| holds(destination, frontend))
        };
        let named = |destination: &Destination| match (!destination.address.is_any())
            .then(|| frontend(destination))
            .flatten()
        {
            Some((address, _)) => Some(format!("the Service address {address}")),
            None => self
                .names_node_port(destination)
                .then(|| "a NodePort".to_owned()),
        };
        let destination = &rule.destination;
        if rule.asks_for_dnat && chain.place.contains("inet firewalld,") {
            Some(FIREWALLD.into())
        } else if rule.asks_for_dnat {
            Some(format!(
                "asks whether a connection has had DNAT, and ours has not, to conntrack. Beside it, match `meta mark & {mark:#x} != 0` \
                 (iptables: `-m mark --mark {mark:#x}/{mark:#x}`), and the backends' addresses for what gets no SNAT"
            ))
        } else if let Some(named) = named(&rule.original) {
            Some(format!(
                "matches conntrack's original destination against {named}, but that is the backend: match the backend"
            ))
        } else if !chain.is_before_dnat {
            None
        } else if rule.sets_helper && (self.frontends.is_none() || frontend(destination).is_some())
        {
            Some("sets a conntrack helper, which for a Service sees the backend: give the Service its backends' port, and expect no related connection to its address".into())
        } else if let Some(named) = named(destination) {
            Some(format!(
                "is for {named}, which is translated before it and never matches: match the backend, or use loadBalancerSourceRanges or --nodeport-addresses"
            ))
        } else if rule.drops && !destination.address.is_any() {
            let (backend, _) = self
                .backends
                .iter()
                .filter(|backend| holds(destination, backend))
                .min()?;
            Some(format!(
                "drops packets for {backend}, and so also those that a Service sends to that endpoint: let them pass"
            ))
        } else {
            None
        }
    }

    fn names_node_port(&self, Destination { address, port }: &Destination) -> bool {
        let [first, last] = NODE_PORTS.map(u16::to_be_bytes);
        !port.is_any()
            && (port.overlaps(&first, &last)
                || self
                    .node_ports
                    .iter()
                    .any(|number| port.holds(&number.to_be_bytes())))
            && self
                .node_addresses
                .iter()
                .any(|&own| address.holds(&octets(own)))
    }
}
