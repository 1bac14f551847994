//! A flow as one of its backend's `connections`, from when a request has left the node until either end closes.

use proxy_common::State;
use proxy_common::flow_table::Flow;

use crate::kernel;
use crate::maps::{self, Lookup, Maps, SERVICES};

/// Counts a flow, if its Service counts connections. Fails if that takes its backend beyond `max-connections`.
#[inline(never)]
pub fn add<A: Maps>(flow: &mut Flow<A>) -> bool {
    let Some(service) = SERVICES.find(&{ flow.service }) else {
        return true;
    };
    // The limit is for each entry node.
    let is_anothers = flow.state.has(State::FROM_TUNNEL) && service.limits.max_connections != 0;
    if !service.counts_connections() || flow.has_never_left() || is_anothers {
        return true;
    }
    let Some(count) = maps::counter(A::connections(), &flow.backend()) else {
        return true;
    };
    let before = State {
        bits: kernel::set_bits(&mut flow.state.bits, State::COUNTED),
    };
    if before.has(State::COUNTED) {
        return true;
    }
    let others = kernel::add(count, 1) as i64;
    // A flow that closed a moment ago would never be counted off.
    if before.has(State::ENDING | State::ENDED) && unmark(flow) {
        kernel::add(count, -1);
    }
    let most = service.limits.max_connections;
    most == 0 || others < most.into()
}

#[inline(never)]
pub fn take_off<A: Maps>(flow: &mut Flow<A>) -> bool {
    let counted = unmark(flow);
    if counted && let Some(count) = A::connections().find(&flow.backend()) {
        kernel::add(count, -1);
    }
    counted
}

/// Returns whether it was counted. Only one CPU finds so.
#[inline(always)]
fn unmark<A>(flow: &mut Flow<A>) -> bool {
    flow.state.has(State::COUNTED)
        && kernel::clear_bits(&mut flow.state.bits, State::COUNTED) & State::COUNTED != 0
}
