//! Taking over the flows of a table that the agent has replaced, for its size or its layout.
//!
//! The programs switch to the empty new table at once. A flow then moves over when a packet needs
//! it or the agent gets to it, whichever is first, so no packet meets a gap.

use core::mem::offset_of;
use core::ptr;

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{Family, Flow, NatEntry, Role, State, Tuple};

use super::{admit, expiry, filter, table};
use crate::kernel;
use crate::maps::{self, Lookup, Maps};

/// The size of a value in `old_flows_v*`. Zero when there is nothing to inherit, and then the
/// verifier removes all of this.
#[unsafe(no_mangle)]
static OLD_FLOW_SIZE_V4: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static OLD_FLOW_SIZE_V6: Global<u32> = Global::new(0);

#[inline(always)]
fn old_size<A: Maps>() -> usize {
    (if A::FAMILY == Family::V4 {
        OLD_FLOW_SIZE_V4.load()
    } else {
        OLD_FLOW_SIZE_V6.load()
    }) as usize
}

/// The entry with this key, in the table or still in the old one.
#[inline(always)]
pub fn find_entry<A: Maps>(key: &Tuple<A>) -> Option<&'static mut NatEntry<A>> {
    A::nat_entries().find(key).or_else(|| {
        if old_size::<A>() == 0 {
            return None;
        }
        inherit(&A::old_nat_entries().find(key)?.flow);
        A::nat_entries().find(key)
    })
}

/// Whether a flow that may not have moved yet has an entry with this key.
#[inline(always)]
pub fn is_reserved<A: Maps>(key: &Tuple<A>) -> bool {
    old_size::<A>() != 0 && A::old_nat_entries().holds(key)
}

/// Takes charge of a flow: moves it out of a retired table, runs its timer with this release's code
/// and timeouts, and counts it if its Service now counts connections.
#[inline(always)]
pub fn adopt<A: Maps>(key: &Tuple<A>) -> Option<()> {
    inherit(key);
    let flow = A::flows().find(key)?;
    if flow.state.phase().is_over() {
        admit::offer_place(key);
    } else if !flow.state.has(State::ENDING) {
        table::count_if_wanted(flow);
    }
    expiry::start(flow).then_some(())
}

/// Its entries are made afresh, and it stays counted as it was.
#[inline(always)]
fn inherit<A: Maps>(key: &Tuple<A>) -> bool {
    old_size::<A>() != 0 && move_over(key)
}

#[inline(never)]
fn move_over<A: Maps>(key: &Tuple<A>) -> bool {
    let Some(old) = A::old_flows()
        .find(key)
        .filter(|old| !old.state.has(State::ENDED))
    else {
        return false;
    };
    // SAFETY: the flow is filled below and the entry by `add_entry`, and no flow is being opened yet.
    let Some((flow, room)) = (unsafe { maps::scratch::<(Flow<A>, NatEntry<A>)>() }) else {
        return false;
    };
    let (from, to) = (
        ptr::from_ref(old).cast::<u64>(),
        ptr::from_mut(flow).cast::<u64>(),
    );
    // Programs may not touch the timer, which comes first. Fields that the old layout lacks are zero.
    for word in offset_of!(Flow<A>, inside) / 8..size_of::<Flow<A>>() / 8 {
        // SAFETY: each word lies within the new flow, and is read only if within the old one.
        unsafe {
            to.add(word).write(if 8 * word < old_size::<A>() {
                from.add(word).read_volatile()
            } else {
                0
            })
        };
    }
    let flow = &*flow;
    // Another CPU may be doing the same, so what is there already is no failure.
    let is_first = A::flows().insert(key, flow, BPF_NOEXIST.into()).is_ok();
    for role in Role::ALL.into_iter().rev() {
        if flow.has_entry(role) {
            table::add_entry(key, flow, role, room);
        }
    }
    // Now the old timer will do nothing, and the flow will not move again once it has ended.
    if kernel::set_bits(&mut old.state.bits, State::ENDED) & State::ENDED == 0 {
        for role in Role::ALL {
            count_off_old_entry(key, flow, role);
        }
    }
    is_first
        && A::flows()
            .find(key)
            .is_some_and(|moved| expiry::start(moved))
}

/// The entry itself stays, since a packet on another CPU may be about to look for it.
#[inline(never)]
fn count_off_old_entry<A: Maps>(key: &Tuple<A>, flow: &Flow<A>, role: Role) {
    if flow.has_entry(role) {
        filter::count_off(&flow.entry_key(key, role));
    }
}
