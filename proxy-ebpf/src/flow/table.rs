//! Adding and removing flows, with the counts that follow them.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{Counter, Flow, Leg, NEWEST_FLOWS, Role, Settings, State, Tuple};

use super::{expiry, filter};
use crate::maps::{self, FLOW_COUNTS, Lookup, Maps, RING_POSITIONS};
use crate::{kernel, report};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Added,
    /// The key is in use.
    Taken,
    Full,
}

impl Admission {
    #[inline(always)]
    fn of(result: Result<(), i32>) -> Self {
        const EEXIST: i32 = -17;
        match result {
            Ok(()) => Self::Added,
            Err(EEXIST) => Self::Taken,
            Err(_) => Self::Full,
        }
    }
}

/// Whether there is room for one more flow. In a nearly full table each new flow takes the place
/// of a recent one that is not a live connection, so a flood only displaces itself.
#[inline(never)]
pub fn admit<A: Maps>(key: &Tuple<A>, settings: &Settings) -> bool {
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
    let older = core::mem::replace(newest, *key);
    if *count as i64 >= i64::from(settings.max_flows.saturating_sub(reserve))
        && let Some(flow) = A::flows().find(&older)
        && !flow.state.phase().is_live()
        && end(&older, flow)
    {
        report::count(Counter::FlowsEvicted);
    }
    (*count as i64) < i64::from(settings.max_flows)
}

/// Adds one leg of a flow, building it in `room`.
#[inline(never)]
pub fn add_leg<A: Maps>(
    key: &Tuple<A>,
    flow: &Flow<A>,
    role: Role,
    room: &mut Leg<A>,
) -> Admission {
    room.to = flow.leg_target(key, role);
    room.flow = *key;
    room.onward = if role.is_request() {
        flow.outside
    } else {
        room.to
    };
    room.next_hop = flow.client;
    (room.routed, room.fits, room.checked) = (0, 0, 0);
    (room.service, room.role, room.path, room.same_bridge) =
        (flow.service, role, flow.path, flow.same_bridge);
    (room.reported, room.sequence, room.has_sequence) = (0, 0, false);
    Admission::of(filter::insert(&flow.leg_key(key, role), room))
}

#[inline(never)]
pub fn remove_leg<A: Maps>(key: &Tuple<A>, flow: &Flow<A>, role: Role) -> bool {
    flow.has_leg(role) && filter::remove(&flow.leg_key(key, role))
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

/// Removes a flow, unless another CPU is already doing so.
#[inline(never)]
pub fn end<A: Maps>(key: &Tuple<A>, flow: &mut Flow<A>) -> bool {
    if kernel::set_bits(&mut flow.state.bits, State::ENDED) & State::ENDED != 0 {
        return false;
    }
    uncount_connection(flow);
    // The client's leg goes first, so that no request is sent whose reply would find no leg.
    remove_leg(key, flow, Role::FromClient);
    remove_leg(key, flow, Role::ToBackend);
    remove_leg(key, flow, Role::FromBackend);
    remove_leg(key, flow, Role::ToClient);
    count_flow::<A>(-1);
    A::flows().remove(key).is_ok()
}

#[inline(always)]
fn count_flow<A: Maps>(change: i64) {
    if let Some(count) = FLOW_COUNTS.find(&A::FAMILY.index()) {
        kernel::add(count, change);
    }
}

#[inline(never)]
pub fn count_connection<A: Maps>(flow: &mut Flow<A>) -> bool {
    let Some(count) = maps::counter(A::connections(), &flow.backend()) else {
        return false;
    };
    let before = State {
        bits: kernel::set_bits(&mut flow.state.bits, State::COUNTED),
    };
    if !before.has(State::COUNTED) {
        kernel::add(count, 1);
    }
    // A flow that closed a moment ago would never be counted off.
    !(before.has(State::ENDING | State::ENDED) && uncount_connection(flow))
}

#[inline(never)]
pub fn uncount_connection<A: Maps>(flow: &mut Flow<A>) -> bool {
    let counted = flow.state.has(State::COUNTED)
        && kernel::clear_bits(&mut flow.state.bits, State::COUNTED) & State::COUNTED != 0;
    if counted && let Some(count) = A::connections().find(&flow.backend()) {
        kernel::add(count, -1);
    }
    counted
}
