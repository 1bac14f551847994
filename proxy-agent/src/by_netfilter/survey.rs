//! What netfilter would translate under the firewall as it is now, whether an agent runs or not.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use proxy_common::Protocol;

use super::follow::Reading;
use super::reading;
use super::tally::{ByRule, Moved};
use crate::bpf::pins::has_links;
use crate::bpf::service_maps::PinnedMaps;
use crate::host::lookup;
use crate::netfilter::firewall::{Digest, LocalAddresses};
use crate::options::Options;
use crate::plan::Planner;

/// The API server's default.
const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

/// Of the Services in the maps. Before the first start, of the NodePorts that there can be.
pub fn survey(options: &Options) -> Result<Vec<ByRule>> {
    let read = || {
        Digest::of(
            reading::others_rules(&options.pin_path, options.replies_follow_routes)?,
            LocalAddresses::new(lookup::local_ranges()?),
        )
    };
    let (digest, _) = read().context("cannot read the firewall's rules")?;
    match has_links(&options.pin_path) {
        _ if digest.is_empty() => Ok(Vec::new()),
        true => of_services(digest, options)
            .context("cannot read the Services to check the firewall against"),
        false => Ok(of_node_ports(digest)),
    }
}

fn of_services(digest: Digest, options: &Options) -> Result<Vec<ByRule>> {
    let planner = Planner::recover(&PinnedMaps::open(&options.pin_path)?, [])?;
    let (mut reading, mut moved) = (Reading::Digest(digest), Vec::new());
    for view in planner.ports() {
        for (frontend, rule) in view
            .port
            .frontends
            .iter()
            .zip(reading.rules_for(&view.port))
        {
            let (address, protocol) = (frontend.address, view.port.name.protocol);
            moved.extend(rule.map(|rule| {
                (
                    view.service.clone(),
                    Moved {
                        address,
                        protocol,
                        rule,
                    },
                )
            }));
        }
    }
    moved.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(ByRule::group(
        moved.iter().map(|(service, it)| (Some(service), it)),
    ))
}

fn of_node_ports(mut digest: Digest) -> Vec<ByRule> {
    let mut moved = Vec::new();
    for any in [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()] {
        let frontends = Vec::from_iter(NODE_PORTS.map(|port| SocketAddr::new(any, port)));
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            for (&address, rule) in frontends
                .iter()
                .zip(digest.judge(protocol, &frontends, &[]))
            {
                moved.extend(rule.map(|rule| Moved {
                    address,
                    protocol,
                    rule,
                }));
            }
        }
    }
    ByRule::group(moved.iter().map(|it| (None, it)))
}
