//! The TC programs, which serve everything by themselves.

use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use proxy_common::tunnel::Stage;
use proxy_common::{NatEntry, Side, V4, V6, entry_flags};

use super::stages;
use crate::flow::{self, Opening, Tracking};
use crate::kernel::LOOPBACK;
use crate::maps::{Lookup, PIPELINE};
use crate::nat::{
    DROP, NEXT, fast_path, fragment, masquerade, redirect, reject, retry, second_pass, translate,
};
use crate::packet::{
    Attachment, Context, ETHERNET_LEN, Headers, InPlace, Ip, Kind, Packet, Skb, TcIndex,
};
use crate::tunnel;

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

/// On the egress of our own device.
#[classifier]
fn tc_second_pass(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let attachment = second_pass::begin(skb);
    skb.set_attachment(attachment);
    // A request that we have translated comes here only because its backend is also a frontend.
    if attachment.side == Side::Egress || !skb.is_translated() {
        dispatch(&context, attachment);
    }
    second_pass::finish(skb, attachment.side)
}

/// Where every attached TC program leads. So it is verified once, and replaced on every device at once.
#[classifier]
fn tc_serve(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    if tunnel::is_on() && skb.attachment().device == tunnel::device() {
        let stage = match skb.attachment().side {
            Side::Ingress => Stage::Receive,
            Side::Egress => Stage::Send,
        };
        return super::tunnel::go_on_in(&context, stage);
    }
    let verdict = serve_any(skb);
    // Read again, which spares the stack.
    let attachment = skb.attachment();
    if verdict == NEXT && attachment.is_second_pass {
        return second_pass::finish(skb, attachment.side);
    }
    if verdict == NEXT && tunnel::is_on() && attachment.is_from_tunnel {
        return tunnel::receive::finish(skb);
    }
    verdict
}

#[inline(always)]
fn enter(context: &TcContext, side: Side, link_len: u32) -> i32 {
    let skb = Skb::new(context);
    match (skb.tc_index(), side) {
        (TcIndex::NONE, _) => {}
        (TcIndex::SENT, Side::Egress) => return NEXT,
        (TcIndex::INJECTED, Side::Ingress) => {
            skb.set_tc_index(TcIndex::TRANSLATED);
            return NEXT;
        }
        (index, _) if index & !TcIndex::PROBE_NUMBER == TcIndex::INJECTED_PROBE => {
            skb.set_tc_index(TcIndex::PROBE | (index & TcIndex::PROBE_NUMBER));
            if side == Side::Ingress {
                return NEXT;
            }
        }
        (TcIndex::LOOPING, Side::Ingress) => return redirect::deliver_locally(skb),
        // It was injected where we have no program.
        (TcIndex::INJECTED, Side::Egress) => {
            skb.set_tc_index(TcIndex::TRANSLATED);
            masquerade::unmark(skb);
        }
        (_, Side::Egress) if skb.is_translated() => masquerade::unmark(skb),
        (TcIndex::TRANSLATED, Side::Ingress) if skb.device() == LOOPBACK => return NEXT,
        // The value has come along through a veth, from another node's programs or our own.
        (index, Side::Ingress) if index == TcIndex::SENT || skb.is_translated() => {
            skb.set_tc_index(TcIndex::NONE)
        }
        _ => {}
    }
    dispatch(
        context,
        Attachment {
            side,
            link_len,
            device: skb.device(),
            is_second_pass: false,
            is_from_tunnel: false,
        },
    );
    NEXT
}

/// Calls `tc_serve` if the packet may be for it, and then does not return.
#[inline(always)]
fn dispatch(context: &TcContext, attachment: Attachment) {
    let skb = Skb::new(context);
    let may_be_ours = match skb.ether_type() {
        V4::ETHER_TYPE => may_be_ours::<V4>(skb, attachment),
        V6::ETHER_TYPE => may_be_ours::<V6>(skb, attachment),
        _ => false,
    };
    if may_be_ours || (attachment.side == Side::Egress && skb.is_probe()) {
        skb.set_attachment(attachment);
        // SAFETY: the call does not return if it succeeds, and nothing is left to clean up.
        unsafe { PIPELINE.tail_call(context, 0) };
    }
}

/// The early exit. It is here because `tc_serve` writes to packets, so the kernel unshares each
/// one before that program starts.
#[inline(always)]
fn may_be_ours<A: Ip>(skb: Skb, at: Attachment) -> bool {
    let mut headers = Headers::<A>::unread(at.side, at.link_len);
    if headers.read(InPlace(skb)).is_none() {
        return true;
    }
    let packet = Packet {
        context: skb,
        headers: &headers,
    };
    flow::may_have_entry(&packet.tuple)
        || flow::may_matter(&packet)
        || flow::may_have_moved(&packet)
        || flow::may_have_turned_local(&headers, at.device)
        || retry::may_be_failure(&packet)
        || tunnel::fast_path::is_outer(&packet)
}

#[inline(always)]
fn serve_any(skb: Skb) -> i32 {
    let (Attachment { side, link_len, .. }, tc_index) = (skb.attachment(), skb.tc_index());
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
fn serve<A: Ip>(skb: Skb, side: Side, link_len: u32) -> i32 {
    let mut headers = Headers::<A>::unread(side, link_len);
    headers.in_place = headers.read(InPlace(skb)).is_some();
    if !headers.in_place && !stages::read(skb, &mut headers) {
        return NEXT;
    }
    if flow::may_have_turned_local(&headers, skb.device())
        && stages::was_opened_on_egress(&headers.tuple)
    {
        headers.tuple.side = Side::Egress;
    }
    let packet = Packet {
        context: skb,
        headers: &headers,
    };
    if packet.kind == Kind::IcmpRedirect {
        return translate::filter_icmp_redirect(&packet.tuple);
    }
    if flow::is_inheriting::<A>() {
        stages::inherit(&headers.tuple);
    }
    if retry::may_be_failure(&packet) {
        let verdict = stages::handle_failure(&packet);
        if verdict != NEXT {
            return verdict;
        }
    }
    if tunnel::fast_path::is_outer(&packet) {
        return stages::take_from_tunnel(&packet);
    }
    let mut entry = flow::find_entry(&packet.tuple);
    if fast_path::is_on()
        && side == Side::Ingress
        && let Some(entry) = &mut entry
    {
        let verdict = stages::take_fast_path(&packet, entry);
        if verdict != NEXT {
            return verdict;
        }
    }
    let entry = track_or_open(&packet, entry);
    if fast_path::is_on() && side == Side::Egress && skb.is_probe() {
        stages::learn(&packet);
    }
    if tunnel::is_on()
        && let Ok(entry) = entry
        && entry.flags & entry_flags::TUNNEL != 0
    {
        let verdict = stages::divert(&packet, entry);
        if verdict != NEXT {
            return verdict;
        }
    }
    match entry {
        Ok(entry) if translate::is_simple(&packet, entry) => translate::in_place(&packet, entry),
        Ok(entry) => stages::translate(&packet, entry),
        Err(verdict) => verdict,
    }
}

/// The entry to translate the packet by, or else its verdict.
#[inline(always)]
fn track_or_open<A: Ip>(
    packet: &Packet<Skb, A>,
    found: Option<&'static mut NatEntry<A>>,
) -> Result<&'static NatEntry<A>, i32> {
    if let Some(entry) = found {
        if entry.flags & entry_flags::ALIAS != 0 {
            return Err(NEXT);
        }
        match track(packet, entry) {
            Tracking::Followed => return Ok(entry),
            Tracking::Drained => return Err(reject::refuse(packet)),
            Tracking::Over => {}
        }
    }
    if !flow::may_open(packet) && !flow::may_have_moved(packet) {
        return Err(NEXT);
    }
    match stages::open(packet) {
        Opening::Opened => {
            let entry = &mut A::flows().find(&packet.tuple).ok_or(DROP)?.original;
            (track(packet, entry) == Tracking::Followed)
                .then_some(&*entry)
                .ok_or(DROP)
        }
        _ if !flow::may_open(packet) => {
            if flow::is_stray(packet) {
                second_pass::leave_alone(packet.context);
                if flow::is_served_here(packet) {
                    masquerade::mark(packet.context);
                }
            }
            Err(NEXT)
        }
        Opening::NoFrontend => Err(NEXT),
        Opening::NotOurs => {
            if !packet.is_routed() {
                second_pass::leave_alone(packet.context);
            }
            Err(NEXT)
        }
        Opening::Refuse => Err(reject::refuse(packet)),
        Opening::Drop => Err(DROP),
    }
}

#[inline(always)]
fn track<A: Ip>(packet: &Packet<Skb, A>, entry: &mut NatEntry<A>) -> Tracking {
    if flow::track_in_entry(packet, entry) {
        return Tracking::Followed;
    }
    stages::track(packet, entry)
}
