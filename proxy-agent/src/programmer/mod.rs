//! The one writer of the Service maps: it carries out the plan, and notices others' changes.

mod growing;
mod metrics;
mod scheduler_state;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use proxy_common::{Family, Frontend, FrontendKey, ServiceId, V4, V6};
use tracing::warn;

use self::growing::GrowingMaps;
use self::metrics::{MeteredMaps, Metrics};
use self::scheduler_state::{Listing, SchedulerState, remembered_ids};
use crate::bpf::table::{StoredAddress, Table};
use crate::datapath::growth::SharedDatapath;
use crate::datapath::open_flows::{ConnectionCounts, NetfilterFrontends};
use crate::failover::ages::Ages;
use crate::failover::drains::Drains;
use crate::failover::records;
use crate::model::{ObjectName, ServicePort};
use crate::plan::{Applied, Planner, PortView};
use crate::reconcile::{Handle, Reconciler};

/// After this many changes in a row with a failed write, the mirror itself is in doubt.
const FAILURES_BEFORE_RELOAD: u32 = 3;

const UNREADABLE: &str = "cannot read the Service maps";

pub struct Programmer {
    planner: Planner,
    maps: Arc<MeteredMaps>,
    pin_path: Arc<Path>,
    began_counting: mpsc::Sender<ServiceId>,
    connection_counts: Handle,
    drains: Option<Handle>,
    ages: Option<(Arc<std::sync::atomic::AtomicBool>, Handle)>,
    handovers: Option<Handle>,
    failures_in_a_row: u32,
}

/// The slow half of a check for drift, to be run on another thread.
pub struct DriftCheck {
    maps: Arc<MeteredMaps>,
    pin_path: Arc<Path>,
}

/// What a [`DriftCheck`] found.
pub struct Reading {
    seen: Planner,
    stale: Listing,
}

impl Programmer {
    /// Takes up what is in the pinned maps. Nothing is written before the first [`Self::apply`].
    pub fn open(datapath: SharedDatapath, registry: &mut Registry) -> Result<Self> {
        let pin_path: &Path = &datapath.lock().options.pin_path.clone();
        let maps = GrowingMaps::open(pin_path, datapath)?;
        let metrics = Metrics::register(registry, maps.ceilings().into_iter());
        let maps = Arc::new(MeteredMaps {
            maps,
            metrics,
            has_netfilter_frontend: false.into(),
        });

        let mut held = remembered_ids::<V4>(pin_path)?;
        held.extend(remembered_ids::<V6>(pin_path)?);
        held.extend(
            SchedulerState::open(pin_path)?
                .list()
                .context(UNREADABLE)?
                .ids(),
        );
        let planner = Planner::recover(&*maps, held).context(UNREADABLE)?;
        let (began_counting, ports) = mpsc::channel();
        let counts = ConnectionCounts {
            pin_path: pin_path.to_owned(),
            ports,
            pending: Vec::new(),
        };
        Ok(Self {
            planner,
            maps,
            pin_path: pin_path.into(),
            began_counting,
            connection_counts: Reconciler::new(Duration::MAX, Counter::default()).start(counts)?,
            drains: None,
            ages: None,
            handovers: None,
            failures_in_a_row: 0,
        })
    }

    /// `needs` gives each family's ports and backends.
    pub(crate) fn reserve(&self, needs: impl Fn(Family) -> (usize, usize)) -> Result<()> {
        self.maps.maps.reserve(needs)
    }

    /// Makes these Services' entries what their ports say. A Service with no ports is deleted.
    pub fn apply(
        &mut self,
        changes: impl IntoIterator<Item = (ObjectName, Vec<ServicePort>)>,
    ) -> Applied {
        let applied = self.planner.apply(&*self.maps, changes);
        if self.maps.has_netfilter_frontend.swap(false, Relaxed) {
            self.handovers.iter().for_each(Handle::wake);
        }
        for &port in &applied.began_counting {
            // Its thread ends only after this programmer.
            self.began_counting.send(port).ok();
            self.connection_counts.wake();
        }
        if applied.began_draining {
            self.drains.iter().for_each(Handle::wake);
        }
        if let (true, Some((has_changed, ages))) = (applied.has_new_age, &self.ages) {
            has_changed.store(true, Relaxed);
            ages.wake();
        }
        let joined = &applied.joined;
        if let Err(error) = records::forget::<V4>(&self.pin_path, joined)
            .and(records::forget::<V6>(&self.pin_path, joined))
        {
            warn!(
                "a new backend may be avoided for an earlier one's failures, for up to a minute: {error:#}"
            );
        }
        if let Some(error) = &applied.unswept {
            warn!("stray entries are left for later: {error}");
        }
        if applied
            .failures
            .iter()
            .any(|(_, error)| error.flag().is_none())
        {
            self.failures_in_a_row += 1;
            if self.failures_in_a_row == FAILURES_BEFORE_RELOAD
                && let Err(error) = self.reload()
            {
                warn!("{error:#}");
            }
        } else if !self.has_pending() {
            self.failures_in_a_row = 0;
        }
        applied
    }

    /// The Services to apply again, after a failed write or a check that found drift.
    pub fn pending(&self) -> Vec<ObjectName> {
        self.planner.pending().cloned().collect()
    }

    pub(crate) fn has_pending(&self) -> bool {
        self.planner.pending().next().is_some()
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = PortView> {
        self.planner.ports()
    }

    /// Every Service in the maps.
    pub fn services(&self) -> Vec<ObjectName> {
        self.planner.services().cloned().collect()
    }

    /// Has connections reset when their drain timeout or their age is up, and handed to conntrack when netfilter is to
    /// translate their frontend. Not before the first sync, which may find that neither is due any more.
    pub(crate) fn start_tending_flows(&mut self) -> Result<()> {
        let drains = Drains {
            pin_path: self.pin_path.to_path_buf(),
            datapath: self.maps.maps.datapath.clone(),
        };
        let reconciler = Reconciler::new(Duration::MAX, Counter::default());
        self.handovers = Some(reconciler.start(NetfilterFrontends(drains.datapath.clone()))?);
        let ages = Ages::new(drains.pin_path.clone(), drains.datapath.clone());
        self.ages = Some((Arc::clone(&ages.has_changed), reconciler.start(ages)?));
        self.drains = Some(reconciler.start(drains)?);
        Ok(())
    }

    pub(crate) fn drift_repairs(&self) -> Counter {
        self.maps.metrics.drift_repairs.clone()
    }

    /// Looks up a few frontends, and if one is missing, finds all that has drifted.
    pub fn spot_check(&mut self) -> Result<()> {
        let (v4, v6) = self.planner.some_frontends();
        if !(holds_all(&self.pin_path, v4)? & holds_all(&self.pin_path, v6)?) {
            self.reload()?;
        }
        Ok(())
    }

    /// Changes may be applied while the check reads. Run one check at a time.
    pub fn start_check(&mut self) -> DriftCheck {
        self.planner.watch();
        DriftCheck {
            maps: Arc::clone(&self.maps),
            pin_path: Arc::clone(&self.pin_path),
        }
    }

    /// Services that someone else has changed become [pending](Self::pending). If none is, entries that
    /// belong to no Service are deleted now; otherwise after those Services are whole again.
    pub fn finish_check(&mut self, reading: Reading) -> Result<()> {
        let touched = self.planner.unwatch(&reading.seen);
        if self.planner.differs_from(&reading.seen, &touched) {
            drop(reading);
            self.reload()?;
        } else {
            let removed = SchedulerState::open(&self.pin_path)?.remove(&reading.stale, &touched);
            removed.context("cannot delete the counts of backends that are gone")?;
        }
        if !self.has_pending() {
            self.apply([]);
        }
        Ok(())
    }

    fn reload(&mut self) -> Result<()> {
        let repairs = self.planner.reload(&*self.maps).context(UNREADABLE)?;
        if repairs > 0 {
            warn!(
                repairs,
                "something else has changed the Service maps; repairing them"
            );
            self.maps.metrics.drift_repairs.inc_by(repairs as u64);
        }
        Ok(())
    }
}

fn holds_all<'a, A: StoredAddress>(
    pin_path: &Path,
    keys: impl Iterator<Item = &'a FrontendKey<A>>,
) -> Result<bool> {
    let frontends = Table::<_, Frontend>::open_family(pin_path, "frontends", A::FAMILY)?;
    for key in keys {
        if frontends.get(key)?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

impl DriftCheck {
    /// Blocks for as long as it takes to read every map.
    pub fn read(self) -> Result<Reading> {
        let listing = SchedulerState::open(&self.pin_path)?
            .list()
            .context(UNREADABLE)?;
        let seen = Planner::recover(&*self.maps, []).context(UNREADABLE)?;
        let stale = listing.into_stale(&seen);
        Ok(Reading { seen, stale })
    }
}
