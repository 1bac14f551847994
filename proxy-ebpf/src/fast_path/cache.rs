//! Finding an entry. A key's hash gives a set of places in its CPU's own range of the array, and a tag. The set's
//! tags lie together, so a packet reads at most one entry, and most that have none read none.

use proxy_common::fast_path::{Entry, Key, WAYS};
use proxy_common::{Tuple, hash_of};

use crate::flow::cell;
use crate::maps::{FAST_PATH_GATE, Lookup};
use crate::packet::Ip;
use crate::{constants, kernel};

/// `None` while the cache is off.
#[inline(always)]
pub fn epoch() -> Option<u32> {
    let gate = constants::has_fast_path().then(|| FAST_PATH_GATE.find(&0))??;
    Some(kernel::load(&gate.epoch)).filter(|&epoch| epoch != 0)
}

struct Set {
    index: u32,
    tags: &'static mut [u16; WAYS],
    /// No two places have the same, and one that was never used has zero.
    tag: u16,
}

impl Set {
    #[inline(always)]
    fn of<A: Ip>(tuple: &Tuple<A>, device: u32) -> Option<Self> {
        let sets = constants::cache_entries()[A::FAMILY.index() as usize] / WAYS as u32;
        let hash = hash_of(tuple).wrapping_add(device);
        let index = kernel::cpu() * sets + (hash & sets.wrapping_sub(1));
        Some(Self {
            index,
            tags: A::fast_path_tags().find(&index)?,
            tag: ((hash >> 16) as u16 ^ (device as u16) << 1) | 1,
        })
    }

    /// The place that has the tag.
    #[inline(always)]
    fn way(&self) -> Option<u32> {
        // By the sign of a difference, since a comparison would give the verifier another path.
        let is_it = |tag: u16| (u64::from(tag ^ self.tag).wrapping_sub(1) >> 63) as u32;
        let numbers = (1..)
            .zip(*self.tags)
            .map(|(number, tag)| number * is_it(tag));
        numbers.sum::<u32>().checked_sub(1)
    }

    #[inline(always)]
    fn entry<A: Ip>(&self, way: u32) -> Option<&'static mut Entry<A>> {
        A::fast_path().find(&(self.index * WAYS as u32 + way))
    }
}

/// It may be another key's, or out of date.
#[inline(never)]
pub fn find<A: Ip>(tuple: &Tuple<A>, device: u32) -> Option<&'static mut Entry<A>> {
    let set = Set::of(tuple, device)?;
    set.entry(set.way()?)
}

/// The one that this key's entry replaces, if it has had one. A tuple has one for each device.
#[inline(never)]
pub fn find_older<A: Ip>(key: &Key<A>) -> Option<&'static mut Entry<A>> {
    find(&key.tuple, key.device).filter(|Entry { key: it, .. }| {
        it.device == key.device
            && it.tuple.protocol == key.tuple.protocol
            && it.tuple.is(&key.tuple)
    })
}

/// An entry that is in use stays, or busy flows would keep throwing each other out.
#[inline(never)]
pub fn take_place<A: Ip>(key: &Key<A>, epoch: u32) -> Option<&'static mut Entry<A>> {
    let set = Set::of(&key.tuple, key.device)?;
    let free = |way| set.entry(way).filter(|entry| !is_current(entry, epoch));
    if let Some(way) = set.way() {
        return free(way);
    }
    let (way, entry) = (0..WAYS).find_map(|way| Some((way, free(way as u32)?)))?;
    set.tags[way] = set.tag;
    Some(entry)
}

#[inline(always)]
pub fn is_current<A>(entry: &Entry<A>, epoch: u32) -> bool {
    entry.epoch == epoch
        && entry.expires.wrapping_sub(kernel::jiffies() + 1) < constants::pace().report
        && cell::generation(entry.cell.into()) == Some(entry.generation)
}
