//! Decides when the engine runs: at once for each update, and by the clock for retries and checks.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use proxy_common::{Counter, ServiceId};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::engine::Engine;
use super::inquiry::Inquiry;
use super::memory;
use crate::datapath::{self, Reading};
use crate::events::{Report, Subject};
use crate::model::Reason;
use crate::source::Update;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
const FLOW_CHECK_PERIOD: Duration = Duration::from_secs(5);
/// The API server keeps an Event for an hour by default.
const EVENT_PERIOD: Duration = Duration::from_secs(20 * 60);

pub struct Driver {
    pub engine: Engine,
    pub updates: mpsc::Receiver<Update>,
    pub inquiries: mpsc::Receiver<Inquiry>,
    pub pin_path: PathBuf,
    pub node_name: String,
    pub sync_period: Duration,
}

impl Driver {
    /// Returns when the source has ended.
    pub async fn run(mut self, datapath_ready: oneshot::Receiver<()>) -> Result<()> {
        let mut refused_flows = None;
        self.check_flows(&mut refused_flows);
        while !self.engine.is_listed() {
            tokio::select! {
                update = self.updates.recv() => self.engine.receive(update.context("the source has ended")?),
                Some(inquiry) = self.inquiries.recv() => drop(inquiry),
            }
        }
        // A flow needs our programs at both of its ends, and a port that conntrack does not hold.
        datapath_ready
            .await
            .context("the programs were not attached")?;
        self.sync();
        self.engine.health.applied();
        tracing::info!("serving");
        memory::release();

        let mut retry = Retry::default();
        let mut check = JoinSet::<Result<Reading>>::new();
        let [mut checks, mut flow_checks, mut repeats] =
            [self.sync_period, FLOW_CHECK_PERIOD, EVENT_PERIOD].map(every);
        loop {
            let retry_at = retry.deadline(|| !self.engine.programmer.owed().is_empty());
            tokio::select! {
                update = self.updates.recv() => match update {
                    Some(update) => self.receive(update),
                    None => return Ok(()),
                },
                () = sleep_until(retry_at) => {
                    retry.back_off();
                    self.engine.take_up_owed();
                }
                Some(reading) = check.join_next() => self.finish_check(reading?),
                _ = checks.tick(), if check.is_empty() => {
                    let reader = self.engine.programmer.start_check();
                    check.spawn_blocking(|| reader.read());
                    continue;
                }
                _ = flow_checks.tick() => {
                    self.check_flows(&mut refused_flows);
                    continue;
                }
                _ = repeats.tick() => {
                    self.engine.reporter.repeat();
                    continue;
                }
                Some(inquiry) = self.inquiries.recv() => {
                    inquiry.answer(&self.engine.model);
                    continue;
                }
            }
            self.sync();
            self.engine.health.applied();
        }
    }

    /// Also takes what has queued up behind the update, but waits for nothing more.
    fn receive(&mut self, update: Update) {
        self.engine.receive(update);
        for _ in 0..self.updates.len() {
            if let Ok(update) = self.updates.try_recv() {
                self.engine.receive(update);
            }
        }
    }

    fn sync(&mut self) {
        let began_counting = self.engine.sync();
        if !began_counting.is_empty() {
            self.count_connections(began_counting);
        }
    }

    fn count_connections(&self, ports: Vec<ServiceId>) {
        let pin_path = self.pin_path.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = datapath::count_connections(&pin_path, &ports) {
                tracing::warn!("connections that are already open are not counted: {error:#}");
            }
        });
    }

    fn finish_check(&mut self, reading: Result<Reading>) {
        if let Err(error) = reading.and_then(|reading| self.engine.programmer.finish_check(reading))
        {
            tracing::warn!("cannot check the maps for drift: {error:#}");
        }
        self.engine.take_up_owed();
        tokio::task::spawn_blocking(memory::release);
    }

    /// Reports a full flow table for as long as the datapath goes on refusing flows.
    fn check_flows(&mut self, last: &mut Option<u64>) {
        let refused = match datapath::read_counters(&self.pin_path) {
            Ok(counters) => counters.get(Counter::FlowTableFull),
            Err(error) => return tracing::warn!("cannot read the datapath's counters: {error:#}"),
        };
        let mut problems = Vec::new();
        if last.replace(refused).is_some_and(|before| refused > before) {
            let message = "the flow table is full, so new connections fail: raise --max-flows";
            problems.push(Reason::TableFull.because(message));
        }
        let subject = Subject::Node(self.node_name.clone());
        self.engine
            .reporter
            .report(Report::new(subject, "", problems));
    }
}

/// When to try the owed writes again: soon at first, and less often while they go on failing.
#[derive(Default)]
struct Retry {
    attempts: u32,
    at: Option<Instant>,
}

impl Retry {
    fn deadline(&mut self, is_owed: impl FnOnce() -> bool) -> Option<Instant> {
        if self.at.is_none() {
            if is_owed() {
                let pause = FIRST_RETRY.saturating_mul(2_u32.saturating_pow(self.attempts));
                self.at = Some(Instant::now() + pause.min(LONGEST_RETRY));
            } else {
                self.attempts = 0;
            }
        }
        self.at
    }

    fn back_off(&mut self) {
        (self.attempts, self.at) = (self.attempts.saturating_add(1), None);
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval.reset();
    interval
}
