//! Pods whose veth has none of our programs.

use crate::support::*;

matrix!(each_cni: a_pod_made_while_the_agent_is_down_is_served_as_itself, a_pod_that_draws_itself_has_the_mark_in_forward);

/// Checks that a pod reaches each kind of backend, which sees what it would see of any pod.
pub fn is_served(lab: &Lab, pod: &Host, service: &Service) -> Result<Vec<Held>> {
    let (node, backends, mut held) = (&lab.nodes[0], every_kind_of_backend(lab), Vec::new());
    for channel in lab.channels() {
        for request in [
            service.on_cluster_ip(channel),
            service.on_node(node, channel),
        ] {
            eventually(|| pod.answer(request.impatient()))?;
            pod.reaches(request, &backends)?;
            // Fragments, unless a backend would first have to learn the overlay's MTU.
            let size = match (channel.transport, lab.cni()) {
                (Transport::Tcp, _) => 100_000,
                (_, Cni::Vxlan) => 1000,
                _ => 3000,
            };
            held.extend(Held::open_many(pod, request.size(size), 8)?);
        }
        for _ in 0..20 {
            let answer = pod.answer(service.on_cluster_ip(channel))?;
            // The CNI masquerades what is for a node.
            ensure!(
                answer.client.ip() == pod.ip[channel.family] || answer.backend == backends[3].name,
                "{answer:?}"
            );
        }
    }
    Ok(held)
}

fn a_pod_made_while_the_agent_is_down_is_served_as_itself(lab: &Lab) -> Result<()> {
    let [node, _, last] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    let closed = lab.create(Service::cluster_ip().backends(&[&last.pods[0]]))?;
    let empty = lab.create(Service::node_port())?;
    node.stop_proxy(Signal::KILL)?;
    let pod = node.add_pod()?;
    node.sysctl("ipv4/conf/all/rp_filter", 1)?;
    let policy = |family: Family| {
        let ip = family.pick("ip", "ip6");
        format!(
            "{ip} saddr {} {ip} daddr {} drop",
            pod.ip[family], last.pods[0].ip[family]
        )
    };
    node.nft(format!(
        "table inet admin {{ chain pass {{ type filter hook forward priority 0; ct state invalid drop; {}; {}; }}; }}",
        policy(Family::V4),
        policy(Family::V6)
    ))?;
    let mut held = is_served(lab, &pod, &service)?;
    for channel in lab.channels() {
        pod.fails(closed.on_cluster_ip(channel), Failure::TimedOut)?;
        node.pods[0].answer(closed.on_cluster_ip(channel))?;
        pod.fails(empty.on_cluster_ip(channel), Failure::Refused)?;
    }
    let paths = Vec::from_iter(lab.channels().map(|it| (&pod, service.on_cluster_ip(it))));
    traffic::without_loss(&paths.repeat(4), || start(lab, &[]))?;
    Held::check_all(&mut held).context("with the programs attached")
}

fn a_pod_that_draws_itself_has_the_mark_in_forward(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let (pod, other) = (&node.pods[0], &lab.nodes[1].pods[0]);
    let itself = lab.create(Service::cluster_ip().backends(&[pod]))?;
    let another = lab.create(Service::cluster_ip().backends(&[other]))?;
    let has_filter_chain = || anyhow::Ok(node.sh("nft list chains")?.contains("chain forwarded"));
    // With the tag overwritten, netfilter draws as it does for a pod with no programs.
    node.nft(
        "table inet admin {
            chain class { type nat hook prerouting priority mangle
                meta priority set 1:10
            }
            chain pass { type filter hook forward priority 0; ct status dnat ct state new meta mark != 0x4000 drop; }
        }",
    )?;
    for channel in lab.channels() {
        super::soon(|| {
            let request = another.on_cluster_ip(channel).impatient();
            ensure!(pod.ask(request).is_err(), "{request} has the mark");
            ensure!(has_filter_chain()?);
            pod.answer(itself.on_cluster_ip(channel).impatient())
        })?;
    }
    node.sh("nft list table inet ebpf-proxy | nft --check --file -")?;

    node.sh("nft flush chain inet admin pass; nft delete chain inet admin pass")?;
    super::soon(|| {
        ensure!(!has_filter_chain()?, "no rule is left that needs it");
        Ok(())
    })?;
    lab.channels()
        .try_for_each(|channel| pod.reaches(itself.on_cluster_ip(channel), &[pod]))
}
