//! A flow's NAT entries and the counts that follow it, and its removal.

use proxy_common::{Flow, NatEntry, Role, State, Tuple};

use super::filter;
use crate::kernel;
use crate::maps::{self, FLOW_COUNTS, Lookup, Maps, SERVICES};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Added,
    /// The key is in use.
    Taken,
    Full,
}

impl Admission {
    #[inline(always)]
    pub fn of(result: Result<(), i32>) -> Self {
        const EEXIST: i32 = -17;
        match result {
            Ok(()) => Self::Added,
            Err(EEXIST) => Self::Taken,
            Err(_) => Self::Full,
        }
    }
}

/// Adds one entry of a flow, building it in `room`.
#[inline(never)]
pub fn add_entry<A: Maps>(
    key: &Tuple<A>,
    flow: &Flow<A>,
    role: Role,
    room: &mut NatEntry<A>,
) -> Admission {
    room.to = flow.entry_target(key, role);
    room.flow = *key;
    room.onward = if role.is_original() {
        flow.outside
    } else {
        room.to
    };
    room.set_masqueraded(role == Role::FromClient && flow.state.has(State::MASQUERADED));
    room.next_hop = flow.client;
    (room.routed, room.fits, room.checked) = (0, 0, 0);
    (room.service, room.role, room.path, room.same_bridge) =
        (flow.service, role, flow.path, flow.same_bridge);
    (room.reported, room.sequence, room.has_sequence) = (0, 0, false);
    Admission::of(filter::insert(&flow.entry_key(key, role), room))
}

#[inline(never)]
pub fn remove_entry<A: Maps>(key: &Tuple<A>, flow: &Flow<A>, role: Role) -> bool {
    flow.has_entry(role) && filter::remove(&flow.entry_key(key, role))
}

/// Removes a flow, unless another CPU is already doing so.
#[inline(never)]
pub fn end<A: Maps>(key: &Tuple<A>, flow: &mut Flow<A>) -> bool {
    if kernel::set_bits(&mut flow.state.bits, State::ENDED) & State::ENDED != 0 {
        return false;
    }
    uncount_connection(flow);
    // The client's entry goes first, so that no request is sent whose reply would find no entry.
    remove_entry(key, flow, Role::FromClient);
    remove_entry(key, flow, Role::ToBackend);
    remove_entry(key, flow, Role::FromBackend);
    remove_entry(key, flow, Role::ToClient);
    count_flow::<A>(-1);
    A::flows().remove(key).is_ok()
}

#[inline(always)]
pub fn count_flow<A: Maps>(change: i64) {
    if let Some(count) = FLOW_COUNTS.find(&A::FAMILY.index()) {
        kernel::add(count, change);
    }
}

/// Counts a flow as a connection, if its Service counts them.
#[inline(always)]
pub fn count_if_wanted<A: Maps>(flow: &mut Flow<A>) {
    if SERVICES
        .find(&flow.service)
        .is_some_and(|service| service.counts_connections())
    {
        count_connection(flow);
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
