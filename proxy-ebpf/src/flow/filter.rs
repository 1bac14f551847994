//! A count of legs for each hash of a key. It costs no call to read, and so tells most packets
//! cheaply that they have none.
//!
//! A count that is too high only costs a lookup, but one that is too low would lose packets. So a
//! leg is counted before it is added, and counted off after it is removed.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{Leg, Tuple};

use crate::kernel;
use crate::maps::{LEG_COUNTS, Lookup, Maps};

#[inline(always)]
pub fn may_have_leg<A: Maps>(key: &Tuple<A>) -> bool {
    count_of(key).is_none_or(|count| *count != 0)
}

/// For a key that is unlikely to have a leg.
#[inline(always)]
pub fn find_rare_leg<A: Maps>(key: &Tuple<A>) -> Option<&'static mut Leg<A>> {
    may_have_leg(key).then(|| A::legs().find(key))?
}

#[inline(always)]
pub fn insert<A: Maps>(key: &Tuple<A>, leg: &Leg<A>) -> Result<(), i32> {
    count(key, 1);
    A::legs()
        .insert(key, leg, BPF_NOEXIST.into())
        .inspect_err(|_| count(key, -1))
}

#[inline(always)]
pub fn remove<A: Maps>(key: &Tuple<A>) -> bool {
    A::legs().remove(key).inspect(|()| count(key, -1)).is_ok()
}

#[inline(always)]
pub fn count<A: Maps>(key: &Tuple<A>, change: i32) {
    // A count is at zero while it has a leg only if someone has replaced the map.
    if let Some(count) = count_of(key)
        && (change > 0 || *count != 0)
    {
        kernel::add_to_word(count, change);
    }
}

#[inline(always)]
fn count_of<A: Maps>(key: &Tuple<A>) -> Option<&'static mut u32> {
    let bucket = key.bucket();
    let [even, odd] = LEG_COUNTS.find(&(bucket / 2))?;
    Some(if bucket & 1 == 0 { even } else { odd })
}
