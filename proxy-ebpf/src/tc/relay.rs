//! Sparing a request with source NAT its second lookup, which in a large table misses the cache.
//!
//! The stack nearly always forwards a packet at once, on the same CPU, so ingress leaves a note
//! there for egress. A packet that finds another's note looks its leg up as usual.

use proxy_common::{Leg, Relay, Tuple};

use crate::maps::Lookup;
use crate::packet::{Ip, Mark, Packet, Skb};

#[inline(always)]
pub fn leave<A: Ip>(packet: &Packet<Skb, A>, leg: &Leg<A>) {
    if !leg.onward.source.is(&leg.to.source)
        && let Some(relay) = A::relay().find(&0)
    {
        relay.from = leg.to;
        relay.to = leg.onward;
        packet.context.set_mark(Mark::RELAYED);
    }
}

/// What the packet becomes, if the note is for it.
#[inline(always)]
pub fn take<A: Ip>(packet: &Packet<Skb, A>) -> Option<&'static Tuple<A>> {
    let tuple = &packet.tuple;
    // The mark is taken off on ingress.
    if packet.context.mark() != Mark::RELAYED || !packet.can_write_in_place() {
        return None;
    }
    let Relay { from, to } = A::relay().find(&0)?;
    (from.is(tuple) && from.protocol == tuple.protocol).then_some(to)
}
