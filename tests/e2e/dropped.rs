//! Requests that the node drops after we have met them.

use std::net::SocketAddr;

use crate::support::*;

matrix!(each_cni: dropped_requests_take_no_backends_connections);
matrix!(once: a_dropped_reset_ends_no_flow);

fn dropped_requests_take_no_backends_connections(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    node.nft(
        "table inet guard {
            chain forward { type filter hook forward priority 0; th sport 3000-3009 drop; }
            chain input { type filter hook input priority 0; th sport 3000-3009 drop; }
        }",
    )?;
    [&lab.nodes[1].pods[0], node]
        .into_iter()
        .try_for_each(|backend| still_has_room(lab, backend))
}

fn still_has_room(lab: &Lab, backend: &Host) -> Result<()> {
    let (node, limited) = (
        &lab.nodes[0],
        Service::node_port().annotate("max-connections", "2"),
    );
    let service = lab.create(limited.backends(&[backend]))?;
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
