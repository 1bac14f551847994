//! Letting a new flow into the table.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{Counter, Flow, NEWEST_FLOWS, Settings, Tuple};

use super::expiry;
use super::table::{Admission, count_connection, count_flow, end};
use crate::maps::{FLOW_COUNTS, Lookup, Maps, RING_POSITIONS};
use crate::spill::copy;
use crate::{kernel, report};

/// Whether there is room for one more flow. In a nearly full table each new flow takes the place
/// of a recent one that is not a live connection, so a flood only displaces itself. `older` is room for its key.
#[inline(never)]
pub fn make_room<A: Maps>(key: &Tuple<A>, settings: &Settings, older: &mut Tuple<A>) -> bool {
    let family = A::FAMILY.index();
    let (Some(count), Some(position)) = (FLOW_COUNTS.find(&family), RING_POSITIONS.find(&family))
    else {
        return false;
    };
    let reserve = (settings.max_flows / 8).max(1);
    let index = kernel::add(position, 1) as u32 % reserve.min(NEWEST_FLOWS);
    let Some(newest) = A::newest().find(&index) else {
        return false;
    };
    copy(older, newest);
    copy(newest, key);
    if *count as i64 >= i64::from(settings.max_flows.saturating_sub(reserve))
        && let Some(flow) = A::flows().find(older)
        && !flow.state.phase().is_live()
        && end(older, flow)
    {
        report::count(Counter::FlowsEvicted);
    }
    (*count as i64) < i64::from(settings.max_flows)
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
