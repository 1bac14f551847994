//! What on this node has lost a probe, or its answer.

use std::net::IpAddr;

use proxy_common::Protocol;
use rtnetlink::packet_route::neighbour::NeighbourState::Permanent;

use super::attempt::Attempt;
use super::node::Node;
use crate::cli::explain::finding::Check::{Drop, Ipsec, Neighbour, Qdisc, RpFilter, Snat};
use crate::cli::explain::finding::Finding;
use crate::cli::explain::probe::{Reply, Sent};
use crate::cli::output::mac;
use crate::host::lookup::{self, Way};

const COMPARE_IPSEC: &str = "compare `ip xfrm policy` with `ip xfrm state`, and look at the daemon or CNI that makes the keys";

impl Node<'_> {
    pub(super) fn losses(&self, attempt: &Attempt, way: Way) -> Vec<Finding> {
        let Some((sender, sent)) = self.telling_probe(attempt, way) else {
            return Vec::new();
        };
        let probe = format!("a probe from {sender} to {}", attempt.backend);
        let is_answer_owed = attempt.protocol == Protocol::Tcp;
        let mut found = Vec::new();
        match (&sent.reply, sent.exit()) {
            (Reply::Answered | Reply::Refused, _) => {}
            (Reply::Unconfirmed, _) => {
                found.extend(self.qdisc(&format!("the answer to {probe}"), |device| {
                    attempt.arrival.is_some_and(|it| it.has(device))
                }));
                found.extend(self.clients_neighbour(attempt));
                found.extend(self.ipsec(&format!("the answer to {probe}"), "XfrmOut"));
                found.extend(self.inbound_drop(attempt, way, &probe));
            }
            (_, Some(_)) if is_answer_owed => found.extend(self.inbound_drop(attempt, way, &probe)),
            (_, Some(_)) => {}
            // With no word from the kernel, a datagram may well have left.
            (_, None) if sent.passage.is_none() && !is_answer_owed => {}
            (_, None) => {
                let drop = sent.passage.as_ref().and_then(|it| it.drop.as_ref());
                found.extend(self.ipsec(&probe, "XfrmOut"));
                // An overlay's packets also pass the uplink's qdisc.
                let is_by_qdisc = sent.is_dropped_by_a_qdisc();
                let qdisc = self.qdisc(&probe, |it| it == way.device);
                found.extend(qdisc.or_else(|| self.qdisc(&probe, |_| is_by_qdisc)));
                found.extend(drop.map(|drop| {
                    Drop.failed(
                        format!("this node's kernel drops {probe}, for the reason {drop}"),
                        hint(drop),
                    )
                }));
            }
        }
        if is_answer_owed && matches!(sent.reply, Reply::Silent) {
            found.extend(
                sent.passage
                    .is_none()
                    .then(|| self.inbound_drop(attempt, way, &probe))
                    .flatten(),
            );
        }
        if matches!(sent.reply, Reply::Silent) {
            let lost = sent.seen_as.and_then(|source| lost_source(attempt, source));
            found.extend(lost.map(|it| if is_answer_owed { it } else { it.suspected() }));
        }
        found
    }

    /// What keeps UDP's answers from the client, after this node has seen them come.
    pub(super) fn lost_answers(&self, attempt: &Attempt) -> Vec<Finding> {
        let (client, mut found) = (attempt.client, Vec::new());
        if let Some(arrival) = attempt.arrival {
            // The kernel mends any other entry by itself.
            if self
                .entry_for(arrival.device, client)
                .is_some_and(|it| it.state == Permanent)
            {
                found.extend(self.clients_neighbour(attempt));
            }
            if self.probes.cut_off.contains(&client) {
                found.extend(self.qdisc(&format!("the answers to {client}"), |it| arrival.has(it)));
            }
        }
        let by_policy = ["XfrmInTmplMismatch", "XfrmInNoPols", "XfrmInPolBlock"];
        let counter = by_policy
            .into_iter()
            .find(|it| self.probes.rises.ipsec.contains_key(*it));
        found.extend(counter.map(|counter| {
            let detail = format!("an IPsec policy drops what comes in, and perhaps the answers to {client}: {counter} has risen");
            Ipsec.warning(detail, COMPARE_IPSEC)
        }));
        found
    }

    /// The probe that tells most of what the client's packets meet, and whose it is.
    fn telling_probe(&self, attempt: &Attempt, way: Way) -> Option<(String, &Sent)> {
        match self.injected(attempt) {
            Some(sent) => Some((attempt.client.to_string(), sent)),
            None if self.is_probe_barred(attempt) || way.is_local => None,
            None => Some(("this node".into(), self.own_probe(attempt)?)),
        }
    }

    /// An answer comes in on another thread, so only counters tell of it, and they count others' packets too.
    fn inbound_drop(&self, attempt: &Attempt, way: Way, probe: &str) -> Option<Finding> {
        let is_filtered = attempt.backend.is_ipv4() && self.probes.rises.rp_filter != 0;
        let filtered = is_filtered.then(|| RpFilter.failed(
    format!("{probe} gets no answer, and rp_filter has dropped packets meanwhile: its replies may come in by another device than {}", self.hooks.name(way.device)),
    "make the routes symmetric, or loosen the filter: sysctl -w net.ipv4.conf.all.rp_filter=2",
  ));
        filtered
            .or_else(|| self.ipsec(probe, "XfrmIn"))
            .map(Finding::guessed)
    }

    fn ipsec(&self, probe: &str, direction: &str) -> Option<Finding> {
        let mut counters = self.probes.rises.ipsec.keys();
        let counter = counters.find(|name| name.starts_with(direction))?;
        let what = match &**counter {
            "XfrmOutNoStates" => format!("an IPsec policy takes {probe}, and has no key for it"),
            "XfrmOutPolBlock" => format!("an IPsec policy blocks {probe}"),
            _ if direction == "XfrmOut" => format!("IPsec drops {probe}"),
            _ => format!("{probe} gets no answer, and IPsec drops what comes in"),
        };
        Some(Ipsec.failed(format!("{what}: {counter} has risen"), COMPARE_IPSEC))
    }

    fn qdisc(&self, packet: &str, is_on_the_way: impl Fn(u32) -> bool) -> Option<Finding> {
        let qdisc = self
            .probes
            .rises
            .qdiscs
            .keys()
            .find(|it| is_on_the_way(it.device))?;
        let name = self.hooks.name(qdisc.device);
        Some(Qdisc.failed(
            format!("the qdisc {} on {name} drops or holds {packet}", qdisc.kind),
            format!("raise its limit or rate, or remove it: `tc -s qdisc show dev {name}`"),
        ))
    }

    /// The client's own frames show its address.
    pub(super) fn clients_neighbour(&self, attempt: &Attempt) -> Option<Finding> {
        let (arrival, client) = (attempt.arrival?, attempt.client);
        let hop = self
            .history
            .hop_of(client)
            .filter(|it| it.has_macs() && arrival.has(it.device))?;
        let known = self.entry_for(arrival.device, client)?.mac.as_ref()?;
        let name = self.hooks.name(arrival.device);
        (*known != hop.macs.destination).then(|| {
            Neighbour.failed(
                format!(
                    "the neighbour entry of the client {client} on {name} is stale: it has {}, and the client sends from {}",
                    mac(known),
                    mac(&hop.macs.destination)
                ),
                format!("ip neighbour del {client} dev {name}"),
            )
        })
    }
}

/// For a connection that has had no answer, and has left from `source`.
pub fn lost_source(attempt: &Attempt, source: IpAddr) -> Option<Finding> {
    let is_elsewhere = source != attempt.client
        && !lookup::local_ranges()
            .ok()?
            .iter()
            .any(|it| it.contains(&source));
    is_elsewhere.then(|| {
        Snat.failed(
            format!(
                "SNAT gives what {} sends to {} the source {source}, which this node does not have, so no answer comes back",
                attempt.client, attempt.backend
            ),
            format!("give the node {source} again, or change the rule that names it: `nft list ruleset`, `iptables-save -t nat`"),
        )
    })
}

fn hint(drop: &str) -> &'static str {
    let hints = [
        (
            "NETFILTER",
            "find the rule whose counter rises, or use `nft monitor trace`; `conntrack -S` counts conntrack's own drops",
        ),
        (
            "TC_",
            "look at the programs and filters on its devices: `bpftool net`, `tc filter show`",
        ),
        ("NEIGH", "look at the next hop: `ip neighbour`"),
        ("XFRM", "look at IPsec: `ip xfrm policy`"),
        ("QDISC", "look at the qdiscs: `tc -s qdisc`"),
    ];
    let known = hints
        .into_iter()
        .find(|(prefix, _)| drop.starts_with(prefix));
    known.map_or(
        "look that reason up in the kernel's dropreason-core.h, and read `dmesg`",
        |(_, hint)| hint,
    )
}
