//! Rules in iptables' `nat` for a frontend's address. Those above kube-proxy's jump win, and those below it lose.

use super::{iptables, soon};
use crate::support::*;

matrix!(each_cni: one_that_is_inserted_wins_and_an_appended_one_loses);
matrix!(once:
    an_inserted_accept_keeps_a_client_from_the_service,
    one_that_is_older_than_the_proxy_loses(lab().proxies(0)),
    one_that_is_inserted_wins_over_a_refusal,
    in_iptables_legacy_too(lab().proxies(0)),
    others_connection_marks_stay,
    another_table_wins_if_it_is_younger_than_the_proxy(lab().proxies(0)),
    so_does_the_other_back_ends(lab().proxies(0)),
    one_above_kube_proxys_jump_stays_above_ours(cluster().proxies(0)),
);

/// Adds or deletes a rule for a Service's own port and its NodePort, in both chains and for both protocols.
fn change(
    lab: &Lab,
    backend: &str,
    how: &str,
    service: &Service,
    rule: impl Fn(Family) -> String,
) -> Result<()> {
    lab.nodes[0].sh_per_family(|family| {
        format!(
            "for chain in PREROUTING OUTPUT; do for l4 in tcp udp; do
                {}tables-{backend} -w -t nat {how} $chain -d {},{} -p $l4 -m multiport --dports {SERVICE_PORT},{} {}
            done; done",
            family.pick("ip", "ip6"),
            service.on_cluster_ip(family.tcp()).to.ip(),
            lab.nodes[0].ip[family],
            service.node_port,
            rule(family)
        )
    })
}

/// What diverts traffic to a pod of the first node, from which replies come back through it.
fn to(pod: &Host) -> impl Fn(Family) -> String {
    |family| format!("-j DNAT --to-destination {}", pod.direct(family.tcp()).to)
}

fn soon_reach(paths: &[Path], backend: &Host) -> Result<()> {
    paths.iter().try_for_each(|(client, request)| {
        soon(|| {
            ensure_eq!(
                client.answer(request.impatient())?.backend,
                backend.name,
                "for {client} to {request}"
            );
            Ok(())
        })
    })
}

fn inserted_and_appended(lab: &Lab, backend: &str) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let (own, diverted, appended) = (&there.pods[0], &node.pods[1], &there.pods[1]);
    let service = lab.create(Service::node_port().backends(&[own]))?;
    let paths = paths(lab, &service);
    let mut held = Held::open_all(&tcp_paths(lab, &service))?;
    change(lab, backend, "-A", &service, to(appended))?;
    change(lab, backend, "-I", &service, to(diverted))?;
    soon_reach(&paths, diverted)?;

    // Those whom it does not match are served, still ahead of the appended rule.
    let from_outside = |family| format!("-s {} {}", lab.outside.ip[family], to(diverted)(family));
    change(lab, backend, "-I", &service, from_outside)?;
    change(lab, backend, "-D", &service, to(diverted))?;
    let (outside, inside): (Vec<Path>, _) = paths
        .iter()
        .partition(|(client, _)| client.name == lab.outside.name);
    soon_reach(&outside, diverted)?;
    soon_reach(&inside, own)?;
    let marked =
        node.sh("for family in 4 6; do conntrack -L -f ipv$family; done | grep -v mark=0 || true")?;
    ensure_eq!(marked, "");
    node.sh("for tool in iptables ip6tables; do $tool-nft-save; done; nft list ruleset")?;

    change(lab, backend, "-D", &service, from_outside)?;
    soon_reach(&paths, own)?;
    Held::check_all(&mut held)
}

fn one_that_is_inserted_wins_and_an_appended_one_loses(lab: &Lab) -> Result<()> {
    inserted_and_appended(lab, "nft")
}

/// The kube-proxy of a lab is in iptables-nft, and so is no reference for this.
fn in_iptables_legacy_too(lab: &Lab) -> Result<()> {
    // As the kubelet leaves such a node.
    iptables(
        &lab.nodes[0],
        "legacy",
        "$iptables -w -t mangle -N KUBE-IPTABLES-HINT",
    )?;
    start(lab, &[])?;
    inserted_and_appended(lab, "legacy")
}

fn an_inserted_accept_keeps_a_client_from_the_service(lab: &Lab) -> Result<()> {
    let (node, itself) = (&lab.nodes[0], &lab.nodes[0].pods[0]);
    let service = lab.create(Service::node_port().backends(&[itself]))?;
    // A table of the other back end must not open the way again.
    iptables(node, "legacy", "$iptables -w -t nat -S")?;
    for client in [&lab.outside, node] {
        change(lab, "nft", "-I", &service, |family| {
            format!("-s {} -j ACCEPT", client.ip[family])
        })?;
    }
    for channel in lab.channels() {
        let request = service.on_node(node, channel);
        for client in [&lab.outside, node] {
            soon(|| client.fails(request.impatient(), Failure::Refused))?;
        }
        itself.reaches(request, &[itself])?;
    }
    Ok(())
}

fn one_that_is_older_than_the_proxy_loses(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = Service::node_port().backends(&[&there.pods[0]]);
    change(lab, "nft", "-I", &service, to(&node.pods[1]))?;
    start(lab, &[])?;
    all_reach(&paths(lab, &lab.create(service)?), &[&there.pods[0]])
}

/// The kernel runs the youngest chain of a priority first.
fn another_table_wins_if_it_is_younger_than_the_proxy(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = Service::node_port().backends(&[&there.pods[0]]);
    let divert = || {
        let rules = String::from_iter(lab.families().map(|family| {
            format!(
                "{0} daddr {{ {1}, {2} }} meta l4proto {{ tcp, udp }} th dport {{ {SERVICE_PORT}, {3} }} dnat {0} to {4}; ",
                family.pick("ip", "ip6"),
                service.on_cluster_ip(family.tcp()).to.ip(),
                node.ip[family],
                service.node_port,
                node.pods[1].direct(family.tcp()).to
            )
        }));
        let chain =
            |hook| format!("chain {hook} {{ type nat hook {hook} priority -100; {rules} }}; ");
        node.nft(format!(
            "table inet theirs {{ {} }}",
            ["prerouting", "output"].map(chain).concat()
        ))
    };
    divert()?;
    start(lab, &[])?;
    let paths = paths(lab, &lab.create(service.clone())?);
    all_reach(&paths, &[&there.pods[0]])?;
    node.sh("nft delete table inet theirs")?;
    divert()?;
    soon_reach(&paths, &node.pods[1])?;
    restart(lab, Signal::TERM, &[])?;
    soon_reach(&paths, &node.pods[1])?;
    node.sh("nft delete table inet theirs")?;
    soon_reach(&paths, &there.pods[0])
}

fn so_does_the_other_back_ends(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    iptables(node, "nft", "$iptables -t mangle -N KUBE-IPTABLES-HINT")?;
    start(lab, &[])?;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    let paths = paths(lab, &service);
    change(lab, "legacy", "-A", &service, to(&node.pods[1]))?;
    soon_reach(&paths, &node.pods[1])?;
    restart(lab, Signal::TERM, &[])?;
    soon_reach(&paths, &node.pods[1])
}

fn one_that_is_inserted_wins_over_a_refusal(lab: &Lab) -> Result<()> {
    let (pod, service) = (&lab.nodes[0].pods[1], lab.create(Service::node_port())?);
    let from_outside = |family| format!("-s {} {}", lab.outside.ip[family], to(pod)(family));
    change(lab, "nft", "-I", &service, from_outside)?;
    let (outside, inside): (Vec<Path>, _) =
        (paths(lab, &service).iter()).partition(|(client, _)| client.name == lab.outside.name);
    soon_reach(&outside, pod)?;
    all_fail(&inside, Failure::Refused)
}

fn one_above_kube_proxys_jump_stays_above_ours(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    node.spawn_proxy(&Proxy::kube_proxy("iptables"), &[""; 0])?;
    let service = Service::node_port().backends(&[&there.pods[0]]);
    lab.write(&service)?;
    soon_reach(&paths(lab, &service), &there.pods[0])?;
    change(lab, "nft", "-I", &service, to(&node.pods[1]))?;
    restart(lab, Signal::TERM, &["--remove-kube-proxy-rules"])?;
    node.await_log(&["the takeover is complete"])?;
    soon_reach(&paths(lab, &service), &node.pods[1])
}

fn others_connection_marks_stay(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    iptables(
        node,
        "nft",
        "for chain in PREROUTING OUTPUT; do
            $iptables -t mangle -A $chain -m conntrack --ctstate NEW -j CONNMARK --set-mark 0xffffbfff
        done",
    )?;
    change(lab, "nft", "-I", &service, |family| {
        format!(
            "-s {} {}",
            lab.outside.ip[family],
            to(&node.pods[1])(family)
        )
    })?;
    let (outside, inside): (Vec<Path>, _) =
        (paths(lab, &service).iter()).partition(|(client, _)| client.name == lab.outside.name);
    soon_reach(&outside, &node.pods[1])?;
    soon_reach(&inside, &there.pods[0])?;
    let marks = node.sh(format!(
        "conntrack -L -p tcp --reply-port-src {SERVER_PORT} | grep -o 'mark=[0-9]*' | sort -u"
    ))?;
    ensure_eq!(marks, format!("mark={}\n", 0xffff_bfff_u32));
    Ok(())
}
