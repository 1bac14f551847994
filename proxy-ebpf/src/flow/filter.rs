//! A count of entries for each hash of a key. It costs no call to read, and so tells most packets
//! cheaply that they have none.
//!
//! A count that is too high only costs a lookup, but one that is too low would lose packets. So an
//! entry is counted before it is added, and counted off after it is removed.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{Fingerprint, Tuple, entries_in};

use crate::maps::{Lookup, Maps, Table};
use crate::{constants, kernel};

/// Whether flows are moving over from an older table. Those are not counted until they have.
#[inline(always)]
pub fn is_inheriting<A: Maps>() -> bool {
    constants::old_flow_size()[A::FAMILY.index() as usize] != 0
}

#[inline(always)]
pub fn may_have_entry<A: Maps>(key: &Tuple<A>) -> bool {
    if is_inheriting::<A>() {
        return true;
    }
    let fingerprint = Fingerprint::of(key);
    word_of::<A>(fingerprint).is_none_or(|word| fingerprint.may_be_in(kernel::load(word)))
}

#[inline(always)]
pub fn insert<A: Maps, V>(
    table: &Table<Tuple<A>, V>,
    key: &Tuple<A>,
    value: &V,
) -> Result<(), i32> {
    count(key);
    table
        .insert(key, value, BPF_NOEXIST.into())
        .inspect_err(|_| count_off(key))
}

#[inline(always)]
pub fn remove<A: Maps, V>(table: &Table<Tuple<A>, V>, key: &Tuple<A>) -> bool {
    table.remove(key).inspect(|()| count_off(key)).is_ok()
}

#[inline(always)]
pub fn count<A: Maps>(key: &Tuple<A>) {
    let fingerprint = Fingerprint::of(key);
    if let Some(word) = word_of::<A>(fingerprint) {
        kernel::add_to_word(word, fingerprint.share);
    }
}

#[inline(always)]
pub fn count_off<A: Maps>(key: &Tuple<A>) {
    let fingerprint = Fingerprint::of(key);
    // A count is at zero while it has an entry only if someone has replaced the map.
    if let Some(word) = word_of::<A>(fingerprint)
        && entries_in(*word) != 0
    {
        kernel::add_to_word(word, fingerprint.share.wrapping_neg());
    }
}

#[inline(always)]
fn word_of<A: Maps>(Fingerprint { bucket, .. }: Fingerprint) -> Option<&'static mut u32> {
    let [even, odd] = A::entry_counts().find(&(bucket / 2))?;
    Some(if bucket & 1 == 0 { even } else { odd })
}
