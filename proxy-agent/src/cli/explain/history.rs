//! The last minute's connections to the frontends that are asked about.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use netlink_packet_netfilter::conntrack::Status;
use proxy_common::{Family, Hop, Protocol, State, V4, V6};

use super::decision::Connection;
use crate::bpf::flows;
use crate::bpf::table::StoredAddress;
use crate::cli::flows::progress::{Failure, Fate, Meter, Progress, TrackedMeter, always_answers};
use crate::cli::flows::{ends, tracked_as};
use crate::netfilter::conntrack::{self, Direction};

/// As long as the flow table keeps a connection that is closed or unanswered.
const RECENT: Duration = Duration::from_secs(60);
/// Of other clients' connections to a frontend, a sample is enough.
const MOST_OF_OTHERS: usize = 1024;

type Frontend = (SocketAddr, Protocol);

#[derive(Default)]
pub struct History {
    frontends: HashMap<Frontend, Vec<Past>>,
    /// For each client, when its newest flow to any Service was opened, and where that came in.
    hops: HashMap<IpAddr, Option<(u32, Hop)>>,
    /// The UDP backends that have answered any flow, at any frontend.
    answering: HashSet<SocketAddr>,
}

pub struct Past {
    pub client: SocketAddr,
    pub backend: SocketAddr,
    pub progress: Progress,
    /// The connection has gone on to another backend.
    pub is_attempt: bool,
    pub tracked_as: Direction,
    /// Its client has sent more since the first reading, and so waits for no answer.
    pub is_sending: bool,
}

impl Past {
    /// Whether a second reading may show that it only ever sends.
    pub fn may_be_sending(&self) -> bool {
        let Progress {
            is_open,
            received,
            fate,
            ..
        } = self.progress;
        is_open
            && received == Some(0)
            && matches!(fate, Fate::Ignored | Fate::Failed(Failure::Stalled))
    }
}

impl History {
    pub fn read(pin_path: &Path, connections: &[Connection]) -> Result<Self> {
        let mut history = Self::default();
        for it in connections {
            history
                .frontends
                .entry((it.destination, it.protocol))
                .or_default();
            history.hops.insert(it.source, None);
        }
        history.add_flows::<V4>(pin_path)?;
        history.add_flows::<V6>(pin_path)?;
        if let Err(error) = history.add_tracked() {
            tracing::warn!(
                "what netfilter translates is left out, as conntrack cannot be read: {error}"
            );
        }
        for pasts in history.frontends.values_mut() {
            pasts.sort_by_key(|it| it.progress.age);
        }
        Ok(history)
    }

    pub fn reread(&mut self, pin_path: &Path, connections: &[Connection]) -> Result<()> {
        let before = std::mem::replace(self, Self::read(pin_path, connections)?);
        let before = HashMap::<_, _>::from_iter(
            before
                .frontends
                .into_values()
                .flatten()
                .map(|it| (it.tracked_as, it)),
        );
        for past in self
            .frontends
            .values_mut()
            .flatten()
            .filter(|it| it.may_be_sending())
        {
            let before = before.get(&past.tracked_as);
            if before.is_some_and(|it| {
                it.is_sending
                    || it
                        .progress
                        .sent
                        .is_some_and(|sent| sent != 0 && Some(sent) < past.progress.sent)
            }) {
                (past.is_sending, past.progress.fate) = (true, Fate::Ignored);
            }
        }
        Ok(())
    }

    /// Every client's, the newest first.
    pub fn to(&self, frontend: SocketAddr, protocol: Protocol) -> &[Past] {
        self.frontends
            .get(&(frontend, protocol))
            .map_or(&[], Vec::as_slice)
    }

    /// Whether a frontend is known to answer what it is sent.
    pub fn answers(&self, frontend: SocketAddr, protocol: Protocol) -> bool {
        let mut pasts = self.to(frontend, protocol).iter();
        let answers_elsewhere =
            |it: &Past| protocol == Protocol::Udp && self.answering.contains(&it.backend);
        always_answers(frontend.port())
            || pasts.any(|it| it.progress.fate == Fate::Answered || answers_elsewhere(it))
    }

    pub fn hop_of(&self, client: IpAddr) -> Option<Hop> {
        self.hops.get(&client)?.map(|(_, hop)| hop)
    }

    fn add_flows<A: StoredAddress>(&mut self, pin_path: &Path) -> Result<()> {
        if !self
            .hops
            .keys()
            .any(|&client| Family::of(client) == A::FAMILY)
        {
            return Ok(());
        }
        let meter = Meter::start()?;
        flows::scan::<A>(pin_path, |key, flow, _| {
            let [client, frontend] = ends(&key);
            let hop = self.hops.get_mut(&client.ip());
            let is_own = hop.is_some();
            if let Some(hop) = hop.filter(|it| it.is_none_or(|(opened, _)| opened <= flow.opened)) {
                *hop = Some((flow.opened, flow.client));
            }
            if key.protocol == Protocol::Udp && flow.state.has(State::REPLIED) {
                self.answering.insert(ends(&flow.inside)[1]);
            }
            let Some(pasts) = self.frontends.get_mut(&(frontend, key.protocol)) else {
                return;
            };
            if meter.since(flow.last_seen) > RECENT
                || flow.state.has(State::ENDED)
                || (!is_own && pasts.len() >= MOST_OF_OTHERS)
            {
                return;
            }
            // An old connection that goes on says nothing of new ones.
            let progress = meter.read(&key, flow);
            if progress.age <= RECENT || progress.fate == Fate::Failed(Failure::Stalled) {
                pasts.push(Past {
                    client,
                    backend: ends(&flow.inside)[1],
                    progress,
                    is_attempt: key.attempt != 0,
                    tracked_as: tracked_as(&key, flow),
                    is_sending: false,
                });
            }
        })
    }

    /// TC follows some of those that netfilter translates, and knows more of them.
    fn add_tracked(&mut self) -> std::io::Result<()> {
        let followed =
            HashSet::<_>::from_iter(self.frontends.values().flatten().map(|it| it.tracked_as));
        let meter = TrackedMeter::open();
        conntrack::each_with(Status::DstNat, |entry| {
            if let Some((request, reply)) = entry.request().zip(entry.reply())
                && let Some(pasts) = self
                    .frontends
                    .get_mut(&(request.destination, request.protocol))
                && self.hops.contains_key(&request.source.ip())
                && !followed.contains(&request)
            {
                let past = Past {
                    client: request.source,
                    backend: reply.source,
                    progress: meter.read(&entry, &request),
                    is_attempt: false,
                    tracked_as: request,
                    is_sending: false,
                };
                pasts.extend((past.progress.age <= RECENT).then_some(past));
            }
        })
    }
}
