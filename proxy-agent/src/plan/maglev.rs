//! Maglev's lookup table (Eisenbud and others, NSDI 2016), with weights.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use proxy_common::{
    Address, MAGLEV_CHUNK, MAGLEV_SIZE, MaglevChunk, Slot, Stored, hash_address, mix,
};

pub const CHUNKS: u32 = MAGLEV_SIZE.div_ceil(MAGLEV_CHUNK);

/// One backend's order of preference among the entries, which no other backend affects.
struct Preferences {
    next: u32,
    skip: u32,
}

impl Preferences {
    /// They go by the address alone, so that a client meets one pod on all of a Service's ports.
    fn of<A: Address>(slot: &Slot<A>) -> Self {
        let hash = mix(hash_address(&slot.address).into());
        Self {
            next: hash as u32 % MAGLEV_SIZE,
            skip: (hash >> 32) as u32 % (MAGLEV_SIZE - 1) + 1,
        }
    }

    /// The size is prime, so the walk reaches every entry.
    fn claim(&mut self, table: &mut [Option<u16>], slot: u16) {
        while table[self.next as usize].is_some() {
            self.next = (self.next + self.skip) % MAGLEV_SIZE;
        }
        table[self.next as usize] = Some(slot);
    }
}

/// The table for these slots. It leads each client to the same backend, whatever their order.
///
/// A backend takes its nth turn at the time n / weight. So each has a turn at the start, and
/// removing one leaves the order of the others' turns as it was, whatever their weights.
pub fn table<A: Address>(slots: &[Slot<A>]) -> Vec<MaglevChunk> {
    let mut sorted = Vec::from_iter((0..MAGLEV_SIZE as u16).zip(slots));
    sorted.sort_by_key(|(_, slot)| (slot.address.to_ip(), slot.port));
    let mut preferences: Vec<_> = sorted
        .iter()
        .map(|(_, slot)| Preferences::of(slot))
        .collect();
    let mut turns: BinaryHeap<_> = (0..sorted.len())
        .map(|rank| Reverse((0_u64, rank, 0_u64)))
        .collect();
    let mut table = vec![None; MAGLEV_SIZE as usize];
    for _ in 0..MAGLEV_SIZE {
        let Some(mut turn) = turns.peek_mut() else {
            break;
        };
        let Reverse((time, rank, taken)) = &mut *turn;
        let (index, slot) = sorted[*rank];
        preferences[*rank].claim(&mut table, index);
        *taken += 1;
        *time = (*taken << 32) / u64::from(slot.weight.max(1));
    }
    let chunk = |entries: &[Option<u16>]| MaglevChunk {
        slots: std::array::from_fn(|at| entries.get(at).copied().flatten().unwrap_or(0)),
    };
    table.chunks(MAGLEV_CHUNK as usize).map(chunk).collect()
}

/// Stands for a table in the mirror: a hash of each chunk that is in the map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Digest(Option<Box<[Option<u64>; CHUNKS as usize]>>);

impl Digest {
    pub fn of(table: &[MaglevChunk]) -> Self {
        let mut digest = Self::default();
        for (index, chunk) in (0..).zip(table) {
            digest.set(index, chunk);
        }
        digest
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn has(&self, index: u32, chunk: &MaglevChunk) -> bool {
        (self.0.as_ref()).is_some_and(|hashes| hashes[index as usize] == Some(hash(chunk)))
    }

    pub fn set(&mut self, index: u32, chunk: &MaglevChunk) {
        let hashes = self.0.get_or_insert_with(|| Box::new([None; _]));
        hashes[index as usize] = Some(hash(chunk));
    }
}

fn hash(chunk: &MaglevChunk) -> u64 {
    let (words, _) = chunk.as_bytes().as_chunks();
    words.iter().fold(1, |hash, word: &[u8; 8]| {
        mix(hash ^ u64::from_ne_bytes(*word))
    })
}

#[cfg(test)]
mod tests {
    use proxy_common::V4;

    use super::*;

    fn slots(weights: impl IntoIterator<Item = u16>) -> Vec<Slot<V4>> {
        let slot = |(host, weight): (u32, u16)| Slot {
            address: V4 {
                octets: host.to_be_bytes(),
            },
            port: 8080,
            weight,
            cumulative_weight: 0,
        };
        (0x0a00_0001..).zip(weights).map(slot).collect()
    }

    fn owners(slots: &[Slot<V4>]) -> Vec<V4> {
        let entries = table(slots).into_iter().flat_map(|chunk| chunk.slots);
        entries
            .take(MAGLEV_SIZE as usize)
            .map(|index| slots[usize::from(index)].address)
            .collect()
    }

    #[test]
    fn shares_follow_the_weights() {
        let slots = slots([1, 2, 3, 10, 1000]);
        let owners = owners(&slots);
        for slot in &slots {
            let share = owners.iter().filter(|&&owner| owner == slot.address);
            let due = MAGLEV_SIZE as usize * usize::from(slot.weight) / 1016;
            assert!(share.count().abs_diff(due) <= slots.len(), "{slot:?}");
        }
    }

    #[test]
    fn the_lightest_backend_has_an_entry() {
        let slots = slots([1000; 500].into_iter().chain([1]));
        assert!(owners(&slots).contains(&slots[500].address));
    }

    #[test]
    fn more_backends_than_entries_fill_the_table() {
        let owners = owners(&slots(vec![1; 70_000]));
        let distinct: std::collections::HashSet<_> = owners.iter().collect();
        assert_eq!(distinct.len(), MAGLEV_SIZE as usize);
    }

    #[test]
    fn a_removal_moves_few_other_clients() {
        let mixed = (0..40).map(|n| n * 37 % 100 + 1).collect();
        for weights in [vec![1; 3], vec![1; 50], vec![1000, 1, 7, 300, 20], mixed] {
            let all = slots(weights);
            let before = owners(&all);
            for gone in [0, all.len() / 2, all.len() - 1] {
                let mut rest = all.clone();
                let gone = rest.remove(gone).address;
                let moves = before.iter().zip(owners(&rest));
                let moved = moves.filter(|&(&old, new)| old != gone && old != new);
                let moved = moved.count();
                assert!(moved < before.len() / 50, "{moved} among {}", all.len());
            }
        }
    }
}
