//! Sparing a request with SNAT its second lookup, which in a large table misses the cache.
//!
//! The stack nearly always forwards a packet at once, on the same CPU, so ingress leaves a note
//! there for egress. A packet that finds another's note looks its entry up as usual.

use proxy_common::{NatEntry, PendingSnat, Tuple};

use crate::maps::Lookup;
use crate::packet::{Ip, Packet, Skb, TcIndex};

#[inline(always)]
pub fn note<A: Ip>(packet: &Packet<Skb, A>, entry: &NatEntry<A>) {
    if !entry.onward.source.is(&entry.to.source)
        && let Some(pending) = A::pending_snat().find(&0)
    {
        pending.from = entry.to;
        pending.to = entry.onward;
        packet.context.set_tc_index(TcIndex::SNAT_PENDING);
    }
}

/// What the packet becomes, if the note is for it.
#[inline(always)]
pub fn take<A: Ip>(packet: &Packet<Skb, A>) -> Option<&'static Tuple<A>> {
    let tuple = &packet.tuple;
    // The value is cleared on ingress.
    if packet.context.tc_index() != TcIndex::SNAT_PENDING || !packet.can_write_in_place() {
        return None;
    }
    let PendingSnat { from, to } = A::pending_snat().find(&0)?;
    (from.is(tuple) && from.protocol == tuple.protocol).then_some(to)
}
