//! `flows --summary`: who talks to which Service and backend, and how that goes.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::progress::{Fate, always_answers, is_for_http};
use super::row::Row;
use crate::cli::output::or_empty;

pub const HEADER: [&str; 10] = [
    "CLIENT",
    "SERVICE",
    "PROTOCOL",
    "BACKEND",
    "CONNECTIONS",
    "OPEN",
    "FAILURES",
    "CONNECT",
    "SENT",
    "RECEIVED",
];

/// The connections from one address to one backend.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Total {
    pub client: IpAddr,
    pub service: Option<String>,
    pub protocol: String,
    pub backend: SocketAddr,
    pub connections: u64,
    pub open: u64,
    pub failures: u64,
    /// The median.
    pub connect_microseconds: Option<u64>,
    pub bytes_sent: Option<u64>,
    pub bytes_received: Option<u64>,
}

/// In the order of [`Total::rank`].
pub fn of(rows: &[Row]) -> Vec<Total> {
    let measured = rows.iter().filter_map(|row| Some((row, row.progress?)));
    let answered = measured.clone().filter(|(_, it)| it.fate == Fate::Answered);
    let answering = HashSet::<_>::from_iter(answered.map(|(row, _)| (row.frontend, row.protocol)));
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (row, progress) in measured {
        let answers = always_answers(row.frontend.port())
            || answering.contains(&(row.frontend, row.protocol))
            || (progress.fate == Fate::Ignored && is_for_http([row.frontend, row.backend]));
        let has_failed = progress
            .fate
            .failure(row.tracked_as.protocol, answers)
            .is_some();
        let key = (row.client.ip(), &row.service, row.protocol, row.backend);
        groups.entry(key).or_default().push((progress, has_failed));
    }
    let totals = groups
        .into_iter()
        .map(|((client, service, protocol, backend), group)| {
            let each = || group.iter().map(|(progress, _)| progress);
            let add = |a, b| a + b;
            let mut times = Vec::from_iter(each().filter_map(|it| it.connect_time));
            times.sort_unstable();
            Total {
                client,
                service: service.clone(),
                protocol: protocol.into(),
                backend,
                connections: group.len() as u64,
                open: each().filter(|it| it.is_open).count() as u64,
                failures: group.iter().filter(|(_, has_failed)| *has_failed).count() as u64,
                connect_microseconds: times.get(times.len() / 2).map(|it| it.as_micros() as u64),
                bytes_sent: each().filter_map(|it| it.sent).map(u64::from).reduce(add),
                bytes_received: each()
                    .filter_map(|it| it.received)
                    .map(u64::from)
                    .reduce(add),
            }
        });
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(Total::rank);
    totals
}

impl Total {
    /// Failures come first, and then the busiest.
    pub fn rank(&self) -> impl Ord + use<> {
        std::cmp::Reverse((self.failures, self.connections))
    }

    pub fn cells(&self) -> [String; 10] {
        let time = self.connect_microseconds.map(Duration::from_micros);
        [
            self.client.to_string(),
            or_empty(self.service.as_ref()),
            self.protocol.clone(),
            self.backend.to_string(),
            self.connections.to_string(),
            self.open.to_string(),
            self.failures.to_string(),
            or_empty(time.map(|it| format!("{:.2}ms", it.as_secs_f64() * 1e3))),
            or_empty(self.bytes_sent.map(size)),
            or_empty(self.bytes_received.map(size)),
        ]
    }
}

fn size(bytes: u64) -> String {
    let units = [("Gi", 30), ("Mi", 20), ("Ki", 10)];
    match units.into_iter().find(|(_, shift)| bytes >> shift >= 10) {
        Some((unit, shift)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}
