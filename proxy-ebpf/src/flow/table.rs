//! Finding a flow in the table, and taking it out.

use proxy_common::flow_table::Flow;
use proxy_common::{Counter, Path, Side, State, Tuple};

use super::{cell, count, filter, index, legs};
use crate::kernel;
use crate::maps::{Lookup, Maps};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Added,
    /// The key is in use.
    Taken,
    Full,
    /// The kernel would not allocate the entry, as at the limit of our cgroup.
    NoMemory,
}

impl Admission {
    #[inline(always)]
    pub fn of(result: Result<(), i32>) -> Self {
        const EEXIST: i32 = -17;
        const ENOMEM: i32 = -12;
        match result {
            Ok(()) => Self::Added,
            Err(EEXIST) => Self::Taken,
            Err(ENOMEM) => Self::NoMemory,
            Err(_) => Self::Full,
        }
    }

    #[inline(always)]
    pub fn is_there(self) -> bool {
        matches!(self, Self::Added | Self::Taken)
    }

    /// Why a flow has no room, after an entry of it was not added.
    #[inline(always)]
    pub fn shortage(self) -> Counter {
        match self {
            Self::NoMemory => Counter::OutOfMemory,
            _ => Counter::FlowTableFull,
        }
    }
}

#[inline(always)]
pub fn of_packet<A: Maps>(tuple: &Tuple<A>) -> Option<&'static mut Flow<A>> {
    filter::may_have_entry(tuple).then_some(())?;
    match tuple.side {
        Side::Ingress => A::flows().find(tuple),
        Side::Egress => legs::flow_of(tuple),
    }
}

/// For a flow that has its place in the index, and its leg.
#[inline(never)]
pub fn insert<A: Maps>(flow: &Flow<A>) -> Admission {
    Admission::of(filter::insert(A::flows(), &flow.key(), flow))
}

/// Its own frame keeps a key off the deepest stack.
#[inline(never)]
pub fn remove<A: Maps>(flow: &Flow<A>) -> bool {
    filter::remove(A::flows(), &flow.key())
}

/// Removes a flow with all that goes with it, unless another CPU is already doing so.
#[inline(never)]
pub fn end<A: Maps>(flow: &mut Flow<A>) -> bool {
    if kernel::set_bits(&mut flow.state.bits, State::ENDED) & State::ENDED != 0 {
        return false;
    }
    count::take_off(flow);
    cell::raise(flow);
    legs::remove(flow);
    let position = flow.position;
    let is_removed = remove(flow);
    index::release::<A>(position);
    is_removed
}

/// Stops translating a flow, once conntrack does. We then only follow it.
#[inline(always)]
pub fn leave_to_netfilter<A: Maps>(flow: &mut Flow<A>) {
    legs::remove(flow);
    kernel::clear_bits(&mut flow.state.bits, State::SAME_BRIDGE);
    (flow.path, flow.attempt_limit) = (Path::Netfilter, flow.attempt_limit.min(1));
    cell::raise(flow);
    legs::add(flow);
    // Another CPU may have ended it meanwhile.
    if flow.state.has(State::ENDED) {
        legs::remove(flow);
    }
}
