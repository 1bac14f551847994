//! The mirror in the model's terms, for those who only look.

use std::net::SocketAddr;

use proxy_common::{Address, Protocol, ServiceId, SetKind};

use super::Planner;
use super::mirror::Mirror;
use super::options::{decode_failover, decode_limits};
use crate::model::{Frontend, ObjectName, ServicePort};

/// A port as the maps hold it. Its `serving` is empty unless it is UDP or has affinity, and it
/// has no `locations`.
#[derive(Clone, Debug)]
pub struct PortView {
    pub service: ObjectName,
    pub id: ServiceId,
    pub port: ServicePort,
    pub counts_connections: bool,
}

impl Planner {
    /// Every port that the datapath can use, in no order.
    pub fn ports(&self) -> impl Iterator<Item = PortView> {
        views(&self.v4).chain(views(&self.v6))
    }
}

fn views<A: Address>(mirror: &Mirror<A>) -> impl Iterator<Item = PortView> {
    mirror.ports().filter_map(|(name, port)| {
        let service = port.backends.service?;
        let frontends = port.frontends(&mirror.frontends);
        let frontends = frontends.map(|(key, frontend)| Frontend {
            address: SocketAddr::new(
                key.address.to_ip(),
                if key.is_range {
                    frontend.range[0]
                } else {
                    key.port
                },
            ),
            last_port: key.is_range.then_some(frontend.range[1]),
            kind: frontend.kind,
            local_policy: frontend.local_policy,
            restricted: frontend.restricted,
            closed: frontend.closed,
            by_netfilter: frontend.by_netfilter,
            untagged: frontend.untagged,
        });
        let keeps_clients = port.name.protocol == Protocol::Udp || service.affinity_seconds != 0;
        let members = port.backends.members.iter().filter(|_| keeps_clients);
        Some(PortView {
            service: name.clone(),
            id: port.id(),
            counts_connections: service.counts_connections(),
            port: ServicePort {
                name: port.name.clone(),
                frontends: sorted(frontends),
                source_ranges: port.ranges.0.clone(),
                cluster: port.backends.of(SetKind::Cluster),
                local: port.backends.of(SetKind::Local),
                overflow: port.backends.of(SetKind::Overflow),
                backup: port.backends.of(SetKind::Backup),
                limits: decode_limits(service.limits),
                is_split: service.is_split,
                session_group: service.session_group,
                serving: sorted(members.map(|(address, _)| address)),
                scheduler: service.scheduler,
                prefer_local: service.prefer_local,
                local_max_connections: service.local_max_connections,
                affinity_seconds: service.affinity_seconds,
                failover: decode_failover(service.options),
                forwarding: service.options.forwarding,
                locations: Vec::new(),
            },
        })
    })
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    items
}
