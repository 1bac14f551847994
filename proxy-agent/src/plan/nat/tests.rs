//! Random ports go through the mirror into a kernel that is read as the rules read it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use fastrand::Rng;
use proxy_common::metadata::tag;
use proxy_common::tunnel::Forwarding;
use proxy_common::{
    Client, Family, FrontendKind, Masquerade, Outcome, Rule, Scheduler, SetKind, V4, decide,
};

use super::draw::{BUCKETS, NODES_OWN, SLOTS, first_bucket, first_slot, moduli};
use super::*;
use crate::model::{Backend, Frontend, ServicePort};

type Key = FrontendKey<V4>;

#[derive(Default)]
struct Rig {
    mirror: Mirror<V4>,
    kernel: HashMap<Key, Vec<Element<V4>>>,
}

fn v4(address: SocketAddr) -> V4 {
    V4::from_ip(address.ip()).unwrap()
}

fn key(frontend: &Frontend) -> Key {
    Key::new(v4(frontend.address), frontend.address.port(), Protocol::Udp)
}

fn host(number: u32) -> SocketAddr {
    (Ipv4Addr::from(0x0a00_0000 + number), 8080).into()
}

fn name(number: u8) -> ObjectName {
    ObjectName::new("default", &number.to_string())
}

fn plain(hosts: impl IntoIterator<Item = u32>) -> ServicePort {
    let serving: Vec<_> = hosts.into_iter().map(host).collect();
    let backend = |&address| Backend { address, weight: 1 };
    ServicePort {
        name: PortName {
            name: "".into(),
            protocol: Protocol::Udp,
            family: Family::V4,
        },
        frontends: vec![Frontend {
            address: "10.96.0.1:53".parse().unwrap(),
            kind: FrontendKind::ClusterIp,
            local_policy: false,
            restricted: false,
            closed: false,
            by_netfilter: false,
            untagged: false,
            last_port: None,
        }],
        source_ranges: Vec::new(),
        cluster: serving.iter().map(backend).collect(),
        local: Vec::new(),
        overflow: Vec::new(),
        serving,
        scheduler: Scheduler::Random,
        prefer_local: false,
        local_max_connections: 0,
        affinity_seconds: 0,
        failover: Default::default(),
        forwarding: Forwarding::Nat,
        backup: Vec::new(),
        limits: Default::default(),
        is_split: false,
        session_group: 0,
        locations: Vec::new(),
    }
}

fn random(rng: &mut Rng) -> ServicePort {
    let size = rng.choice([0, 2, 8, 200]).unwrap();
    let mut port = plain(Vec::from_iter((0..size).filter(|_| rng.bool())));
    port.scheduler = rng.choice(Scheduler::ALL).unwrap();
    for backend in &mut port.cluster {
        backend.weight = rng.choice([1, 1, 3, 1000]).unwrap();
    }
    port.local = port
        .cluster
        .iter()
        .copied()
        .filter(|_| rng.bool())
        .collect();
    port.overflow = plain(1000..1000 + rng.u32(..2)).cluster;
    port.prefer_local = rng.bool() && !port.local.is_empty();
    port.affinity_seconds = rng.choice([0, 60]).unwrap();
    let ranges = ["10.0.0.0/8", "10.1.0.0/16", "192.0.2.0/24"].into_iter();
    port.source_ranges = (ranges.filter(|_| rng.bool()).flat_map(str::parse)).collect();
    port.frontends.clear();
    for (address, kind) in [
        ("0.0.0.0:30053", FrontendKind::NodePort),
        ("10.96.0.1:53", FrontendKind::ClusterIp),
        ("203.0.113.1:53", FrontendKind::LoadBalancer),
    ] {
        let frontend = Frontend {
            address: address.parse().unwrap(),
            kind,
            local_policy: rng.bool(),
            restricted: kind == FrontendKind::LoadBalancer && rng.bool(),
            closed: kind != FrontendKind::ClusterIp && rng.u8(..4) == 0,
            by_netfilter: false,
            untagged: false,
            last_port: None,
        };
        port.frontends
            .extend((rng.u8(..4) != 0).then_some(frontend));
    }
    port
}

impl Rig {
    /// Returns the number of elements written.
    fn apply(&mut self, service: u8, port: Option<&ServicePort>) -> usize {
        let ports = port.and_then(Port::new).into_iter().collect();
        self.mirror.set_service(name(service), ports);
        self.commit()
    }

    fn commit(&mut self) -> usize {
        let mut writes = 0;
        while let Some(change) = self.mirror.next_change() {
            let held = self.kernel.entry(change.frontend).or_default();
            for element in &change.removed {
                held.remove(held.iter().position(|it| it == element).expect("ENOENT"));
            }
            for element in &change.added {
                let clashes =
                    |it: &Element<V4>| (it.set, it.number) == (element.set, element.number);
                assert!(element.set == Set::SourceRanges || !held.iter().any(clashes));
                held.push(*element);
            }
            writes += change.removed.len() + change.added.len();
        }
        self.kernel.retain(|_, held| !held.is_empty());
        writes
    }

    fn find(&self, key: Key, set: Set, number: u32) -> Option<SocketAddr> {
        let mut held = self.kernel[&key].iter();
        let found = held.find(|it| (it.set, it.number) == (set, number))?;
        Some(SocketAddr::new(found.address.to_ip(), found.port))
    }

    fn has(&self, key: Key, set: Set) -> bool {
        self.find(key, set, 0).is_some()
    }

    /// The chance of each backend that a client with no tag may get.
    fn chances(&self, key: Key, client: Client) -> BTreeMap<SocketAddr, f64> {
        let set = match self.has(key, Set::Local(client)) {
            true => SetKind::Local,
            false => SetKind::Cluster,
        };
        let own = (client == Client::Node).then_some((NODES_OWN, 1));
        let rules = (own.into_iter().chain([(first_bucket(set), BUCKETS)]))
            .chain(moduli().map(|modulus| (first_slot(set), modulus)));
        let (mut chances, mut left) = (BTreeMap::new(), 1.0);
        for (first, count) in rules {
            if left < 1e-9 {
                break;
            }
            let each = left / f64::from(count);
            for backend in (first..first + count).filter_map(|n| self.find(key, Set::Draws, n)) {
                *chances.entry(backend).or_default() += each;
                left -= each;
            }
        }
        assert!(chances.is_empty() || left.abs() < 1e-9, "{left} is dropped");
        chances
    }

    fn check(&self, port: &ServicePort, node: Node) {
        let compact = Port::<V4>::new(port).unwrap();
        let masquerade = Masquerade {
            all: node.masquerade_all,
            detects_pods: node.detects_pods,
        };
        let cluster_ips = compact
            .frontends
            .iter()
            .filter(|(_, it)| it.kind == FrontendKind::ClusterIp);
        let addresses = Vec::from_iter(cluster_ips.map(|(key, _)| super::address_key(key.address)));
        assert_eq!(self.kernel.len(), port.frontends.len() + addresses.len());
        for key in addresses {
            assert!(self.has(key, Set::Addresses));
            assert_eq!(self.has(key, Set::Pinged), !port.cluster.is_empty());
        }
        for &(key, frontend) in &compact.frontends {
            let is_cluster_ip = frontend.kind == FrontendKind::ClusterIp;
            assert_eq!(self.has(key, Set::ClusterIps), is_cluster_ip);
            assert_eq!(self.has(key, Set::External), !is_cluster_ip);
            assert_eq!(self.has(key, Set::Restricted), frontend.restricted);
            for source in ["10.1.2.3", "10.2.0.1", "192.0.2.9", "198.51.100.1"] {
                let source: std::net::IpAddr = source.parse().unwrap();
                let ranges = self.kernel[&key].iter().filter(|it| {
                    let range = || ipnet::IpNet::new_assert(it.address.to_ip(), it.number as u8);
                    it.set == Set::SourceRanges && range().contains(&source)
                });
                let is_inside = port.source_ranges.iter().any(|it| it.contains(&source));
                assert_eq!(
                    ranges.count(),
                    usize::from(frontend.restricted && is_inside)
                );
            }
            for client in CLIENTS {
                let (outcome, rule) = decide(&frontend, &compact.service(), client, masquerade);
                let is_refused = self.has(key, Set::Refused(client));
                assert_eq!(is_refused, outcome == Outcome::Refuse);
                match outcome {
                    Outcome::Refuse => {}
                    Outcome::Drop => assert!(self.chances(key, client).is_empty()),
                    Outcome::Serve { set, source_nat } => {
                        self.check_draws(key, client, &compact, set);
                        self.check_picks(key, client, port, (source_nat, rule));
                    }
                }
            }
        }
    }

    fn check_draws(&self, key: Key, client: Client, port: &Port<V4>, set: SetKind) {
        let drawn = BTreeSet::from_iter(self.chances(key, client).into_keys());
        let members = BTreeSet::from_iter(port.set(set).iter().map(|it| it.socket_address()));
        assert!(!drawn.is_empty() && drawn.is_subset(&members));
        if !port.has_affinity && !port.hashes_address {
            let backends = port.set(set);
            let total: u32 = backends.iter().map(|it| u32::from(it.weight)).sum();
            // Among many, one whose share is less than a slot has one on only some nodes.
            let mut heavy = backends
                .iter()
                .filter(|it| u32::from(it.weight) * SLOTS >= total);
            assert!(heavy.all(|it| drawn.contains(&it.socket_address())));
            if backends.len() <= 8 || backends.iter().all(|it| it.weight == backends[0].weight) {
                assert_eq!(drawn.len(), members.len().min(SLOTS as usize));
            }
        } else if client == Client::Node {
            assert_eq!(drawn.len(), 1);
        }
    }

    fn check_picks(&self, key: Key, client: Client, port: &ServicePort, decided: (bool, Rule)) {
        let is_masqueraded = |tag| {
            self.has(key, Set::Masqueraded(client))
                && (!self.has(key, Set::PrefersLocal)
                    || self.find(key, Set::FarPicks, tag).is_some())
        };
        let (source_nat, prefers_local) = (decided.0, decided.1 == Rule::PreferLocal);
        assert_eq!(is_masqueraded(0), source_nat && !prefers_local);
        for backend in port.cluster.iter().chain(&port.overflow) {
            let tag = tag::picked(&v4(backend.address), backend.address.port());
            assert_eq!(self.find(key, Set::Picks, tag), Some(backend.address));
            let is_preferred = prefers_local && port.local.contains(backend);
            assert_eq!(is_masqueraded(tag), source_nat && !is_preferred);
        }
    }

    fn backends(&self, port: &ServicePort, client: Client) -> Vec<SocketAddr> {
        let chances = self.chances(key(&port.frontends[0]), client);
        chances.into_keys().collect()
    }
}

#[test]
fn the_elements_do_what_decide_says_through_changes_restarts_and_damage() {
    for seed in 0..40 {
        let (rng, mut rig) = (&mut Rng::with_seed(seed), Rig::default());
        let mut owner = 0;
        for _ in 0..12 {
            let node = Node {
                masquerade_all: rng.u8(..4) == 0,
                detects_pods: rng.bool(),
                seed,
            };
            let port = random(rng);
            if rng.u8(..3) == 0 {
                (rig.kernel.values_mut()).for_each(|held| held.retain(|_| rng.u8(..8) != 0));
                rig.kernel.retain(|_, held| !held.is_empty());
                rig.mirror.take_up(rig.kernel.clone());
            }
            rig.mirror.set_node(node);
            // The frontends may pass to another Service, which is told of first.
            let before = mem::replace(&mut owner, rng.u8(..2));
            rig.mirror
                .set_service(name(owner), vec![Port::new(&port).unwrap()]);
            rig.apply(if before == owner { 9 } else { before }, None);
            rig.check(&port, node);

            rig.mirror = Mirror::default();
            rig.mirror.set_node(node);
            rig.mirror.take_up(rig.kernel.clone());
            assert_eq!(rig.apply(owner, Some(&port)), 0, "a restart writes");
        }
        rig.apply(owner, None);
        assert!(rig.kernel.is_empty());
    }
}

#[test]
fn one_endpoint_costs_a_few_elements_at_any_size() {
    for size in [3, SLOTS, SLOTS + 1, 1000] {
        let mut rig = Rig::default();
        let all = plain(0..size);
        rig.apply(0, Some(&all));
        for gone in (0..size).step_by(size as usize / 20 + 1) {
            let rest = plain((0..size).filter(|&host| host != gone));
            assert!((1..=4).contains(&rig.apply(0, Some(&rest))));
            assert!((1..=3).contains(&rig.apply(0, Some(&all))));
        }
    }
}

#[test]
fn a_split_of_many_pods_keeps_its_shares() {
    let (mut rig, mut port) = (Rig::default(), plain(0..102));
    port.cluster[..100]
        .iter_mut()
        .for_each(|stable| stable.weight = 9);
    port.cluster[100..]
        .iter_mut()
        .for_each(|canary| canary.weight = 50);
    rig.apply(0, Some(&port));
    let chances = rig.chances(key(&port.frontends[0]), Client::Pod);
    let canary: f64 = chances.range(host(100)..).map(|(_, chance)| chance).sum();
    assert!((0.09..0.11).contains(&canary), "{canary}");
}

#[test]
fn draws_follow_the_weights_within_a_fifteenth() {
    let equal = (1..=SLOTS as usize).map(|size| vec![1; size]);
    for weights in equal.chain([vec![1, 3], vec![200, 300, 1000]]) {
        let (mut rig, mut port) = (Rig::default(), plain(0..weights.len() as u32));
        for (backend, &weight) in port.cluster.iter_mut().zip(&weights) {
            backend.weight = weight;
        }
        rig.apply(0, Some(&port));
        let chances = rig.chances(key(&port.frontends[0]), Client::Pod);
        for (chance, &weight) in chances.values().zip(&weights) {
            let due = f64::from(weight) / f64::from(weights.iter().sum::<u16>());
            assert!((chance / due - 1.0).abs() < 1.0 / 15.0, "{weights:?}");
        }
    }
}

#[test]
fn backends_that_share_a_tag_are_drawn_but_not_picked() {
    let mut seen = HashMap::new();
    let tag_of = |number| tag::picked(&v4(host(number)), 8080);
    let twins = (0..).find_map(|number| Some([seen.insert(tag_of(number), number)?, number]));
    let (mut rig, twins) = (Rig::default(), twins.unwrap());
    let port = plain(twins);
    rig.apply(0, Some(&port));
    let picked = rig.find(key(&port.frontends[0]), Set::Picks, tag_of(twins[0]));
    assert_eq!(picked, None);
    assert_eq!(rig.backends(&port, Client::Node), port.serving);
}

#[test]
fn ejected_backends_are_not_drawn_unless_all_are() {
    let (mut rig, port) = (Rig::default(), plain(0..3));
    rig.apply(0, Some(&port));
    for (ejected, drawn) in [(0..1, 1..3), (0..3, 0..3), (1..3, 0..1), (0..0, 0..3)] {
        let ejected = ((name(0), port.name.clone()), plain(ejected).serving);
        rig.mirror.set_ejected([ejected].into());
        rig.commit();
        assert_eq!(rig.backends(&port, Client::Node), plain(drawn).serving);
    }
}

#[test]
fn under_affinity_the_node_stays_until_its_backend_leaves() {
    let sticky = |hosts: std::ops::Range<u32>| ServicePort {
        affinity_seconds: 60,
        ..plain(hosts)
    };
    let mut rig = Rig::default();
    for (hosts, own) in [(7..8, 7), (0..50, 7), (9..10, 9), (0..50, 9)] {
        let port = sticky(hosts);
        rig.apply(0, Some(&port));
        assert_eq!(rig.backends(&port, Client::Node), [host(own)]);
    }
}

#[test]
fn conntrack_is_swept_only_when_a_flow_may_be_stale() {
    let mut rig = Rig::default();
    for (hosts, is_due) in [
        (Some(0..2), true),
        (Some(0..3), false),
        (Some(1..3), true),
        (None, true),
    ] {
        rig.apply(0, hosts.map(plain).as_ref());
        assert_eq!(
            mem::take(&mut rig.mirror.unswept).len(),
            usize::from(is_due)
        );
    }
}
