//! What has become of the client's own recent connections. That outranks the checks and the probes, which
//! only foretell.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use proxy_common::Protocol;

use super::attempt::Attempt;
use super::backend::LOOK_BEYOND;
use super::losses::lost_source;
use super::node::Node;
use crate::cli::explain::explanation::{Explanation, Stage};
use crate::cli::explain::finding::{Check, Finding, Grade};
use crate::cli::explain::history::Past;
use crate::cli::explain::probe::Reply;
use crate::cli::flows::progress::{Failure, Fate, PATIENCE, is_for_http};
use crate::cli::output::{duration, some_of};
use crate::netfilter::conntrack;

/// So many failures in a row, on more than one backend, are taken to hold for the others too.
const STREAK: usize = 3;
/// Connections that fail again so often, each time after one that worked, have not been mended.
const RELAPSES: usize = 4;

/// A connection whose end is known, with its failure if it has had one.
type Settled<'a> = (&'a Past, Option<Failure>);

/// Every client's connections to one frontend, the newest first.
pub struct Record<'a> {
    own: Vec<Settled<'a>>,
    others: Vec<Settled<'a>>,
    /// The end of the client's newest to some backend is not known yet.
    pub is_awaited: bool,
    /// One of the client's may yet turn out to be only sending.
    pub is_watched: bool,
    /// The client's UDP flows that have had no answer, on a port that is not known to give any.
    one_way: Vec<&'a Past>,
}

impl Record<'_> {
    fn to(&self, backend: SocketAddr) -> Vec<Settled<'_>> {
        Vec::from_iter(
            self.own
                .iter()
                .copied()
                .filter(|(it, _)| it.backend == backend),
        )
    }

    pub fn is_answered_by(&self, backend: SocketAddr) -> bool {
        self.to(backend)
            .first()
            .is_some_and(|(it, _)| it.progress.fate == Fate::Answered)
    }

    /// Whether some have failed and some have worked.
    pub fn is_mixed(&self, backend: SocketAddr) -> bool {
        let settled = self.to(backend);
        settled
            .windows(2)
            .any(|pair| pair[0].1.is_some() != pair[1].1.is_some())
    }

    /// Whether the newest that the client has seen the end of has worked, on whichever backend.
    fn works(&self) -> bool {
        self.own
            .iter()
            .find(|(it, _)| !it.is_attempt)
            .is_some_and(|(_, failure)| failure.is_none())
    }
}

impl Node<'_> {
    pub fn record(&self, story: &Explanation) -> Record<'_> {
        let (frontend, protocol) = (story.destination, story.transport);
        let pasts = self.history.to(frontend, protocol);
        let answers_probes = protocol == Protocol::Udp
            && story
                .possible_backends()
                .any(|backend| self.probes.has_answered((backend, protocol)));
        let answers = answers_probes || self.history.answers(frontend, protocol);
        // Backends may be far away.
        let quickest = pasts.iter().filter_map(|it| it.progress.connect_time).min();
        let patience = PATIENCE.min(2 * quickest.unwrap_or_default());
        let mut record = Record {
            own: Vec::new(),
            others: Vec::new(),
            is_awaited: false,
            is_watched: false,
            one_way: Vec::new(),
        };
        let mut newest = BTreeMap::new();
        for past in pasts {
            let (fate, is_own) = (past.progress.fate, past.client.ip() == story.from);
            let failure = match fate {
                Fate::Ignored if !answers => {
                    self.is_owed_an_answer(story, past).then_some(Failure::Hung)
                }
                Fate::Unclosed => Some(Failure::Hung),
                _ => fate.failure(protocol, answers),
            };
            record.is_watched |= is_own && !answers && past.may_be_sending() && !past.is_sending;
            let is_one_way = protocol == Protocol::Udp && fate == Fate::OneWay && failure.is_none();
            record
                .one_way
                .extend((is_own && is_one_way).then_some(past));
            let is_pending = fate == Fate::Pending
                || (failure == Some(Failure::Unanswered) && past.progress.age < patience);
            let age = past.progress.age;
            record.is_awaited |=
                is_own && *newest.entry(past.backend).or_insert(age) == age && is_pending;
            let says_nothing = is_pending
                || is_one_way
                || (past.is_attempt
                    && !matches!(failure, Some(Failure::Unanswered | Failure::Refused)));
            match is_own {
                _ if says_nothing => {}
                true => record.own.push((past, failure)),
                false => record.others.push((past, failure)),
            }
        }
        record
    }

    /// For TCP that has had none, on a port that is not known to give any. Logs and metrics are sent like that, to a
    /// backend that is at work.
    fn is_owed_an_answer(&self, story: &Explanation, past: &Past) -> bool {
        let name = story.port.as_deref().unwrap_or_default();
        let is_http = is_for_http([story.destination, past.backend])
            || ["http", "grpc"].iter().any(|it| name.starts_with(it));
        !past.is_sending && (is_http || self.probes.reacts.get(&past.backend) != Some(&true))
    }

    /// Adds what the connections to one backend show to what the checks have `found` of it.
    pub(super) fn weigh(
        &self,
        story: &Explanation,
        attempt: &Attempt,
        record: &Record,
        found: &mut Vec<Finding>,
    ) {
        if attempt.protocol == Protocol::Udp {
            let lost = self.lost_answers(attempt);
            let is_sure = lost.iter().any(|it| it.result == Grade::Failed);
            found.extend(lost);
            // The flows would seem to work.
            if is_sure {
                return;
            }
        }
        let settled = record.to(attempt.backend);
        let probe = self.injected(attempt).or(self
            .own_probe(attempt)
            .filter(|_| attempt.arrival.is_none()));
        let passes = probe.is_some_and(|it| matches!(it.reply, Reply::Answered));
        let failed = settled
            .iter()
            .filter(|(_, failure)| failure.is_some())
            .count();
        let tally = format!(
            "{failed} of the client's last {} connections to {}",
            settled.len(),
            attempt.backend
        );
        match newest(&settled, passes) {
            None => {
                self.discount_own_probe(attempt, found, None);
                found.extend(hung_for_others(attempt, record));
                weigh_silence(attempt, record, found);
            }
            Some((past, None))
                if matches!(past.progress.fate, Fate::OneWay | Fate::Ignored)
                    && !past.is_sending =>
            {
                let detail = format!(
                    "{} took what the client sent {}, and did not answer, as some protocols do not",
                    attempt.backend,
                    ago(past)
                );
                self.discount_own_probe(attempt, found, Some(&detail));
                found.push(Check::Connections.unchecked(detail));
            }
            Some((past, None)) => {
                let worked = format!(
                    "the client's connection to {} worked {}",
                    attempt.backend,
                    ago(past)
                );
                self.discount_own_probe(attempt, found, Some(&worked));
                // Conntrack keeps no trace of a connection that this node drops, or that is refused.
                let would_show_failures = story.picked_by == Some(Stage::Tc) || passes;
                for finding in &mut *found {
                    match finding.result {
                        Grade::Unchecked => finding.overrule(Grade::Ok, &worked),
                        Grade::Failed if would_show_failures => {
                            finding.overrule(Grade::Warning, &worked)
                        }
                        _ => {}
                    }
                }
                let is_relapse = |pair: &&[Settled]| pair[0].1.is_some() && pair[1].1.is_none();
                let is_erratic =
                    !passes && settled.windows(2).filter(is_relapse).count() >= RELAPSES;
                found.push(match is_erratic {
                    true => Check::Connections
                        .warning(format!("{tally} have failed, now and then"), LOOK_BEYOND),
                    false => Check::Connections.ok(worked),
                });
            }
            Some((past, _))
                if past.progress.fate == Fate::Unclosed && self.hang(attempt).is_none() =>
            {
                let (backend, (_, fix)) = (attempt.backend, describe(Failure::Hung, attempt, true));
                let detail = format!(
                    "{backend} may accept and never answer: the node closed its connection {}, and it has not closed its own end",
                    ago(past)
                );
                found.push(Check::Connections.warning(detail, fix));
            }
            Some((past, Some(failure))) => {
                let entry = conntrack::get(past.tracked_as).ok().flatten();
                match failure {
                    Failure::Unanswered => bear_out(attempt, entry.as_ref(), found),
                    Failure::Unconfirmed => found.extend(self.clients_neighbour(attempt)),
                    _ => {}
                }
                let (how_far, fix) = describe(failure, attempt, entry.is_some());
                let mut finding = Check::Connections.failed(
                    format!("{tally} have failed. The last, {}, {how_far}", ago(past)),
                    fix,
                );
                let some_work = failed < settled.len();
                if some_work && failure == Failure::Hung && past.progress.is_open {
                    finding.overrule(
                        Grade::Warning,
                        "it is still waiting, and others were answered",
                    );
                } else if some_work && passes && probe.is_some_and(|it| it.lost != 0) {
                    finding.overrule(Grade::Warning, "some probes get through");
                } else if passes && matches!(failure, Failure::Unanswered | Failure::Refused) {
                    finding.fix = Some("a probe gets through now: try again, and if that fails, watch it with `proxy-agent trace`".into());
                }
                found.push(finding);
            }
        }
    }

    /// A backend may well admit the client and not the node, so silence towards the node proves nothing.
    /// Nor does anything else that its probe meets, once the client's connection has `worked`.
    pub(super) fn discount_own_probe(
        &self,
        attempt: &Attempt,
        found: &mut [Finding],
        worked: Option<&str>,
    ) {
        let Some(own) = self.own_probe(attempt) else {
            return;
        };
        let has_own_say = self
            .injected(attempt)
            .is_some_and(|it| matches!(it.reply, Reply::Silent) || it.is_dropped());
        if has_own_say || attempt.seems_the_nodes() {
            return;
        }
        for finding in found.iter_mut().filter(|it| it.result == Grade::Failed) {
            let is_from_probe = finding.is_guess
                || matches!(
                    finding.check,
                    Check::Listener | Check::Drop | Check::Ipsec | Check::Snat
                );
            match worked {
                Some(worked) if is_from_probe => finding.overrule(Grade::Ok, worked),
                None if finding.is_guess && matches!(own.reply, Reply::Silent) => {
                    finding.overrule(Grade::Unchecked, "the backend may admit the client alone")
                }
                _ => {}
            }
        }
    }
}

/// Adds what the connections to all backends together, and their ejections, show.
pub fn weigh_all(story: &Explanation, record: &Record, findings: &mut Vec<Finding>) {
    let possible = BTreeSet::from_iter(story.possible_backends());
    let ejected = story
        .backends
        .iter()
        .filter(|it| possible.contains(&it.address));
    let ejected = Vec::from_iter(ejected.filter_map(|it| Some((it.address, it.ejected.as_ref()?))));
    let are_all_ejected = !ejected.is_empty() && ejected.len() == possible.len();
    for (backend, ejection) in ejected {
        let detail = format!(
            "{backend} is ejected after {}, until {}",
            ejection.reason, ejection.until
        );
        let fix = "look at that pod; the first connection that it answers brings it back";
        let answers = |it: &Finding| {
            (it.check, it.result) == (Check::Listener, Grade::Ok) && it.backends == [backend]
        };
        let finding = match are_all_ejected && !findings.iter().any(answers) {
            true => Check::Ejection.failed(detail, fix),
            false => Check::Ejection.warning(detail, fix),
        };
        findings.push(finding.of(backend));
    }
    let is_failed = |it: &Finding| it.result == Grade::Failed && !it.backends.is_empty();
    if are_all_ejected && record.works() {
        for finding in findings.iter_mut().filter(|it| is_failed(it)) {
            finding.overrule(
                Grade::Warning,
                "the client's last connection has found a backend",
            );
        }
        return;
    }

    let seen = record
        .own
        .iter()
        .filter(|(it, _)| !it.is_attempt && possible.contains(&it.backend));
    let streak = Vec::from_iter(
        seen.clone()
            .map_while(|(it, failure)| failure.map(|_| it.backend)),
    );
    let backends = Vec::from_iter(BTreeSet::from_iter(&streak));
    let fails = |backend, is_seen: bool| {
        findings.iter().any(|it| {
            is_failed(it) && it.backends == [backend] && (it.check == Check::Connections) == is_seen
        })
    };
    let is_general = streak.len() == seen.count() || (streak.len() >= STREAK && backends.len() > 1);
    // Backends that fail their probes too are explained, and say nothing of the others.
    let is_unexplained = backends
        .iter()
        .any(|&&it| fails(it, true) && !fails(it, false));
    if is_general && is_unexplained && backends.len() < possible.len() {
        let detail = format!(
            "the client's last {} connections have all failed, at {}",
            streak.len(),
            some_of(&backends)
        );
        findings.push(Check::Connections.failed(detail, LOOK_BEYOND));
    }
}

/// The clock is coarse. Of two that seem as old, one that made its client wait is the later. For other
/// failures a probe that `passes` decides.
fn newest<'a>(settled: &[Settled<'a>], passes: bool) -> Option<Settled<'a>> {
    let age = settled.first()?.0.progress.age;
    let tied = settled
        .iter()
        .copied()
        .take_while(|(it, _)| it.progress.age == age);
    tied.max_by_key(|(_, failure)| match failure {
        Some(Failure::Unanswered | Failure::Refused) if passes => 0,
        None => 1,
        Some(_) => 2,
    })
}

/// For a client that has no connection whose end is known. It may have sent datagrams and had no answer.
fn weigh_silence(attempt: &Attempt, record: &Record, found: &mut Vec<Finding>) {
    let Some(past) = record
        .one_way
        .iter()
        .find(|it| it.backend == attempt.backend)
    else {
        for finding in found
            .iter_mut()
            .filter(|it| it.is_suspected() && !it.is_guess)
        {
            finding.result = Grade::Warning;
        }
        return;
    };
    let entry = conntrack::get(past.tracked_as).ok().flatten();
    bear_out(attempt, entry.as_ref(), found);
    let (how_far, fix) = describe(Failure::Unanswered, attempt, entry.is_some());
    found.push(Check::Connections.unchecked(format!(
        "the client's last flow to {}, {}, {how_far}. If its protocol has answers, {fix}",
        attempt.backend,
        ago(past)
    )));
}

/// The client has had no answer, so what could be the cause is taken for it. `entry` is that connection's.
fn bear_out(attempt: &Attempt, entry: Option<&conntrack::Entry>, found: &mut Vec<Finding>) {
    let is_suspect =
        |it: &Finding| it.is_suspected() || (it.check, it.result) == (Check::Ipsec, Grade::Warning);
    for finding in found.iter_mut().filter(|it| is_suspect(it)) {
        finding.result = Grade::Failed;
    }
    let source = entry.and_then(|it| it.seen_as());
    found.extend(source.and_then(|it| lost_source(attempt, it)));
}

/// A backend may be at work, and still leave requests unanswered.
fn hung_for_others(attempt: &Attempt, record: &Record) -> Option<Finding> {
    let (past, failure) = record
        .others
        .iter()
        .find(|(it, _)| it.backend == attempt.backend)?;
    (*failure == Some(Failure::Hung)).then(|| {
        let (how_far, fix) = describe(Failure::Hung, attempt, true);
        Check::Connections.warning(
            format!(
                "a connection of {}'s, {}, {how_far}",
                past.client.ip(),
                ago(past)
            ),
            fix,
        )
    })
}

/// How far a connection has got, and where to look next.
fn describe(failure: Failure, attempt: &Attempt, is_tracked: bool) -> (String, &'static str) {
    let backend = attempt.backend;
    match failure {
        Failure::Unanswered if is_tracked => ("passed this node's routes and firewall, and no answer came back".into(), LOOK_BEYOND),
        Failure::Unanswered => (
            "was given its backend and got no answer. Conntrack has no entry of it, so it may not have left this node".into(),
            "look at this node's firewall, routes and TC programs, and with `tcpdump` at what leaves it",
        ),
        Failure::Refused => ("was refused".into(), "see that the pod listens on the Service's targetPort, and that no policy rejects the client"),
        Failure::Unconfirmed => (
            "was accepted, and that answer came back to this node, but the client never acknowledged it".into(),
            "look between this node and the client: at its device's qdisc and filters, and at its own firewall",
        ),
        Failure::Stalled => (
            "got through its handshake, but what was sent since is not acknowledged".into(),
            "compare the MTUs along the way, and see that both ends are still up",
        ),
        Failure::Hung => (
            format!("sent a request to {backend}, which accepts and never answers"),
            "look at that pod's process and log, unless its protocol has no answers; `ebpf-proxy/scheduler: latency` steers round such a backend",
        ),
    }
}

fn ago(past: &Past) -> String {
    format!("{} ago", duration(past.progress.age.as_secs()))
}
