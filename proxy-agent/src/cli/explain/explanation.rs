//! What `explain` prints.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};

use proxy_common::Rule;
use serde::Serialize;

use crate::cli::ejections::Ejection;
use crate::cli::output::{or_empty, word, write_row, write_table};
use crate::model::Exclusion;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub destination: SocketAddr,
    pub protocol: &'static str,
    pub from: IpAddr,
    pub client: String,
    pub service: Option<String>,
    pub port: Option<Box<str>>,
    pub frontend: Option<&'static str>,
    pub outcome: Verdict,
    pub rule: String,
    pub reason: String,
    pub set: Option<String>,
    pub scheduler: Option<&'static str>,
    pub source_nat: Option<bool>,
    /// Whether its established packets may take the fast path, and if not, why.
    pub fast_path: Option<bool>,
    pub slow_because: Option<&'static str>,
    /// Known when affinity, a hash or a lack of choice settles it.
    pub backend: Option<SocketAddr>,
    pub backends: Vec<Candidate>,
    pub left_out: Vec<LeftOut>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Served,
    Refused,
    Dropped,
    Untouched,
}

#[derive(Serialize)]
pub struct Candidate {
    pub address: SocketAddr,
    pub weight: u16,
    /// If the Service counts them.
    pub connections: Option<u64>,
    /// For this client.
    pub ejected: Option<Ejection>,
}

#[derive(Serialize)]
pub struct LeftOut {
    pub address: SocketAddr,
    pub reason: &'static str,
}

impl Explanation {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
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
            (
                "Source NAT",
                self.source_nat
                    .map(|nat| if nat { "yes" } else { "no" }.to_owned()),
            ),
            (
                "Fast path",
                self.fast_path.map(|_| {
                    self.slow_because
                        .map_or("yes, unless it has IPsec or a helper".into(), |why| {
                            format!("no: {why}")
                        })
                }),
            ),
        ];
        let notes = self.notes.iter().map(|note| ("Note", Some(note.clone())));
        for (title, fact) in facts.into_iter().chain(notes) {
            if let Some(fact) = fact {
                write_row(out, &[title, &fact], ["Destination".len(), 0])?;
            }
        }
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
                ejected,
            } = candidate;
            [
                address.to_string(),
                weight.to_string(),
                or_empty(*connections),
                ejected.as_ref().map_or(status.to_owned(), |it| {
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
}

pub fn describe_rule(rule: Rule) -> &'static str {
    match rule {
        Rule::ClusterPolicy => "the traffic policy is Cluster, so backends on any node serve",
        Rule::InternalPolicyLocal => {
            "internalTrafficPolicy is Local, so this node's backends serve"
        }
        Rule::ExternalPolicyLocal => {
            "externalTrafficPolicy is Local, so this node's backends serve"
        }
        Rule::InsideClient => {
            "externalTrafficPolicy is Local, but a client in the cluster may use any backend"
        }
        Rule::PreferLocal => "prefer-local is on, and this node has ready backends",
        Rule::NotAnEntryNode => "ebpf-proxy/entry-nodes closes this node to outside clients",
        Rule::NoEndpoints => "the port has no usable endpoint",
        Rule::NoLocalEndpoints => {
            "the traffic policy is Local, and this node has no usable endpoint"
        }
    }
}

pub fn describe_exclusion(exclusion: Exclusion) -> &'static str {
    match exclusion {
        Exclusion::NotReady => "not ready",
        Exclusion::Terminating => "terminating, and others are ready",
        Exclusion::ZeroWeight => "its weight is 0",
        Exclusion::HintedForAnotherNode => "its hints are for another node",
        Exclusion::HintedForAnotherZone => "its hints are for another zone",
        Exclusion::OnAnotherNode => "not local: on another node",
        Exclusion::OnThisNode => "on this node, where all are at local-max-connections",
    }
}
