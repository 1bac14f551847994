//! Reads the firewall again when it changes. nftables tells of that. iptables-legacy, ipsets, bridges and
//! the node's addresses are polled.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::{Context, Result};
use nix::time::ClockId;
use proxy_common::fast_path::Exclusion;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::reading;
use crate::host::lookup;
use crate::netfilter::firewall::{Bridged, Digest, Ipsets, LocalAddresses, RulesAhead};
use crate::netfilter::legacy;
use crate::options::Options;

const POLL_PERIOD: Duration = Duration::from_millis(250);
/// Between two readings there is a rest of at least this long, and of so many times the CPU time
/// of the first, so that a policy engine that commits all the time does not make us spin.
const LEAST_REST: Duration = Duration::from_millis(100);
const REST_AFTER_READING: u32 = 4;
/// The same, for the part of a poll that grows with the tables.
const REST_AFTER_POLL: u32 = 50;
/// A table that is replaced while it is read makes a reading fail.
const ATTEMPTS: u32 = 5;

pub enum Reading {
    Digest(Digest),
    /// Any rule may be there.
    Failed,
}

/// What the same reading says for the fast path.
pub struct PerPacket {
    /// How many had been counted when it began.
    pub commits: u64,
    pub rules: Vec<(Exclusion, String)>,
}

/// Sends the first reading, and then each that may judge some frontend differently than the last.
/// `per_packet` gets every one, or `None` for a failure, and `rules_ahead` what changes.
pub async fn follow(
    options: Options,
    period: Duration,
    mut commits: watch::Receiver<u64>,
    readings: mpsc::Sender<Reading>,
    per_packet: watch::Sender<Option<PerPacket>>,
    rules_ahead: watch::Sender<Vec<RulesAhead>>,
) -> Result<Infallible> {
    let mut polls = interval(POLL_PERIOD);
    polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut follower = Follower {
        options,
        period,
        per_packet,
        rules_ahead,
        last: None,
        has_failed: false,
    };
    let mut last_counted = 0;
    loop {
        let counted = *commits.borrow_and_update();
        let has_commit = mem::replace(&mut last_counted, counted) != counted;
        let (reading, rest);
        (follower, reading, rest) = spawn_blocking(move || {
            let is_due = has_commit || !follower.is_current();
            let (reading, took) = timed(|| is_due.then(|| follower.read(counted)).flatten());
            (
                follower,
                reading,
                is_due.then(|| LEAST_REST.max(took * REST_AFTER_READING)),
            )
        })
        .await
        .context("the reader of the firewall has crashed")?;
        if let Some(reading) = reading {
            // The update loop reports its own end.
            let _ = readings.send(reading).await;
        }
        sleep(rest.unwrap_or_default()).await;
        tokio::select! {
        Ok(()) = commits.changed() => {}
        _ = polls.tick() => {}
        }
    }
}

struct Follower {
    options: Options,
    /// After this long it reads anyway, for what expires from a set.
    period: Duration,
    per_packet: watch::Sender<Option<PerPacket>>,
    rules_ahead: watch::Sender<Vec<RulesAhead>>,
    last: Option<Seen>,
    has_failed: bool,
}

/// What the last reading was made from.
struct Seen {
    at: Instant,
    fingerprint: u64,
    legacy_sizes: u64,
    legacy_rules: u64,
    ipsets: Ipsets,
    bridged: Arc<Bridged>,
    per_packet: Vec<(Exclusion, String)>,
    rules_ahead: Vec<RulesAhead>,
    /// If any rule needs them.
    local: Option<LocalAddresses>,
    next_full_poll: Instant,
}

impl Follower {
    /// `None` if it comes to the same as the last.
    fn read(&mut self, commits: u64) -> Option<Reading> {
        let before = self.last.take().map(|seen| seen.fingerprint);
        let read = || Seen::read(&self.options);
        let result = (1..ATTEMPTS).fold(read(), |result, _| result.or_else(|_| read()));
        let rules = result
            .as_ref()
            .ok()
            .map(|(seen, _)| seen.per_packet.clone());
        self.per_packet
            .send_replace(rules.map(|rules| PerPacket { commits, rules }));
        match result {
            Ok((seen, digest)) => {
                (self.rules_ahead)
                    .send_if_modified(|told| mem::replace(told, seen.rules_ahead.clone()) != *told);
                let is_new = before != Some(seen.fingerprint);
                (self.last, self.has_failed) = (Some(seen), false);
                is_new.then_some(Reading::Digest(digest))
            }
            Err(_) if self.has_failed => None,
            Err(error) => {
                tracing::warn!(
                    "cannot read the firewall, so netfilter translates every frontend: {error}"
                );
                self.has_failed = true;
                Some(Reading::Failed)
            }
        }
    }

    fn is_current(&mut self) -> bool {
        let seen = self
            .last
            .as_mut()
            .filter(|seen| seen.at.elapsed() < self.period);
        seen.is_some_and(|seen| seen.holds().unwrap_or(false))
    }
}

impl Seen {
    /// What is polled is taken first, so that a change meanwhile shows in the next poll.
    fn read(options: &Options) -> io::Result<(Self, Digest)> {
        let (legacy_sizes, legacy_rules) = (legacy::hash_of_sizes()?, legacy::hash_of_rules()?);
        let local = LocalAddresses::new(lookup::local_ranges()?);
        let firewall = reading::others_rules(&options.pin_path, options.replies_follow_routes)?;
        let per_packet = firewall.per_packet_rules(options.tunnel_port);
        let rules_ahead = firewall.rules_ahead();
        let (digest, ipsets) = Digest::of(firewall, local.clone())?;
        let seen = Self {
            at: Instant::now(),
            fingerprint: digest.fingerprint(),
            legacy_sizes,
            legacy_rules,
            ipsets,
            bridged: digest.bridged.clone(),
            per_packet,
            rules_ahead,
            local: (!digest.is_empty()).then_some(local),
            next_full_poll: Instant::now(),
        };
        Ok((seen, digest))
    }

    fn holds(&mut self) -> io::Result<bool> {
        if legacy::hash_of_sizes()? != self.legacy_sizes {
            return Ok(false);
        }
        if Instant::now() < self.next_full_poll {
            return Ok(true);
        }
        let (holds, took) = timed(|| {
            let has_other_addresses = match &self.local {
                Some(local) => *local != LocalAddresses::new(lookup::local_ranges()?),
                None => false,
            };
            Ok(!has_other_addresses
                && legacy::hash_of_rules()? == self.legacy_rules
                && !self.ipsets.have_changed()?
                && self.bridged.is_current()?)
        });
        self.next_full_poll = Instant::now() + took * REST_AFTER_POLL;
        holds
    }
}

/// By this thread's CPU time, which a busy node does not stretch.
fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || {
        ClockId::CLOCK_THREAD_CPUTIME_ID
            .now()
            .map(Duration::from)
            .unwrap_or_default()
    };
    let (start, result) = (now(), work());
    (result, now().saturating_sub(start))
}
