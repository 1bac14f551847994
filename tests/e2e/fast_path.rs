//! Which hook handles which packets, and what must hold while they skip the stack.

use std::time::Duration;

use crate::support::tc::{ACCEPT, always, attach};
use crate::support::*;

matrix!(everywhere: established_flows_skip_the_stack, conntrack_follows_a_transfer_to_its_end);
matrix!(tc_and_xdp:
    a_new_rule_route_or_neighbour_reaches_an_open_flow,
    others_programs_and_helpers_see_every_packet,
);
matrix!(once:
    generic_xdp_forwards_too(lab().flag("--xdp=generic")),
    shaping_applies,
    flows_survive_turning_it_on_and_off,
);

const EXCHANGES: u32 = 50;

/// Of [`EXCHANGES`] requests and answers, whether nearly all took the fast path, and took it in XDP.
fn takes(lab: &Lab, held: &mut Held) -> Result<[bool; 2]> {
    let node = &lab.nodes[0];
    let series = [
        "ebpf_proxy_fast_path_packets_total",
        "ebpf_proxy_packets_total{hook=\"xdp\"",
    ];
    let read = || anyhow::Ok([node.metric(series[0])?, node.metric(series[1])?]);
    let before = read()?;
    (0..EXCHANGES).try_for_each(|_| held.check())?;
    let after = read()?;
    Ok([0, 1].map(|which| after[which] - before[which] > 1.8 * f64::from(EXCHANGES)))
}

/// Opens a flow, and uses it until it is on the fast path.
fn fast(lab: &Lab, client: &Host, request: Request) -> Result<Held> {
    let mut held = Held::open(client, request)?;
    eventually(|| {
        ensure!(
            takes(lab, &mut held)?[0],
            "{client} to {request} takes the stack"
        );
        Ok(())
    })?;
    Ok(held)
}

/// From a pod and from outside, in each family and protocol.
fn forwarded_paths<'a>(lab: &'a Lab, service: &Service) -> Vec<Path<'a>> {
    let node = &lab.nodes[0];
    let both = |channel| {
        [
            (&node.pods[0], service.on_cluster_ip(channel)),
            (&lab.outside, service.on_node(node, channel)),
        ]
    };
    lab.channels().flat_map(both).collect()
}

fn flow_of(lab: &Lab, held: &Held) -> Result<Value> {
    let port = held
        .connection
        .socket
        .local_addr()?
        .as_socket()
        .context("no address")?
        .port();
    let flows: Vec<Value> = serde_json::from_str(&lab.nodes[0].cli(&[
        "flows",
        &format!("--port={port}"),
        "--output=json",
    ])?)?;
    let is_it = |flow: &Value| flow["frontend"] == held.first.peer.to_string();
    flows
        .into_iter()
        .find(is_it)
        .context("there is no such flow")
}

/// Long enough for several probes.
fn ensure_slow(lab: &Lab, client: &Host, request: Request, why: &str) -> Result<()> {
    let mut held = Held::open(client, request)?;
    for _ in 0..3 {
        std::thread::sleep(Duration::from_millis(70));
        held.check()?;
    }
    let flow = flow_of(lab, &held)?;
    ensure_eq!(flow["fastPath"], false, "for {client} to {request}");
    ensure_mentions(&flow["slowBecause"].to_string(), &[why])
}

fn established_flows_skip_the_stack(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    let has_xdp = here.sh("ip link show eth0")?.contains("xdp");
    for backend in [&here.pods[1], &there.pods[0], there] {
        let service = lab.create(Service::node_port().backends(&[backend]))?;
        // Only the stack can put a packet into the overlay.
        let is_on_uplink = backend.name == there.name
            || (backend.name != here.pods[1].name && lab.cni() != Cni::Vxlan);
        for (client, request) in forwarded_paths(lab, &service) {
            let mut held = Held::open(client, request)?;
            let in_xdp = has_xdp && is_on_uplink && client.name == lab.outside.name;
            eventually(|| {
                ensure_eq!(
                    takes(lab, &mut held)?,
                    [true, in_xdp],
                    "for {client} to {request} and {backend}"
                );
                ensure_eq!(flow_of(lab, &held)?["fastPath"], true);
                Ok(())
            })?;
        }
    }
    Ok(())
}

fn generic_xdp_forwards_too(lab: &Lab) -> Result<()> {
    established_flows_skip_the_stack(lab)
}

fn conntrack_follows_a_transfer_to_its_end(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    here.sysctl("netfilter/nf_conntrack_tcp_loose", 0)?;
    here.nft("table inet strict { chain pass { type filter hook forward priority 0; ct state invalid drop; }; }")?;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    let established = || {
        here.sh(format!("for family in 4 6; do conntrack -L -f ipv$family -p tcp --dport {SERVER_PORT} --state ESTABLISHED; done"))
    };
    for (client, request) in forwarded_paths(lab, &service) {
        if request.transport == Transport::Tcp {
            let mut held = fast(lab, client, request)?;
            held.connection.request.size = 5_000_000;
            held.check()?;
            // It may have missed the last acknowledgement, and must keep the idle connection all the same.
            let entry = established()?;
            let seconds: u32 = entry
                .split_whitespace()
                .nth(2)
                .context("no entry")?
                .parse()?;
            ensure!(seconds > 3600, "{entry}");
            held.finish()?;
            eventually(|| {
                ensure_eq!(established()?, "");
                Ok(())
            })?;
        }
    }
    Ok(())
}

fn a_new_rule_route_or_neighbour_reaches_an_open_flow(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    let backend = &there.pods[0];
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    let mut paths = forwarded_paths(lab, &service);
    paths.retain(|(_, request)| request.transport == Transport::Udp);
    let [v4, v6] = [Family::V4, Family::V6].map(|family| backend.ip[family]);
    let block = |what| {
        format!(
            "nft 'table inet block {{ chain pass {{ type filter hook forward priority 0; udp {what} {SERVER_PORT} drop; }}; }}'"
        )
    };
    let mac = |last| {
        format!(
            "ip neighbour replace {} lladdr 02:00:00:00:99:0{last} dev eth0; ip neighbour replace {} lladdr 02:00:00:00:99:0{last} dev eth0",
            there.ip[Family::V4],
            there.ip[Family::V6]
        )
    };
    let mut held = paths
        .iter()
        .map(|&(client, request)| fast(lab, client, request))
        .collect::<Result<Vec<_>>>()?;
    here.sh("conntrack --flush; conntrack --flush -f ipv6")?;
    for held in &mut held {
        held.connection
            .socket
            .set_read_timeout(Some(Duration::from_millis(300)))?;
        eventually(|| {
            held.first = held.ask()?;
            let (flow, client) = (flow_of(lab, held)?, held.first.client);
            let entries = here.sh(format!(
                "conntrack -L -f {} -p udp --reply-port-dst {}",
                Family::of(client.ip()).pick("ipv4", "ipv6"),
                client.port()
            ))?;
            ensure!(
                !entries.is_empty() && takes(lab, held)?[0],
                "{flow} has not learnt from conntrack's new entry"
            );
            Ok(())
        })?;
    }
    for (change, undo) in [
        (block("dport"), "nft delete table inet block".into()),
        (block("sport"), "nft delete table inet block".into()),
        (
            format!("ip route add blackhole {v4}; ip route add blackhole {v6}"),
            format!("ip route delete {v4}; ip route delete {v6}"),
        ),
        (
            mac(1),
            "ip neighbour flush dev eth0 nud permanent".to_owned(),
        ),
    ] {
        let held = paths
            .iter()
            .map(|&(client, request)| fast(lab, client, request));
        let mut held = held.collect::<Result<Vec<_>>>()?;
        here.sh(&change)?;
        for held in &mut held {
            held.connection
                .socket
                .set_read_timeout(Some(Duration::from_millis(300)))?;
            eventually(|| held.check().err().map(drop).context(change.clone()))?;
        }
        here.sh(undo)?;
        held.iter_mut()
            .try_for_each(|held| eventually(|| held.check()))?;
    }
    Ok(())
}

fn others_programs_and_helpers_see_every_packet(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    let paths = forwarded_paths(lab, &service);
    here.nft(format!(
        r#"table inet helpers {{
            ct helper stream {{ type "ftp" protocol tcp; }}
            ct helper datagrams {{ type "tftp" protocol udp; }}
            chain in {{ type filter hook prerouting priority 0; tcp dport {SERVER_PORT} ct helper set "stream"; udp dport {SERVER_PORT} ct helper set "datagrams"; }}
        }}"#
    ))?;
    paths
        .iter()
        .try_for_each(|&(client, request)| ensure_slow(lab, client, request, "helper"))?;
    here.sh("nft delete table inet helpers")?;

    attach(lab, "eth0 ingress", "watcher", &always(ACCEPT))?;
    let (client, request) = paths[0];
    let from = format!("--from={}", client.ip[Family::of(request.to.ip())]);
    eventually(|| {
        ensure_mentions(
            &here.cli(&["explain", &request.to.to_string(), &from])?,
            &["no: others use TC"],
        )
    })?;
    paths
        .iter()
        .try_for_each(|&(client, request)| ensure_slow(lab, client, request, "others use TC"))
}

fn shaping_applies(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    here.sh("tc qdisc add dev pod0 root tbf rate 1gbit burst 1mb latency 1s")?;
    let queued = || {
        let listing: Value =
            serde_json::from_str(&here.sh("tc -json -stats qdisc show dev pod0 root")?)?;
        listing[0]["packets"].as_u64().context("no count")
    };
    let service = lab.create(Service::cluster_ip().backends(&[&there.pods[0]]))?;
    for channel in lab.channels() {
        let mut held = fast(lab, &here.pods[0], service.on_cluster_ip(channel))?;
        let before = queued()?;
        takes(lab, &mut held)?;
        ensure!(
            queued()? - before >= EXCHANGES.into(),
            "replies on {channel:?} skip the qdisc"
        );
    }
    Ok(())
}

fn flows_survive_turning_it_on_and_off(lab: &Lab) -> Result<()> {
    let service = lab.create(Service::node_port().backends(&[&lab.nodes[1].pods[0]]))?;
    let (paths, mut held) = (forwarded_paths(lab, &service), Vec::new());
    for flag in ["--xdp=native", "--xdp=generic", "--fast-path=off"] {
        for &(client, request) in &paths {
            held.push(fast(lab, client, request)?);
        }
        restart(lab, Signal::TERM, &[flag])?;
        Held::check_all(&mut held).context(flag)?;
    }
    paths
        .iter()
        .try_for_each(|&(client, request)| ensure_slow(lab, client, request, "it is off"))
}
