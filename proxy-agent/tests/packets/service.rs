//! The Service that a fixture sends its packets to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use proxy_agent::model::{Backend, Failover, Frontend, PortName, ServicePort};
use proxy_common::tunnel::Forwarding;
use proxy_common::{Family, FrontendKind, Protocol, Scheduler};

use crate::network::{BALANCER, CLUSTER_IP, Device, Host};

pub const PORT: u16 = 80;
pub const NODE_PORT: u16 = 30080;
pub const TARGET_PORT: u16 = 8080;
pub const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];

/// A dual-stack balancer Service with a port of each protocol.
#[derive(Clone, Default)]
pub struct Service {
    /// Added to its addresses and its node port, and part of its name.
    pub number: u16,
    pub backends: Vec<(Host, u16)>,
    pub scheduler: Option<Scheduler>,
    pub external_policy_local: bool,
    pub closed: bool,
    pub only_from: Option<Host>,
    pub prefer_local: bool,
    pub local_max_connections: u32,
    pub affinity_seconds: u32,
}

impl Service {
    pub fn of(backends: impl IntoIterator<Item = Host>) -> Self {
        Self {
            backends: backends.into_iter().map(|host| (host, 1)).collect(),
            ..Self::default()
        }
    }

    pub fn by(self, scheduler: Scheduler) -> Self {
        Self {
            scheduler: Some(scheduler),
            ..self
        }
    }

    pub fn ports(&self) -> Vec<ServicePort> {
        let ports = Family::ALL.map(|family| PROTOCOLS.map(|protocol| self.port(family, protocol)));
        ports.into_iter().flatten().collect()
    }

    fn port(&self, family: Family, protocol: Protocol) -> ServicePort {
        let unspecified: IpAddr = match family {
            Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
        };
        let frontend = |address, kind| Frontend {
            address,
            kind,
            local_policy: self.external_policy_local && kind != FrontendKind::ClusterIp,
            restricted: self.only_from.is_some() && kind == FrontendKind::LoadBalancer,
            closed: self.closed && kind != FrontendKind::ClusterIp,
            by_netfilter: false,
            untagged: false,
            last_port: None,
        };
        let address = |host: Host| host.plus(self.number.into()).at(family, PORT);
        let backend = |&(host, weight): &(Host, u16)| Backend {
            address: host.at(family, TARGET_PORT),
            weight,
        };
        let mut cluster: Vec<_> = self.backends.iter().map(backend).collect();
        cluster.sort_unstable();
        let is_local = |backend: &Backend| Device::towards(backend.address.ip()) != Device::Uplink;
        let (local, mut overflow): (_, Vec<_>) = cluster.iter().copied().partition(is_local);
        overflow.retain(|_| self.prefer_local && self.local_max_connections != 0);
        ServicePort {
            name: PortName {
                name: protocol.name().to_lowercase().into(),
                protocol,
                family,
            },
            frontends: vec![
                frontend(
                    SocketAddr::new(unspecified, NODE_PORT + self.number),
                    FrontendKind::NodePort,
                ),
                frontend(address(CLUSTER_IP), FrontendKind::ClusterIp),
                frontend(address(BALANCER), FrontendKind::LoadBalancer),
            ],
            source_ranges: self
                .only_from
                .iter()
                .map(|host| host.ip(family).into())
                .collect(),
            serving: cluster.iter().map(|backend| backend.address).collect(),
            cluster,
            local,
            overflow,
            scheduler: self.scheduler.unwrap_or(Scheduler::Random),
            prefer_local: self.prefer_local,
            local_max_connections: self.local_max_connections,
            affinity_seconds: self.affinity_seconds,
            failover: Failover::default(),
            forwarding: Forwarding::Nat,
            backup: Vec::new(),
            limits: Default::default(),
            is_split: false,
            session_group: 0,
            locations: Vec::new(),
        }
    }
}
