//! Long and short flows under churn, growth, kills and upgrades, for `cargo xtask test --soak=MINUTES`.

use std::env;
use std::time::{Duration, Instant};

use crate::growth::{await_capacity, burst};
use crate::released::released;
use crate::support::*;

#[test]
#[ignore = "it runs for as long as `cargo xtask test --soak` says"]
fn nothing_is_lost_and_nothing_is_left() -> Result<()> {
    let minutes: u64 = env::var("LAB_SOAK_MINUTES")?.parse()?;
    let builder = lab()
        .proxy(released(1))
        .flag("--scheduler=lc")
        .flag("--socket-lb=off");
    let builder = builder
        .flag("--conntrack-udp-timeout=20s")
        .flag("--conntrack-udp-timeout-stream=20s");
    builder.run(|lab| soak(lab, Duration::from_secs(60 * minutes)))
}

fn soak(lab: &Lab, duration: Duration) -> Result<()> {
    let (node, backends) = (&lab.nodes[0], every_kind_of_backend(lab));
    let steady = lab.create(Service::node_port().backends(&backends))?;
    let mut churned = lab.create(Service::node_port().backends(&backends[..2]))?;
    let mut idle = Held::open_all(&tcp_paths(lab, &steady).repeat(10))?;
    let busy = [paths(lab, &steady), tcp_paths(lab, &churned)].concat();
    let (end, mut rng) = (Instant::now() + duration, fastrand::Rng::with_seed(1));
    let mut releases = [released(2)].into_iter();
    while Instant::now() < end {
        let next = releases.next().unwrap_or_else(Proxy::agent);
        traffic::without_loss(&busy, || {
            burst(lab)?;
            // The burst has set off a growth, unless the table is large already.
            std::thread::sleep(Duration::from_millis(rng.u64(..3000)));
            node.stop_proxy(Signal::KILL)?;
            node.start_as(&next, &[])?;
            node.await_proxy()?;
            let kept = rng.choose_multiple(backends, 2);
            lab.update(&mut churned, |service| service.backends(&kept))?;
            replace_a_pod(lab, &lab.nodes[rng.usize(..2)])
        })
        .with_context(|| format!("in the round that starts {next:?}"))?;
        Held::check_all(&mut idle)?;
        idle.drain(..10).try_for_each(Held::finish)?;
        idle.extend(Held::open_all(&tcp_paths(lab, &steady))?);
    }
    ensure!(
        releases.next().is_none(),
        "too short for an upgrade from each release"
    );
    // A burst may fill the Bloom filters, but there is room for every flow.
    let fallbacks = node.metric("ebpf_proxy_flow_fallbacks_total")?;
    let clashes = node.metric("ebpf_proxy_flow_fallbacks_total{reason=\"possible_clash\"");
    println!("netfilter took {fallbacks} flows, {clashes:?} of them for a possible clash");
    ensure_eq!(fallbacks, clashes.unwrap_or(0.0));
    idle.into_iter().try_for_each(Held::finish)?;
    await_capacity(node, 65_536)?;
    eventually(|| nothing_is_left(node))
}

/// A new pod serves and is served, and goes.
fn replace_a_pod(lab: &Lab, node: &Node) -> Result<()> {
    let pod = node.add_pod()?;
    let service = lab.create(Service::cluster_ip().backends(&[&pod]))?;
    for family in lab.families() {
        eventually(|| lab.nodes[0].pods[0].answer(pod.direct(family.udp()).impatient()))?;
        let request = service.on_cluster_ip(family.tcp());
        Held::open(&lab.nodes[0].pods[0], request)?.finish()?;
    }
    lab.delete(&service)
}

fn nothing_is_left(node: &Node) -> Result<()> {
    std::thread::sleep(Duration::from_secs(2));
    let left = node.sh(format!(
        "cd {}
        for map in flows_v4 flows_v6 legs_v4 legs_v6; do bpftool map dump pinned $map | jq -c '.[:3][]'; done
        for map in connections_v4 connections_v6; do bpftool map dump pinned $map | jq -c '.[] | select(.value != 0)'; done",
        node.pin_path.display()
    ))?;
    ensure_eq!(left, "");
    ensure_eq!(node.metric("ebpf_proxy_flows")?, 0.0);
    Ok(())
}
