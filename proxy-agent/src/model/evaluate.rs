//! From one Service's objects to its ports, its health and its problems.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use proxy_common::tunnel::Forwarding;
use proxy_common::{
    Family, FrontendKind, Protocol, SESSION_GROUP, Scheduler, ServiceId, SetKind, mix,
};

use super::backends::Weights;
use super::pool::Pool;
use super::steering::ignored;
use super::{
    Endpoint, EntryNodes, Exclusion, Frontend, Location, Model, ObjectName, Pod, Pods, Port,
    PortName, Problem, RANGES, Reason, Service, ServicePort, Slice, claims,
};

const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// One Service with all that its result depends on.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub service: &'a Service,
    pub(super) name: &'a ObjectName,
    pub(super) slices: &'a [(ObjectName, Arc<Slice>)],
    pub(super) pods: Option<&'a Pods>,
    pub(super) model: &'a Model,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Evaluation {
    pub ports: Vec<ServicePort>,
    pub health: ServiceHealth,
    /// Why this node is no entry node, if it is none.
    pub closed_because: Option<&'static str>,
    pub problems: Vec<Problem>,
}

/// What a balancer's health check is told about this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceHealth {
    /// Ready endpoints here that take new connections, in the family that has the most.
    pub local_endpoints: usize,
    pub health_check_node_port: Option<u16>,
    /// This node is an entry node.
    pub open: bool,
    pub external_policy_local: bool,
}

impl<'a> View<'a> {
    pub fn evaluate(&self) -> Evaluation {
        let service = self.service;
        let mut problems = self.object_problems();
        let sources = self.sources(&mut problems);
        let mut ports = Vec::with_capacity(service.ports.len() * service.cluster_ips.len());
        let (mut local_endpoints, mut has_backend) = (0, false);
        for family in service.cluster_ips.iter().copied().map(Family::of) {
            let mut ready_here = BTreeSet::new();
            let listed = service
                .ports
                .iter()
                .map(|port| (&*port.name, port.protocol, Some(port)));
            let ranges = service
                .steering
                .policies()
                .port_ranges
                .chunk_by(|a, b| a.protocol == b.protocol);
            for (name, protocol, port) in
                listed.chain(ranges.map(|it| (RANGES, it[0].protocol, None)))
            {
                let name = PortName {
                    name: name.into(),
                    protocol,
                    family,
                };
                let (candidates, other, is_on_backup) = sources.pools(&name);
                ready_here.extend(candidates.ready_here());
                // A terminating backend counts only while traffic from outside would reach it.
                let last_resort = service.external_policy_local || !candidates.any_ready();
                has_backend |= last_resort && !candidates.members(SetKind::Local).is_empty();
                let frontends = match port {
                    Some(port) => self.frontends(port, family, &mut problems),
                    None => self.range_frontends(protocol, family, &mut problems),
                };
                if !frontends.is_empty() {
                    let is_split = sources.is_split() && !is_on_backup;
                    ports.push(self.port(name, frontends, &candidates, other.as_ref(), is_split));
                }
            }
            local_endpoints = local_endpoints.max(ready_here.len());
        }
        let closed_because = self.closure(has_backend || local_endpoints > 0);
        for frontend in ports.iter_mut().flat_map(|port| &mut port.frontends) {
            frontend.closed = closed_because.is_some() && frontend.kind != FrontendKind::ClusterIp;
        }
        ports.sort_by(|a, b| a.name.cmp(&b.name));
        Evaluation {
            ports,
            health: ServiceHealth {
                local_endpoints,
                health_check_node_port: service.health_check_node_port,
                open: closed_because.is_none(),
                external_policy_local: service.external_policy_local,
            },
            closed_because,
            problems,
        }
    }

    /// The endpoints of a port that are not in `set`.
    pub fn left_out(&self, port: &PortName, set: SetKind) -> Vec<(SocketAddr, Exclusion)> {
        self.sources(&mut Vec::new()).pools(port).0.left_out(set)
    }

    pub fn has_slices(&self) -> bool {
        !self.slices.is_empty()
            || self
                .service
                .steering
                .policies()
                .references()
                .next()
                .is_some()
    }

    fn scheduler(&self) -> Scheduler {
        self.service
            .steering
            .scheduler
            .unwrap_or(self.model.defaults.scheduler)
    }

    /// `None` if they are not asked for, not listed yet, or cannot be.
    fn pods(&self) -> Option<&[Arc<Pod>]> {
        self.service.steering.pod_selector.as_ref()?;
        self.pods?.as_deref().ok()
    }

    pub(super) fn weights(&self) -> Weights {
        if self.scheduler().is_weighted() {
            Weights::of(self.pods().unwrap_or_default())
        } else {
            Weights::default()
        }
    }

    /// Its ports keep a client on one pod if it has a range, whose ports belong with the listed ones.
    fn session_group(&self) -> ServiceId {
        let scheduler = self.scheduler();
        let is_sticky = self.service.affinity_seconds != 0
            || (scheduler.is_hashing() && !scheduler.hashes_port());
        if !is_sticky || self.service.steering.policies().port_ranges.is_empty() {
            return 0;
        }
        let name = self.name.to_string();
        name.bytes()
            .fold(0, |hash, byte| mix(hash ^ u64::from(byte))) as u32
            | SESSION_GROUP
    }

    fn prefers_local(&self) -> bool {
        self.service
            .steering
            .prefer_local
            .unwrap_or(self.model.defaults.prefer_local)
    }

    fn port(
        &self,
        name: PortName,
        frontends: Vec<Frontend>,
        candidates: &Pool,
        other: Option<&Pool>,
        is_split: bool,
    ) -> ServicePort {
        let prefer_local = self.prefers_local() && candidates.ready_here().next().is_some();
        let limit = self.service.steering.local_max_connections;
        let limit = limit.filter(|_| self.prefers_local());
        let members_if = |used: bool, set| {
            if used {
                candidates.members(set)
            } else {
                vec![]
            }
        };
        let has_local_policy = frontends.iter().any(|frontend| frontend.local_policy);
        let failover = self.service.steering.failover;
        let has_failover = self.model.defaults.failover && !failover.is_off;
        let limits = self.service.steering.policies().limits.of(name.protocol);
        let forwarding = self.service.forwarding(self.model.defaults);
        let pools = || [candidates].into_iter().chain(other);
        ServicePort {
            source_ranges: self.source_ranges(name.family, &frontends),
            cluster: candidates.members(SetKind::Cluster),
            local: members_if(prefer_local || has_local_policy, SetKind::Local),
            overflow: match prefer_local && limit.is_some() {
                // Failover and a limit may turn to the endpoints that hints leave out.
                false if has_failover || limits.max_connections != 0 => {
                    candidates.hinted_elsewhere()
                }
                is_limited => members_if(is_limited, SetKind::Overflow),
            },
            backup: other
                .filter(|_| has_failover)
                .map(Pool::ready)
                .unwrap_or_default(),
            serving: sorted(pools().flat_map(Pool::serving), |&address| address),
            scheduler: if is_split {
                by_shares(self.scheduler())
            } else {
                self.scheduler()
            },
            is_split,
            limits,
            session_group: self.session_group(),
            prefer_local,
            local_max_connections: limit.map_or(0, NonZeroU32::get),
            affinity_seconds: self.service.affinity_seconds,
            failover,
            forwarding,
            locations: match forwarding {
                Forwarding::Nat => Vec::new(),
                _ => sorted(
                    pools().flat_map(|pool| pool.locations(|endpoint| self.locate(endpoint))),
                    |&(address, _)| address,
                ),
            },
            name,
            frontends,
        }
    }

    fn locate(&self, endpoint: &Endpoint) -> Option<Location> {
        let (node, family) = (endpoint.node?, Family::of(endpoint.address));
        match self.model.nodes() {
            _ if endpoint.local => Some(Location::Here),
            Some(nodes) => nodes.address(node, family).map(Location::Node),
            None => Some(Location::Unlisted),
        }
    }

    /// Those that the port wins. Each that it loses is a problem.
    fn frontends(&self, port: &Port, family: Family, problems: &mut Vec<Problem>) -> Vec<Frontend> {
        let mut won = Vec::with_capacity(1);
        for (address, kind) in claims::wanted(self.service, port, family) {
            match self.model.claims.holder(address, port.protocol) {
                Some(holder) if holder != self.name => {
                    let protocol = port.protocol.name();
                    let what = match kind {
                        FrontendKind::NodePort => format!("node port {}", address.port()),
                        _ => address.to_string(),
                    };
                    let message = format!("{what}/{protocol} is held by Service {holder}");
                    problems.push(Reason::FrontendConflict.because(message));
                }
                _ => won.push(self.frontend(address, kind)),
            }
        }
        sorted(won, |frontend| frontend.address)
    }

    /// A range that overlaps another Service's is won or lost whole.
    fn range_frontends(
        &self,
        protocol: Protocol,
        family: Family,
        problems: &mut Vec<Problem>,
    ) -> Vec<Frontend> {
        let mut won = Vec::new();
        for range in self
            .service
            .steering
            .policies()
            .port_ranges
            .iter()
            .filter(|it| it.protocol == protocol)
        {
            for (ip, kind) in
                claims::addresses(self.service).filter(|&(ip, _)| Family::of(ip) == family)
            {
                match self.model.claims.range_holder(ip, range) {
                    _ if self.model.nodes().is_some_and(|nodes| nodes.has(ip)) => {
                        let message = format!(
                            "ebpf-proxy/port-ranges leaves out {ip}, which is a node's address"
                        );
                        problems.push(Reason::InvalidAnnotation.because(message));
                    }
                    Some(holder) if holder != self.name => {
                        let message = format!(
                            "the ports {range} of {ip} overlap a range of Service {holder}"
                        );
                        problems.push(Reason::FrontendConflict.because(message));
                    }
                    _ => won.push(Frontend {
                        last_port: Some(range.last),
                        ..self.frontend((ip, range.first).into(), kind)
                    }),
                }
            }
        }
        sorted(won, |frontend| frontend.address)
    }

    fn frontend(&self, address: SocketAddr, kind: FrontendKind) -> Frontend {
        let is_open = self.model.defaults.external_ips_are_open
            && self.service.external_ips.contains(&address.ip());
        Frontend {
            address,
            last_port: None,
            kind,
            local_policy: match kind {
                FrontendKind::ClusterIp => self.service.internal_policy_local,
                _ => self.service.external_policy_local,
            },
            // As in kube-proxy, a family with no range of its own is open to all.
            restricted: kind == FrontendKind::LoadBalancer
                && !is_open
                && self.ranges_in(Family::of(address.ip())).next().is_some(),
            closed: false,
            by_netfilter: false,
            untagged: false,
        }
    }

    fn ranges_in(&self, family: Family) -> impl Iterator<Item = IpNet> {
        let ranges = self.service.source_ranges.iter().copied();
        ranges.filter(move |range| Family::of(range.addr()) == family)
    }

    fn source_ranges(&self, family: Family, frontends: &[Frontend]) -> Vec<IpNet> {
        let mut guarded = frontends
            .iter()
            .filter(|frontend| frontend.restricted)
            .peekable();
        if guarded.peek().is_none() {
            return vec![];
        }
        let mut ranges: BTreeSet<IpNet> = self.ranges_in(family).collect();
        // A node that has the balancer's address on a device uses it as its source.
        let mut own = self.model.node.primary_addresses.iter();
        if own.any(|address| ranges.iter().any(|range| range.contains(address))) {
            ranges.extend(guarded.map(|frontend| IpNet::from(frontend.address.ip())));
        }
        ranges.into_iter().collect()
    }

    fn closure(&self, has_backend: bool) -> Option<&'static str> {
        let node = &*self.model.node;
        let none_fits = |pods: &[Arc<Pod>]| !pods.iter().any(|pod| pod.placement.allows(node));
        match &self.service.steering.entry_nodes {
            EntryNodes::All => None,
            _ if node.labels.contains_key(EXCLUDE_LABEL) => {
                Some("it is excluded from external load balancers")
            }
            _ if node.cordoned && !has_backend => Some("it is cordoned and has no backend"),
            EntryNodes::WithBackends if !has_backend => Some("it has no backend"),
            EntryNodes::Selector(selector) if !selector.matches(&node.labels) => {
                Some("it does not match the entry node selector")
            }
            EntryNodes::Schedulable if self.pods().is_some_and(none_fits) => {
                Some("none of the Service's Pods could run on it")
            }
            _ => None,
        }
    }

    fn object_problems(&self) -> Vec<Problem> {
        let mut problems = self.service.problems.to_vec();
        let of_slices = self.slices.iter().flat_map(|(_, slice)| &slice.problems);
        problems.extend(of_slices.cloned());
        // Pods share a template, and so its faults: the first stands for all.
        let pods = self.pods().unwrap_or_default();
        problems.extend(pods.iter().find_map(|pod| pod.problem.clone()));
        let steering = &self.service.steering;
        if let (Some(Err(cause)), Some(_)) = (self.pods, &steering.pod_selector) {
            let message = format!("ignoring the Pods' weights and placement: {cause}");
            problems.push(Reason::PodsUnavailable.because(message));
        }
        if let (Some(limit), false) = (steering.local_max_connections, self.prefers_local()) {
            let (key, cause) = (
                "ebpf-proxy/local-max-connections",
                "it needs ebpf-proxy/prefer-local",
            );
            problems.push(ignored(key, &limit.to_string(), cause));
        }
        problems.extend(self.ignored_weights());
        problems
    }

    fn ignored_weights(&self) -> impl Iterator<Item = Problem> {
        let scheduler = self.scheduler();
        let steering = &self.service.steering;
        let unweighted = || format!("the scheduler {} uses no weights", scheduler.name());
        let mut slices = self.slices.iter().filter(|_| !scheduler.is_weighted());
        let of_slice = slices.find_map(|(name, slice)| {
            let weight = slice.weight?.to_string();
            Some(ignored(
                format_args!("ebpf-proxy/weight of EndpointSlice {name}"),
                &weight,
                unweighted(),
            ))
        });
        let reads_pods = steering.pod_selector.is_some() && scheduler.is_weighted();
        let endpoints = self.slices.iter().flat_map(|(_, slice)| &slice.endpoints);
        // It names no Pod, so that all nodes make one Event, whichever Pods they have.
        let of_pods = (!reads_pods && self.model.weighted_pods.back_any(self.name, endpoints))
            .then(|| {
                let cause = match scheduler.is_weighted() {
                    true => "that needs a selector, and ebpf-proxy/scheduler on the Service".into(),
                    false => unweighted(),
                };
                Reason::InvalidAnnotation
                    .because(format!("ignoring ebpf-proxy/weight of its Pods: {cause}"))
            });
        of_slice.into_iter().chain(of_pods)
    }
}

/// The nearest scheduler that gives new connections by weight.
fn by_shares(scheduler: Scheduler) -> Scheduler {
    match scheduler {
        _ if scheduler.hashes_port() => Scheduler::PortMaglev,
        _ if scheduler.is_hashing() => Scheduler::Maglev,
        _ => Scheduler::WeightedRoundRobin,
    }
}

/// Of those with one key, the first stays.
fn sorted<T>(items: impl IntoIterator<Item = T>, key: fn(&T) -> SocketAddr) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(key);
    items.dedup_by_key(|item| key(item));
    items
}
