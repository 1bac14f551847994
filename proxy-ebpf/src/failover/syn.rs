//! A client's SYN, which is kept for a moment so that a refusal can be turned back into it.

use proxy_common::checksum::Sum;
use proxy_common::failover::{KEPT_SYNS, Syn};
use proxy_common::flow_table::Flow;

use crate::kernel;
use crate::maps::{self, Lookup, SYNS};
use crate::packet::{Ip, Packet, Signal, Skb};
use crate::spill::{add_up, copy};

/// For a flow that has its position. Fails if the packet is no SYN.
#[inline(never)]
pub fn keep<A: Ip>(packet: &Packet<Skb, A>, flow: &mut Flow<A>) -> bool {
    let Some(syn) = SYNS.find(&(flow.position % KEPT_SYNS)) else {
        return false;
    };
    let is_kept = packet.signal == Signal::Open && packet.save_syn(syn);
    flow.syn_digest = digest(packet, syn, flow);
    is_kept
}

/// A copy in `scratch`, unless a later one has taken its place.
#[inline(never)]
pub fn of<A: Ip>(flow: &Flow<A>) -> Option<&'static Syn> {
    // SAFETY: it is filled at once, and no flow is being opened.
    let (kept, own) = (SYNS.find(&(flow.position % KEPT_SYNS))?, unsafe {
        maps::scratch()
    }?);
    copy(own, kept);
    // Asked afterwards, since another CPU writes that first.
    (kernel::load(&kept.sequence) == flow.initial_sequence).then_some(own)
}

/// Whether the first SYN stood the same chance as this one: a client could spoil the first on purpose.
#[inline(never)]
pub fn is_as_sound<A: Ip>(again: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    // SAFETY: `save_syn` fills it, and no flow is being opened yet.
    let room = unsafe { maps::scratch() };
    room.is_some_and(|syn| again.save_syn(syn) && digest(again, syn, flow) == flow.syn_digest)
}

#[inline(never)]
fn digest<A: Ip>(packet: &Packet<Skb, A>, syn: &Syn, flow: &Flow<A>) -> u16 {
    let sum = match packet.checksum_looks_unfinished() {
        true => packet.checksum,
        false => (syn.tcp.iter())
            .fold(Sum::default(), |sum, &word| add_up(sum.plus(word)))
            .to_u16(),
    };
    syn.digest(sum, flow.clock)
}
