//! Taking over the flows of a table that the agent has replaced, for its size or its layout.
//!
//! The programs switch to the empty new table at once. A flow then moves over when a packet needs
//! it or the agent gets to it, whichever is first, so no packet meets a gap.

use proxy_common::flow_table::Flow;
use proxy_common::{State, Tuple};

use super::filter::is_inheriting;
use super::old::{self, OldFlow};
use super::table::Admission;
use super::{count, index, legs, table};
use crate::kernel;
use crate::maps::{self, Caller, Lookup, Maps};

/// Moves the flow of a packet with this tuple, if it is still in the old table.
#[inline(always)]
pub fn inherit_by_packet<A: Maps>(tuple: &Tuple<A>) -> bool {
    let key = &mut { *tuple };
    move_over(key, Caller::Packet)
        || (old::turn_reply_into_key(key) && move_over(key, Caller::Packet))
}

/// Whether a flow that may not have moved yet has replies with this tuple.
#[inline(always)]
pub fn is_reserved<A: Maps>(reply: &Tuple<A>) -> bool {
    is_inheriting::<A>() && A::old_legs().holds(reply)
}

/// A flow for the agent to work on, which is moved over first if need be.
#[inline(always)]
pub fn find<A: Maps>(key: &Tuple<A>) -> Option<&'static mut Flow<A>> {
    if is_inheriting::<A>() {
        move_over(key, Caller::Agent);
    }
    A::flows().find(key)
}

/// Moves a flow out of a retired table, and counts it if its Service now counts connections.
#[inline(always)]
pub fn adopt<A: Maps>(key: &Tuple<A>) -> Option<()> {
    let flow = find(key)?;
    if key.attempt == 0 && !flow.state.has(State::ENDING) {
        count::add(flow);
    }
    Some(())
}

/// It stays counted as it was. Returns whether there was such a flow.
#[inline(never)]
fn move_over<A: Maps>(key: &Tuple<A>, caller: Caller) -> bool {
    let Some(old) = OldFlow::find(key) else {
        return false;
    };
    // SAFETY: it is filled at once, and no flow is being opened yet.
    let Some(new) = (unsafe { maps::scratch_of::<Flow<A>>(caller) }) else {
        return false;
    };
    old.copy_to(key, new);
    (new.requests.reported, new.replies.reported) = (0, 0);
    if !new.state.has(State::ENDED) && enter(key, new, caller) {
        // Now the old table's timers will leave it alone, and it will not move again once it has ended.
        kernel::set_bits(old.state(), State::ENDED);
    }
    true
}

/// Another CPU may be doing the same, so what is there already is no failure. After one, the flow stays in the old
/// table, and is tried again.
#[inline(always)]
fn enter<A: Maps>(key: &Tuple<A>, new: &mut Flow<A>, caller: Caller) -> bool {
    if !index::search::<A>(index::room::<A>(), caller) || index::assign(key, new, caller).is_none()
    {
        return false;
    }
    let admission = match legs::add(new).is_there() {
        true => table::insert(new),
        false => Admission::Full,
    };
    if admission != Admission::Added {
        index::release::<A>(new.position);
    }
    admission.is_there()
}
