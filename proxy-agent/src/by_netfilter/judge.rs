//! Says of each frontend who translates it, as its Service is written.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use proxy_common::Protocol;

use super::follow::Reading;
use super::tally::{ByRule, LOSSES, Moved, Tally};
use crate::model::{Frontend, ObjectName, Problem, RANGES, Reason, ServicePort};
use crate::netfilter::firewall::Digest;
use crate::registry::add;

/// One rule can move every Service, as firewalld's does. Beyond so many, the Node gets the Event.
const MOST_SERVICE_EVENTS: usize = 100;
const UNREAD: &str = "the firewall, which cannot be read";

pub struct Judge {
    reading: Reading,
    pub tally: Tally,
    /// The Services that have an Event of their own.
    told: HashSet<ObjectName>,
    /// The other Services that have such a frontend.
    untold: HashSet<ObjectName>,
    frontends: Gauge,
}

impl Judge {
    pub fn new(registry: &mut Registry) -> Self {
        Self {
            reading: Reading::Digest(Digest::default()),
            tally: Tally::default(),
            told: HashSet::new(),
            untold: HashSet::new(),
            frontends: add(
                registry,
                "ebpf_proxy_netfilter_frontends",
                "Frontends that netfilter translates, because a rule of the firewall needs that",
            ),
        }
    }

    /// Every Service has to be judged again after this.
    pub fn obey(&mut self, reading: Reading) {
        self.reading = reading;
    }

    /// Sets `by_netfilter` and `untagged` on the frontends that need it.
    pub fn judge(&mut self, service: &ObjectName, ports: &mut [ServicePort]) -> Vec<Problem> {
        let mut moved = Vec::new();
        let untagged = matches!(&self.reading, Reading::Digest(digest) if digest.reads_priority());
        for port in ports {
            for frontend in &mut port.frontends {
                (frontend.by_netfilter, frontend.untagged) =
                    (is_always_netfilters(port.name.protocol), untagged);
            }
            let rules = self.reading.rules_for(port);
            for (frontend, rule) in port.frontends.iter_mut().zip(rules) {
                frontend.by_netfilter = rule.is_some();
                moved.extend(rule.map(|rule| Moved {
                    address: frontend.address,
                    protocol: port.name.protocol,
                    rule,
                }));
            }
        }
        let problems = self.problems(service, &moved);
        self.frontends.inc_by(moved.len() as i64);
        self.frontends
            .dec_by(self.tally.set(service, moved).len() as i64);
        problems
    }

    /// For the Services that have no Event of their own.
    pub fn node_problems(&self) -> Vec<Problem> {
        if self.untold.is_empty() {
            return Vec::new();
        }
        let rules = self.tally.by_rule().into_iter();
        let problem = |most: ByRule| {
            Reason::TranslatedByNetfilter.because(format!(
                "netfilter translates many Services, without {LOSSES}, chiefly because of {}",
                most.rule
            ))
        };
        Vec::from_iter(rules.max_by_key(|it| it.frontends).map(problem))
    }

    fn problems(&mut self, service: &ObjectName, moved: &[Moved]) -> Vec<Problem> {
        self.told.remove(service);
        self.untold.remove(service);
        if moved.is_empty() {
            Vec::new()
        } else if self.told.len() < MOST_SERVICE_EVENTS {
            self.told.insert(service.clone());
            let rules = ByRule::group(moved.iter().map(|it| (None, it))).into_iter();
            rules
                .map(|it| Reason::TranslatedByNetfilter.because(it.to_string()))
                .collect()
        } else {
            self.untold.insert(service.clone());
            Vec::new()
        }
    }
}

/// A new port changes SCTP's CRC by the packet's length, which a first fragment does not tell. Netfilter
/// reassembles it. That is no news to anybody, since SCTP has no fast path, retries or tunnel to lose.
fn is_always_netfilters(protocol: Protocol) -> bool {
    protocol == Protocol::Sctp
}

impl Reading {
    /// For each frontend, a rule that needs netfilter to translate it. May be empty if none does.
    pub(super) fn rules_for(&mut self, port: &ServicePort) -> Vec<Option<Arc<str>>> {
        match self {
            _ if is_always_netfilters(port.name.protocol) => Vec::new(),
            Self::Failed => vec![Some(UNREAD.into()); port.frontends.len()],
            Self::Digest(digest) if !digest.is_about(port.name.family, port.name.protocol) => {
                Vec::new()
            }
            Self::Digest(digest) => {
                let frontends = Vec::from_iter(port.frontends.iter().map(|it| it.address));
                let members = port.sets().into_iter().flatten();
                let mut backends = Vec::from_iter(members.map(|it| it.address));
                backends.extend(&port.serving);
                backends.sort();
                backends.dedup();
                match *port.name.name == *RANGES {
                    true => Vec::from_iter(
                        port.frontends
                            .iter()
                            .map(|it| judge_range(digest, port.name.protocol, it, &backends)),
                    ),
                    false => digest.judge(port.name.protocol, &frontends, &backends),
                }
            }
        }
    }
}

/// A rule about any of its ports moves the whole range. Every port is tried at the frontend and at one backend,
/// since all pairs would be too many.
fn judge_range(
    digest: &mut Digest,
    protocol: Protocol,
    range: &Frontend,
    backends: &[SocketAddr],
) -> Option<Arc<str>> {
    let at_each_port =
        |at: &SocketAddr| Vec::from_iter(range.ports().map(|port| SocketAddr::new(at.ip(), port)));
    let at_first_port = Vec::from_iter(
        backends
            .iter()
            .map(|it| SocketAddr::new(it.ip(), range.address.port())),
    );
    let mut first_rule = |frontends: &[_], backends: &[_]| {
        digest
            .judge(protocol, frontends, backends)
            .into_iter()
            .flatten()
            .next()
    };
    first_rule(&at_each_port(&range.address), &at_first_port)
        .or_else(|| first_rule(&[range.address], &at_each_port(backends.first()?)))
}
