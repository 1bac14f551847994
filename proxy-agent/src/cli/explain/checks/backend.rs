//! The next hop, and what the backend has made of our probes.

use proxy_common::{Client, Protocol};
use rtnetlink::packet_route::neighbour::NeighbourState::{Failed, Incomplete, Permanent};

use super::attempt::Attempt;
use super::node::Node;
use super::routing::RESTORE_ROUTE;
use crate::bpf::state::classify;
use crate::cli::explain::finding::Check::{Listener, Neighbour, Route};
use crate::cli::explain::finding::Finding;
use crate::cli::explain::probe::{BURST, MOST, Reply, Sent};
use crate::cli::output::mac;
use crate::host::lookup::{Question, Way};

pub const LOOK_BEYOND: &str = "look beyond this node, at the pod, its node's routes and firewall, and any NetworkPolicy; \
    `kubectl ebpf-proxy explain` asks that node too";

impl Node<'_> {
    pub(super) fn neighbour(&self, attempt: &Attempt, way: Way) -> Option<Finding> {
        let interface = self.hooks.inventory.interfaces.get(&way.device)?;
        if way.is_local || !interface.resolves_neighbours() {
            return None;
        }
        let (hop, name) = (way.gateway.unwrap_or(attempt.backend.ip()), &interface.name);
        let Some(entry) = self.entry_for(way.device, hop) else {
            return Some(Neighbour.unchecked(format!("nothing has been sent to {hop} yet")));
        };
        let neighbour = format!(
            "the neighbour {hop} on {name}, the next hop to {}",
            attempt.backend
        );
        let address = mac(entry.mac.as_deref().unwrap_or_default());
        Some(match entry.state {
            Failed | Incomplete => Neighbour.failed(
                format!("{neighbour}, does not answer {}", if hop.is_ipv4() { "ARP" } else { "solicitations" }),
                format!("see that {hop} is up and has that address, and that {name} has a link to it: `ip neighbour show {hop}`"),
            ),
            Permanent if self.probes.silent_hops.contains(&hop) => {
                let detail = format!("{neighbour}, does not answer at {address}, which a permanent entry gives for it");
                let fix = format!("see that {hop} is up and has that address; if the entry is stale: ip neighbour del {hop} dev {name}");
                let finding = Neighbour.failed(detail, fix).guessed();
                if attempt.protocol == Protocol::Udp { finding.suspected() } else { finding }
            }
            _ => Neighbour.ok(format!("{hop} on {name} is at {address}")),
        })
    }

    pub(super) fn listener(&self, attempt: &Attempt, way: Way) -> Finding {
        let (backend, client) = (
            format!("{}/{}", attempt.backend, attempt.protocol.name()),
            attempt.client,
        );
        let own = self.own_probe(attempt);
        let own_reply = own.map(|it| &it.reply);
        let is_answer_owed =
            attempt.protocol == Protocol::Tcp || matches!(own_reply, Some(Reply::Answered));
        match self.injected(attempt).map(|it| (&it.reply, it)) {
            Some((Reply::Answered, Sent { lost: 0, .. })) => {
                return Listener.ok(format!("{backend} answers a probe from {client}"));
            }
            Some((Reply::Answered, Sent { lost, .. })) => {
                let detail =
                    format!("{lost} of {BURST} probes from {client} to {backend} are lost");
                return Listener.warning(
                    detail,
                    "look for a rate limit, a full queue or a bad link on the way",
                );
            }
            Some((Reply::Unconfirmed, _)) => {
                return Listener.unchecked(format!("{backend} answers a probe from {client}, but nothing shows that the answer gets there"));
            }
            _ if matches!(own_reply, Some(Reply::Refused)) => {}
            Some((Reply::Silent, sent)) if is_answer_owed => {
                let mut how = format!("does not answer {client}");
                if matches!(own_reply, Some(Reply::Answered)) {
                    how += ", though it answers this node";
                }
                return self.silence(
                    attempt,
                    way,
                    &format!("{backend} {how}{}", how_far(sent, client)),
                );
            }
            Some((Reply::Untracked, _)) if matches!(own_reply, Some(Reply::Answered)) => {
                return Listener.unchecked(format!("{backend} answers this node, but a probe from {client} was refused, or is not tracked"));
            }
            _ => {}
        }
        let Some(own) = own else {
            return Listener.unchecked(format!("{backend} got no probe: none goes out with --no-probe, for SCTP, or beyond the first {MOST}"));
        };
        let how = match &own.reply {
            Reply::Answered => return Listener.ok(format!("{backend} answers this node")),
            _ if self.is_probe_barred(attempt) => {
                return Listener.unchecked(format!(
                    "this node lets no probe of its own through to {backend}"
                ));
            }
            Reply::Refused => {
                return Listener.failed(
                    format!("nothing listens on {backend}: it refuses this node"),
                    "see that the Service's targetPort is the port that the pod listens on, and not on its loopback address alone",
                );
            }
            Reply::Failed(error) => format!("cannot be reached from this node: {error}"),
            _ if attempt.protocol == Protocol::Udp => {
                return Listener.unchecked(format!(
                    "{backend} neither refuses nor answers an empty datagram, as is usual"
                ));
            }
            _ => format!(
                "does not answer this node{}",
                how_far(own, way.source.unwrap_or(client))
            ),
        };
        self.silence(attempt, way, &format!("{backend} {how}"))
    }

    /// The kernel accepts for a process that has stopped, so a handshake does not show it.
    pub(super) fn hang(&self, attempt: &Attempt) -> Option<Finding> {
        let backend = attempt.backend;
        (attempt.may_hang && !*self.probes.reacts.get(&backend)?).then(|| {
            let detail = format!("a probe connects to {backend}, which accepts and never answers: it does not even close its end");
            Listener.warning(detail, "look at that pod's process and log")
        })
    }

    /// `detail` tells of a probe that has had no answer.
    fn silence(&self, attempt: &Attempt, way: Way, detail: &str) -> Finding {
        let address = attempt.backend.ip();
        let is_pod = classify(self.pin_path, address).is_ok_and(|kind| kind == Client::Pod);
        let finding = if is_pod && Question::to(address).meets_only_the_default_route() {
            Route.failed(
                format!("no route to the backend but the default one, and by that {detail}"),
                RESTORE_ROUTE,
            )
        } else if way.gateway.is_none() {
            Listener.failed(detail, "look in the pod, at its routes and firewall, and at a full accept queue: `ss -lnt`")
        } else if let Some(hop) = way
            .gateway
            .filter(|it| self.probes.silent_hops.contains(it))
        {
            let entry = self
                .entry_for(way.device, hop)
                .and_then(|it| it.mac.as_deref());
            let (address, name) = (mac(entry.unwrap_or_default()), self.hooks.name(way.device));
            Listener.failed(
                format!("{detail}, for the neighbour {hop} at {address}, which is silent too"),
                format!("if that entry is stale: ip neighbour del {hop} dev {name}. Otherwise {LOOK_BEYOND}"),
            )
        } else {
            Listener.failed(detail, LOOK_BEYOND)
        };
        finding.guessed()
    }
}

fn how_far(sent: &Sent, source: std::net::IpAddr) -> String {
    let Some(device) = sent.exit() else {
        return String::new();
    };
    let seen_as = sent.seen_as.filter(|&it| it != source);
    format!(
        ": the probe has left by {device}{}",
        seen_as.map(|it| format!(", from {it}")).unwrap_or_default()
    )
}
