//! The TC programs for the tunnel's device, which has no link header.
//!
//! They share flows and scratch with `tc_serve`, so they are reached through it, and replaced with it.

use aya_ebpf::Global;
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use proxy_common::tunnel::{REFUSED, Stage, Vni};
use proxy_common::{Counter, Side, Tuple, V4, V6};

use super::stages;
use crate::maps::{PIPELINE, TUNNEL_STAGES};
use crate::nat::{DROP, NEXT};
use crate::packet::{
    Attachment, Bytes, Context, ETHERNET_LEN, Headers, InPlace, Ip, Label, Packet, Skb, TcIndex,
};
use crate::tunnel::{receive, send};
use crate::{flow, report};

/// Where this object's half of `tunnel_stages` starts.
#[unsafe(no_mangle)]
static FIRST_STAGE: Global<u32> = Global::new(0);

#[classifier]
fn tc_tunnel_in(context: TcContext) -> i32 {
    enter(&context, Side::Ingress)
}

#[classifier]
fn tc_tunnel_out(context: TcContext) -> i32 {
    enter(&context, Side::Egress)
}

#[inline(always)]
fn enter(context: &TcContext, side: Side) -> i32 {
    let skb = Skb::new(context);
    skb.set_attachment(Attachment {
        side,
        link_len: 0,
        device: skb.device(),
        is_second_pass: false,
        is_from_tunnel: false,
    });
    // SAFETY: the call does not return if it succeeds, and nothing is left to clean up.
    unsafe { PIPELINE.tail_call(context, 0) };
    DROP
}

/// Returns only if that stage is missing.
#[inline(always)]
pub fn go_on_in(context: &TcContext, stage: Stage) -> i32 {
    // SAFETY: the call does not return if it succeeds, and nothing is left to clean up.
    unsafe { TUNNEL_STAGES.tail_call(context, FIRST_STAGE.load() + stage as u32) };
    DROP
}

#[classifier]
fn tunnel_receive(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let verdict = match skb.ether_type() {
        V4::ETHER_TYPE => arrive::<V4>(skb),
        V6::ETHER_TYPE => arrive::<V6>(skb),
        _ => refuse(),
    };
    if verdict != NEXT {
        return verdict;
    }
    go_on_in(&context, Stage::Serve)
}

#[classifier]
fn tunnel_send(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    match skb.ether_type() {
        _ if skb.tc_index() == TcIndex::KEYED => {
            skb.set_tc_index(TcIndex::SENT);
            NEXT
        }
        V4::ETHER_TYPE => depart::<V4>(skb),
        V6::ETHER_TYPE => depart::<V6>(skb),
        _ => DROP,
    }
}

#[inline(always)]
fn arrive<A: Ip>(skb: Skb) -> i32 {
    if skb.add_ethernet().is_none() {
        return DROP;
    }
    // It is the clone of a first fragment that we have let in.
    if skb.tc_index() & !0xff == TcIndex::REPLAY {
        let client = skb.read::<A>(ETHERNET_LEN + A::ADDRESSES);
        let is_ready = client.is_some_and(|client| receive::ready_for_stack(skb, &client));
        return if is_ready { NEXT } else { DROP };
    }
    let mut label = Label {
        sender: A::UNSPECIFIED,
        vni: Vni(0),
    };
    let is_trusted = receive::is_trusted(skb, &mut label);
    if is_trusted && let Some(verdict) = receive::greeting(skb, &label) {
        return verdict;
    }
    let mut headers = Headers::<A>::unread(Side::Ingress, ETHERNET_LEN);
    if !is_trusted {
        // In place, so that no fragment of a stranger's is held.
        if headers.read(InPlace(skb)).is_none() {
            return refuse();
        }
        report::dropped_as(&headers.tuple, Counter::SourceNotAllowed, REFUSED);
        return DROP;
    }
    if !read(skb, &mut headers) {
        return DROP;
    }
    receive::receive(
        &Packet {
            context: skb,
            headers: &headers,
        },
        &label,
    )
}

#[inline(always)]
fn depart<A: Ip>(skb: Skb) -> i32 {
    let mut headers = Headers::<A>::unread(Side::Ingress, 0);
    if !read(skb, &mut headers) {
        return DROP;
    }
    send::send(&Packet {
        context: skb,
        headers: &headers,
    })
}

/// Also has the packet's flow moved over, if it is still in an old table.
#[inline(always)]
fn read<A: Ip>(skb: Skb, headers: &mut Headers<A>) -> bool {
    let is_read = stages::read(skb, headers);
    if is_read && flow::is_inheriting::<A>() {
        // It is looked up both ways, on both sides. The tuple is turned in place, which spares the stack.
        inherit_and_turn(&mut headers.tuple, Side::Ingress);
        inherit_and_turn(&mut headers.tuple, Side::Egress);
        inherit_and_turn(&mut headers.tuple, Side::Egress);
        inherit_and_turn(&mut headers.tuple, Side::Ingress);
    }
    is_read
}

#[inline(always)]
fn inherit_and_turn<A: Ip>(tuple: &mut Tuple<A>, side: Side) {
    stages::inherit(tuple);
    turn(tuple, side);
}

#[inline(never)]
fn turn<A: Ip>(tuple: &mut Tuple<A>, side: Side) {
    *tuple = tuple.reply(side);
}

#[inline(always)]
fn refuse() -> i32 {
    report::count_at(REFUSED);
    DROP
}
