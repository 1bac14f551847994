//! Letting a new flow into the table.

use proxy_common::flow_table::{FlowEntry, Stake};
use proxy_common::{Counter, Role, Tuple};

use super::table::{self, Admission};
use super::{filter, slots};
use crate::maps::{Caller, Lookup, Maps};
use crate::report;

/// Takes a slot. In a crowded table that may be the slot of a flow which is no live connection.
#[inline(always)]
pub fn make_room<A: Maps>(max_flows: u32) -> bool {
    slots::search::<A>(max_flows.min(slots::room::<A>()), Caller::Packet) || evict::<A>()
}

#[inline(never)]
fn evict<A: Maps>() -> bool {
    let cursor = A::flow_cursors().find(&0);
    let Some(slot) = cursor
        .filter(|cursor| cursor.stake != Stake::Connection)
        .and_then(|cursor| A::flow_slots().find(&cursor.slot))
    else {
        return false;
    };
    let is_gone = table::find(&slot.key)
        .is_some_and(|flow| !flow.state.phase().is_live() && table::end(&slot.key, flow));
    if is_gone {
        report::count(Counter::FlowsEvicted);
    }
    slots::take(slot)
}

/// Adds a flow that has its slot, with the entry for its requests.
#[inline(never)]
pub fn insert<A: Maps>(key: &Tuple<A>, entry: &mut FlowEntry<A>) -> Admission {
    table::fill_entry(key, &entry.flow, Role::FromClient, &mut entry.original);
    Admission::of(filter::insert(A::flows(), key, entry))
}
