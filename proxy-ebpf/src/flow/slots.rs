//! Room in the flow table. Each flow takes a slot, which each CPU looks for from its own cursor, so
//! no count or list is shared.

use core::ops::ControlFlow::{Break, Continue};

use aya_ebpf::Global;
use proxy_common::flow_table::{Flow, FlowSlot, Stake};
use proxy_common::{Tuple, seconds_to_ticks};

use crate::kernel;
use crate::maps::{Caller, Lookup, Maps, SETTINGS};
use crate::spill::copy;

/// The size of each family's table, which may have yet to grow to `--max-flows`.
#[unsafe(no_mangle)]
static FLOW_ROOM: Global<[u32; 2]> = Global::new([u32::MAX; 2]);

/// With 1 slot in 100 free, a search fails once in 30,000 times.
const TRIES: u32 = 1024;
/// After this many slots in use the table is crowded, and a flow that is over gives way.
const CROWDED: u32 = 16;
/// After this many, so does one that is not established.
const NEARLY_FULL: u32 = 128;
/// A prime, so that a search meets no slot twice, and large, so that it leaves a run of used ones.
const STRIDE: u64 = 2_654_435_761;
/// The sweeper looks at each flow this often, and so finds timeouts that have been shortened.
const LONGEST_WAIT: u32 = seconds_to_ticks(60);

#[inline(always)]
pub fn room<A: Maps>() -> u32 {
    FLOW_ROOM.load()[A::FAMILY.index() as usize]
}

/// Takes a free slot among the first `limit`, and leaves the cursor on it. If there is none, the cursor
/// is on the flow with the least at stake.
#[inline(never)]
pub fn search<A: Maps>(limit: u32, caller: Caller) -> bool {
    let Some(cursor) = A::flow_cursors().find(&(caller as u32)) else {
        return false;
    };
    let first = u64::from(cursor.slot) + 1;
    (cursor.stake, cursor.is_free) = (Stake::Connection, false);
    kernel::repeat(limit.min(TRIES), |attempt| {
        let index = ((first + u64::from(attempt) * STRIDE) % u64::from(limit.max(1))) as u32;
        let Some(slot) = A::flow_slots().find(&index) else {
            return Continue(());
        };
        if take(slot) {
            (cursor.slot, cursor.is_free) = (index, true);
            return Break(());
        }
        if slot.stake < cursor.stake {
            (cursor.slot, cursor.stake) = (index, slot.stake);
        }
        match cursor.stake {
            Stake::Nothing if attempt >= CROWDED => Break(()),
            Stake::Handshake if attempt >= NEARLY_FULL => Break(()),
            _ => Continue(()),
        }
    });
    cursor.is_free
}

/// Fails if the slot is in use.
#[inline(always)]
pub fn take<A>(slot: &mut FlowSlot<A>) -> bool {
    slot.due == 0 && kernel::replace(&mut slot.due, 0, kernel::now() + LONGEST_WAIT)
}

/// Gives a flow the slot that this CPU has just taken.
#[inline(always)]
pub fn assign<A: Maps>(key: &Tuple<A>, flow: &mut Flow<A>, caller: Caller) -> Option<()> {
    flow.slot = A::flow_cursors().find(&(caller as u32))?.slot;
    copy(&mut A::flow_slots().find(&flow.slot)?.key, key);
    kernel::add(&mut A::flow_cursors().find(&0)?.flows, 1);
    update(flow);
    Some(())
}

#[inline(always)]
pub fn release<A: Maps>(index: u32) {
    if let (Some(slot), Some(cursor)) = (A::flow_slots().find(&index), A::flow_cursors().find(&0)) {
        slot.due = 0;
        kernel::add(&mut cursor.flows, -1);
    }
}

/// To be called when a flow's state has changed. Returns whether its time is up.
#[inline(never)]
pub fn update<A: Maps>(flow: &Flow<A>) -> bool {
    let (Some(settings), Some(slot)) = (SETTINGS.find(&0), A::flow_slots().find(&{ flow.slot }))
    else {
        return false;
    };
    let idle = settings
        .timeouts
        .idle_seconds(flow.inside.protocol, flow.state);
    // The entries may have seen packets that they have not reported.
    let idle = seconds_to_ticks(idle.saturating_add(settings.timeouts.report_interval()));
    let (deadline, now) = (flow.last_seen.saturating_add(idle), kernel::now());
    slot.stake = Stake::of(flow.state.phase());
    // A flow that another CPU has just ended must not take its slot back.
    let due = kernel::load(&slot.due);
    due != 0
        && kernel::replace(&mut slot.due, due, deadline.min(now + LONGEST_WAIT))
        && deadline <= now
}
