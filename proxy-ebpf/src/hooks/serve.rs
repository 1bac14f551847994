//! What TC does with a packet that may be ours.

use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use proxy_common::flow_table::Flow;
use proxy_common::metadata::{mark, tc_index};
use proxy_common::{State, V4, V6};

use super::steps;
use super::track::Tracking;
use crate::choice::Verdict;
use crate::failover::retry;
use crate::flow::legs;
use crate::nat::redirect::inject;
use crate::nat::{DROP, NEXT, fragment, reject, translate};

use crate::packet::{Attachment, Headers, InPlace, Ip, Kind, Packet, Signal, Skb};
use crate::{constants, flow, tunnel};

#[classifier]
fn tc_serve_v4(context: TcContext) -> i32 {
    serve_and_finish::<V4>(Skb::new(&context))
}

#[classifier]
fn tc_serve_v6(context: TcContext) -> i32 {
    serve_and_finish::<V6>(Skb::new(&context))
}

#[inline(always)]
fn serve_and_finish<A: Ip>(skb: Skb) -> i32 {
    let verdict = serve::<A>(skb);
    // Read only now, which spares the stack.
    let attachment = skb.attachment();
    if verdict == NEXT && attachment.is_bounced {
        return inject(skb, attachment.device, mark::BOUNCED);
    }
    if verdict == NEXT && constants::has_tunnel() && attachment.is_from_tunnel {
        return tunnel::receive::finish(skb);
    }
    verdict
}

#[inline(always)]
fn serve<A: Ip>(skb: Skb) -> i32 {
    let (Attachment { side, link_len, .. }, index) = (skb.attachment(), skb.tc_index());
    if matches!(index, tc_index::REPLAY | tc_index::OVERLAP)
        && !fragment::become_held::<A>(skb, link_len)
    {
        return DROP;
    }
    // A tagged packet is served on its VLAN's own device.
    if skb.is_in_vlan() || index == tc_index::OVERLAP {
        return NEXT;
    }

    let mut headers = Headers::<A>::unread(side, link_len);
    headers.in_place = headers.read(InPlace(skb)).is_some();
    if !headers.in_place && !steps::read(skb, &mut headers) {
        return NEXT;
    }

    let packet = Packet {
        context: skb,
        headers: &headers,
    };
    if packet.kind == Kind::IcmpRedirect {
        return translate::filter_icmp_redirect(&packet.tuple);
    }
    if flow::is_inheriting::<A>() {
        steps::inherit(&headers.tuple);
    }
    if retry::may_be_failure(&packet) {
        let verdict = steps::handle_failure(&packet);
        if verdict != NEXT {
            return verdict;
        }
    }
    let found = flow::of_packet(&packet.tuple);
    if found.is_none() && legs::is_bridged_reply(&packet.tuple) {
        return translate::turn_to_gateway(&packet);
    }

    let flow = match track_or_open(&packet, found) {
        Ok(flow) => flow,
        Err(verdict) => return verdict,
    };
    if tunnel::may_take(flow, packet.is_request()) {
        let verdict = steps::divert(&packet, flow);
        if verdict != NEXT {
            return verdict;
        }
    }
    match translate::is_simple(&packet, flow) {
        true => translate::in_place(&packet, flow),
        false => steps::translate(&packet, flow),
    }
}

/// The flow to translate the packet by, or else its verdict.
#[inline(always)]
fn track_or_open<A: Ip>(
    packet: &Packet<Skb, A>,
    found: Option<&'static mut Flow<A>>,
) -> Result<&'static Flow<A>, i32> {
    let mut has_moved = false;
    if let Some(flow) = found {
        match track(packet, flow) {
            Tracking::Followed => return Ok(flow),
            Tracking::Refused => return Err(reject::refuse(packet)),
            Tracking::Dropped => return Err(DROP),
            Tracking::Moved => has_moved = true,
            Tracking::Over => {}
        }
    }
    if has_moved {
        packet.context.set_tc_index(tc_index::NONE);
    } else {
        match steps::open(packet) {
            Verdict::Serve => {}
            Verdict::NotOurs => return Err(NEXT),
            Verdict::Refuse => return Err(reject::refuse(packet)),
            Verdict::Drop => return Err(DROP),
        }
    }
    let flow = flow::of_packet(&packet.tuple).ok_or(DROP)?;
    // A bare SYN has nothing more to tell the flow that it has opened.
    let is_told = !has_moved && packet.signal == Signal::Open && !flow.state.has(State::TIMED);
    (is_told || track(packet, flow) == Tracking::Followed)
        .then_some(&*flow)
        .ok_or(DROP)
}

#[inline(always)]
fn track<A: Ip>(packet: &Packet<Skb, A>, flow: &mut Flow<A>) -> Tracking {
    let is_request = packet.is_request();
    // One from another device may be forged.
    let is_usual = !is_request || flow.client.device == packet.context.attachment().device;
    if is_usual && flow::track::note(packet, flow, is_request) {
        return Tracking::Followed;
    }
    steps::track(packet, flow)
}
