//! Letting a new flow into the table.

use proxy_common::Counter;
use proxy_common::flow_table::EvictionCost;

use super::{index, table};
use crate::maps::{Caller, Lookup, Maps};
use crate::report;

/// Takes a place in the index. In a crowded table that may be the place of a flow which is no live connection.
#[inline(always)]
pub fn make_room<A: Maps>(max_flows: u32) -> bool {
    index::search::<A>(max_flows.min(index::room::<A>()), Caller::Packet) || evict::<A>()
}

#[inline(never)]
fn evict<A: Maps>() -> bool {
    let cursor = A::flow_cursors().find(&0);
    let Some(listed) = cursor
        .filter(|cursor| cursor.cost != EvictionCost::Connection)
        .and_then(|cursor| A::flow_index().find(&cursor.position))
    else {
        return false;
    };
    let is_gone = A::flows()
        .find(&listed.key)
        .is_some_and(|flow| !flow.state.phase().is_live() && table::end(flow));
    if is_gone {
        report::count(Counter::FlowsEvicted);
    }
    index::take(listed)
}
