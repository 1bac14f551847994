//! Netfilter on the node, which must see both directions of a flow under the backend's address.

use super::everyone_is_served;
use crate::support::*;

matrix!(everywhere: a_default_deny_firewall_judges_by_the_backend);

/// Drops all that is not part of a known flow or a new one to a server of `allowed`.
fn deny_by_default(node: &Node, allowed: &[&Host]) -> Result<()> {
    let [v4, v6] = [Family::V4, Family::V6].map(|family| {
        allowed
            .iter()
            .map(|host| host.ip[family].to_string())
            .collect::<Vec<_>>()
            .join(", ")
    });
    node.sysctl("netfilter/nf_conntrack_tcp_loose", 0)?;
    node.nft(format!(
        "table inet firewall {{
            chain allowed {{
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept
                ct state vmap {{ invalid : drop, established : accept, related : accept }}
                ip daddr {{ {v4} }} th dport {SERVER_PORT} accept
                ip6 daddr {{ {v6} }} th dport {SERVER_PORT} accept
            }}
            chain forward {{ type filter hook forward priority 10; policy drop; jump allowed; }}
            chain input {{ type filter hook input priority 10; policy drop; jump allowed; udp dport 4789 accept; iif lo accept; }}
            chain output {{ type filter hook output priority 10; meta l4proto tcp ct state invalid drop; }}
        }}"
    ))
}

fn everyone(lab: &Lab) -> Vec<&Host> {
    let [here, _, last] = &lab.nodes;
    // The last is the backend that `Lab::settle` asks.
    [
        &every_kind_of_backend(lab)[..],
        &[&here.pods[0], &last.pods[1]],
    ]
    .concat()
}

fn a_default_deny_firewall_judges_by_the_backend(lab: &Lab) -> Result<()> {
    let [node, _, last] = &lab.nodes;
    deny_by_default(node, &everyone(lab))?;
    everyone_is_served(lab)?;
    let forbidden = lab.create(Service::cluster_ip().backends(&[&last.pods[0]]))?;
    lab.channels().try_for_each(|channel| {
        node.pods[0].fails(forbidden.on_cluster_ip(channel), Failure::TimedOut)
    })
}

#[test]
fn a_bridge_with_br_netfilter() -> Result<()> {
    on_one_bridge(1)
}

#[test]
fn a_bridge_without_br_netfilter() -> Result<()> {
    on_one_bridge(0)
}

fn on_one_bridge(calls_netfilter: u8) -> Result<()> {
    lab().cni(Cni::Bridge).run(|lab| {
        let node = &lab.nodes[0];
        node.sysctl("bridge/bridge-nf-call-iptables", calls_netfilter)?;
        node.sysctl("bridge/bridge-nf-call-ip6tables", calls_netfilter)?;
        deny_by_default(node, &everyone(lab))?;
        everyone_is_served(lab)?;

        // Sent back out of the bridge that it came from, a packet makes the node want to send a redirect.
        let service = lab.create(Service::cluster_ip().backends(&[&node.pods[1]]))?;
        for family in lab.families() {
            node.pods[0].answer(service.on_cluster_ip(family.tcp()).size(1_000_000))?;
            node.pods[0].reaches(service.on_cluster_ip(family.udp()), &[&node.pods[1]])?;
        }
        let learnt = node.pods[0].sh("ip -4 route show cache; ip -6 route show cache")?;
        ensure_eq!(learnt, "");
        Ok(())
    })
}
