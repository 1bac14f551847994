//! Tables that are full.

use std::net::SocketAddr;

use proxy_lab::address::SPARE;

use crate::support::events::await_warnings;
use crate::support::*;

matrix!(once:
    too_many_services_name_their_flag(cluster().flag("--max-services=8")),
    too_many_endpoints_name_their_flag(cluster().flag("--max-endpoints=64")),
    a_table_full_of_connections_refuses_new_ones(lab().flag("--max-flows=100")),
);
matrix!(tc_and_xdp: a_flood_evicts_no_connection(lab().flag("--max-flows=500")));

/// Writes `excess`, whose last Service cannot fit, then makes room for it.
fn overfill(lab: &Lab, flag: &str, excess: &[Service], backend: &Host) -> Result<()> {
    let node = &lab.nodes[0];
    let (last, others) = excess.split_last().context("no Services")?;
    let steady = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    traffic::without_loss(&paths(lab, &steady), || {
        excess.iter().try_for_each(|service| lab.write(service))?;
        node.await_log(&[flag])?;
        await_warnings(lab, &last.name, flag)?;
        let page = node.get(([127, 0, 0, 1], 10249), "/metrics")?.body;
        let is_raised = |line: &str| {
            line.starts_with("ebpf_proxy_map_full_total")
                && line.contains(flag)
                && !line.ends_with(" 0")
        };
        ensure!(
            page.lines().any(is_raised),
            "no metric names {flag}:\n{page}"
        );

        others
            .iter()
            .flat_map(|service| service.objects(lab.stack()))
            .try_for_each(|object| lab.remove(&object))?;
        lab.channels().try_for_each(|channel| {
            eventually(|| node.pods[0].reaches(last.on_cluster_ip(channel).impatient(), &[backend]))
        })
    })
}

fn too_many_services_name_their_flag(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    let excess: Vec<_> = (0..20)
        .map(|_| Service::cluster_ip().backends(&[backend]))
        .collect();
    overfill(lab, "--max-services", &excess, backend)
}

fn too_many_endpoints_name_their_flag(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    let filler = || Service::cluster_ip().endpoints([Endpoint::at(SPARE.host(1))]);
    let excess: Vec<_> = (0..40)
        .map(|_| filler())
        .chain([Service::cluster_ip().backends(&[backend])])
        .collect();
    overfill(lab, "--max-endpoints", &excess, backend)
}

fn a_table_full_of_connections_refuses_new_ones(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&[&lab.nodes[1].pods[0]]))?;
    let (client, request) = tcp_paths(lab, &service)[0];
    let mut held = Held::open_many(client, request, 90).context("filling the table")?;
    eventually(|| {
        held.extend(Held::open(client, request.impatient()));
        let refusals = node.metric("ebpf_proxy_drops_total{reason=\"flow_table_full\"")?;
        ensure!(refusals > 0.0, "no refusal is counted");
        Ok(())
    })?;
    ensure!(held.len() <= 100, "the table holds more than --max-flows");
    node.await_log(&["--max-flows"])?;
    for held in &mut held {
        held.connection
            .socket
            .set_read_timeout(Some(request.timeout))?;
        held.check().context("in a full table")?;
    }
    held.drain(..20).try_for_each(Held::reset)?;
    eventually(|| client.answer(request.impatient())).context("after some have closed")?;
    Ok(())
}

fn a_flood_evicts_no_connection(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    let mut held = Held::open_all(&tcp_paths(lab, &service))?;
    // The SYNs' answers are dropped, so their flows stay half open.
    lab.outside.nft("table inet mute { chain in { type filter hook input priority 0; tcp dport 10000-14999 drop; }; }")?;
    for family in lab.families() {
        let to = service.on_node(node, family.tcp()).to;
        let syns: Result<Vec<_>> = (10_000..15_000)
            .map(|port| raw::syn(SocketAddr::new(lab.outside.ip[family], port), to))
            .collect();
        raw::send(&lab.outside, to.ip(), syns?)?;
        Held::check_all(&mut held).context("after 5,000 SYNs")?;

        for channel in [family.tcp(), family.udp()] {
            eventually(|| {
                lab.outside
                    .answer(service.on_node(node, channel).impatient())
            })?;
            lab.outside.tally(service.on_node(node, channel), 1500)?;
        }
        Held::check_all(&mut held).context("after 3,000 short flows")?;
    }
    Ok(())
}
