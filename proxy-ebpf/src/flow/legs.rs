//! `legs_v*`, which leads from a reply to its flow. Adding a leg is what claims the replies' tuple.

use proxy_common::flow_table::Flow;
use proxy_common::{Side, State, Tuple};

use super::filter;
use super::table::Admission;
use crate::maps::{Lookup, Maps};

/// On whichever side the reply is.
#[inline(never)]
pub fn flow_of<A: Maps>(reply: &Tuple<A>) -> Option<&'static mut Flow<A>> {
    let mut key = reply.on(Side::Egress);
    key = A::legs().find(&key)?.flow_key(reply);
    A::flows().find(&key)
}

/// For a packet on egress that is unlikely to have one.
#[inline(always)]
pub fn rare_flow_of<A: Maps>(reply: &Tuple<A>) -> Option<&'static mut Flow<A>> {
    filter::may_have_entry(reply).then(|| flow_of(reply))?
}

/// The flow whose requests have been translated to this tuple.
#[inline(never)]
pub fn flow_of_translated<A: Maps>(request: &Tuple<A>) -> Option<&'static mut Flow<A>> {
    rare_flow_of(&request.reply(Side::Egress))
}

/// Whether there is such a flow. Its own frame keeps a tuple off the deepest stack.
#[inline(never)]
pub fn has_translated<A: Maps>(request: &Tuple<A>) -> bool {
    holds(&request.reply(Side::Egress))
}

/// Likewise for a reply, on whichever side it is.
#[inline(never)]
pub fn has_reply<A: Maps>(reply: &Tuple<A>) -> bool {
    holds(&reply.on(Side::Egress))
}

#[inline(always)]
fn holds<A: Maps>(key: &Tuple<A>) -> bool {
    filter::may_have_entry(key) && A::legs().holds(key)
}

/// Whether it is a reply that has come in by a port of its client's own bridge.
#[inline(always)]
pub fn is_bridged_reply<A: Maps>(tuple: &Tuple<A>) -> bool {
    tuple.side == Side::Ingress
        && rare_flow_of(tuple).is_some_and(|flow| flow.state.has(State::SAME_BRIDGE))
}

#[inline(never)]
pub fn add<A: Maps>(flow: &Flow<A>) -> Admission {
    let key = &mut flow.reply_key();
    let admission = Admission::of(filter::insert(A::legs(), key, &flow.leg()));
    if admission == Admission::Added && flow.state.has(State::SAME_BRIDGE) {
        key.side = Side::Ingress;
        filter::count(key);
    }
    admission
}

#[inline(never)]
pub fn remove<A: Maps>(flow: &Flow<A>) -> bool {
    let key = &mut flow.reply_key();
    let is_removed = filter::remove(A::legs(), key);
    if is_removed && flow.state.has(State::SAME_BRIDGE) {
        key.side = Side::Ingress;
        filter::count_off(key);
    }
    is_removed
}

/// For a flow that has got another place among its connection's attempts.
#[inline(never)]
pub fn follow<A: Maps>(flow: &Flow<A>) -> bool {
    let leg = A::legs().find(&flow.reply_key());
    leg.map(|leg| leg.place = flow.place).is_some()
}
