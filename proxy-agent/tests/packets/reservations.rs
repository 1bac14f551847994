//! Source NAT beside netfilter's. The clients here have privileged ports, and so get one of only a
//! few hundred: a port that should be passed over would soon show.

use proxy_agent::conntrack::reservations;
use proxy_common::{Family, Protocol};

use crate::kernel::Hook;
use crate::network::*;
use crate::packet::*;
use crate::rig::{Connection, Rig, frame};
use crate::service::*;
use crate::state::close;

fn connect(rig: &Rig, client: u32) -> Connection {
    let client = OUTSIDE.plus(client).at(Family::V4, 700);
    rig.connect(client, NODE.at(Family::V4, NODE_PORT))
}

fn ports_given_to(rig: &Rig, clients: std::ops::Range<u32>) -> Vec<u16> {
    let port = |client| connect(rig, client).reply.destination.port();
    clients.map(port).collect()
}

#[test]
fn a_port_is_passed_over_while_conntrack_has_an_open_connection_on_it() {
    let rig = &Rig::new(|_| {});
    rig.serve(&Service::of([REMOTE_POD]));
    let conntrack = |script: String| {
        rig.shell(&script);
        reservations::refresh(&rig.network.pin_path).unwrap();
    };
    let [node, pod, service, backend] =
        [NODE, POD, CLUSTER_IP, REMOTE_POD].map(|host| host.ip(Family::V4));
    let hold = format!("conntrack -I -p tcp --dport {TARGET_PORT} --state ESTABLISHED -t 600");
    conntrack(format!(
        "for port in $(seq 600 699); do {hold} -s {pod} -d {backend} --sport $port --src-nat {node}; done
        for port in $(seq 700 799); do {hold} -s {node} -d {service} --sport $port --dst-nat {backend}; done"
    ));
    let ports = ports_given_to(rig, 0..100);
    assert!(ports.iter().all(|&port| port >= 800), "{ports:?}");

    conntrack(format!("conntrack -U -p tcp -s {pod} --state TIME_WAIT"));
    let ports = ports_given_to(rig, 100..200);
    assert!(ports.iter().any(|&port| port < 700), "{ports:?}");
    assert!(!ports.iter().any(|port| (700..800).contains(port)));
}

#[test]
fn a_masqueraded_connection_keeps_the_port_that_it_took_from_a_closed_flow() {
    let rig = &Rig::new(|_| {});
    rig.serve(&Service::of([REMOTE_POD]));
    let closed = connect(rig, 0);
    close(rig, &closed);
    let (backend, node) = closed.reply.ends();
    let syn = Packet::first(Protocol::Tcp, node, backend).bytes();
    let syn = frame(Hook::Egress, Device::Uplink, &syn);
    assert_eq!(rig.run(Hook::Egress, Device::Uplink, &syn).unwrap().1, syn);

    assert!(!ports_given_to(rig, 1..1000).contains(&node.port()));
}
