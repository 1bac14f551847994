//! Looking past our maps, at all else on this node that a connection needs.

mod arrival;
mod attempt;
mod backend;
mod client;
mod connections;
mod far_end;
mod firewall;
mod losses;
mod node;
mod programs;
mod routing;
mod stages;
mod way;

use anyhow::Result;
use proxy_common::{Client, Family, Protocol};

use self::arrival::Arrival;
use self::attempt::Attempt;
pub use self::far_end::Inbound;
pub use self::node::Node;
use super::explanation::{Explanation, Stage, Verdict};
use super::finding::{Check, Finding};
use crate::cli::view::{Agent, View};
use crate::netfilter::firewall::Dnat;
use crate::options::DEFAULT_MASQUERADE_MARK;

impl Node<'_> {
    /// One for each backend that it may get. `arrival` is what [`Self::locate`] has found.
    pub fn attempts<'a>(
        &self,
        story: &Explanation,
        arrival: Option<&'a Arrival>,
    ) -> Vec<Attempt<'a>> {
        if story.decision != Verdict::Served
            || (arrival.is_none() && story.kind_of_client != Client::Node)
        {
            return Vec::new();
        }
        let summary = self.view.summary.as_ref();
        let mark = summary.map_or(DEFAULT_MASQUERADE_MARK, |it| it.masquerade_mark);
        let dnat = match story.translated_by == Some(Stage::Netfilter) {
            true => Dnat::Netfilter {
                frontend: story.destination,
                is_local: story.is_to_the_node,
            },
            false => Dnat::Tc,
        };
        // An outside client is sent nothing that it has not asked for.
        let injects = story.kind_of_client == Client::Pod && story.translated_by == Some(Stage::Tc);
        let record = self.record(story);
        let attempt = |backend| {
            // It has the mark on its way through the firewall, though it is not masqueraded.
            let is_tunnelled = story.tunnels.iter().any(|&(it, _)| it == backend);
            let mut attempt = Attempt {
                client: story.from,
                arrival,
                backend,
                dnat,
                protocol: story.transport,
                mark: if story.source_nat == Some(true) || is_tunnelled {
                    mark
                } else {
                    0
                },
                injection: None,
                may_hang: story.transport == Protocol::Tcp && !record.is_answered_by(backend),
            };
            if let Some(mut injection) = injects.then(|| self.injection(&attempt)).flatten() {
                injection.is_burst = record.is_mixed(backend);
                attempt.injection = Some(injection);
            }
            attempt
        };
        story.possible_backends().map(attempt).collect()
    }

    /// Gives `story` its findings and its verdict.
    pub fn examine(
        &self,
        story: &mut Explanation,
        arrival: Option<&Arrival>,
        attempts: &[Attempt],
    ) -> Result<()> {
        let mut findings = Vec::from_iter(view(self.view));
        if story.decision == Verdict::Served {
            findings.push(self.tables(Family::of(story.from))?);
            findings.extend(match arrival {
                Some(arrival) => self.programs_for(story, arrival),
                None if story.kind_of_client == Client::Node => self.programs_for_the_node(story),
                None => vec![routing::no_way_back(story.from)],
            });
            let record = self.record(story);
            for attempt in attempts {
                let mut found = self.follow(attempt);
                self.weigh(story, attempt, &record, &mut found);
                findings.extend(found.into_iter().map(|it| it.of(attempt.backend)));
                story.seen_as.insert(attempt.backend, self.seen_as(attempt));
            }
            connections::weigh_all(story, &record, &mut findings);
        }
        story.judge(findings, self.view.live().is_some());
        Ok(())
    }
}

/// An agent of an earlier release does not tell.
fn view(view: &View) -> Option<Finding> {
    Some(match (view.staleness(), &view.agent) {
        (Some(stale), _) => Check::View.warning(stale.cause, stale.fix),
        (None, Agent::Earlier) => return None,
        _ if view.reads_files() => Check::View.ok("the agent keeps up with its files"),
        _ => Check::View.ok("the agent reaches the API server, and keeps up"),
    })
}
