//! Picking a backend from a set.

use core::ops::ControlFlow::{Break, Continue};

use proxy_common::failover::Contender;
use proxy_common::*;

use crate::kernel;
use crate::maps::{self, CURSORS, Lookup, MAGLEV, Maps, SERVICES};
use crate::spill::copy;

/// One choice in the making. For a search by load it must be in a map: see [`kernel::repeat`].
pub struct Pick<A> {
    pub id: ServiceId,
    /// A copy: the agent may replace the entry at any time.
    pub service: Service,
    pub client: A,
    /// Zero unless the scheduler hashes it too.
    pub client_port: u16,
    /// The frontend's.
    pub port: u16,
    /// May change, when local backends overflow.
    pub set: SetKind,
    pub backend: Slot<A>,
    /// It is the client's by session affinity.
    pub is_recalled: bool,
    /// The open connections of `backend`, after a search by load.
    load: u32,
    lowest_cost: u64,
    /// The slot that a search has come to, and under `wrr` the weight that it has yet to pass.
    pub(super) low: u32,
    position: u32,
    pub(super) contenders: [Contender; 2],
}

impl<A: Maps> Pick<A> {
    #[inline(always)]
    pub fn begin(&mut self, id: ServiceId, service: &Service) {
        self.id = id;
        copy(&mut self.service, service);
    }

    /// Sets `backend`. Fails only if the set was emptied meanwhile.
    #[inline(always)]
    pub fn choose(&mut self, may_overflow: bool) -> bool {
        self.is_recalled = self.service.affinity_seconds != 0 && self.recall(may_overflow);
        if self.is_recalled {
            return true;
        }
        let limit = if may_overflow {
            self.service.local_max_connections
        } else {
            0
        };
        if limit != 0
            && self.service.overflow.count != 0
            && self.least_loaded(Scheduler::LeastConnections)
            && self.load >= limit
        {
            self.set = SetKind::Overflow;
        }
        let is_picked = match self.service.scheduler {
            Scheduler::Latency if self.members().count > 1 => self.better_of_two(),
            _ => self.schedule(),
        };
        if !is_picked && !self.any_current() {
            return false;
        }
        // The scheduler may have chosen a full backend while another has room.
        if limit != 0
            && self.set == SetKind::Local
            && self.connections(&self.backend) >= limit
            && self.service.overflow.count != 0
        {
            self.least_loaded(Scheduler::LeastConnections);
        }
        true
    }

    /// Where a connection goes on this backend.
    #[inline(always)]
    pub fn port_of(&self, slot: &Slot<A>) -> u16 {
        match slot.port {
            0 => self.port,
            port => port,
        }
    }

    #[inline(never)]
    fn schedule(&mut self) -> bool {
        let count = self.members().count.max(1);
        let index = match self.service.scheduler {
            _ if count == 1 => 0,
            Scheduler::SourceHash | Scheduler::SourcePortHash => self.hash() % count,
            Scheduler::Maglev | Scheduler::PortMaglev => self.maglev(self.set, self.hash()),

            scheduler if scheduler.is_least_loaded() => return self.least_loaded(scheduler),
            _ => self.by_turn(),
        };
        self.take(index)
    }

    #[inline(never)]
    pub fn hash(&self) -> u32 {
        match self.client_port {
            0 => hash_address(&self.client),
            port => tunnel::hash_with_port(&self.client, port),
        }
    }

    #[inline(never)]
    fn by_turn(&mut self) -> u32 {
        let count = self.members().count.max(1);
        match self.service.scheduler {
            Scheduler::RoundRobin => (self.next_turn() % u64::from(count)) as u32,
            Scheduler::WeightedRoundRobin => self.next_by_weight(),
            _ => kernel::random() % count,
        }
    }

    /// The agent removed the slot after we read the Service, so read that again.
    #[inline(never)]
    fn any_current(&mut self) -> bool {
        let Some(service) = SERVICES.find(&self.id) else {
            return false;
        };
        copy(&mut self.service, service);
        if self.members().count == 0 && self.set == SetKind::Overflow {
            self.set = SetKind::Local;
        }
        self.take(kernel::random() % self.members().count.max(1))
    }

    #[inline(never)]
    fn next_turn(&self) -> u64 {
        let key = CursorKey {
            service: self.id,
            set: self.set,
            _pad: [0; 3],
        };
        maps::counter(&CURSORS, &key)
            .map_or_else(|| kernel::random().into(), |cursor| kernel::add(cursor, 1))
    }

    /// Finds the slot whose share of the total weight holds this turn's position.
    #[inline(always)]
    fn next_by_weight(&mut self) -> u32 {
        let set = self.members();
        let total = u64::from(set.total_weight.max(1));
        let position = (self.next_turn() % total * u64::from(set.stride) % total) as u32;
        (self.low, self.position) = (0, position);
        let widest = set.count.next_power_of_two() / 2;
        kernel::repeat(u32::BITS, |round| {
            let step = widest >> (round % u32::BITS);
            if step == 0 {
                return Break(());
            }
            let next = self.low.wrapping_add(step);
            if next < self.members().count
                && let Some(slot) = self.slot(next.wrapping_sub(1))
                && slot.cumulative_weight <= self.position
            {
                self.low = next;
                if self.members().is_tree {
                    self.position = self.position.wrapping_sub(slot.cumulative_weight);
                }
            }
            Continue(())
        });
        self.low
    }

    #[inline(always)]
    pub fn maglev(&self, set: SetKind, hash: u32) -> u32 {
        let entry = hash % MAGLEV_SIZE;
        let chunk = MAGLEV.find(&self.key(set, entry / MAGLEV_CHUNK));
        // Hidden from the compiler, which would drop the bounds check that the verifier needs.
        let offset = core::hint::black_box(entry % MAGLEV_CHUNK) as usize;
        chunk
            .and_then(|chunk| chunk.slots.get(offset))
            .map_or(u32::MAX, |&index| index.into())
    }

    /// Starts at a random slot, so that ties are spread, and a sample is fair.
    #[inline(never)]
    fn least_loaded(&mut self, scheduler: Scheduler) -> bool {
        let count = self.members().count.max(1);
        self.low = kernel::random() % count;
        self.lowest_cost = u64::MAX;
        kernel::repeat(count.min(LEAST_LOADED_SAMPLE), |step| {
            if let Some(slot) = self.slot(self.low.wrapping_add(step) % count.max(1)) {
                let load = self.connections(slot);
                let cost = scheduler.cost(load, slot.weight);
                if cost < self.lowest_cost {
                    (self.lowest_cost, self.load, self.backend) = (cost, load, *slot);
                }
            }
            Continue(())
        });
        self.lowest_cost != u64::MAX
    }

    #[inline(always)]
    fn connections(&self, slot: &Slot<A>) -> u32 {
        let count = A::connections().find(&BackendKey::new(self.id, slot.address, slot.port));
        count.map_or(0, |count| (*count as i64).max(0) as u32)
    }

    #[inline(always)]
    fn take(&mut self, index: u32) -> bool {
        self.slot(index).map(|slot| self.backend = *slot).is_some()
    }

    #[inline(always)]
    pub(super) fn slot(&self, index: u32) -> Option<&'static Slot<A>> {
        self.slot_in(self.set, index)
    }

    #[inline(always)]
    pub fn slot_in(&self, set: SetKind, index: u32) -> Option<&'static Slot<A>> {
        A::slots().find(&self.key(set, index)).map(|slot| &*slot)
    }

    #[inline(always)]
    fn key(&self, set: SetKind, index: u32) -> SlotKey {
        SlotKey::new(self.id, set, self.service.set(set).generation, index)
    }

    #[inline(always)]
    pub(super) fn members(&self) -> Set {
        *self.service.set(self.set)
    }
}
