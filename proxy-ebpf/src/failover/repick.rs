//! Turning from the scheduler's pick, if that backend has failed this connection, is ejected, is full, or is
//! in its slow start. Only such picks move, so under `sh` and `mh` all other clients stay.

use core::ops::ControlFlow::{self, Break, Continue};

use proxy_common::failover::{self, Evidence, FULL_SHARE, MAX_ATTEMPTS};
use proxy_common::{BackendKey, MOST_SORTED_SLOTS, Protocol, Rule, SetKind, Slot, mix};

use super::earlier::{Tried, id};
use super::{answers, health};
use crate::maps::{Lookup, Maps};
use crate::service::Pick;
use crate::spill::copy;
use crate::{constants, kernel};

/// The most slots of a set that are looked at, and the most fit ones that are chosen from.
const SLOTS: u32 = 256;
const CHOICES: u32 = 32;
/// Where nodes have their slots in different orders, this many entries of the Maglev table come first. The slots
/// follow only if those are no better than the pick, as when a few heavy backends fill the table.
const ENTRIES: u32 = 256;

/// From the best down.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
enum Fitness {
    Fit,
    /// It is in its slow start, and this connection is not among its share.
    Cold,
    Ejected,
    Tried,
    /// It has its `max-connections`.
    Full,
}

/// A search in the making. It must be in a map: see [`kernel::repeat`].
pub struct Repick<A> {
    /// The same for all of a client's connections, where those are to stay together.
    seed: u64,
    lowest_cost: u64,
    /// The backend being looked at: as its slot has it, as its health has it, and its [`id`].
    key: BackendKey<A>,
    endpoint: BackendKey<A>,
    id: u32,
    tried: [u32; 2],
    client: u32,
    evidence: Evidence,
    slow_start: u32,
    /// Of the pick so far.
    fitness: Fitness,
    /// The backends of that fitness in the set being searched, and their weights.
    choices: u32,
    total_weight: u32,
    /// How many sets have been begun, and how many entries and slots of this one are left.
    sets: u32,
    left: u32,
    set: SetKind,
    first_set: SetKind,
    first_weight: u16,
    may_spill: bool,
    protocol: Protocol,
    is_watched: bool,
    /// Clients keep to their backends, and are not moved on the evidence of another port.
    is_sticky: bool,
    has_met_full: bool,
    /// The client's session stays on its backend, wherever this connection goes.
    pub keeps_session: bool,
    /// How many backends the connection may try.
    pub limit: u8,
}

impl<A: Maps> Repick<A> {
    /// Sets how many backends the connection may try. Returns whether the pick is in no doubt.
    #[inline(always)]
    pub fn begin(&mut self, pick: &Pick<A>, tried: &Tried, rule: Rule, protocol: Protocol) -> bool {
        let options = &pick.service.options;
        self.is_watched =
            constants::has_failover() && !options.no_failover && protocol != Protocol::Sctp;
        (self.slow_start, self.protocol) = (options.slow_start, protocol);
        self.may_spill = !matches!(rule, Rule::InternalPolicyLocal | Rule::ExternalPolicyLocal);
        let service = &pick.service;
        // With a limit on local connections, the overflow set is part of the cluster set.
        let is_spare = !service.prefer_local || service.local_max_connections == 0;
        let others = service.cluster.count
            + service.overflow.count * u32::from(is_spare)
            + service.backup.count;
        let backends = service.local.count.max(others * u32::from(self.may_spill));
        self.limit = backends.clamp(1, MAX_ATTEMPTS.into()) as u8 * u8::from(self.is_watched);
        (self.fitness, self.keeps_session) = (Fitness::Fit, false);
        self.key = BackendKey::new(pick.id, A::UNSPECIFIED, 0);
        self.endpoint = self.key;
        self.look_at(pick, &pick.backend);
        if protocol == Protocol::Udp && self.limit > 1 {
            answers::eject_if_silent(&self.key, &self.endpoint.port);
        }
        self.slow_start == 0
            && tried.count == 0
            && service.limits.max_connections == 0
            && !(self.is_watched && health::is_in_doubt(&mut self.endpoint))
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.fitness == Fitness::Full
    }

    /// Changes the pick if there is a better one.
    #[inline(always)]
    pub fn take(&mut self, pick: &mut Pick<A>, tried: &Tried) {
        self.start(pick, tried);
        // UDP's silence may only be a client that sends one way for a while.
        self.keeps_session = pick.is_recalled
            && (self.protocol == Protocol::Udp || !(self.is_watched && self.is_ejected()));
        self.fitness = match self.judge(pick, &pick.backend) {
            Fitness::Fit if self.sets == 0 => Fitness::Cold,
            Fitness::Cold if pick.is_recalled => Fitness::Fit,
            fitness => fitness,
        };
        kernel::repeat(5 * (1 + ENTRIES + SLOTS), |_| self.step(pick));
        if self.is_watched && !self.is_full() {
            self.note_pick(pick);
        }
    }

    #[inline(always)]
    fn start(&mut self, pick: &Pick<A>, tried: &Tried) {
        self.client = id(&pick.client, 0);
        self.seed = if pick.service.affinity_seconds != 0 {
            self.client
        } else if pick.service.scheduler.is_hashing() {
            pick.hash()
        } else {
            kernel::random()
        }
        .into();
        self.first_weight = pick.backend.weight;
        (self.tried, self.has_met_full) = (tried.ids, false);
        self.is_sticky = pick.service.affinity_seconds != 0 || pick.service.scheduler.is_hashing();
        // The last try looks furthest first: all that is near may be gone.
        let is_last = tried.count + 1 == MAX_ATTEMPTS.into()
            && self.may_spill
            && pick.service.overflow.count != 0;
        (self.sets, self.left, self.first_set) = ((!is_last).into(), 0, pick.set);
    }

    #[inline(always)]
    fn step(&mut self, pick: &mut Pick<A>) -> ControlFlow<()> {
        if self.left == 0 || (self.left == SLOTS && self.choices != 0) {
            let may_spill = self.may_spill && self.fitness > Fitness::Cold;
            self.set = match self.sets {
                _ if self.fitness == Fitness::Fit => return Break(()),
                0 => SetKind::Overflow,
                1 => self.first_set,
                2 if may_spill => SetKind::Cluster,
                3 if may_spill => SetKind::Overflow,
                4 if may_spill && !self.has_met_full => SetKind::Backup,
                _ => return Break(()),
            };
            let count = pick.service.set(self.set).count;
            self.left = match pick.service.scheduler.is_maglev() && count > MOST_SORTED_SLOTS {
                true => ENTRIES + SLOTS,
                false => count.min(SLOTS),
            };
            (self.sets, self.choices) = (self.sets + 1, 0);
            return Continue(());
        }
        self.left -= 1;
        if let Some(slot) = self.slot(pick) {
            let fitness = self.judge(pick, slot);
            self.consider(pick, slot, fitness);
        }
        Continue(())
    }

    #[inline(never)]
    fn slot(&self, pick: &Pick<A>) -> Option<&'static Slot<A>> {
        let count = u64::from(pick.service.set(self.set).count.max(1));
        let place = self.seed + u64::from(self.left);
        let index = match self.is_in_table() {
            true => pick.maglev(self.set, place as u32),
            false => (place % count) as u32,
        };
        pick.slot_in(self.set, index)
    }

    #[inline(always)]
    fn is_in_table(&self) -> bool {
        self.left >= SLOTS
    }

    /// Among equals, takes the least loaded, or else each with a chance by its weight.
    #[inline(never)]
    fn consider(&mut self, pick: &mut Pick<A>, slot: &Slot<A>, fitness: Fitness) -> bool {
        if fitness < self.fitness {
            (
                self.fitness,
                self.choices,
                self.total_weight,
                self.lowest_cost,
            ) = (fitness, 0, 0, u64::MAX);
        } else if fitness > self.fitness || self.choices == 0 {
            return false;
        }
        self.choices += 1;
        // In a split, those of one weight are of one Service, whose share is to stay.
        let is_sibling = pick.service.is_split && slot.weight == self.first_weight;
        // The table has each backend as often as it weighs.
        let weight = if self.is_in_table() {
            1
        } else {
            u32::from(slot.weight)
        } << (8 * u32::from(is_sibling));
        self.total_weight += weight;
        if fitness == Fitness::Fit && self.choices >= CHOICES {
            self.left = 0;
        }
        let is_taken = if pick.service.goes_by_load() {
            let cost = pick.service.scheduler.cost(self.connections(), slot.weight);
            let is_lower = cost < self.lowest_cost;
            self.lowest_cost = self.lowest_cost.min(cost);
            is_lower
        } else {
            (self.roll() >> 32) as u32 % self.total_weight.max(1) < weight
        };
        if is_taken {
            copy(&mut pick.backend, slot);
            pick.set = self.set;
        }
        is_taken
    }

    #[inline(always)]
    fn connections(&self) -> u32 {
        A::connections()
            .find(&self.key)
            .map_or(0, |count| (*count as i64).max(0) as u32)
    }

    #[inline(always)]
    fn look_at(&mut self, pick: &Pick<A>, slot: &Slot<A>) {
        copy(&mut self.key.address, &slot.address);
        copy(&mut self.endpoint.address, &slot.address);
        (self.key.port, self.endpoint.port) = (slot.port, pick.port_of(slot));
    }

    #[inline(always)]
    fn judge(&mut self, pick: &Pick<A>, slot: &Slot<A>) -> Fitness {
        self.look_at(pick, slot);
        self.id = id(&slot.address, slot.port);
        let most = pick.service.limits.max_connections;
        if most != 0 && self.connections() >= most {
            self.has_met_full = true;
            Fitness::Full
        } else if self.id == self.tried[0] || self.id == self.tried[1] {
            Fitness::Tried
        } else if self.is_watched && self.is_ejected() {
            Fitness::Ejected
        } else if self.slow_start != 0 && self.is_cold(pick) {
            Fitness::Cold
        } else {
            Fitness::Fit
        }
    }

    #[inline(never)]
    fn is_ejected(&mut self) -> bool {
        let client = self.client;
        health::is_ejected(&self.endpoint, client, self.protocol == Protocol::Udp)
            || (!self.is_sticky
                && health::with_address(&mut self.endpoint, |key| {
                    health::is_ejected(key, client, false)
                }))
    }

    #[inline(never)]
    fn is_cold(&self, pick: &Pick<A>) -> bool {
        let mut share = match A::members().find(&self.key).map(|member| member.joined) {
            Some(0) => return false,
            joined => failover::share(
                joined.map_or(0, |at| kernel::now().saturating_sub(at)),
                self.slow_start,
            ),
        };
        // Having the fewest connections, a new backend is these schedulers' every pick.
        if pick.service.scheduler.is_least_loaded() {
            share = share * share / FULL_SHARE;
        }
        self.roll() as u32 % FULL_SHARE >= share
    }

    /// It goes by the address alone, so that a client moves to one pod for all ports.
    #[inline(always)]
    fn roll(&self) -> u64 {
        mix(self.seed << 32 | u64::from(self.id ^ u32::from(self.key.port)))
    }

    #[inline(always)]
    fn note_pick(&mut self, pick: &Pick<A>) {
        self.look_at(pick, &pick.backend);
        let (client, now) = (self.client, kernel::now());
        health::with_address(&mut self.endpoint, |key| {
            A::health()
                .find(key)
                .map(|record| record.note_pick(client, now))
        });
        let Some(record) = A::health().find(&self.endpoint) else {
            return;
        };
        if record.is_outdated(self.protocol == Protocol::Udp, kernel::now()) {
            health::forget(&self.endpoint);
        } else if record.note_pick(self.client, kernel::now()) && self.protocol == Protocol::Tcp {
            self.evidence = Evidence {
                failures: 1,
                ..Evidence::default()
            };
            health::add_evidence(record, &pick.client, &self.evidence);
        }
    }
}
