//! Room in the flow table. Each flow takes a place in the index, which each CPU looks for from its own cursor, so
//! no count or list is shared.

use core::ops::ControlFlow::{Break, Continue};

use proxy_common::flow_table::{EvictionCost, Flow, IndexEntry};
use proxy_common::{Tuple, seconds_to_ticks};

use crate::maps::{Caller, Lookup, Maps, SETTINGS};
use crate::spill::copy;
use crate::{constants, kernel};

/// With 1 place in 100 free, a search fails once in 30,000 times.
const TRIES: u32 = 1024;
/// After this many places in use the table is crowded, and a flow that is over gives way.
const CROWDED: u32 = 16;
/// After this many, so does one that is not established.
const NEARLY_FULL: u32 = 128;
/// A prime, so that a search meets no place twice, and large, so that it leaves a run of used ones.
const STRIDE: u64 = 2_654_435_761;
/// The sweeper looks at each flow this often, and so finds timeouts that have been shortened.
const LONGEST_WAIT: u32 = seconds_to_ticks(60);

#[inline(always)]
pub fn room<A: Maps>() -> u32 {
    constants::flow_capacity()[A::FAMILY.index() as usize]
}

/// Takes a free place among the first `limit`, and leaves the cursor on it. If there is none, the cursor
/// is on the flow with the lowest [`EvictionCost`].
#[inline(never)]
pub fn search<A: Maps>(limit: u32, caller: Caller) -> bool {
    let Some(cursor) = A::flow_cursors().find(&(caller as u32)) else {
        return false;
    };
    let first = u64::from(cursor.position) + 1;
    (cursor.cost, cursor.is_free) = (EvictionCost::Connection, false);
    kernel::repeat(limit.min(TRIES), |attempt| {
        let index = ((first + u64::from(attempt) * STRIDE) % u64::from(limit.max(1))) as u32;
        let Some(listed) = A::flow_index().find(&index) else {
            return Continue(());
        };
        if take(listed) {
            (cursor.position, cursor.is_free) = (index, true);
            return Break(());
        }
        if listed.cost < cursor.cost {
            (cursor.position, cursor.cost) = (index, listed.cost);
        }
        match cursor.cost {
            EvictionCost::Nothing if attempt >= CROWDED => Break(()),
            EvictionCost::Handshake if attempt >= NEARLY_FULL => Break(()),
            _ => Continue(()),
        }
    });
    cursor.is_free
}

/// Fails if the place is in use.
#[inline(always)]
pub fn take<A>(listed: &mut IndexEntry<A>) -> bool {
    listed.due == 0 && kernel::replace(&mut listed.due, 0, kernel::now() + LONGEST_WAIT)
}

/// Gives a flow the place that this CPU has just taken.
#[inline(always)]
pub fn assign<A: Maps>(key: &Tuple<A>, flow: &mut Flow<A>, caller: Caller) -> Option<()> {
    flow.position = A::flow_cursors().find(&(caller as u32))?.position;
    copy(&mut A::flow_index().find(&flow.position)?.key, key);
    kernel::add(&mut A::flow_cursors().find(&0)?.flows, 1);
    update(flow);
    Some(())
}

#[inline(always)]
pub fn release<A: Maps>(index: u32) {
    if let (Some(listed), Some(cursor)) = (A::flow_index().find(&index), A::flow_cursors().find(&0))
    {
        listed.due = 0;
        kernel::add(&mut cursor.flows, -1);
    }
}

/// To be called when a flow's state has changed. Returns whether its time is up.
#[inline(never)]
pub fn update<A: Maps>(flow: &Flow<A>) -> bool {
    let (Some(settings), Some(listed)) =
        (SETTINGS.find(&0), A::flow_index().find(&{ flow.position }))
    else {
        return false;
    };
    let idle = flow.idle_seconds(&settings.timeouts);
    // `last_seen` may lag by that much.
    let idle = seconds_to_ticks(idle.saturating_add(settings.timeouts.report_interval()));
    let (deadline, now) = (flow.last_seen.saturating_add(idle), kernel::now());
    listed.cost = flow.eviction_cost();
    // A flow that another CPU has just ended must not take its place back.
    let due = kernel::load(&listed.due);
    due != 0
        && kernel::replace(&mut listed.due, due, deadline.min(now + LONGEST_WAIT))
        && deadline <= now
}
