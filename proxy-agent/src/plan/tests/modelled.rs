//! Random Kubernetes objects, through the real model and into the maps.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use proxy_common::tunnel::Forwarding;
use proxy_common::{Family, Protocol, Scheduler};

use super::Node;
use super::random::for_each_seed;
use super::world::{State, name};
use crate::model::{
    Change, Defaults, Endpoint, EntryNodes, Failover, Model, NodeId, ObjectName, Port, Service,
    Slice, Steering,
};

#[test]
fn changes_of_objects_keep_the_maps_valid_and_end_as_a_fresh_build() {
    for_each_seed(|rng| {
        let (mut node, mut model, mut state) = (Node::default(), new_model(), State::new());
        let mut history = vec![Change::Nodes(Vec::new())];
        model.apply(history[0].clone());
        for _ in 0..25 {
            for _ in 0..rng.u8(1..4) {
                let change = change(rng);
                history.push(change.clone());
                model.apply(change);
            }
            evaluate(&mut model, &mut state);
            node.apply_checked(&state);
        }

        let (mut fresh, mut expected) = (new_model(), State::new());
        for change in history {
            fresh.apply(change);
        }
        evaluate(&mut fresh, &mut expected);
        node.assert_holds(&Node::with(&expected).meaning());
    });
}

fn new_model() -> Model {
    Model::new("node", Defaults::default())
}

fn evaluate(model: &mut Model, state: &mut State) {
    for name in model.take_touched() {
        match model.view(&name).map(|view| view.evaluate().ports) {
            Some(ports) => state.insert(name, ports),
            None => state.remove(&name),
        };
    }
}

fn change(rng: &mut Rng) -> Change {
    let (number, exists) = (rng.u8(..3), rng.u8(..8) != 0);
    if rng.u8(..6) == 0 {
        let addresses = [ip(false, 50, rng.u8(..4)), ip(true, 50, number)];
        Change::Nodes(vec![(node_id(number), addresses[..rng.usize(..3)].into())])
    } else if rng.u8(..3) == 0 {
        let service = exists.then(|| Arc::new(service(number, rng)));
        Change::Service(name(number.into()), service)
    } else {
        let name = ObjectName::new("default", &format!("slice-{}", rng.u8(..5)));
        Change::Slice(name, exists.then(|| Arc::new(slice(number, rng))))
    }
}

fn service(number: u8, rng: &mut Rng) -> Service {
    let cluster_ips = [ip(false, 96, number), ip(true, 96, number)];
    let range = |rng: &mut Rng| format!("{}.0.0.0/8", rng.u8(20..23)).parse().unwrap();
    Service {
        uid: "".into(),
        created: rng.i64(0..3),
        cluster_ips: cluster_ips[..rng.usize(1..3)].into(),
        // Services contend for these.
        external_ips: (0..rng.u8(..2))
            .map(|_| ip(false, 200, rng.u8(..2)))
            .collect(),
        balancer_ips: (0..rng.u8(..2))
            .map(|_| ip(false, 200, rng.u8(1..3)))
            .collect(),
        source_ranges: (0..rng.u8(..3)).map(|_| range(rng)).collect(),
        ports: ports(80, rng.bool().then(|| rng.u16(30000..30002)), rng),
        internal_policy_local: rng.u8(..4) == 0,
        external_policy_local: rng.bool(),
        health_check_node_port: None,
        affinity_seconds: rng.u32(..4) / 3 * 60,
        steering: Steering {
            policies: None,
            scheduler: rng.choice(Scheduler::ALL).filter(|_| rng.bool()),
            prefer_local: Some(rng.u8(..3) == 0),
            local_max_connections: rng.u32(..2).try_into().ok(),
            entry_nodes: if rng.bool() {
                EntryNodes::All
            } else {
                EntryNodes::WithBackends
            },
            failover: Failover {
                is_off: rng.bool(),
                slow_start: Duration::from_secs(rng.u64(..4) / 3),
                drain_timeout: (rng.u8(..4) == 0).then_some(Duration::ZERO),
            },
            forwarding: rng.choice(Forwarding::ALL),
            pod_selector: None,
        }
        .into(),
        problems: [].into(),
    }
}

fn slice(service: u8, rng: &mut Rng) -> Slice {
    let v6 = rng.u8(..4) == 0;
    let endpoint = |rng: &mut Rng| {
        let (host, serving, terminating) = (rng.u8(..8), rng.u8(..5) != 0, rng.u8(..4) == 0);
        Endpoint {
            address: ip(v6, 244, host),
            ready: serving && !terminating,
            serving,
            terminating,
            node: Some(node_id(rng.u8(..3))),
            local: host % 3 == 0,
            hinted_for_node: None,
            zone_hints: [].into(),
            pod: None,
        }
    };
    Slice {
        service: name(service.into()),
        family: if v6 { Family::V6 } else { Family::V4 },
        ports: ports(8080, None, rng),
        endpoints: (0..rng.u8(..6)).map(|_| endpoint(rng)).collect(),
        weight: rng.bool().then(|| rng.u16(..4)),
        triggered: None,
        problems: [].into(),
    }
}

fn node_id(number: u8) -> NodeId {
    NodeId::of(&format!("node-{number}"))
}

fn ports(number: u16, node_port: Option<u16>, rng: &mut Rng) -> Box<[Port]> {
    let ports = [("dns", Protocol::Udp), ("web", Protocol::Tcp)].into_iter();
    let port = |(name, protocol): (&str, _)| Port {
        name: name.into(),
        protocol,
        number,
        node_port,
    };
    ports.filter(|_| rng.u8(..5) != 0).map(port).collect()
}

fn ip(v6: bool, network: u8, host: u8) -> IpAddr {
    if v6 {
        [0xfd00, network.into(), 0, 0, 0, 0, 0, u16::from(host) + 1].into()
    } else {
        [10, network, 0, host + 1].into()
    }
}
