//! The agent's subcommands, its log, and its refusals to start.

use std::fs;

use crate::support::*;

matrix!(everywhere: cleanup_removes_all_that_was_attached);
matrix!(once:
    services_and_flows_are_listed_with_the_agent_down,
    trace_shows_decisions_and_drops,
    the_datapath_logs_only_when_asked,
    missing_privileges_are_named(lab().proxies(0)),
);

fn cleanup_removes_all_that_was_attached(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let backend = &there.pods[0];
    let state = || {
        node.sh(format!(
            "ip -details link; ip -brief address; ip rule; ip route show table all; tc qdisc; nft --stateless list ruleset
            bpftool cgroup show {}; sysctl net.ipv4.conf net.ipv6.conf | grep -v stable_secret",
            node.cgroup().display()
        ))
        // A bridge's timers run on.
        .map(|state| state.lines().filter(|line| !line.contains("_timer")).collect::<Vec<_>>().join("\n"))
    };
    let clean_up = || {
        node.stop_proxy(Signal::TERM)
            .and_then(|_| node.cli(&["cleanup"]))
    };
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    clean_up()?;

    let pins = fs::read_dir(&node.pin_path)?
        .flatten()
        .map(|entry| entry.file_name());
    // The kernel puts two `.debug` files in each BPF file system.
    ensure_eq!(
        pins.filter(|name| !name.to_string_lossy().ends_with(".debug"))
            .collect::<Vec<_>>(),
        [""; 0]
    );
    eventually(|| {
        for channel in lab.channels() {
            node.pods[0].fails(service.on_cluster_ip(channel), Failure::Unreachable)?;
            node.fails(service.on_cluster_ip(channel), Failure::Unreachable)?;
            lab.outside
                .fails(service.on_node(node, channel), Failure::Refused)?;
            node.pods[0].reaches(backend.direct(channel), &[backend])?;
        }
        Ok(())
    })?;
    let untouched = lab.nodes[2].sh("ip -brief link; ip rule")?.lines().count();
    ensure_eq!(
        node.sh("ip -brief link; ip rule")?.lines().count(),
        untouched
    );

    let before = state()?;
    start(lab, &["--loopback-fallback"])?;
    all_reach(&paths(lab, &service), &[backend])?;
    clean_up()?;
    node.cli(&["cleanup"]).context("with nothing to clean up")?;
    eventually(|| {
        ensure_eq!(state()?, before);
        Ok(())
    })
}

fn services_and_flows_are_listed_with_the_agent_down(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::cluster_ip().backends(&[&there.pods[0]]))?;
    node.stop_proxy(Signal::TERM)?;
    for family in lab.families() {
        let held = Held::open(&node.pods[0], service.on_cluster_ip(family.tcp()))?;
        let [frontend, backend] =
            [held.first.peer, held.first.server].map(|address| address.ip().to_string());
        for command in ["services", "flows"] {
            ensure_mentions(
                &node.cli(&[command])?,
                &[&format!("default/{}", service.name), &frontend, &backend],
            )?;
            let json: Value = serde_json::from_str(&node.cli(&[command, "--output=json"])?)?;
            ensure_mentions(&json.to_string(), &[&service.name, &frontend, &backend])?;
        }
    }
    Ok(())
}

fn trace_shows_decisions_and_drops(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let served = lab.create(Service::cluster_ip().backends(&[&there.pods[0]]))?;
    let empty = lab.create(Service::cluster_ip())?;
    let trace = node.spawn("trace", &mut node.cli_command(&["trace"]))?;
    for family in lab.families() {
        eventually(|| {
            let answer = node.pods[0].answer(served.on_cluster_ip(family.tcp()))?;
            node.pods[0].fails(empty.on_cluster_ip(family.tcp()), Failure::Refused)?;
            ensure_mentions(
                &trace.log()?,
                &[
                    &served.name,
                    &answer.server.to_string(),
                    &empty.cluster_ip[family].to_string(),
                ],
            )
        })?;
    }
    Ok(())
}

fn the_datapath_logs_only_when_asked(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::cluster_ip().backends(&[&there.pods[0]]))?;
    all_reach(
        &[(&node.pods[0], service.on_cluster_ip(Family::V4.tcp()))],
        &[&there.pods[0]],
    )?;
    lab.settle()?;
    ensure!(
        !node.with_proxy(|agent| agent.log())?.contains("new flow"),
        "flows are logged by default"
    );

    restart(lab, Signal::TERM, &["--v=5"])?;
    for family in lab.families() {
        eventually(|| {
            node.pods[0].answer(service.on_cluster_ip(family.tcp()))?;
            ensure_mentions(
                &node.with_proxy(|agent| agent.log())?,
                &[
                    "new flow",
                    &format!("to {} port 80", service.cluster_ip[family]),
                ],
            )
        })?;
    }
    Ok(())
}

fn missing_privileges_are_named(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let agent = node.proxy_command(&Proxy::agent(), &[""; 0]);
    for (dropped, named) in [
        ("-bpf,-sys_admin", "CAP_BPF"),
        ("-net_admin", "CAP_NET_ADMIN"),
    ] {
        let mut command = node.command("setpriv");
        command
            .args(["--bounding-set", dropped, "--inh-caps", dropped])
            .arg(agent.get_program())
            .args(agent.get_args());
        ensure_mentions(&complaint(node, &mut command)?, &[named])?;
    }
    Ok(())
}
