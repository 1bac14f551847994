//! Keeping the chains and their sets as the plan wants them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use prometheus_client::metrics::counter::Counter;
use proxy_common::{Family, V4, V6, mix};
use rtnetlink::packet_core::NLM_F_CREATE;
use tokio::sync::watch;
use tracing::{debug, warn};

use super::forward::ForwardRules;
use super::layout::Layout;
use super::pace::Pace;
use super::sets::{self, Batch};
use super::settings::Settings;
use super::{chains, ejections, hooks, lease, localhost, udp};
use crate::bpf::table::StoredAddress;
use crate::config::Config;
use crate::host::kernel::{families, has_ipv6};
use crate::model::{ObjectName, ServicePort};
use crate::netfilter::firewall::RulesAhead;
use crate::netfilter::{changes, ipvs, nftables};
use crate::options::{NodeNetwork, Options};
use crate::plan::nat::{Mirror, Node, Port};
use crate::reconcile::{Cause, Outcome, Reconciler, Resource, changes_of};
use crate::rules::{self, TABLE, invalid};

/// How often the writer looks for drift and ejections, and whether a commit that had to wait may go.
const TICK: Duration = Duration::from_millis(250);
/// After a failure the sets are read again, which is too slow to repeat at each tick.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// More than this, as at a first start, is split between frontends, to bound a commit's memory.
const ELEMENTS_PER_COMMIT: usize = 8192;
/// Reading large sets is slow. They are not read for drift again until this many times as long has passed.
const REST_AFTER_READING: u32 = 200;

/// One Service's, by family.
#[derive(Default)]
pub struct Ports(Vec<Port<V4>>, Vec<Port<V6>>);

/// What the writer shares with other threads.
#[derive(Default)]
pub struct Inbox {
    services: Mutex<BTreeMap<ObjectName, Ports>>,
    /// True from the first sync on, and sent again with each.
    submitted: watch::Sender<bool>,
    pub is_working: watch::Sender<bool>,
    others_have_committed: AtomicBool,
}

/// What the rules depend on, and may change: see [`Settings`].
#[derive(PartialEq)]
struct Circumstances {
    network: NodeNetwork,
    has_ipvs_device: bool,
    has_ranges: bool,
    has_forward_rules: bool,
    drops_invalid: Vec<Family>,
    rules_ahead: Vec<RulesAhead>,
}

pub struct Writer {
    options: Options,
    seed: u64,
    network: watch::Receiver<Option<NodeNetwork>>,
    rules_ahead: watch::Receiver<Vec<RulesAhead>>,
    inbox: Arc<Inbox>,
    v4: Mirror<V4>,
    v6: Mirror<V6>,

    forward_rules: ForwardRules,
    layout: Option<(Circumstances, Layout)>,
    /// The handle of the table that the mirrors describe. `None` while they cannot be trusted.
    table: Option<u64>,
    /// Others have committed since the sets were read.
    may_have_drifted: bool,
    next_reading: Instant,
    next_try: Instant,
    pace: Pace,
}

impl Ports {
    pub fn push(&mut self, port: &ServicePort) {
        self.0.extend(Port::new(port));
        self.1.extend(Port::new(port));
    }
}

impl Inbox {
    pub fn submit(&self, services: &mut BTreeMap<ObjectName, Ports>) {
        if !services.is_empty() || !*self.submitted.borrow() {
            self.services().extend(mem::take(services));
            self.submitted.send_replace(true);
        }
    }

    fn note_others_commit(&self) {
        self.others_have_committed.store(true, Ordering::Relaxed);
    }

    pub fn services(&self) -> MutexGuard<'_, BTreeMap<ObjectName, Ports>> {
        self.services.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Resource for Writer {
    const NAME: &str = "netfilter's DNAT";
    type Desired = ();

    fn reconcile(&mut self, cause: Cause) -> Result<Outcome<()>> {
        if !*self.inbox.submitted.borrow() || Instant::now() < self.next_try {
            return Ok(Outcome::Pending);
        }
        let is_retry = self.table.is_none();
        // At ticks alone, since others may commit all the time.
        let others = &self.inbox.others_have_committed;
        let written = self.write(cause == Cause::Period && others.swap(false, Ordering::Relaxed));
        let works = written.is_ok();
        if !works {
            self.table = None;
            if is_retry {
                self.next_try = Instant::now() + RETRY_PAUSE;
            }
        }
        (self.inbox.is_working).send_if_modified(|state| mem::replace(state, works) != works);
        let writes =
            written.with_context(|| format!("cannot write nftables table inet {TABLE}"))?;
        // With a commit still to come, a flow could return to the backend that it is to leave.
        if !self.v4.is_dirty() && !self.v6.is_dirty() {
            udp::sweep(&mut self.v4, &mut self.v6).context("cannot delete stale UDP flows")?;
        }
        if cause == Cause::Period {
            let pin_path = &self.options.pin_path;
            self.v4.set_ejected(ejections::read::<V4>(pin_path)?);
            self.v6.set_ejected(ejections::read::<V6>(pin_path)?);
        }
        Ok(Outcome::InSync {
            desired: (),
            writes,
        })
    }
}

impl Writer {
    pub(super) fn new(
        config: &Config,
        network: watch::Receiver<Option<NodeNetwork>>,
        rules_ahead: watch::Receiver<Vec<RulesAhead>>,
        inbox: Arc<Inbox>,
    ) -> Self {
        let now = Instant::now();
        Self {
            options: config.datapath.clone(),
            seed: (config.node_name.bytes()).fold(0, |seed, byte| mix(seed ^ u64::from(byte))),
            network,
            rules_ahead,
            inbox,
            v4: Mirror::default(),
            v6: Mirror::default(),
            forward_rules: ForwardRules::default(),
            layout: None,
            table: None,
            may_have_drifted: false,
            next_reading: now,
            next_try: now,
            pace: Pace::new(config.min_sync_period, now),
        }
    }

    /// Before the programs are attached. Those of an earlier release may be serving the pinned Services to
    /// clients that ours leave to netfilter.
    pub fn prepare(&mut self) -> Result<()> {
        let has_chains = nftables::has_chain(Inet, TABLE, hooks::OUTPUT.search)?;
        if !has_chains && !self.inbox.services().is_empty() {
            self.write(false).context("cannot write netfilter's DNAT")?;
        }
        Ok(())
    }

    /// Runs until it fails or is dropped.
    pub async fn follow(self, repairs: Counter) -> Result<Infallible> {
        let inbox = Arc::clone(&self.inbox);
        let others = changes::subscribe()?.inspect(|_| inbox.note_others_commit());
        // Nobody has been listening so far.
        inbox.note_others_commit();
        let ours = stream::select(
            changes_of(inbox.submitted.subscribe()),
            stream::select(
                changes_of(self.network.clone()),
                changes_of(self.rules_ahead.clone()),
            ),
        );
        let writer = Reconciler::new(TICK, repairs).start(self)?;
        writer.wake_on(stream::select(ours, others)).await
    }

    /// Returns the number of repairs. They do not wait for the pace.
    fn write(&mut self, is_suspect: bool) -> Result<u64> {
        let was_known = self.table.is_some();
        let mut repairs = self.keep_rules(is_suspect)?;
        let mut batch = Batch::default();
        if self.table.is_none() || (self.may_have_drifted && Instant::now() >= self.next_reading) {
            repairs += self.read_sets(&mut batch)?;
        }
        if !was_known || repairs != 0 || self.pace.allows(Instant::now()) {
            self.write_elements(batch)?;
        }
        Ok(if was_known { repairs } else { 0 })
    }

    /// Returns 1 if somebody else had changed them.
    fn keep_rules(&mut self, is_suspect: bool) -> Result<u64> {
        self.may_have_drifted |= is_suspect;
        let network = self.network.borrow().clone().unwrap_or_default();
        let has_forward_rules = (self.forward_rules).exist(is_suspect || self.layout.is_none())?;
        let mut drops_invalid = Vec::new();
        if has_forward_rules && invalid::are_to_be_dropped(&self.options) {
            for family in families() {
                drops_invalid.extend((!rules::has_forward_chain(family)?).then_some(family));
            }
        }
        let found = Circumstances {
            network,
            has_ipvs_device: ipvs::has_device(),
            has_ranges: self.has_ranges(),
            has_forward_rules,
            drops_invalid,
            rules_ahead: self.rules_ahead.borrow().clone(),
        };
        let known = self.layout.take_if(|(made_for, _)| *made_for == found);
        let is_new = known.is_none();
        let current = known.unwrap_or_else(|| self.adopt(found));
        let (_, layout) = self.layout.insert(current);
        if !is_new && !is_suspect && self.table.is_some() {
            return Ok(0);
        }
        let is_intact = layout.is_in_kernel()?;
        if !is_intact {
            layout
                .write()
                .context("DNAT needs nf_tables' nat, numgen, hash, fib, ct and reject modules")?;
        }
        lease::renew();
        // A ruleset that was saved and loaded again has our rules, with the elements of that time.
        if self.table != nftables::table_handle(Inet, TABLE)? || !is_intact {
            self.table = None;
        }
        Ok(u64::from(!is_intact && !is_new))
    }

    fn has_ranges(&self) -> bool {
        self.v4.has_ranges || self.v6.has_ranges
    }

    fn adopt(&mut self, found: Circumstances) -> (Circumstances, Layout) {
        let settings = Settings {
            options: &self.options,
            network: &found.network,
            has_ipvs_device: found.has_ipvs_device,
            has_ranges: found.has_ranges,
            has_forward_rules: found.has_forward_rules,
            drops_invalid: &found.drops_invalid,
            rules_ahead: &found.rules_ahead,
        };
        if !found.has_forward_rules
            && let Err(error) = invalid::make_harmless(&self.options)
        {
            warn!(
                "a segment outside conntrack's window may end a connection that netfilter translates: {error:#}"
            );
        }
        let node = |family| Node {
            masquerade_all: self.options.masquerade_all,
            detects_pods: !settings.pod_signs(family).is_empty(),
            seed: self.seed,
        };
        self.v4.set_node(node(Family::V4));
        self.v6.set_node(node(Family::V6));
        let mut layout = chains::layout(settings);
        localhost::add_to(&mut layout, settings);
        (found, layout)
    }

    /// Returns how many frontends and stray elements were not as the mirrors had them.
    fn read_sets(&mut self, strays: &mut Batch) -> Result<u64> {
        let (start, table) = (Instant::now(), nftables::table_handle(Inet, TABLE)?);
        let differing = self.v4.take_up(sets::read(strays)?) + self.v6.take_up(sets::read(strays)?);
        (self.table, self.may_have_drifted) = (table, false);
        self.next_reading = start + start.elapsed() * REST_AFTER_READING;
        Ok((differing + strays.len) as u64)
    }

    fn write_elements(&mut self, mut batch: Batch) -> Result<()> {
        let (start, services) = (Instant::now(), mem::take(&mut *self.inbox.services()));
        for (name, Ports(v4, v6)) in services {
            self.v4.set_service(name.clone(), v4);
            if has_ipv6() {
                self.v6.set_service(name, v6);
            }
        }
        if self
            .layout
            .as_ref()
            .is_some_and(|(made_for, _)| made_for.has_ranges != self.has_ranges())
        {
            let table = self.table;
            self.keep_rules(false)?;
            // The elements are as they were.
            self.table = table;
        }
        let elements = gather(&mut self.v4, &mut batch)?
            + gather(&mut self.v6, &mut batch)?
            + commit(&mut batch)?;
        if elements != 0 {
            self.pace.spend(start);
            debug!(elements, took = ?start.elapsed(), "wrote netfilter's sets");
        }
        Ok(())
    }
}

/// Puts every change into `batch`. Returns the number of elements that it had to commit to make room.
fn gather<A: StoredAddress>(mirror: &mut Mirror<A>, batch: &mut Batch) -> Result<usize> {
    let mut committed = 0;
    while let Some(change) = mirror.next_change() {
        batch.push(&change);
        if batch.len >= ELEMENTS_PER_COMMIT {
            committed += commit(batch)?;
        }
    }
    Ok(committed)
}

fn commit(batch: &mut Batch) -> Result<usize> {
    let elements = batch.len;
    if elements != 0 {
        nftables::commit(Inet, batch.take_messages(), NLM_F_CREATE)?;
    }
    Ok(elements)
}
