//! Resetting the TCP connections that are past their `max-connection-age`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use proxy_common::flow_table::Flow;
use proxy_common::{Protocol, Service, ServiceId, State, Tuple, V4, V6, mix};

use super::sockets;
use crate::bpf::program::Program;
use crate::bpf::table::{StoredAddress, Table};
use crate::bpf::{clock, flows};
use crate::datapath::growth::SharedDatapath;
use crate::reconcile::{Cause, Outcome, Resource};

const IDLE: Duration = Duration::from_secs(1);
/// The tables are walked at least this often, for the connections that will be due by the next time.
const LONGEST_ROUND: Duration = Duration::from_secs(30);

pub struct Ages {
    pin_path: PathBuf,
    datapath: SharedDatapath,
    /// Some port's limit is new.
    pub has_changed: Arc<AtomicBool>,
    /// In ticks.
    limits: HashMap<ServiceId, u32>,
    next_round: Instant,
    v4: Watched<V4>,
    v6: Watched<V6>,
    /// When the first of the node's own connections is due.
    first_socket: u32,
}

/// The flows that are due or soon will be.
type Watched<A> = HashMap<Tuple<A>, Watch>;

struct Watch {
    due: u32,
    /// Both directions' sequence and acknowledgement numbers, and since when they are these.
    progress: Option<([(u32, u16); 2], Instant)>,
}

/// From when a connection is reset if it is idle. Those that were opened together are spread over a tenth of the age.
fn due(opened: u32, age: u32, salt: u32) -> u32 {
    opened + 1 + age + (mix(salt.into()) % u64::from(age / 10 + 1)) as u32
}

fn is_overdue(opened: u32, age: u32, now: u32) -> bool {
    now > opened + 2 * age
}

impl Ages {
    pub fn new(pin_path: PathBuf, datapath: SharedDatapath) -> Self {
        Self {
            pin_path,
            datapath,
            has_changed: Arc::default(),
            limits: HashMap::new(),
            next_round: Instant::now(),
            v4: Watched::new(),
            v6: Watched::new(),
            first_socket: 0,
        }
    }

    fn begin_round(&mut self, now: u32) -> Result<()> {
        let mut limits = HashMap::new();
        Table::<ServiceId, Service>::open(&self.pin_path, "services")?.scan(|id, service| {
            limits.extend(Some((id, service.limits.max_age)).filter(|&(_, age)| age != 0));
        })?;
        self.limits = limits;
        // What opens after this is not due before the next.
        let Some(&shortest) = self.limits.values().min() else {
            (self.v4, self.v6) = Default::default();
            return Ok(());
        };
        let round = clock::from_ticks(shortest).min(LONGEST_ROUND);
        let horizon = now + proxy_common::ticks(2 * round.as_nanos() as u64);
        let earlier = (std::mem::take(&mut self.v4), std::mem::take(&mut self.v6));
        (self.v4, self.v6) = (
            self.find(earlier.0, horizon)?,
            self.find(earlier.1, horizon)?,
        );
        (self.next_round, self.first_socket) = (Instant::now() + round, 0);
        Ok(())
    }

    fn find<A: StoredAddress>(&self, mut earlier: Watched<A>, horizon: u32) -> Result<Watched<A>> {
        let mut watched = Watched::new();
        flows::scan::<A>(&self.pin_path, |key, flow, _| {
            // The entry node sees to a flow from the tunnel.
            let is_ours = key.protocol == Protocol::Tcp
                && key.attempt == 0
                && !flow.state.has(State::FROM_TUNNEL);
            if let Some(&age) = self
                .limits
                .get(&flow.service)
                .filter(|_| is_ours && !flow.state.phase().is_over())
                && let due = due(flow.opened, age, flow.initial_sequence)
                && due <= horizon
            {
                let progress = earlier.remove(&key).and_then(|it| it.progress);
                watched.insert(key, Watch { due, progress });
            }
        })?;
        Ok(watched)
    }

    fn reset_idle<A: StoredAddress>(&self, watched: &mut Watched<A>, now: u32) -> Result<()> {
        if watched.values().all(|watch| watch.due > now) {
            return Ok(());
        }
        // The tables must not be replaced meanwhile.
        let mut datapath = self.datapath.lock();
        let table = Table::<Tuple<A>, Flow<A>>::open_family(&self.pin_path, "flows", A::FAMILY)?;

        for (key, watch) in watched.iter_mut().filter(|(_, watch)| watch.due <= now) {
            let stored = table.get(key)?.filter(|it| !it.state.phase().is_over());
            let Some((flow, &age)) =
                stored.and_then(|it| Some((it, self.limits.get(&it.service)?)))
            else {
                watch.due = u32::MAX;
                continue;
            };
            // Another connection may have its port by now.
            watch.due = due(flow.opened, age, flow.initial_sequence);
            let progress = [flow.requests, flow.replies].map(|it| (it.sequence, it.checked));
            let unchanged = watch.progress.filter(|(before, _)| *before == progress);
            let (_, since) = watch
                .progress
                .insert(unchanged.unwrap_or((progress, Instant::now())));
            if watch.due <= now
                && flow.state.has(State::REPLIED)
                && (since.elapsed() >= IDLE || is_overdue(flow.opened, age, now))
            {
                flows::run_on(datapath.program(Program::ResetFlow)?, *key)
                    .context("cannot run the program reset_flow")?;
            }
        }
        Ok(())
    }

    fn abort_idle_sockets(&mut self, now: u32) -> Result<()> {
        let mut first = u32::MAX;
        sockets::abort(&self.pin_path, |socket, idle| {
            self.limits.get(&socket.service).is_some_and(|&age| {
                let due = due(socket.opened, age, socket.clock);
                first = first.min(due);
                due <= now && (idle >= IDLE || is_overdue(socket.opened, age, now))
            })
        })?;
        self.first_socket = first;
        Ok(())
    }
}

impl Resource for Ages {
    const NAME: &str = "the connections that have a greatest age";
    const LONGEST_PAUSE: Duration = Duration::from_millis(250);
    const REST: u32 = 4;
    type Desired = ();

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<()>> {
        let now = clock::now()?;
        if self.has_changed.swap(false, Relaxed)
            || self.limits.is_empty()
            || Instant::now() >= self.next_round
        {
            self.begin_round(now)?;
        }
        if self.limits.is_empty() {
            return Ok(Outcome::InSync {
                desired: (),
                writes: 0,
            });
        }
        let (mut v4, mut v6) = (std::mem::take(&mut self.v4), std::mem::take(&mut self.v6));
        let outcome = self
            .reset_idle(&mut v4, now)
            .and(self.reset_idle(&mut v6, now));
        (self.v4, self.v6) = (v4, v6);
        if self.first_socket <= now {
            self.abort_idle_sockets(now)
                .context("cannot close the node's own connections")?;
        }
        outcome.map(|()| Outcome::Pending)
    }
}
