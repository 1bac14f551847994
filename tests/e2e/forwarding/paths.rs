//! Which way packets take, and who sees what.

use super::*;
use crate::support::events::await_warnings;

matrix!(everywhere: every_backend_sees_the_client_on_both_paths(two()));
matrix!(once:
    both_firewalls_see_client_and_backend(two()),
    ipsec_between_nodes_covers_the_tunnel(two()),
    a_connection_outlives_its_entry_node(Lab::builder()),
    a_change_of_mode_or_agent_cuts_nothing(two().source(Source::Api)),
    a_start_that_is_cut_short_loses_nothing(two().flag("--max-flows=20000").flag("--xdp=native")),
    the_flags_are_the_default(two().flag("--forwarding=direct").flag("--tunnel-port=7000").flag("--scheduler=sh-port")),
);

fn received(node: &Node) -> Result<u64> {
    let script = "ip -stats -json link show eth0 | jq '.[0].stats64.rx.bytes'";
    Ok(node.sh(script)?.trim().parse()?)
}

fn every_backend_sees_the_client_on_both_paths(lab: &Lab) -> Result<()> {
    const SIZE: usize = 1_000_000;
    let [entry, other, _] = &lab.nodes;
    for node in [entry, other] {
        node.sysctl("ipv4/conf/all/rp_filter", 1)?;
        node.nft("table inet strict { chain pass { type filter hook forward priority 0; ct state invalid drop; }; }")?;
    }
    for mode in MODES {
        for backend in every_kind_of_backend(lab) {
            let service = create(lab, balancer(mode, &[backend]).with_external_ip())?;
            for channel in lab.channels() {
                sees_client(lab, service.on_external_ip(channel))?;
                sees_client(lab, service.on_node(entry, channel))?;
            }
            all_reach(&paths(lab, &service), &[backend])?;
            let mut held = Held::open_all(&from_outside(lab, &service))?;
            (0..40).try_for_each(|_| Held::check_all(&mut held))?;
        }
        let service = create(lab, balancer(mode, &[&other.pods[0]]))?;
        for family in lab.families() {
            let before = received(entry)?;
            sees_client(lab, service.on_balancer(family.tcp()).size(SIZE))?;
            let passes = (received(entry)? - before) as f64 / SIZE as f64;
            ensure_eq!(
                passes.round(),
                if mode == "direct" { 1.0 } else { 2.0 },
                "under {mode}"
            );
        }
        let mut held = Held::open_all(&from_outside(lab, &service))?;
        for node in [entry, other] {
            let fast = || node.metric("ebpf_proxy_fast_path_packets_total");
            for held in &mut held {
                eventually(|| {
                    let before = fast()?;
                    (0..20).try_for_each(|_| held.check())?;
                    ensure!(fast()? >= before + 20.0, "{mode} is slow on {}", node.host);
                    Ok(())
                })?;
            }
        }
    }
    ensure_eq!(other.metric(REFUSED)?, 0.0);
    Ok(())
}

fn both_firewalls_see_client_and_backend(lab: &Lab) -> Result<()> {
    let (backend, banned) = (&lab.nodes[1].pods[0], many_clients(lab, 2)?);
    for (node, client) in lab.nodes.iter().zip(&banned) {
        let [[client, client6], [pod, pod6]] =
            [*client, backend.ip].map(|ip| [ip[Family::V4], ip[Family::V6]]);
        node.nft(format!(
            "table inet guard {{ chain pass {{ type filter hook forward priority 0
                ip saddr {client} ip daddr {pod} drop; ip6 saddr {client6} ip6 daddr {pod6} drop; }}; }}"
        ))?;
        node.sh("iptables -A INPUT -i eth0 -p udp -m conntrack --ctstate NEW -j DROP")?;
    }
    lab.nodes[0].sh("iptables -A FORWARD -i pod+ -j ACCEPT; iptables -P FORWARD DROP")?;
    for node in &lab.nodes[..2] {
        // It puts its accepts into the tables that are in use.
        node.stop_proxy(Signal::TERM)?;
        node.start_proxy(&[])?;
        node.await_proxy()?;
    }
    for mode in MODES {
        let service = lab.create(balancer(mode, &[backend]))?;
        for channel in lab.channels() {
            let request = service.on_balancer(channel);
            eventually(|| sees_client(lab, request).map(drop))?;
            for client in &banned {
                let request = request.source((client[channel.family], 0)).impatient();
                lab.outside.fails(request, Failure::TimedOut)?;
            }
        }
    }
    Ok(())
}

fn ipsec_between_nodes_covers_the_tunnel(lab: &Lab) -> Result<()> {
    let [entry, other, _] = &lab.nodes;
    let service = create(lab, balancer("direct", &[&other.pods[0]]))?;
    let paths: Vec<_> = (lab.families())
        .map(|family| (&lab.outside, service.on_balancer(family.udp()).impatient()))
        .collect();
    let mut held = Held::open_all(&paths)?;
    (0..40).try_for_each(|_| Held::check_all(&mut held))?;
    // With no key, what the policy covers is dropped.
    let policy = |node: &Node, verb: &str, direction: &str| {
        node.sh_per_family(|family| {
            let (from, to) = (entry.ip[family], other.ip[family]);
            let template = if verb == "add" {
                "tmpl proto esp mode transport"
            } else {
                ""
            };
            format!("ip xfrm policy {verb} src {from} dst {to} dir {direction} {template}")
        })
    };
    for (node, direction) in [(entry, "out"), (other, "in")] {
        policy(node, "add", direction)?;
        for held in &mut held {
            eventually(|| {
                held.check()
                    .err()
                    .map(drop)
                    .context("it still passes in the clear")
            })?;
        }
        policy(node, "delete", direction)?;
        eventually(|| {
            paths
                .iter()
                .try_for_each(|&(_, request)| sees_client(lab, request).map(drop))
        })?;
        held = Held::open_all(&paths)?;
    }
    Ok(())
}

fn a_connection_outlives_its_entry_node(lab: &Lab) -> Result<()> {
    let [first, hosts, third] = &lab.nodes;
    let backends = [&hosts.pods[0], &hosts.pods[1], &third.pods[0]];
    let service = create(
        lab,
        balancer("direct", &backends).annotate("scheduler", "mh-port"),
    )?;
    let enter_by = |node: &Node| {
        lab.outside.sh_per_family(|family| {
            format!(
                "ip route replace {} via {}",
                service.balancer_ip[family], node.ip[family]
            )
        })
    };
    // Every node must have heard from those with backends.
    for node in [third, hosts, first] {
        enter_by(node)?;
        for family in lab.families() {
            eventually(|| {
                (0..30)
                    .try_for_each(|_| sees_client(lab, service.on_balancer(family.tcp())).map(drop))
            })?;
        }
    }
    let mut held = Held::open_all(&from_outside(lab, &service).repeat(12))?;
    let used =
        std::collections::BTreeSet::from_iter(held.iter().map(|held| held.first.backend.clone()));
    ensure_eq!(used.len(), 3, "one client's ports are spread");
    enter_by(third)?;
    held.extend(Held::open_all(&from_outside(lab, &service).repeat(6))?);
    first.sh("ip link set eth0 down")?;
    for node in [third, hosts, third] {
        enter_by(node)?;
        (0..20)
            .try_for_each(|_| Held::check_all(&mut held))
            .with_context(|| format!("by {}", node.host))?;
    }
    ensure_eq!(flow_of(third, &held[0])?["state"], "established");
    Ok(())
}

fn a_change_of_mode_or_agent_cuts_nothing(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    let mut service = lab.create(balancer("nat", &[backend]))?;
    let paths = from_outside(lab, &service);
    lab.nodes[0].sh("! ip link show ebpf-proxy-gpe")?;
    let mut change_to = |mode| {
        lab.update(&mut service, |service| service.annotate("forwarding", mode))?;
        for &(_, request) in &paths {
            eventually(|| match mode {
                "dsr" => sees_a_node(lab, request),
                _ => sees_client(lab, request.impatient()).map(drop),
            })?;
        }
        Held::open_all(&paths)
    };
    // While the other node sets its tunnel up, a new flow waits, which loses a datagram but no connection.
    let mut connections = paths.clone();
    connections.retain(|(_, request)| request.transport == Transport::Tcp);
    let mut held = Held::open_all(&paths)?;
    traffic::without_loss(&connections, || {
        change_to("tunnel").map(|new| held.extend(new))
    })?;
    traffic::without_loss(&paths, || {
        for mode in ["direct", "tunnel", "dsr"] {
            held.extend(change_to(mode)?);
            if mode == "direct" {
                for node in &lab.nodes[..2] {
                    node.stop_proxy(Signal::KILL)?;
                    sees_client(lab, paths[0].1)?;
                    node.start_proxy(&["--max-flows=5000"])?;
                    node.await_proxy()?;
                }
            }
            Held::check_all(&mut held).context(mode)?;
        }
        Ok(())
    })?;
    await_warnings(
        lab,
        &service.name,
        "forwarding \"dsr\": use one of nat, tunnel, direct",
    )
    .map(drop)
}

/// Every start passes through this state: the new programs are attached, and call the old `tc_dispatch`.
fn a_start_that_is_cut_short_loses_nothing(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    let mut tunnelled = Vec::new();
    for mode in MODES {
        let service = create(lab, balancer(mode, &[backend]))?;
        tunnelled.extend(from_outside(lab, &service));
    }
    let plain = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    let paths = [&tunnelled[..], &paths(lab, &plain)].concat();
    traffic::without_loss(&paths, || {
        for node in &lab.nodes[..2] {
            node.stop_proxy(Signal::KILL)?;
            let pipeline = node.pin_path.join("pipeline");
            node.sh(format!("bpftool map freeze pinned {}", pipeline.display()))?;
        }
        for size in ["--max-flows=20000", "--max-flows=40000"] {
            for node in &lab.nodes[..2] {
                let start = &mut node.proxy_command(&Proxy::agent(), &[size, "--xdp=native"]);
                ensure_mentions(&complaint(node, start)?, &["cannot install tc_dispatch"])?;
                all_answer(&paths.repeat(5)).context(size)?;
                for &(_, request) in &tunnelled {
                    sees_client(lab, request).context(size)?;
                }
            }
        }
        Ok(())
    })
}

fn the_flags_are_the_default(lab: &Lab) -> Result<()> {
    let [entry, other, _] = &lab.nodes;
    let backends = [&other.pods[0], &other.pods[1]];
    let service = create(lab, Service::load_balancer().backends(&backends))?;
    let request = service.on_balancer(Family::V4.tcp());
    lab.outside.reaches(request, &backends)?;
    let opted_out = lab.create(balancer("nat", &backends).annotate("scheduler", "sh"))?;
    sees_a_node(lab, opted_out.on_balancer(Family::V4.tcp()))?;
    ensure_eq!(
        lab.outside
            .tally(opted_out.on_balancer(Family::V4.tcp()), 20)?
            .len(),
        1
    );

    let trace = entry.spawn("trace", &mut entry.cli_command(&["trace", &service.name]))?;
    eventually(|| {
        lab.outside.answer(request)?;
        ensure_mentions(&trace.log()?, &["opened", "by direct"])
    })?;
    let (to, from) = (
        request.to.to_string(),
        format!("--from={}", lab.outside.ip[Family::V4]),
    );
    let story: Value =
        serde_json::from_str(&entry.cli(&["explain", &to, &from, "--output=json"])?)?;
    let told = ["forwarding", "scheduler", "sourceNat", "outcome"].map(|key| story[0][key].clone());
    ensure_eq!(
        told,
        [
            json!("direct"),
            json!("sh-port"),
            json!(false),
            json!("served")
        ]
    );

    let held = Held::open(&lab.outside, request)?;
    for (node, peer) in [(entry, other), (other, entry)] {
        let flow = flow_of(node, &held)?;
        let peer = peer.ip[Family::V4].to_string();
        ensure_eq!(
            [&flow["forwarding"], &flow["tunnelPeer"], &flow["seenAs"]],
            [&json!("direct"), &json!(peer), &Value::Null]
        );
        ensure_mentions(&node.sh("ss -Huln")?, &[":7000"])?;
    }
    // The entry node has seen no reply, and is told of the end.
    ensure_eq!(flow_of(entry, &held)?["state"], "established");
    held.connection.socket.shutdown(std::net::Shutdown::Write)?;
    eventually(|| {
        ensure_eq!(flow_of(entry, &held)?["state"], "closed");
        Ok(())
    })
}
