//! The rules that other software writes by default move nothing, and leave the fast path on.
//! Those under `stock/` imitate them.

use proxy_common::fast_path::{Exclusion, Traffic};
use proxy_common::{Family, Protocol};

use super::reading;
use crate::netfilter::firewall::Digest;
use crate::netfilter::firewall::tests::{IPTABLES, at, local_addresses, node_with, run};
use crate::rules::services::SERVICES;

const STOCK: [(&str, &str); 7] = [
    ("Calico", include_str!("stock/calico.rules")),
    ("Flannel", include_str!("stock/flannel.rules")),
    ("kube-router", include_str!("stock/kube-router.rules")),
    ("Docker", include_str!("stock/docker.rules")),
    ("AWS", include_str!("stock/aws.rules")),
    ("Kubernetes", include_str!("stock/kubernetes.rules")),
    ("the host", include_str!("stock/host.rules")),
];

fn script(tool: &str, rules: &str) -> String {
    let rules = rules.lines().filter(|line| !line.starts_with('#'));
    let commands = String::from_iter(rules.map(|rule| format!("{tool} {rule}\n")));
    format!("ipset create pools hash:net family INET_WORD; ipset add pools PODS\n{commands}")
}

/// The ports of the frontends that move, of Services with each protocol and kind of backend.
fn moved(replies_follow_routes: bool, family: Family) -> Vec<(u16, String)> {
    let (mut digest, _) = Digest::of(
        reading::others_rules("/nonexistent".as_ref(), replies_follow_routes).unwrap(),
        local_addresses(),
    )
    .unwrap();
    let frontends = [("CLUSTER_IP", 80), ("ANY_IP", 30080), ("NODE_IP", 443)]
        .map(|(ip, port)| at(ip, port, family));
    let mut moved = Vec::new();
    for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
        for backends in [
            &[at("BACKEND", 8080, family)][..],
            &[at("NODE_IP", 6443, family)],
            &[],
        ] {
            let rules = frontends
                .iter()
                .zip(digest.judge(protocol, &frontends, backends));
            moved.extend(
                rules.filter_map(|(frontend, rule)| Some((frontend.port(), rule?.to_string()))),
            );
        }
    }
    moved.sort();
    moved.dedup();
    moved
}

/// The rules that keep answered connections on the stack, whatever their addresses and ports.
fn off_fast_path(family: Family) -> Vec<String> {
    let answered = Traffic::Tcp.bit(family) | Traffic::Udp.bit(family);
    let rules = reading::others_rules("/nonexistent".as_ref(), false)
        .unwrap()
        .per_packet_rules(4790);
    let is_broad =
        |it: &Exclusion| it.traffic & answered != 0 && *it == Exclusion::of_all(it.traffic);
    Vec::from_iter(
        rules
            .into_iter()
            .filter_map(|(it, rule)| is_broad(&it).then_some(rule)),
    )
}

#[test]
#[ignore = "needs root"]
fn stock_rules_in_iptables_move_nothing() {
    for (name, rules) in STOCK {
        for (tool, family) in IPTABLES {
            node_with(&script(tool, rules), family);
            assert_eq!(moved(false, family), [], "{name} in {tool}");
            assert_eq!(off_fast_path(family), [""; 0], "{name} in {tool}");
        }
    }
}

/// What was there before our jump stands below it.
#[test]
#[ignore = "needs root"]
fn stock_rules_in_nat_leave_our_dnat_ahead_of_it() {
    for (name, rules) in STOCK {
        for (tool, family) in IPTABLES {
            // Calico keeps its own jump on top.
            let place = if name == "Calico" { "-A" } else { "-I" };
            let ours = format!(
                "-t nat -N {0}\n-t nat {place} PREROUTING -j {0}",
                SERVICES.name
            );
            node_with(&script(tool, &format!("{rules}{ours}")), family);
            assert_eq!(moved(false, family), [], "{name} in {tool}");
            assert_eq!(
                reading::others_rules("/nonexistent".as_ref(), false)
                    .unwrap()
                    .rules_ahead(),
                [],
                "{name} in {tool}"
            );
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_rule_above_our_jump_in_nat_moves_only_what_it_names() {
    for (rule, ports) in [
        ("-p tcp --dport 30080 -j ACCEPT", &[30080][..]),
        ("-p tcp --dport 30080 -j RETURN", &[30080]),
        ("-d CLUSTER_IP -j DNAT --to-destination STRANGER", &[80]),
        ("-p tcp --dport 8080 -j REDIRECT", &[]),
        ("-j LOG", &[]),
    ] {
        for (tool, family) in IPTABLES {
            let rules = format!(
                "-t nat -N {0}\n-t nat -A PREROUTING {rule}\n-t nat -A PREROUTING -j {0}",
                SERVICES.name
            );
            node_with(&script(tool, &rules), family);
            let moved = moved(false, family);
            assert_eq!(
                Vec::from_iter(moved.iter().map(|it| it.0)),
                ports,
                "{rule} in {tool}"
            );
            assert!(
                moved
                    .iter()
                    .all(|it| it.1.ends_with("chain PREROUTING, rule 1")),
                "{moved:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs root"]
fn stock_rules_in_nftables_move_nothing() {
    for family in Family::ALL {
        node_with(
            &format!("nft -f - <<'END'\n{}END", include_str!("stock/tables.nft")),
            family,
        );
        assert_eq!(moved(false, family), []);
        assert_eq!(off_fast_path(family), [""; 0]);
    }
}

#[test]
#[ignore = "needs root"]
fn calicos_policy_ahead_of_dnat_moves_only_what_it_names() {
    for (tool, family) in IPTABLES {
        node_with(&script(tool, STOCK[0].1), family);
        let policy = format!(
            "{tool} -t mangle -N cali-pi-close; {tool} -t mangle -A cali-from-host-endpoint -i eth0 -g cali-pi-close
            {tool} -t mangle -A cali-pi-close -p tcp -s PODS -j MARK --set-xmark 0x10000/0x10000
            {tool} -t mangle -A cali-pi-close -m mark --mark 0x10000/0x10000 -j RETURN
            {tool} -t mangle -A cali-pi-close -p tcp -m multiport --dports 30000:32767 -j DROP"
        );
        run(&policy, family);
        let moved = moved(false, family);
        assert!(
            matches!(&moved[..], [(30080, rule)] if rule.ends_with("mangle, chain cali-pi-close, rule 3")),
            "{moved:?}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn the_vpc_cnis_mark_is_needed_where_replies_go_by_the_routes() {
    node_with(&script("iptables-nft", STOCK[4].1), Family::V4);
    let ports = Vec::from_iter(moved(true, Family::V4).into_iter().map(|(port, _)| port));
    assert_eq!(ports, [80, 443, 30080]);
}
