//! Forwarded packets that conntrack calls invalid.

use std::net::SocketAddr;

use super::{iptables, soon};
use crate::support::*;

matrix!(once:
    they_are_dropped_beside_any_filter_chain,
    an_inserted_accept_lets_them_pass,
    a_segment_outside_the_window_ends_no_connection(lab().agent_default("--fast-path=off")),
);

/// Whether a SYN-ACK that answers nothing gets through the node. A datagram follows it, to show when it would have.
fn passes(lab: &Lab, family: Family) -> Result<bool> {
    let (from, to) = (&lab.nodes[0].pods[0], &lab.nodes[0].pods[1]);
    to.nft(
        "flush ruleset
        table inet watch { counter strays {}; chain strays { type filter hook input priority 0; tcp dport 9 counter name strays drop; }; }",
    )?;
    let at = |host: &Host| SocketAddr::new(host.ip[family], 9);
    from.answer(to.direct(family.udp()))?;
    raw::send(from, to.ip[family], [raw::syn_ack(at(from), at(to))?])?;
    from.answer(to.direct(family.udp()))?;
    Ok(counted(to, "inet watch strays")? != 0)
}

fn soon_pass(lab: &Lab, expected: bool) -> Result<()> {
    lab.families().try_for_each(|family| {
        soon(|| {
            ensure_eq!(passes(lab, family)?, expected, "in {family:?}");
            Ok(())
        })
    })
}

fn they_are_dropped_beside_any_filter_chain(lab: &Lab) -> Result<()> {
    lab.nodes[0]
        .nft("table inet admin { chain first { type filter hook prerouting priority raw; }; }")?;
    soon_pass(lab, false)
}

/// As people do where routes are asymmetric.
fn an_inserted_accept_lets_them_pass(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    iptables(node, "nft", "$iptables -A FORWARD -p 253")?;
    soon_pass(lab, false)?;
    iptables(
        node,
        "nft",
        "$iptables -I FORWARD -m conntrack --ctstate INVALID -j ACCEPT",
    )?;
    soon_pass(lab, true)
}

/// Were it to reach the client with the backend's address, the client would answer with a reset.
fn a_segment_outside_the_window_ends_no_connection(lab: &Lab) -> Result<()> {
    let (node, backend) = (&lab.nodes[0], &lab.nodes[1].pods[0]);
    let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
    node.stop_proxy(Signal::TERM)?;
    // TC translates for the first, and netfilter for the second.
    for client in [&node.pods[0], &node.add_pod()?] {
        client.nft("table inet watch { counter resets {}; chain resets { type filter hook output priority 0; tcp flags rst counter name resets; }; }")?;
        for family in lab.families() {
            let mut held = soon(|| Held::open(client, service.on_cluster_ip(family.tcp())))?;
            let Answer { server, client, .. } = held.first;
            // Any window lacks at least three of these.
            let segments = (0..4).map(|quarter| raw::ack(server, client, quarter << 30));
            raw::send(backend, client.ip(), segments.collect::<Result<Vec<_>>>()?)?;
            held.check()?;
        }
        ensure_eq!(counted(client, "inet watch resets")?, 0, "from {client}");
    }
    Ok(())
}
