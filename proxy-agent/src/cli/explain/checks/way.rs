//! Following a connection from its client to one backend.

use std::net::IpAddr;

use super::attempt::Attempt;
use super::node::Node;
use crate::bpf::other_tc::Classifiers;
use crate::cli::explain::finding::{Finding, Grade};
use crate::cli::explain::probe::{Injection, Reply};
use crate::host::inventory::Framing;
use crate::host::lookup::Question;

impl Node<'_> {
    pub(super) fn follow(&self, attempt: &Attempt) -> Vec<Finding> {
        let mut found = Vec::new();
        if let Some(way) = self.route(attempt, &mut found) {
            found.push(self.filter(attempt, way));
            found.extend(self.neighbour(attempt, way));
            let losses = self.losses(attempt, way);
            if losses.is_empty() {
                found.push(self.listener(attempt, way));
            }
            found.extend(losses);
            found.extend(self.hang(attempt));
        }
        if self
            .injected(attempt)
            .is_some_and(|it| matches!(it.reply, Reply::Answered))
        {
            for finding in found.iter_mut().filter(|it| it.result == Grade::Failed) {
                finding.overrule(Grade::Ok, "a probe from the client's address gets through");
            }
        }
        found
    }

    /// `None` where a probe could not stand for the client's packets.
    pub(super) fn injection(&self, attempt: &Attempt) -> Option<Injection> {
        /// For a client that has sent nothing yet. It is locally administered.
        const NOBODY: [u8; 6] = [2, 0, 0, 0, 0, 0];
        let (arrival, client) = (attempt.arrival?, attempt.client);
        let [edge] = arrival.edges[..] else {
            return None;
        };
        let interfaces = &self.hooks.inventory.interfaces;
        let (port, routed) = (interfaces.get(&edge)?, interfaces.get(&arrival.device)?);
        // A policy engine would see the backend's address, where it is shown the frontend's.
        let is_shared = self
            .hooks
            .others
            .get(&edge)
            .is_some_and(|it| it.on[0] != Classifiers::None);
        // An answer from the client's own link goes straight to it, unseen.
        let is_beside = Question::to(attempt.backend.ip())
            .ask()
            .is_ok_and(|it| it.device == arrival.device);
        if port.framing != Some(Framing::Ethernet)
            || is_shared
            || is_beside
            || client == attempt.backend.ip()
        {
            return None;
        }
        let seen = self
            .history
            .hop_of(client)
            .filter(|it| it.device == edge && it.has_macs());
        let hop = arrival.way_back.and_then(|it| it.gateway).unwrap_or(client);
        let known = || {
            self.entry_for(arrival.device, hop)?
                .mac
                .as_deref()?
                .try_into()
                .ok()
        };
        // A bridge would learn an address that is made up.
        let source = (seen.map(|it| it.macs.destination).or_else(known))
            .or(port.bridge.is_none().then_some(NOBODY))?;
        Some(Injection {
            client,
            backend: attempt.backend,
            protocol: attempt.protocol,
            device: edge,
            macs: [source, routed.mac],
            mark: attempt.mark,
            is_burst: false,
        })
    }

    /// The client's address at the backend's node.
    pub(super) fn seen_as(&self, attempt: &Attempt) -> IpAddr {
        let masqueraded = || {
            Question::to(attempt.backend.ip())
                .ask()
                .ok()?
                .source
                .filter(|_| attempt.mark != 0)
        };
        let seen = self.injected(attempt).and_then(|it| it.seen_as);
        seen.or_else(masqueraded).unwrap_or(attempt.client)
    }
}
