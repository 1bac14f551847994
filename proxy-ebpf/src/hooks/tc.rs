//! The TC programs, which serve everything by themselves.

use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use proxy_common::{NatEntry, Side, V4, V6};

use super::stages::Stages;
use crate::flow::{self, Opening};
use crate::maps::PIPELINE;
use crate::nat::{DROP, NEXT, dummy_gateway, fragment, masquerade, redirect, reject, translate};
use crate::packet::{ETHERNET_LEN, Headers, InPlace, Ip, Kind, Packet, Skb, TcIndex};

#[classifier]
fn tc_ingress(context: TcContext) -> i32 {
    enter(&context, Side::Ingress, ETHERNET_LEN)
}

#[classifier]
fn tc_egress(context: TcContext) -> i32 {
    enter(&context, Side::Egress, ETHERNET_LEN)
}

/// For devices with no link header, such as WireGuard's.
#[classifier]
fn tc_ingress_raw(context: TcContext) -> i32 {
    enter(&context, Side::Ingress, 0)
}

#[classifier]
fn tc_egress_raw(context: TcContext) -> i32 {
    enter(&context, Side::Egress, 0)
}

/// Where the four above lead. So it is verified once, and replaced on every device at once.
#[classifier]
fn tc_serve(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let verdict = serve_any(skb);
    // Read again, which spares the stack.
    let (side, link_len) = attachment(skb);
    dummy_gateway::reroute(skb, side, link_len, verdict)
}

#[inline(always)]
fn enter(context: &TcContext, side: Side, link_len: u32) -> i32 {
    let verdict = dispatch(context, side, link_len);
    dummy_gateway::reroute(Skb::new(context), side, link_len, verdict)
}

/// Calls `tc_serve` if the packet may be for it, with what only the attachment knows.
#[inline(always)]
fn dispatch(context: &TcContext, side: Side, link_len: u32) -> i32 {
    let skb = Skb::new(context);
    match (skb.tc_index(), side) {
        (TcIndex::SENT, Side::Egress) => return NEXT,
        (TcIndex::INJECTED, Side::Ingress) => {
            skb.set_tc_index(TcIndex::NONE);
            return NEXT;
        }
        (TcIndex::LOOPING, Side::Ingress) => return redirect::deliver_locally(skb),
        (TcIndex::MARKED, Side::Egress) => masquerade::unmark(skb),
        // The value has come along through a veth, from another node's programs or our own.
        (TcIndex::SENT | TcIndex::INJECTED, _) | (TcIndex::MARKED, Side::Ingress) => {
            skb.set_tc_index(TcIndex::NONE)
        }
        _ => {}
    }
    let may_be_ours = match skb.ether_type() {
        V4::ETHER_TYPE => may_be_ours::<V4>(skb, side, link_len),
        V6::ETHER_TYPE => may_be_ours::<V6>(skb, side, link_len),
        _ => false,
    };
    if !may_be_ours {
        return NEXT;
    }
    skb.set_argument(link_len << 8 | side as u32);
    // SAFETY: the call does not return if it succeeds, and nothing is left to clean up.
    unsafe { PIPELINE.tail_call(context, 0) };
    NEXT
}

/// The early exit. It is here because `tc_serve` writes to packets, so the kernel unshares each
/// one before that program starts.
#[inline(always)]
fn may_be_ours<A: Ip>(skb: Skb, side: Side, link_len: u32) -> bool {
    let mut headers = Headers::<A>::unread(side, link_len);
    if headers.read(InPlace(skb)).is_none() {
        return true;
    }
    let packet = Packet {
        context: skb,
        headers: &headers,
    };
    flow::may_have_entry(&packet.tuple) || flow::may_matter(&packet) || flow::is_stray(&packet)
}

/// The side and the link header's length, as [`dispatch`] left them.
#[inline(always)]
fn attachment(skb: Skb) -> (Side, u32) {
    let argument = skb.argument();
    let side = if argument & 1 == 0 {
        Side::Ingress
    } else {
        Side::Egress
    };
    (side, argument >> 8 & 0xff)
}

#[inline(always)]
fn serve_any(skb: Skb) -> i32 {
    let ((side, link_len), tc_index) = (attachment(skb), skb.tc_index());
    if tc_index & !0xff == TcIndex::REPLAY && !fragment::become_held(skb, tc_index & 0xff, link_len)
    {
        return DROP;
    }
    // A tagged packet is served on its VLAN's own device.
    if skb.is_in_vlan() {
        return NEXT;
    }
    match skb.ether_type() {
        V4::ETHER_TYPE => serve::<V4>(skb, side, link_len),
        V6::ETHER_TYPE => serve::<V6>(skb, side, link_len),
        _ => NEXT,
    }
}

#[inline(always)]
fn serve<A: Stages>(skb: Skb, side: Side, link_len: u32) -> i32 {
    let mut headers = Headers::<A>::unread(side, link_len);
    headers.in_place = headers.read(InPlace(skb)).is_some();
    if !headers.in_place && !A::read(skb, &mut headers) {
        return NEXT;
    }
    let packet = Packet {
        context: skb,
        headers: &headers,
    };
    if packet.kind == Kind::IcmpRedirect {
        return translate::filter_icmp_redirect(&packet.tuple);
    }
    match find_or_open(&packet) {
        Ok(entry) if translate::is_simple(&packet, entry) => translate::in_place(&packet, entry),
        Ok(entry) => A::translate(&packet, entry),
        Err(verdict) => verdict,
    }
}

/// The packet's entry, or else its verdict.
#[inline(always)]
fn find_or_open<A: Stages>(packet: &Packet<Skb, A>) -> Result<&'static NatEntry<A>, i32> {
    if let Some(entry) = find(packet) {
        return Ok(entry);
    }
    if !flow::may_open(packet) {
        if flow::is_stray(packet) && flow::is_served_here(packet) {
            masquerade::mark(packet.context);
        }
        return Err(NEXT);
    }
    match A::open(packet) {
        Opening::Opened => find(packet).ok_or(DROP),
        Opening::NotOurs => Err(NEXT),
        Opening::Refuse => Err(reject::refuse(packet)),
        Opening::Drop => Err(DROP),
    }
}

/// A flow that the packet shows to be over is ended.
#[inline(always)]
fn find<A: Stages>(packet: &Packet<Skb, A>) -> Option<&'static NatEntry<A>> {
    let entry = flow::find_entry(&packet.tuple)?;
    (flow::track_in_entry(packet, entry) || A::track(packet, entry)).then_some(entry)
}
