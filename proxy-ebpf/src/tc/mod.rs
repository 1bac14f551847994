//! The TC programs, which serve everything by themselves.

mod answer;
mod fragment;
mod relay;
mod send;
mod stand_in;

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::programs::TcContext;
use proxy_common::{Counter, Leg, Side, Tuple, V4, V6};

use crate::maps::{Lookup, PIPELINE};
use crate::open::{self, Opening, open};
use crate::packet::{Fragment, Headers, InPlace, Ip, Kind, Mark, Packet, Skb};
use crate::stages::TcStages;
use crate::{flow, report};

/// Hands the packet to the device's next program, and then to the stack.
const NEXT: i32 = TC_ACT_UNSPEC;
const DROP: i32 = TC_ACT_SHOT;

#[inline(always)]
pub fn enter(context: &TcContext, side: Side, link_len: u32) -> i32 {
    let verdict = dispatch(context, side, link_len);
    stand_in::correct(Skb::new(context), side, link_len, verdict)
}

/// Calls `tc_serve` if the packet may be for it, with what only the attachment knows.
#[inline(always)]
fn dispatch(context: &TcContext, side: Side, link_len: u32) -> i32 {
    let skb = Skb::new(context);
    match (skb.mark(), side) {
        (Mark::SENT, Side::Egress) => return NEXT,
        (Mark::INJECTED, Side::Ingress) => {
            skb.set_mark(Mark::NONE);
            return NEXT;
        }
        (Mark::LOOPING, Side::Ingress) => return send::deliver_locally(skb),
        // The mark has come along through a veth, from another node's programs or our own.
        (Mark::SENT | Mark::INJECTED, _) | (Mark::RELAYED, Side::Ingress) => {
            skb.set_mark(Mark::NONE)
        }
        _ => {}
    }
    let may_be_ours = match skb.ether_type() {
        _ if skb.mark() == Mark::RELAYED => true,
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
    flow::may_have_leg(&packet.tuple) || open::may_matter(&packet)
}

#[inline(always)]
pub fn run(skb: Skb) -> i32 {
    let verdict = serve_any(skb);
    // Read again, which spares the stack.
    let (side, link_len) = attachment(skb);
    stand_in::correct(skb, side, link_len, verdict)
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
    let ((side, link_len), mark) = (attachment(skb), skb.mark());
    if mark & !0xff == Mark::REPLAY && !fragment::become_held(skb, mark & 0xff, link_len) {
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
fn serve<A: TcStages>(skb: Skb, side: Side, link_len: u32) -> i32 {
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
        return filter_redirect(&packet.tuple);
    }
    let to = match relay::take(&packet) {
        Some(to) => to,
        None => match find_or_open(&packet) {
            Ok(leg) if send::is_simple(&packet, leg) => {
                relay::leave(&packet, leg);
                &leg.to
            }
            Ok(leg) => return A::send(&packet, leg),
            Err(verdict) => return verdict,
        },
    };
    send::in_place(&packet, to)
}

/// The packet's leg, or else its verdict.
#[inline(always)]
fn find_or_open<A: TcStages>(packet: &Packet<Skb, A>) -> Result<&'static Leg<A>, i32> {
    if let Some(leg) = flow::find(packet) {
        return Ok(leg);
    }
    match open(packet) {
        Opening::Opened => flow::find(packet).map(|leg| &*leg).ok_or(DROP),
        Opening::NotOurs => Err(NEXT),
        Opening::Refuse => Err(answer::refuse(packet)),
        Opening::Drop => Err(DROP),
    }
}

#[inline(always)]
pub fn read<A: Ip>(skb: Skb, headers: &mut Headers<A>) -> bool {
    headers.read(skb).is_some()
        && (headers.ip.fragment == Fragment::Whole || fragment::identify(skb, headers))
}

#[inline(always)]
pub fn send<A: Ip>(packet: &Packet<Skb, A>, leg: &Leg<A>) -> i32 {
    if packet.ip.fragment == Fragment::First {
        fragment::release_held(packet, leg);
    }
    send::translate(packet, leg)
}

/// The node tells a sender to bypass it when it routes a packet back where it came from. For a
/// translated packet, that advice is wrong.
#[inline(never)]
fn filter_redirect<A: Ip>(tuple: &Tuple<A>) -> i32 {
    if tuple.side == Side::Egress
        && (A::legs().holds(tuple) || A::legs().holds(&tuple.reply(Side::Egress)))
    {
        report::count(Counter::IcmpRedirect);
        return DROP;
    }
    NEXT
}
