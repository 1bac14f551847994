//! A few Services that change at random, and the ports that a model would make of them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;
use ipnet::IpNet;
use proxy_common::tunnel::Forwarding;
use proxy_common::{Family, FrontendKind, Protocol, Scheduler};

use crate::model::{Backend, Failover, Frontend, Location, ObjectName, PortName, ServicePort};

pub type State = BTreeMap<ObjectName, Vec<ServicePort>>;

const SERVICES: u16 = 3;

#[derive(Clone, Debug)]
pub struct Spec {
    pub port_name: &'static str,
    pub protocol: Protocol,
    pub families: &'static [Family],
    pub scheduler: Scheduler,
    /// By host number. Every third is on this node.
    pub endpoints: BTreeMap<u32, Endpoint>,
    pub local_policy: bool,
    pub prefer_local: bool,
    pub local_max_connections: u32,
    pub affinity_seconds: u32,
    /// A bit for each of four ranges.
    pub ranges: u8,
    pub failover: Failover,
    pub forwarding: Forwarding,
    /// Added to the addresses of the other nodes. `None` while those are not listed.
    pub first_node: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    pub ready: bool,
    pub weight: u16,
}

#[derive(Default)]
pub struct World {
    pub services: BTreeMap<u16, Spec>,
    /// The Service that holds each balancer address.
    pub balancers: [u16; 2],
}

impl Endpoint {
    pub const READY: Self = Self {
        ready: true,
        weight: 1,
    };
}

impl Spec {
    pub fn new(protocol: Protocol, scheduler: Scheduler, hosts: impl Iterator<Item = u32>) -> Self {
        Self {
            port_name: "",
            protocol,
            families: &[Family::V4],
            scheduler,
            endpoints: hosts.map(|host| (host, Endpoint::READY)).collect(),
            local_policy: false,
            prefer_local: false,
            local_max_connections: 0,
            affinity_seconds: 0,
            ranges: 0,
            failover: Failover::default(),
            forwarding: Forwarding::Nat,
            first_node: Some(0),
        }
    }

    fn change(&mut self, rng: &mut Rng) {
        let endpoint = |rng: &mut Rng| Endpoint {
            ready: rng.u8(..4) != 0,
            weight: rng.choice([1, 2, 4, 6, 1000]).unwrap(),
        };
        match rng.u8(..22) {
            0..3 => drop(self.endpoints.insert(rng.u32(..9), endpoint(rng))),
            3..5 => drop(self.endpoints.remove(&rng.u32(..9))),
            5 => {
                self.endpoints = (0..rng.u8(..7))
                    .map(|_| (rng.u32(..9), endpoint(rng)))
                    .collect()
            }
            6..8 => self.scheduler = rng.choice(Scheduler::ALL).unwrap(),
            8 => self.local_policy ^= true,
            9 => self.prefer_local ^= true,
            10 => self.local_max_connections ^= 5,
            11 => self.affinity_seconds ^= 60,
            12..14 => self.ranges = rng.u8(..16) & rng.u8(..16),
            14 => self.port_name = rng.choice(["", "web"]).unwrap(),
            15 => self.failover.is_off ^= true,
            16 => self.failover.slow_start = Duration::from_secs(rng.u64(..2)),
            17 => {
                self.failover.drain_timeout = rng.bool().then(|| Duration::from_secs(rng.u64(..2)))
            }
            18..20 => self.forwarding = rng.choice(Forwarding::ALL).unwrap(),
            20 => self.first_node = Some(rng.u32(..2)),
            _ => self.families = [&Family::ALL[..], &[Family::V4], &[Family::V6]][rng.usize(..3)],
        }
    }

    fn backends(&self, family: Family, wanted: impl Fn(bool) -> bool) -> Vec<Backend> {
        let endpoints = self.endpoints.iter();
        endpoints
            .filter(|(host, endpoint)| endpoint.ready && wanted(*host % 3 == 0))
            .map(|(&host, endpoint)| Backend {
                address: SocketAddr::new(ip(family, 10, host), 8080),
                weight: if self.scheduler.is_weighted() {
                    endpoint.weight
                } else {
                    1
                },
            })
            .collect()
    }
}

impl World {
    pub fn of(specs: impl IntoIterator<Item = Spec>) -> Self {
        Self {
            services: (0..).zip(specs).collect(),
            balancers: [u16::MAX; 2],
        }
    }

    pub fn change(&mut self, rng: &mut Rng) {
        for _ in 0..rng.u8(1..6) {
            let number = rng.u16(..SERVICES);
            match (self.services.get_mut(&number), rng.u8(..16)) {
                (_, 0..2) => self.balancers[rng.usize(..2)] = number,
                (Some(_), 2) => drop(self.services.remove(&number)),
                (Some(spec), _) => (0..rng.u8(1..4)).for_each(|_| spec.change(rng)),
                (None, _) => {
                    let protocol = rng.choice([Protocol::Tcp, Protocol::Udp]).unwrap();
                    let spec = Spec::new(protocol, Scheduler::Random, 0..rng.u32(..6));
                    self.services.insert(number, spec);
                }
            }
        }
    }

    pub fn state(&self) -> State {
        let service = |(&number, spec): (_, &Spec)| {
            let ports = spec
                .families
                .iter()
                .map(|&family| self.port(number, spec, family));
            (name(number), ports.collect())
        };
        self.services.iter().map(service).collect()
    }

    fn port(&self, number: u16, spec: &Spec, family: Family) -> ServicePort {
        let frontend = |network, host, kind| Frontend {
            address: SocketAddr::new(ip(family, network, host), 80 + u16::from(network)),
            kind,
            local_policy: spec.local_policy && kind == FrontendKind::LoadBalancer,
            restricted: spec.ranges != 0 && kind == FrontendKind::LoadBalancer,
            closed: false,
            by_netfilter: false,
            untagged: false,
            last_port: None,
        };
        let mut frontends = vec![frontend(11, number.into(), FrontendKind::ClusterIp)];
        let held = (0..)
            .zip(self.balancers)
            .filter(|&(_, holder)| holder == number);
        frontends.extend(held.map(|(host, _)| frontend(12, host, FrontendKind::LoadBalancer)));
        let local = spec.backends(family, |local| local);
        let prefer_local = spec.prefer_local && !local.is_empty();
        let uses_local = prefer_local || frontends.iter().any(|frontend| frontend.local_policy);
        let overflows = prefer_local && spec.local_max_connections != 0;
        let range = |bit: u8| {
            let address = ip(family, 20 + bit, 0);
            IpNet::new_assert(address, 8 + bit)
        };
        let serving = spec.endpoints.keys().map(|&host| ip(family, 10, host));
        let location = |&host: &u32| {
            let location = match spec.first_node {
                _ if host % 3 == 0 => Location::Here,
                Some(first) => Location::Node(ip(family, 30, first + host % 3)),
                None => Location::Unlisted,
            };
            (SocketAddr::new(ip(family, 10, host), 8080), location)
        };
        let forwarded = spec
            .endpoints
            .keys()
            .filter(|_| spec.forwarding != Forwarding::Nat);
        ServicePort {
            name: PortName {
                name: spec.port_name.into(),
                protocol: spec.protocol,
                family,
            },
            frontends,
            source_ranges: (0..4)
                .filter(|bit| spec.ranges >> bit & 1 == 1)
                .map(range)
                .collect(),
            cluster: spec.backends(family, |_| true),
            local: if uses_local { local } else { Vec::new() },
            overflow: spec.backends(family, |local| overflows && !local),
            serving: serving.map(|ip| SocketAddr::new(ip, 8080)).collect(),
            scheduler: spec.scheduler,
            prefer_local,
            local_max_connections: spec.local_max_connections,
            affinity_seconds: spec.affinity_seconds,
            failover: spec.failover,
            forwarding: spec.forwarding,
            backup: Vec::new(),
            limits: Default::default(),
            is_split: false,
            session_group: 0,
            locations: forwarded.map(location).collect(),
        }
    }
}

pub fn name(number: u16) -> ObjectName {
    ObjectName::new("default", &format!("service-{number}"))
}

fn ip(family: Family, network: u8, host: u32) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::from_bits(u32::from(network) << 24 | host).into(),
        Family::V6 => Ipv6Addr::from_bits(u128::from(network) << 120 | u128::from(host)).into(),
    }
}
