//! One set of backends: its slots, and under `mh` its lookup table.
//!
//! A change has three steps. [`Slots::stage`] makes the writes that are safe while the datapath
//! reads the set as it was, the port's one write to `services` switches over, and
//! [`Slots::commit`] deletes what is then out of reach.

use std::mem;
use std::net::SocketAddr;

use proxy_common::{
    Address, MAGLEV_SIZE, MOST_SORTED_SLOTS, MaglevChunk, Scheduler, Service, ServiceId, Set,
    SetKind, Slot, SlotKey, Stored, stride,
};

use super::Map;
use super::maglev::{self, Digest};
use super::writer::{Writer, Written};
use crate::model::Backend;

/// A weighted or hashed set in which more slots change is rewritten, which takes one batch.
const MOST_EDITS: usize = 128;

/// What the datapath can reach of one set.
#[derive(Debug, PartialEq, Eq)]
pub struct Slots<A> {
    pub slots: Vec<Slot<A>>,
    pub table: Digest,
    /// If someone has deleted slots, the indexes of those that are left.
    pub remains: Option<Box<[u32]>>,
}

/// One set's part in a change of its port.
pub struct Change<'a> {
    pub id: ServiceId,
    pub kind: SetKind,
    pub live: Option<Service>,
    pub scheduler: Scheduler,
    pub backends: &'a [Backend],
    /// The Maglev table was found in the maps or left by a failure, and may not be the one for its slots.
    pub check_table: bool,
}

/// The entries that were written where the datapath does not look yet.
pub type Unseen = Vec<(Map, SlotKey)>;

pub struct Staged<A> {
    pub header: Set,
    edit: Edit<A>,
}

enum Edit<A> {
    InPlace {
        appended: Vec<Slot<A>>,
        /// Empty unless it leads to those, and so must wait for the switch.
        table: Vec<MaglevChunk>,
    },
    Rewritten(Slots<A>),
}

impl<A> Default for Slots<A> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            table: Digest::default(),
            remains: None,
        }
    }
}

impl<A: Address> Slots<A> {
    const MAP: Map = Map::Slots(A::FAMILY);

    /// Sorted, and each once.
    pub fn backends(&self) -> Vec<Backend> {
        let backend = |slot: &Slot<A>| Backend {
            address: endpoint(slot),
            weight: slot.weight.max(1),
        };
        let mut backends: Vec<_> = self.slots.iter().map(backend).collect();
        backends.sort_unstable();
        backends.dedup_by_key(|backend| backend.address);
        backends
    }

    pub fn stage(
        &mut self,
        writer: &mut Writer,
        change: &Change,
        unseen: &mut Unseen,
    ) -> Written<Staged<A>> {
        let (wanted, total_weight) = slots_for::<A>(change.backends, change.scheduler);
        let mut header = Set {
            count: wanted.len() as u32,
            total_weight,
            stride: if total_weight == 0 {
                0
            } else {
                stride(total_weight)
            },
            generation: change
                .live
                .map_or(0, |live| live.set(change.kind).generation),
            is_tree: change.scheduler == Scheduler::WeightedRoundRobin,
            heaviest: match change.scheduler {
                Scheduler::Latency => wanted.iter().map(|slot| slot.weight).max().unwrap_or(0),
                _ => 0,
            },
        };
        let mut first = SlotKey::new(change.id, change.kind, header.generation, 0);
        let edit = if self.is(&wanted, change) {
            Edit::InPlace {
                appended: Vec::new(),
                table: Vec::new(),
            }
        } else if let Some(edited) = self.edited(&wanted, change) {
            self.edit(writer, first, edited, change, unseen)?
        } else {
            header.generation = header.generation.wrapping_add(change.live.is_some().into());
            first.generation = header.generation;
            let table = table_for(&wanted, change.scheduler);
            writer.put_all(Self::MAP, &keys(first, 0..header.count), &wanted, unseen)?;
            writer.put_all(
                Map::Maglev,
                &keys(first, 0..table.len() as u32),
                &table,
                unseen,
            )?;
            Edit::Rewritten(Self {
                slots: wanted,
                table: Digest::of(&table),
                remains: None,
            })
        };
        Ok(Staged { header, edit })
    }

    /// `first` is the key that slot 0 had before the switch.
    pub fn commit(&mut self, writer: &mut Writer, first: SlotKey, staged: Staged<A>) -> Written {
        match staged.edit {
            Edit::InPlace { appended, table } => {
                let count = staged.header.count;
                writer.discard_all(Self::MAP, &keys(first, count..self.slots.len() as u32));
                self.slots.truncate(count as usize);
                self.slots.reserve_exact(appended.len());
                self.slots.extend(appended);
                self.slots.shrink_to_fit();
                self.edit_table(writer, first, &table)?;
            }
            Edit::Rewritten(new) => mem::replace(self, new).discard(writer, first),
        }
        Ok(())
    }

    pub fn discard(mut self, writer: &mut Writer, first: SlotKey) {
        self.discard_table(writer, first);
        let count = self.slots.len() as u32;
        let indexes = self.remains.unwrap_or_else(|| (0..count).collect());
        writer.discard_all(Self::MAP, &keys(first, indexes));
    }

    pub fn discard_table(&mut self, writer: &mut Writer, first: SlotKey) {
        if !mem::take(&mut self.table).is_empty() {
            writer.discard_all(Map::Maglev, &keys(first, 0..maglev::CHUNKS));
        }
    }

    fn is(&self, wanted: &[Slot<A>], change: &Change) -> bool {
        let table_is_right = || match has_table(change.scheduler, wanted.len()) {
            true if change.check_table => self.table == Digest::of(&maglev::table(wanted)),
            is_needed => is_needed != self.table.is_empty(),
        };
        self.remains.is_none() && self.slots == wanted && table_is_right()
    }

    /// The slots after a change in place, if the set is to have one. A small weighted or hashed set is
    /// rewritten instead: that costs little, and all of its shares then change in one write.
    fn edited(&self, wanted: &[Slot<A>], change: &Change) -> Option<Vec<Slot<A>>> {
        let live = change.live.filter(|_| self.remains.is_none())?;
        let counts = [self.slots.len() as u32, wanted.len() as u32];
        let is_large = counts.iter().all(|&count| count > MOST_SORTED_SLOTS);
        let if_few = |slots: Vec<Slot<A>>| {
            let edits = slots
                .iter()
                .zip(&self.slots)
                .filter(|(new, old)| new != old);
            (edits.count() <= MOST_EDITS).then_some(slots)
        };
        match (live.scheduler, change.scheduler) {
            (old, new) if !old.is_ordered() && !new.is_ordered() => Some(self.arrange(wanted)),
            (old, new) if old.is_maglev() && new.is_maglev() => {
                let fits_table = counts.iter().all(|&count| count <= MAGLEV_SIZE);
                (is_large && fits_table)
                    .then(|| self.arrange(wanted))
                    .and_then(if_few)
            }
            (Scheduler::WeightedRoundRobin, Scheduler::WeightedRoundRobin)
                if live.set(change.kind).is_tree =>
            {
                let mut weights = self.slots.iter().chain(wanted).map(|slot| slot.weight);
                let is_even = weights
                    .next()
                    .is_none_or(|first| weights.all(|it| it == first));
                let mut slots = self.arrange(wanted);
                sum_weights(&mut slots);
                match is_even {
                    true => Some(slots),
                    false => if_few(slots).filter(|_| is_large),
                }
            }
            _ => None,
        }
    }

    /// Each backend that stays keeps its slot, unless the set ends before that. The others fill the gaps.
    fn arrange(&self, wanted: &[Slot<A>]) -> Vec<Slot<A>> {
        let mut has_slot = vec![false; wanted.len()];
        let stays = |index: usize| {
            let old = endpoint(self.slots.get(index)?);
            let found = wanted.binary_search_by_key(&old, endpoint).ok()?;
            (!mem::replace(&mut has_slot[found], true)).then_some(wanted[found])
        };
        let staying = Vec::from_iter((0..wanted.len()).map(stays));
        let slotless = wanted
            .iter()
            .zip(has_slot)
            .filter(|&(_, has_slot)| !has_slot);
        let mut slotless = slotless.map(|(slot, _)| *slot);
        staying
            .into_iter()
            .filter_map(|slot| slot.or_else(|| slotless.next()))
            .collect()
    }

    fn edit(
        &mut self,
        writer: &mut Writer,
        first: SlotKey,
        mut slots: Vec<Slot<A>>,
        change: &Change,
        unseen: &mut Unseen,
    ) -> Written<Edit<A>> {
        let mut table = match slots != self.slots || change.check_table {
            true => table_for(&slots, change.scheduler),
            false => Vec::new(),
        };
        for ((index, slot), new) in (0..).zip(&mut self.slots).zip(&slots) {
            if slot != new {
                writer.put(first.service, Self::MAP, at(first, index).as_bytes(), new)?;
                *slot = *new;
            }
        }
        let (kept, count) = (self.slots.len().min(slots.len()), slots.len());
        let appended = slots.split_off(kept);
        writer.put_all(
            Self::MAP,
            &keys(first, kept as u32..count as u32),
            &appended,
            unseen,
        )?;
        // No entry may lead past the set's end, before the switch or after it.
        if appended.is_empty() {
            self.edit_table(writer, first, &mem::take(&mut table))?;
        }
        Ok(Edit::InPlace { appended, table })
    }

    fn edit_table(
        &mut self,
        writer: &mut Writer,
        first: SlotKey,
        table: &[MaglevChunk],
    ) -> Written {
        for (index, chunk) in (0..).zip(table) {
            if !self.table.has(index, chunk) {
                writer.put(
                    first.service,
                    Map::Maglev,
                    at(first, index).as_bytes(),
                    chunk,
                )?;
                self.table.set(index, chunk);
            }
        }
        Ok(())
    }
}

pub fn holds(backends: &[Backend], address: SocketAddr) -> bool {
    backends
        .binary_search_by_key(&address, |backend| backend.address)
        .is_ok()
}

pub fn has_table(scheduler: Scheduler, backends: usize) -> bool {
    scheduler.is_maglev() && backends > 1
}

fn table_for<A: Address>(slots: &[Slot<A>], scheduler: Scheduler) -> Vec<MaglevChunk> {
    if has_table(scheduler, slots.len()) {
        maglev::table(slots)
    } else {
        Vec::new()
    }
}

/// Sorted, and with the total weight that `wrr` goes by.
fn slots_for<A: Address>(backends: &[Backend], scheduler: Scheduler) -> (Vec<Slot<A>>, u32) {
    let mut slots = Vec::with_capacity(backends.len());
    slots.extend(backends.iter().filter_map(|backend| {
        Some(Slot {
            address: A::from_ip(backend.address.ip())?,
            port: backend.address.port(),
            weight: backend.weight,
            cumulative_weight: 0,
        })
    }));
    let total_weight = match scheduler {
        Scheduler::WeightedRoundRobin => sum_weights(&mut slots),
        _ => 0,
    };
    (slots, total_weight)
}

/// Makes a Fenwick tree of the weights, in which each is part of few sums, and returns their total.
fn sum_weights<A>(slots: &mut [Slot<A>]) -> u32 {
    // The shortest round with the right shares interleaves best.
    let divisor = slots.iter().map(|slot| slot.weight).fold(0, gcd).max(1);
    let mut totals = vec![0_u32];
    for (index, slot) in slots.iter_mut().enumerate() {
        let total = totals[index].saturating_add(u32::from(slot.weight / divisor));
        slot.cumulative_weight = total - totals[index & (index + 1)];
        totals.push(total);
    }
    totals[slots.len()]
}

fn gcd(a: u16, b: u16) -> u16 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn endpoint<A: Address>(slot: &Slot<A>) -> SocketAddr {
    SocketAddr::new(slot.address.to_ip(), slot.port)
}

fn at(key: SlotKey, index: u32) -> SlotKey {
    SlotKey { index, ..key }
}

fn keys(first: SlotKey, indexes: impl IntoIterator<Item = u32>) -> Vec<SlotKey> {
    indexes.into_iter().map(|index| at(first, index)).collect()
}
