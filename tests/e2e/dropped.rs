//! Requests that the node drops after we have met them.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use crate::support::*;

matrix!(each_cni: dropped_requests_take_no_backends_connections);
matrix!(once:
    a_dropped_reset_ends_no_flow,
    the_nodes_dropped_connects_give_their_places_up,
    dropped_requests_keep_no_session_going,
);

fn dropped_requests_take_no_backends_connections(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    node.nft(
        "table inet guard {
            chain forward { type filter hook forward priority 0; th sport 3000-3019 drop; }
            chain input { type filter hook input priority 0; th sport 3000-3019 drop; }
        }",
    )?;
    for (forwarding, remote) in ["nat", "tunnel"].into_iter().zip(&lab.nodes[1].pods) {
        still_has_room(lab, remote, forwarding).context(forwarding)?;
    }
    still_has_room(lab, node, "nat")
}

fn still_has_room(lab: &Lab, backend: &Host, forwarding: &str) -> Result<()> {
    let (node, limited) = (
        &lab.nodes[0],
        Service::node_port().annotate("max-connections", "2"),
    );
    let service = lab.create(
        limited
            .annotate("forwarding", forwarding)
            .backends(&[backend]),
    )?;
    for family in lab.families() {
        let (tcp, udp) = (
            service.on_node(node, family.tcp()),
            service.on_node(node, family.udp()),
        );
        for client in [&node.pods[0], &lab.outside] {
            for port in 3000..3010 {
                let from = SocketAddr::new(client.ip[family], port);
                raw::send(
                    client,
                    tcp.to.ip(),
                    [raw::syn(from, tcp.to)?, raw::udp(from, udp.to, b"?")?],
                )?;
                let from = SocketAddr::new(from.ip(), port + 10);
                raw::send(
                    client,
                    udp.to.ip(),
                    raw::fragments(from, udp.to, port, 800, &[0; 1000])?,
                )?;
            }
        }
        for request in [tcp, udp] {
            let _held = Held::open_all(&[(&node.pods[1], request), (&lab.outside, request)])?;
            lab.outside.fails(request, Failure::Refused)?;
        }
    }
    Ok(())
}

fn a_dropped_reset_ends_no_flow(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&[&lab.nodes[1].pods[0]]))?;
    let reset_all = || -> Result<Vec<String>> {
        let held = Held::open_all(&through_tc(lab, tcp_paths(lab, &service)))?;
        let reset = |held: Held| {
            let client = held.own_address()?;
            held.reset().map(|()| format!("{client} "))
        };
        held.into_iter().map(reset).collect()
    };
    node.nft("table inet guard { chain forward { type filter hook forward priority 0; tcp flags rst drop; }; }")?;
    let dropped = reset_all()?;
    node.sh("nft delete table inet guard")?;
    let passed = reset_all()?;
    let listed = eventually(|| {
        let listed = node.cli(&["flows"])?;
        ensure!(
            !passed.iter().any(|client| listed.contains(client)),
            "{listed}"
        );
        Ok(listed)
    })?;
    ensure_mentions(&listed, &Vec::from_iter(dropped.iter().map(String::as_str)))
}

fn the_nodes_dropped_connects_give_their_places_up(lab: &Lab) -> Result<()> {
    let (node, limited) = (
        &lab.nodes[0],
        Service::cluster_ip().annotate("max-connections", "1"),
    );
    let request = lab
        .create(limited.backends(&[&lab.nodes[1].pods[0]]))?
        .on_cluster_ip(Family::V4.tcp());
    node.nft("table inet guard { counter syns {}; chain output { type filter hook output priority 0; tcp sport 3000 counter name syns drop; }; }")?;
    thread::scope(|scope| {
        let patient = Request {
            timeout: PATIENCE,
            ..request
        };
        let waiting =
            scope.spawn(move || Held::open(node, patient.source((node.ip[Family::V4], 3000))));
        eventually(|| {
            ensure!(
                counted(node, "inet guard syns")? >= 2,
                "its SYN is not sent again"
            );
            Ok(())
        })?;
        Held::open(&node.pods[0], request)?.finish()?;
        node.sh("nft delete table inet guard")?;
        let _held = waiting.join().expect("connecting does not panic")?;
        node.pods[0].fails(request, Failure::Refused)
    })
}

/// Under `rr`, a client whose session has ended gets the other backend.
fn dropped_requests_keep_no_session_going(lab: &Lab) -> Result<()> {
    const TIMEOUT: u32 = 3;
    let node = &lab.nodes[0];
    node.nft(
        "table inet guard {
            chain forward { type filter hook forward priority 0; th sport 3000-3099 drop; }
            chain output { type filter hook output priority 0; th sport 3000-3099 reject with tcp reset; }
        }",
    )?;
    let affinity = json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": TIMEOUT}}});
    let mut paths = Vec::new();
    for client in [&node.pods[0], node] {
        let service = Service::cluster_ip()
            .annotate("scheduler", "rr")
            .spec(affinity.clone());
        let service =
            lab.create(service.backends(&[&lab.nodes[1].pods[0], &lab.nodes[1].pods[1]]))?;
        let request = service.on_cluster_ip(Family::V4.tcp());
        paths.push((client, request));
    }
    let backends = || {
        Result::<Vec<_>>::from_iter(
            paths
                .iter()
                .map(|(client, request)| Ok(client.answer(*request)?.backend)),
        )
    };

    let mut ports = 3000..3100;
    let before = backends()?;
    let mut has_moved = [false; 2];
    // A dropped request that comes after the session's end takes a turn, so this may need another round.
    while has_moved != [true; 2] {
        for port in ports.by_ref().take(2 * TIMEOUT as usize + 2) {
            for (client, request) in &paths {
                let brief = Request {
                    timeout: Duration::from_millis(50),
                    ..*request
                };
                ensure!(
                    client
                        .ask(brief.source((client.ip[Family::V4], port)))
                        .is_err()
                );
            }
            thread::sleep(Duration::from_millis(500));
        }
        for ((moved, now), before) in has_moved.iter_mut().zip(backends()?).zip(&before) {
            *moved |= now != *before;
        }
        ensure!(!ports.is_empty(), "the sessions go on: {has_moved:?}");
    }
    Ok(())
}
