//! The TC programs on the tunnel's device, which has no link header.

use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use proxy_common::tunnel::{REFUSED, Vni};
use proxy_common::{Counter, Side, Tuple, V4, V6};

use super::stages;
use crate::maps::PIPELINE;
use crate::nat::{DROP, NEXT};
use crate::packet::{Bytes, ETHERNET_LEN, Headers, InPlace, Ip, Label, Packet, Skb, TcIndex};
use crate::tunnel::{receive, send};
use crate::{flow, report};

#[classifier]
fn tc_tunnel_in(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let verdict = match skb.ether_type() {
        V4::ETHER_TYPE => arrive::<V4>(skb),
        V6::ETHER_TYPE => arrive::<V6>(skb),
        _ => refuse(),
    };
    if verdict != NEXT {
        return verdict;
    }
    // SAFETY: the call does not return if it succeeds, and nothing is left to clean up.
    unsafe { PIPELINE.tail_call(&context, 0) };
    DROP
}

#[classifier]
fn tc_tunnel_out(context: TcContext) -> i32 {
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
        stages::inherit(&headers.tuple);
        // A reply from the tunnel has no entry. The tuple is turned in place, which spares the stack.
        turn(&mut headers.tuple);
        stages::inherit(&headers.tuple);
        turn(&mut headers.tuple);
    }
    is_read
}

#[inline(never)]
fn turn<A: Ip>(tuple: &mut Tuple<A>) {
    *tuple = tuple.reply(tuple.side);
}

#[inline(always)]
fn refuse() -> i32 {
    report::count_at(REFUSED);
    DROP
}
