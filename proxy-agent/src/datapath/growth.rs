//! When a map grows or shrinks: a Service map at the write that finds it full, and the programs' own by their fill.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use proxy_common::{Affinity, AffinityKey, Family, Scheduler, Service, V4, V6};

use super::{Datapath, budget};
use crate::bpf::flows;
use crate::bpf::sizes::{AFFINITY, BACKENDS, DRAINS, FLOWS, Group, PORTS, SCHEDULERS, TUNNEL};
use crate::bpf::table::{StoredAddress, Table};
use crate::plan::Map;
use crate::reconcile::{Cause, Outcome, Resource};

pub const PERIOD: Duration = Duration::from_millis(250);
/// A flow table shrinks once a smaller one would have done for this long.
const CALM: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct SharedDatapath {
    datapath: Arc<Mutex<Datapath>>,
    /// Spares an update the wait for the lock.
    has_room_to_count: Arc<AtomicBool>,
}

impl SharedDatapath {
    pub fn new(datapath: Datapath) -> Self {
        Self {
            datapath: Arc::new(Mutex::new(datapath)),
            has_room_to_count: Arc::default(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Datapath> {
        // A thread that panics ends the agent.
        self.datapath.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether there was room to grow. Nobody may write the Service maps meanwhile.
    pub fn make_room(&self, map: Map) -> Result<bool> {
        match map {
            Map::Frontends(family) | Map::Slots(family) | Map::Members(family) => {
                self.grow(BACKENDS, Some(family))
            }
            Map::LocalBackends(family) => self.grow(TUNNEL, Some(family)),
            Map::Draining(family) => self.grow(DRAINS, Some(family)),
            Map::Services | Map::Names | Map::Maglev => self.grow(PORTS, None),
            Map::FrontendPorts | Map::RangeAddresses | Map::SourceRanges(_) => Ok(false),
        }
    }

    /// To be called before a port's entry is written.
    pub fn make_room_for(&self, service: &Service) -> Result<()> {
        let takes_turns = matches!(
            service.scheduler,
            Scheduler::RoundRobin | Scheduler::WeightedRoundRobin
        );
        if (takes_turns || service.counts_connections() || service.limits.waits_when_empty)
            && !self.has_room_to_count.load(Relaxed)
        {
            if self.lock().sizes.is_unused(SCHEDULERS, None) {
                self.grow(SCHEDULERS, None)?;
            }
            self.has_room_to_count.store(true, Relaxed);
        }
        Ok(())
    }

    fn grow(&self, group: Group, family: Option<Family>) -> Result<bool> {
        self.lock().grow(group, family)
    }
}

pub struct FlowTables {
    datapath: SharedDatapath,
    /// By [`Family::index`]: when a smaller table would last have been too small.
    last_needed: [Instant; 2],
}

impl FlowTables {
    pub fn new(datapath: SharedDatapath) -> Self {
        Self {
            datapath,
            last_needed: [Instant::now(); 2],
        }
    }

    fn look_at<A: StoredAddress>(&mut self) -> Result<()> {
        let (pin_path, sizes) = {
            let datapath = self.datapath.lock();
            (datapath.options.pin_path.clone(), datapath.sizes.clone())
        };
        let flows = flows::total(&pin_path, A::FAMILY)?;
        if sizes.is_crowded(A::FAMILY, flows)
            || (flows > 0 && sizes.is_unused(FLOWS, Some(A::FAMILY)))
        {
            let grown = sizes.grown(FLOWS, Some(A::FAMILY));
            grown.map_or(Ok(()), |it| budget::require_room::<A>(it.flows(A::FAMILY)))?;
            self.datapath.grow(FLOWS, Some(A::FAMILY))?;
        }
        let last_needed = &mut self.last_needed[A::FAMILY.index() as usize];
        if sizes.for_flows(A::FAMILY, flows).flows(A::FAMILY) >= sizes.flows(A::FAMILY) {
            *last_needed = Instant::now();
        } else if last_needed.elapsed() > CALM {
            *last_needed = Instant::now();
            self.datapath.lock().shrink_flows(A::FAMILY, flows)?;
        }
        if sizes.is_unused(AFFINITY, Some(A::FAMILY))
            && !Table::<AffinityKey<A>, Affinity<A>>::open_family(&pin_path, "affinity", A::FAMILY)?
                .entries()?
                .is_empty()
        {
            self.datapath.grow(AFFINITY, Some(A::FAMILY))?;
        }
        Ok(())
    }
}

impl Resource for FlowTables {
    const NAME: &str = "the size of the flow tables";
    /// Flows go on opening meanwhile.
    const LONGEST_PAUSE: Duration = Duration::from_secs(1);
    type Desired = ();

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<()>> {
        self.look_at::<V4>().and(self.look_at::<V6>())?;
        Ok(Outcome::InSync {
            desired: (),
            writes: 0,
        })
    }
}
