//! Datagrams larger than the path.

use std::io::Read;
use std::net::SocketAddr;

use crate::support::*;

matrix!(everywhere: large_datagrams_get_through, fragments_may_come_in_any_order);

matrix!(once: many_small_fragments_and_large_ones_wait_for_their_first, behind_a_policy_engine_too);

fn large_datagrams_get_through(lab: &Lab) -> Result<()> {
    for backend in every_kind_of_backend(lab) {
        let service = lab.create(Service::node_port().backends(&[backend]))?;
        for (client, request) in udp_paths(lab, &service) {
            // A limit that docs/differences.md states: these may fail, but never in silence.
            let node = &lab.nodes[0];
            if client.name == node.name
                && request.to.ip() == node.ip[Family::V6]
                && backend.name != node.name
            {
                let outcome = client.ask(request.size(9000));
                ensure!(
                    matches!(outcome, Ok(_) | Err(Failure::TooBig)),
                    "served by {backend}: {outcome:?}"
                );
                continue;
            }
            // The first may only teach the sender the path's MTU.
            eventually(|| client.answer(request.size(9000).impatient()))
                .with_context(|| format!("served by {backend}"))?;
            Held::open(client, request.size(9000))?
                .check()
                .with_context(|| format!("served by {backend}"))?;
        }
    }
    Ok(())
}

fn fragments_may_come_in_any_order(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let payload: Vec<u8> = (0..3000).map(|index| (index % 241) as u8).collect();
    let mut id = 0;
    for backend in every_kind_of_backend(lab) {
        let service = lab.create(Service::node_port().backends(&[backend]))?;
        for family in lab.families() {
            let channel = family.udp();
            for (client, request) in [
                (&node.pods[0], service.on_cluster_ip(channel)),
                (&lab.outside, service.on_node(node, channel)),
            ] {
                // So that the answers fit the path.
                eventually(|| client.answer(request.size(payload.len()).impatient()))?;
                for order in [[0, 2, 1], [2, 1, 0], [1, 0, 2]] {
                    let mut socket = client.connect(request)?.socket;
                    let from: SocketAddr =
                        socket.local_addr()?.as_socket().context("no address")?;
                    id += 1;
                    let fragments = raw::fragments(from, request.to, id, 1200, &payload)?;
                    raw::send(
                        client,
                        request.to.ip(),
                        order.map(|index| fragments[index].clone()),
                    )?;

                    let mut answer = vec![0; 4000];
                    let case = || {
                        format!("{client} to {request} in the order {order:?}, served by {backend}")
                    };
                    let length = socket.read(&mut answer).with_context(case)?;
                    ensure!(
                        answer[..length].ends_with(&payload),
                        "{}: other bytes came back",
                        case()
                    );
                }
            }
        }
    }
    Ok(())
}

fn behind_a_policy_engine_too(lab: &Lab) -> Result<()> {
    crate::guest::policy_engines::add_engine(lab)?;
    fragments_may_come_in_any_order(lab)
}

fn many_small_fragments_and_large_ones_wait_for_their_first(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let (client, backend) = (&node.pods[0], &node.pods[1]);
    node.sh("for device in pod0 pod1; do ip link set $device mtu 50000; done")?;
    for pod in [client, backend] {
        pod.sh("ip link set eth0 mtu 50000")?;
    }
    // Or IPv4 would give up on a datagram after 64 fragments of others.
    node.sysctl("ipv4/ipfrag_max_dist", 0)?;
    let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
    let mut ids = 1..;
    for family in lab.families() {
        let request = service.on_cluster_ip(family.udp());
        client.answer(request)?;
        for (datagrams, len, size) in [
            (8, 12_000, 128),
            (1, 40_000, 15_000),
            (1, 49_000, 24_000),
            (1, 49_000, 24_512),
        ] {
            let payload = Vec::from_iter((0..len).map(|index| (index % 241) as u8));
            let mut waiting = Vec::new();
            for id in ids.by_ref().take(datagrams) {
                let socket = client.connect(request)?.socket;
                let from = socket.local_addr()?.as_socket().context("no address")?;
                let mut fragments = raw::fragments(from, request.to, id, size, &payload)?;
                raw::send(client, request.to.ip(), fragments.split_off(1))?;
                waiting.push((socket, fragments));
            }
            for (mut socket, first) in waiting {
                raw::send(client, request.to.ip(), first)?;
                let mut answer = vec![0; 2 * len];
                let length = socket
                    .read(&mut answer)
                    .with_context(|| format!("{request} in pieces of {size}"))?;
                ensure!(
                    answer[..length].ends_with(&payload),
                    "other bytes came back"
                );
            }
        }
    }
    // The originals, which had the Service's address, wait for nothing.
    ensure_mentions(
        &node.sh("cat /proc/net/sockstat /proc/net/sockstat6")?,
        &["FRAG: inuse 0 ", "FRAG6: inuse 0 "],
    )
}
