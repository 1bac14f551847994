//! When a map grows: a Service map at the write that finds it full, and the programs' own by their fill.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use proxy_common::{Affinity, AffinityKey, Family, V4, V6};

use super::attachments::Datapath;
use super::reconciler::{Cause, Outcome, Resource};
use crate::datapath::bpf::flows;
use crate::datapath::bpf::sizes::{AFFINITY, BACKENDS, FLOWS, Group, PORTS};
use crate::datapath::bpf::table::{StoredAddress, Table};
use crate::plan::Map;

pub const PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct SharedDatapath(Arc<Mutex<Datapath>>);

impl SharedDatapath {
    pub fn new(datapath: Datapath) -> Self {
        Self(Arc::new(Mutex::new(datapath)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Datapath> {
        // A thread that panics ends the agent.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether there was room to grow. Nobody may write the Service maps meanwhile.
    pub fn make_room(&self, map: Map) -> Result<bool> {
        match map {
            Map::Frontends(family) | Map::Slots(family) | Map::Members(family) => {
                self.grow(BACKENDS, Some(family))
            }
            Map::Services | Map::Names | Map::Maglev => self.grow(PORTS, None),
            Map::FrontendPorts | Map::SourceRanges(_) => Ok(false),
        }
    }

    fn grow(&self, group: Group, family: Option<Family>) -> Result<bool> {
        self.lock().grow(group, family)
    }
}

pub struct FlowTables(pub SharedDatapath);

impl FlowTables {
    fn look_at<A: StoredAddress>(&self) -> Result<()> {
        let (pin_path, sizes) = {
            let datapath = self.0.lock();
            (datapath.options.pin_path.clone(), datapath.sizes.clone())
        };
        let flows = flows::total(&pin_path, A::FAMILY)?;
        // Early, since flows go on opening while the programs are loaded again.
        if flows > u64::from(sizes.flows(A::FAMILY) / 4)
            || (flows > 0 && sizes.is_unused(FLOWS, A::FAMILY))
        {
            self.0.grow(FLOWS, Some(A::FAMILY))?;
        }
        if sizes.is_unused(AFFINITY, A::FAMILY)
            && !Table::<AffinityKey<A>, Affinity<A>>::open_family(&pin_path, "affinity", A::FAMILY)?
                .entries()?
                .is_empty()
        {
            self.0.grow(AFFINITY, Some(A::FAMILY))?;
        }
        Ok(())
    }
}

impl Resource for FlowTables {
    const NAME: &str = "the size of the flow tables";
    type Desired = ();

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<()>> {
        self.look_at::<V4>().and(self.look_at::<V6>())?;
        Ok(Outcome::InSync {
            desired: (),
            writes: 0,
        })
    }
}
