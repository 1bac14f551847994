//! The part in `entry_counts_v*` of an entry of `flows_v*` or `legs_v*`.
//! The counts are pinned, so all of this is part of the format.
//!
//! Each bucket is one word, changed by one atomic addition. Its low bits count the entries, and its
//! top byte sums their tags, so a bucket with a single entry tells which keys are not that entry's.

use crate::{Address, Tuple};

/// More would not stay in a processor's cache.
pub const FILTER_BUCKETS: u32 = 1 << 16;

const COUNT_BITS: u32 = 24;

#[derive(Clone, Copy)]
pub struct Fingerprint {
    pub bucket: u32,
    /// What the entry adds to its bucket's word.
    pub share: u32,
}

impl Fingerprint {
    #[inline(always)]
    pub fn of<A: Address>(key: &Tuple<A>) -> Self {
        let hash = hash_of(key);
        Self {
            bucket: hash >> (u32::BITS - FILTER_BUCKETS.ilog2()),
            share: hash >> 8 << COUNT_BITS | 1,
        }
    }

    /// False only if no entry with this fingerprint has been added to `word`.
    #[inline(always)]
    pub fn may_be_in(self, word: u32) -> bool {
        word == self.share || entries_in(word) > 1
    }
}

#[inline(always)]
pub fn hash_of<A: Address>(key: &Tuple<A>) -> u32 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let last = |address: &A| u32::from_be(address.word(A::WORDS - 1));
    let addresses = last(&key.source) ^ last(&key.destination).rotate_left(16);
    let ports = u32::from(key.source_port) << 16 | u32::from(key.destination_port);
    let folded = u64::from(addresses) << 32 | u64::from(ports.wrapping_add(key.side as u32));
    // One round would leave runs of addresses and ports in clusters.
    let mixed = folded.wrapping_mul(GOLDEN_RATIO);
    ((mixed ^ mixed >> u32::BITS).wrapping_mul(GOLDEN_RATIO) >> u32::BITS) as u32
}

#[inline(always)]
pub fn entries_in(word: u32) -> u32 {
    word & ((1 << COUNT_BITS) - 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Protocol, V4};

    fn client(host: u8, source_port: u16) -> Fingerprint {
        let address = |octets| V4 { octets };
        Fingerprint::of(&Tuple {
            source: address([10, 244, 1, host]),
            source_port,
            ..Tuple::towards(address([10, 96, 0, 7]), 80, Protocol::Tcp)
        })
    }

    #[test]
    fn a_busy_node_finds_every_entry_and_spares_most_other_keys() {
        let clients = |hosts: core::ops::Range<u8>| {
            hosts.flat_map(|host| (40_000..41_000).map(move |port| client(host, port)))
        };
        let mut words = [0_u32; FILTER_BUCKETS as usize];
        for entry in clients(0..60) {
            words[entry.bucket as usize] = words[entry.bucket as usize].wrapping_add(entry.share);
        }
        for entry in clients(30..60) {
            words[entry.bucket as usize] = words[entry.bucket as usize].wrapping_sub(entry.share);
        }
        let may_have = |key: &Fingerprint| key.may_be_in(words[key.bucket as usize]);

        assert!(clients(0..30).all(|entry| may_have(&entry)));
        // Counts alone would send about 37% of them to a lookup.
        let looked_up = clients(100..200).filter(may_have).count();
        assert!(looked_up < 10_000, "{looked_up} of 100,000");
    }
}
