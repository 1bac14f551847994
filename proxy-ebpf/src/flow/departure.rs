//! Whether the node lets a request out. We meet it before the routes and the firewall do, so a flow's first one, and
//! its client's reset, take full effect only on some device's egress. SNAT or IPsec may have changed it by then, so
//! its `tc_index` leads back to the flow.

use proxy_common::flow_table::{Departure, Flow};
use proxy_common::metadata::tc_index::{DEPARTING, DEPARTURE, NONE};
use proxy_common::{Counter, Family, State, V4, V6};

use super::{count, index, table};
use crate::maps::{DEPARTURES, Lookup, Maps};
use crate::packet::Skb;
use crate::report;
use crate::service::session;

/// Beside a position in a value of `departures`.
const IS_V6: u32 = 1 << 31;
const MAY_COUNT: u32 = 1 << 30;

/// `may_count` is false if its Service is known to count no connections.
#[inline(always)]
pub fn expect<A: Maps>(request: Skb, flow: &Flow<A>, may_count: bool) {
    let index = flow.position & DEPARTURE;
    if let Some(note) = DEPARTURES.find(&index) {
        *note = flow.position
            | (IS_V6 * u32::from(A::FAMILY == Family::V6))
            | (MAY_COUNT * u32::from(may_count));
        request.set_tc_index(DEPARTING | index);
    }
}

/// For any packet on egress. Fails for one that is to be dropped.
#[inline(always)]
pub fn confirm(skb: Skb) -> bool {
    let index = skb.tc_index();
    if index & !DEPARTURE != DEPARTING {
        return true;
    }
    skb.set_tc_index(NONE);
    match DEPARTURES.find(&(index & DEPARTURE)).copied() {
        Some(note) if note & IS_V6 == 0 => has_left::<V4>(note),
        Some(note) => has_left::<V6>(note),
        None => true,
    }
}

#[inline(never)]
fn has_left<A: Maps>(note: u32) -> bool {
    let Some(listed) = A::flow_index().find(&(note & !(IS_V6 | MAY_COUNT))) else {
        return true;
    };
    let Some(flow) = A::flows()
        .find(&listed.key)
        .filter(|it| it.departure != Departure::Unknown)
    else {
        return true;
    };
    let is_first = flow.has_never_left();
    flow.departure = Departure::Seen;
    listed.cost = flow.eviction_cost();
    !is_first || take_effect(flow, note & MAY_COUNT != 0) || turn_away(flow)
}

/// For a request that the firewall has let through to the tunnel's device. Later ones skip the stack. Fails if it
/// is to be dropped.
#[inline(never)]
pub fn enter_tunnel<A: Maps>(flow: &mut Flow<A>) -> bool {
    let is_first = flow.has_never_left();
    flow.departure = Departure::Unknown;
    index::update(flow);
    !is_first || take_effect(flow, true) || turn_away(flow)
}

/// Ends a flow whose backend's last connection another has taken meanwhile. Its next request is picked for again.
#[inline(always)]
pub fn turn_away<A: Maps>(flow: &mut Flow<A>) -> bool {
    report::count(Counter::BackendsFull);
    !table::end(flow)
}

/// For a flow whose first request has got past the firewall. Fails if that takes its backend beyond `max-connections`.
#[inline(always)]
pub fn take_effect<A: Maps>(flow: &mut Flow<A>, may_count: bool) -> bool {
    keep_session(flow);
    !may_count || flow.place != 0 || count::add(flow)
}

#[inline(always)]
pub fn keep_session<A: Maps>(flow: &Flow<A>) {
    if flow.state.has(State::HAS_SESSION) {
        session::confirm(flow.service, &flow.inside.source, &flow.inside.destination);
    }
}
