//! Letting a new flow into the table.

use core::ops::ControlFlow::{Break, Continue};

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{Counter, Flow, NEWEST_FLOWS, Phase, Settings, Tuple};

use super::expiry;
use super::table::{Admission, count_connection, count_flow, end};
use crate::maps::{self, CLOSED_FLOWS, FLOW_COUNTS, Lookup, Maps, RING_POSITIONS, SETTINGS};
use crate::spill::copy;
use crate::{kernel, report};

/// The size of each family's table, which may have yet to grow to `--max-flows`.
#[unsafe(no_mangle)]
static FLOW_ROOM: Global<[u32; 2]> = Global::new([u32::MAX; 2]);

#[inline(always)]
fn max_flows<A: Maps>(settings: &Settings) -> u32 {
    settings
        .max_flows
        .min(FLOW_ROOM.load()[A::FAMILY.index() as usize])
}

/// Whether there is room for one more flow. In a nearly full table each new flow takes the place of
/// one that is over, or else of a recent one that is not a live connection, so a flood only displaces
/// itself. `older` is room for that flow's key.
#[inline(never)]
pub fn make_room<A: Maps>(key: &Tuple<A>, settings: &Settings, older: &mut Tuple<A>) -> bool {
    let family = A::FAMILY.index();
    let (Some(count), Some(position)) = (FLOW_COUNTS.find(&family), RING_POSITIONS.find(&family))
    else {
        return false;
    };
    let reserve = (max_flows::<A>(settings) / 8).max(1);
    let before = *count as i64;
    let is_crowded = before >= i64::from(max_flows::<A>(settings).saturating_sub(reserve));
    if is_crowded {
        // Most keys are of flows that have expired since, and each is passed over only once.
        kernel::repeat(CLOSED_FLOWS, |_| {
            match maps::pop(A::closed(), older) && !evict(older, Phase::is_over) {
                true => Continue(()),
                false => Break(()),
            }
        });
    }
    let index = kernel::add(position, 1) as u32 % reserve.min(NEWEST_FLOWS);
    let Some(newest) = A::newest().find(&index) else {
        return false;
    };
    copy(older, newest);
    copy(newest, key);
    if is_crowded && *count as i64 >= before {
        evict(older, |phase| !phase.is_live());
    }
    (*count as i64) < i64::from(max_flows::<A>(settings))
}

/// Queues a flow that is over. One that this pushes out of the queue could no longer give way, so in
/// a table that is an eighth full it goes now.
#[inline(never)]
pub fn offer_place<A: Maps>(key: &Tuple<A>) -> bool {
    let key = &{ *key };
    if A::closed().push(key, 0).is_ok() {
        return true;
    }
    // SAFETY: it is filled at once, and a flow is never being opened while another is tracked.
    let Some(oldest) = (unsafe { maps::scratch::<Tuple<A>>() }) else {
        return false;
    };
    let counts = (FLOW_COUNTS.find(&A::FAMILY.index()), SETTINGS.find(&0));
    if maps::pop(A::closed(), oldest)
        && let (Some(count), Some(settings)) = counts
        && *count >= u64::from(max_flows::<A>(settings) / 8)
    {
        evict(oldest, Phase::is_over);
    }
    A::closed().push(key, 0).is_ok()
}

#[inline(always)]
fn evict<A: Maps>(key: &Tuple<A>, may_go: impl Fn(Phase) -> bool) -> bool {
    let is_gone = A::flows()
        .find(key)
        .is_some_and(|flow| may_go(flow.state.phase()) && end(key, flow));
    if is_gone {
        report::count(Counter::FlowsEvicted);
    }
    is_gone
}

/// Adds the flow itself, and starts its timer.
#[inline(never)]
pub fn insert<A: Maps>(key: &Tuple<A>, flow: &Flow<A>, counted: bool) -> Admission {
    let admission = Admission::of(A::flows().insert(key, flow, BPF_NOEXIST.into()));
    if admission != Admission::Added {
        return admission;
    }
    let Some(stored) = A::flows().find(key) else {
        return Admission::Full;
    };
    if !expiry::start(stored) {
        let _ = A::flows().remove(key);
        return Admission::Full;
    }
    count_flow::<A>(1);
    if counted {
        count_connection(stored);
    }
    Admission::Added
}
