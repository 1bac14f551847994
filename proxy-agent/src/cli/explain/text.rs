//! What `explain` prints for people.

use std::io::{self, Write};

use proxy_common::Client;

use super::explanation::{Candidate, Explanation, LeftOut, Stage, Verdict};
use super::finding::{Check, Finding, Grade};
use crate::by_netfilter::LOSSES;
use crate::cli::output::{or_empty, some_of, word, write_row, write_table};

/// A Service has many ways in, so `is_brief` gives each a line, and tells all of the worst alone.
pub fn write(out: &mut impl Write, stories: &[Explanation], is_brief: bool) -> io::Result<()> {
    let telling = stories
        .iter()
        .filter(|story| !is_only_for_pods(story, stories));
    let Some(worst) = telling.min_by_key(|story| story.outcome) else {
        return Ok(());
    };
    let mut told = stories;
    if is_brief && stories.len() > 1 {
        let rows = stories.iter().map(|story| {
            [
                or_empty(story.port.as_ref()),
                format!("{}/{}", story.destination, story.protocol),
                format!("{}({})", story.from, story.client),
                word(story.outcome),
                some_of(&Vec::from_iter(story.possible_backends())),
            ]
        });
        write_table(
            out,
            ["PORT", "DESTINATION", "CLIENT", "OUTCOME", "BACKENDS"],
            rows,
        )?;
        writeln!(out)?;
        told = std::slice::from_ref(worst);
    }
    for story in told {
        story.write(out)?;
        writeln!(out)?;
    }
    worst.write_ending(out)
}

/// Whether the backends ignore the node's probe while they serve its pod, and the node has asked nothing of them.
fn is_only_for_pods(story: &Explanation, stories: &[Explanation]) -> bool {
    let serves_pod = |it: &Explanation| {
        (it.destination, it.transport, it.kind_of_client, it.outcome)
            == (
                story.destination,
                story.transport,
                Client::Pod,
                Verdict::Served,
            )
    };
    let mut failed = story.checks.iter().filter(|it| it.result == Grade::Failed);
    story.kind_of_client == Client::Node
        && matches!(story.outcome, Verdict::Failing | Verdict::Unverified)
        && story.checks.iter().all(|it| it.check != Check::Connections)
        && failed.all(|it| it.check == Check::Listener)
        && stories.iter().any(serves_pod)
}

pub fn write_checks(out: &mut impl Write, checks: &[Finding]) -> io::Result<()> {
    let rows = checks
        .iter()
        .map(|it| [word(it.check), word(it.result), it.text()]);
    write_table(out, ["CHECK", "RESULT", "DETAIL"], rows)
}

pub fn write_facts<'a>(
    out: &mut impl Write,
    facts: impl IntoIterator<Item = (&'a str, String)>,
) -> io::Result<()> {
    let mut facts = facts.into_iter();
    facts.try_for_each(|(title, fact)| write_row(out, &[title, &fact], ["Destination".len(), 0]))
}

fn name(stage: Stage) -> &'static str {
    match stage {
        Stage::Tc => "TC",
        Stage::Socket => "a socket hook",
        Stage::Netfilter => "netfilter",
    }
}

impl Explanation {
    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let service = self
            .service
            .as_ref()
            .map(|service| match self.port.as_deref() {
                None | Some("") => service.clone(),
                Some(port) => format!("{service}, port {port}"),
            });
        let facts = [
            (
                "Destination",
                Some(format!("{}/{}", self.destination, self.protocol)),
            ),
            ("Client", Some(format!("{} ({})", self.from, self.client))),
            ("Service", service),
            ("Frontend", self.frontend.map(str::to_owned)),
            ("Outcome", Some(word(self.outcome))),
            ("Rule", Some(format!("{}: {}", self.rule, self.reason))),
            ("Scheduler", self.scheduler.map(str::to_owned)),
            ("Forwarding", self.forwarding.map(str::to_owned)),
            ("Picked by", self.picked_by.map(|stage| name(stage).into())),
            (
                "DNAT",
                self.translated_by.map(|stage| match &self.by_netfilter {
                    Some(rule) => format!("by netfilter, without {LOSSES}, because of {rule}"),
                    None => format!("by {}", name(stage)),
                }),
            ),
            (
                "Source NAT",
                self.source_nat
                    .map(|nat| if nat { "yes" } else { "no" }.to_owned()),
            ),
            (
                "Fast path",
                self.fast_path.map(|_| {
                    self.slow_because
                        .as_ref()
                        .map_or("yes, unless it has IPsec".into(), |why| {
                            format!("no: {why}")
                        })
                }),
            ),
        ];
        let notes = self.notes.iter().map(|note| ("Note", Some(note.clone())));
        let facts = facts.into_iter().chain(notes);
        write_facts(out, facts.filter_map(|(title, fact)| Some((title, fact?))))?;
        self.write_endpoints(out)?;
        writeln!(out)?;
        write_checks(out, &self.checks)
    }

    fn write_endpoints(&self, out: &mut impl Write) -> io::Result<()> {
        if self.backends.is_empty() && self.left_out.is_empty() {
            return Ok(());
        }
        writeln!(out)?;
        let candidates = self.backends.iter().map(|candidate| {
            let status = match self.backend {
                Some(chosen) if chosen == candidate.address => "chosen",
                Some(_) => "for other clients",
                None => "may be chosen",
            };
            let Candidate {
                address,
                weight,
                connections,
                latency,
                ejected,
            } = candidate;
            let status = latency.map_or(status.to_owned(), |it| {
                format!("{status}, {}", crate::cli::latencies::describe(it))
            });
            [
                address.to_string(),
                weight.to_string(),
                or_empty(*connections),
                ejected.as_ref().map_or(status, |it| {
                    format!("ejected after {} until {}", it.reason, it.until)
                }),
            ]
        });
        let left_out = self.left_out.iter().map(|LeftOut { address, reason }| {
            [
                address.to_string(),
                String::new(),
                String::new(),
                format!("left out: {reason}"),
            ]
        });
        write_table(
            out,
            ["ENDPOINT", "WEIGHT", "OPEN", "STATUS"],
            candidates.chain(left_out),
        )
    }

    /// What else is wrong comes first, so that the cause and its fix are the last lines.
    fn write_ending(&self, out: &mut impl Write) -> io::Result<()> {
        let graded = |grade| self.checks.iter().filter(move |it| it.result == grade);
        let mut passed = Vec::from_iter(graded(Grade::Ok).map(|it| word(it.check)));
        passed.dedup();
        let connection = format!("{} to {}/{}", self.from, self.destination, self.protocol);
        let mut facts = vec![("Verdict", format!("{}: {connection}", word(self.outcome)))];
        if self.cause.is_none() {
            facts.push((
                "Checked",
                format!("{}; on this node alone", passed.join(", ")),
            ));
            facts.extend(graded(Grade::Unchecked).map(|it| ("Not checked", it.text())));
            if self.checks.iter().all(|it| it.check != Check::Connections) {
                facts.push(("Note", "no connection of this client's is known to have worked in the last minute: if it is trying, look inside it".into()));
            }
        }
        let wrong = graded(Grade::Failed)
            .chain(graded(Grade::Warning))
            .map(|it| it.text());
        facts.extend(
            wrong
                .filter(|it| Some(it) != self.cause.as_ref())
                .map(|it| ("Also", it)),
        );
        facts.extend(self.cause.clone().map(|it| ("Cause", it)));
        facts.extend(self.fix.clone().map(|it| ("Fix", it)));
        write_facts(out, facts)
    }
}
