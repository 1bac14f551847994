//! Source ports: shared, reused, and mistaken for NodePorts.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::support::*;

matrix!(everywhere: one_source_port_to_two_services_with_one_backend, replies_to_a_node_ports_number_get_through);
matrix!(tc_and_xdp:
    a_retried_syn_goes_to_the_same_backend,
    a_reused_port_picks_again,
    source_nat_avoids_the_nodes_own_connections,
    a_pod_and_its_node_share_a_source_port,
);

pub fn from_port(client: &Host, request: Request, port: u16) -> Request {
    request.source((client.ip[Family::of(request.to.ip())], port))
}

fn one_source_port_to_two_services_with_one_backend(lab: &Lab) -> Result<()> {
    let mut port = 20_000;
    for backend in every_kind_of_backend(lab) {
        let [first, second] = [Service::node_port(), Service::node_port()]
            .map(|service| service.backends(&[backend]));
        let (first, second) = (lab.create(first)?, lab.create(second)?);
        for ((client, one), (_, other)) in paths(lab, &first).into_iter().zip(paths(lab, &second)) {
            port += 1;
            let both = [one, other].map(|request| (client, from_port(client, request, port)));
            let mut held = Held::open_all(&both).with_context(|| format!("served by {backend}"))?;
            Held::check_all(&mut held).with_context(|| format!("served by {backend}"))?;
        }
    }
    Ok(())
}

fn a_pod_and_its_node_share_a_source_port(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[there]))?;
    for channel in lab.channels() {
        // The CNI's masquerade gives the pod's flow the node's address.
        let both = [
            (&node.pods[0], service.on_node(node, channel)),
            (&node.host, service.on_cluster_ip(channel)),
        ];
        Held::check_all(&mut Held::open_all(
            &both.map(|(client, request)| (client, from_port(client, request, 20_000))),
        )?)?;
    }
    Ok(())
}

fn replies_to_a_node_ports_number_get_through(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    for client in [&node.pods[0], node] {
        let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
        for channel in lab.channels() {
            let mut held = Held::open(
                client,
                from_port(client, lab.outside.direct(channel), service.node_port),
            )?;
            ensure_eq!(held.first.backend, lab.outside.name);
            lab.outside
                .reaches(service.on_node(node, channel), &[&there.pods[0]])?;
            held.check()?;
        }
    }
    Ok(())
}

fn a_retried_syn_goes_to_the_same_backend(lab: &Lab) -> Result<()> {
    const TRIES: u64 = 30;
    let backends = [&lab.nodes[1].pods[0], &lab.nodes[2].pods[0]];
    let service = lab.create(Service::node_port().backends(&backends))?;
    for ((client, request), port) in tcp_paths(lab, &service).into_iter().zip(20_000..) {
        for backend in backends {
            backend.nft("flush ruleset
                table inet deaf { counter syns {}; chain syns { type filter hook input priority 0; tcp flags syn counter name syns drop; }; }")?;
        }
        let from = SocketAddr::new(client.ip[Family::of(request.to.ip())], port);
        raw::send(
            client,
            request.to.ip(),
            vec![raw::syn(from, request.to)?; TRIES as usize],
        )?;
        let count = |backend| counted(backend, "inet deaf syns");
        let counts = eventually(|| {
            let counts = [count(backends[0])?, count(backends[1])?];
            ensure_eq!(
                counts[0] + counts[1],
                TRIES,
                "SYNs from {client} to {request}"
            );
            Ok(counts)
        })?;
        ensure!(
            counts.contains(&TRIES),
            "{client} to {request}: the SYNs were split {counts:?}"
        );
    }
    Ok(())
}

fn a_reused_port_picks_again(lab: &Lab) -> Result<()> {
    let service =
        lab.create(Service::node_port().backends(&[&lab.nodes[0].pods[1], &lab.nodes[1].pods[0]]))?;
    let mut port = 20_000;
    for (client, request) in tcp_paths(lab, &service) {
        for close in [Held::finish, Held::reset] {
            port += 1;
            let mut seen = BTreeSet::new();
            for _ in 0..60 {
                let held = Held::open(client, from_port(client, request, port))?;
                seen.insert(held.first.backend.clone());
                close(held)?;
                if seen.len() == 2 {
                    break;
                }
            }
            ensure_eq!(seen.len(), 2, "backends from {client} to {request}");
        }
    }
    Ok(())
}

fn source_nat_avoids_the_nodes_own_connections(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[there]))?;
    for channel in lab.channels() {
        // All three would leave the node for the backend from one address and port.
        let clients = [
            (&node.host, there.direct(channel)),
            (&node.pods[0], there.direct(channel)),
            (&lab.outside, service.on_node(node, channel)),
        ];
        let mut held = Held::open_all(
            &clients.map(|(client, request)| (client, from_port(client, request, 20_000))),
        )?;

        // And the node may later want a port that a translated flow has.
        let translated = Held::open(&lab.outside, service.on_node(node, channel))?;
        held.push(Held::open(
            node,
            there.direct(channel).source(translated.first.client),
        )?);
        held.push(translated);
        Held::check_all(&mut held)?;
    }
    Ok(())
}
