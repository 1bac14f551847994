//! The fast path's cache grows when samples find no room in it.

use anyhow::Result;
use proxy_common::{Address, Counter, Family, V4, V6};

use super::budget;
use super::growth::SharedDatapath;
use crate::bpf::sizes::{FAST_PATH, FLOWS};
use crate::bpf::state::read_counters;
use crate::reconcile::{Cause, Outcome, Resource};

/// In one period. Fewer cost less than loading the programs again does.
const MOST_WITHOUT_ROOM: u64 = 1000;

pub struct CacheSize {
    datapath: SharedDatapath,
    /// For each family, as of the last pass.
    without_room: Option<[u64; 2]>,
}

impl CacheSize {
    pub fn new(datapath: SharedDatapath) -> Self {
        Self {
            datapath,
            without_room: None,
        }
    }

    fn grow<A: Address>(&self) -> Result<()> {
        let mut datapath = self.datapath.lock();
        let grown = datapath.sizes.grown(FAST_PATH, Some(A::FAMILY));
        let is_used = |family| !datapath.sizes.is_unused(FLOWS, Some(family));
        if grown.is_some_and(|it| {
            budget::has_room_for_cache::<A>(it.cache(A::FAMILY), &datapath.options, is_used)
        }) {
            datapath.grow(FAST_PATH, Some(A::FAMILY))?;
        }
        Ok(())
    }
}

impl Resource for CacheSize {
    const NAME: &str = "the size of the fast path's cache";
    type Desired = ();

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<()>> {
        let pin_path = self.datapath.lock().options.pin_path.clone();
        let counters = read_counters(&pin_path)?;
        let now = [Counter::FastPathFullV4, Counter::FastPathFullV6].map(|it| counters.get(it));
        let before = self.without_room.replace(now).unwrap_or(now);
        for (index, family) in Family::ALL.into_iter().enumerate() {
            if now[index].saturating_sub(before[index]) > MOST_WITHOUT_ROOM {
                match family {
                    Family::V4 => self.grow::<V4>()?,
                    Family::V6 => self.grow::<V6>()?,
                };
                // What the old cache has refused meanwhile says nothing of the new one.
                self.without_room = None;
            }
        }
        Ok(Outcome::InSync {
            desired: (),
            writes: 0,
        })
    }
}
