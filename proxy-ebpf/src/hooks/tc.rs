//! The TC programs that are attached to devices. Every packet of the node passes them, so they only take
//! the fast path, or look whether the packet may be for `tc_serve_v*`.

use aya_ebpf::bindings::TC_ACT_OK;
use aya_ebpf::helpers;
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use proxy_common::metadata::{mark, tag, tc_index};
use proxy_common::{Side, V4, V6};

use super::stages;
use crate::failover::retry;
use crate::fast_path::sample;
use crate::flow::departure;
use crate::maps::{DEVICES, Lookup, SOCKETS, stored_with};
use crate::nat::{DROP, NEXT};
use crate::open::datagrams;
use crate::packet::{Attachment, Context, ETHERNET_LEN, Headers, InPlace, Ip, Packet, Skb};
use crate::{fast_path, flow, open};

#[classifier]
#[inline(always)]
fn tc_ingress(context: TcContext) -> i32 {
    ingress::<true>(&context, ETHERNET_LEN, stages::dispatch)
}

#[classifier]
#[inline(always)]
fn tc_egress(context: TcContext) -> i32 {
    egress(&context, ETHERNET_LEN)
}

/// For devices with no link header, such as WireGuard's.
#[classifier]
fn tc_ingress_raw(context: TcContext) -> i32 {
    ingress::<false>(&context, 0, stages::dispatch)
}

#[classifier]
fn tc_egress_raw(context: TcContext) -> i32 {
    egress(&context, 0)
}

/// For devices whose other programs must see a request as it came, and may end the chain. If they let it
/// pass, our `netdev` chain forwards it to the device's egress, and we take it up there.
#[classifier]
fn tc_ingress_late(context: TcContext) -> i32 {
    ingress::<false>(&context, ETHERNET_LEN, |context, _| {
        Skb::new(context).set_tag(tag::BOUNCE)
    })
}

#[inline(always)]
fn ingress<const FAST: bool>(
    context: &TcContext,
    link_len: u32,
    take: impl FnOnce(&TcContext, Attachment),
) -> i32 {
    let skb = Skb::new(context);
    let is_injected = match skb.mark() {
        mark::BOUNCED => {
            skb.unseal();
            skb.keep_tc_index();
            return TC_ACT_OK;
        }
        mark::INJECTED => {
            skb.unseal();
            true
        }
        _ => false,
    };
    // We have seen it: before a redirect, or just now, while we move to the head of the chain.
    if tag::is_one(skb.priority()) {
        return NEXT;
    }
    if !is_injected {
        skb.set_tc_index(tc_index::NONE);
    }
    let may_skip_stack = FAST && !is_injected;
    let verdict = match skb.ether_type() {
        V4::ETHER_TYPE => arriving::<V4>(skb, link_len, may_skip_stack),
        V6::ETHER_TYPE => arriving::<V6>(skb, link_len, may_skip_stack),
        _ => Some(NEXT),
    };
    verdict.unwrap_or_else(|| {
        take(context, Attachment::new(skb, Side::Ingress, link_len));
        NEXT
    })
}

#[inline(always)]
fn egress(context: &TcContext, link_len: u32) -> i32 {
    let skb = Skb::new(context);
    if tag::is_one(skb.priority()) && untag(skb) {
        let attachment = Attachment {
            is_bounced: true,
            ..Attachment::new(skb, Side::Ingress, link_len)
        };
        stages::dispatch(context, attachment);
        return DROP;
    }
    if !departure::confirm(skb) {
        return DROP;
    }
    let may_be_ours = match skb.ether_type() {
        _ if skb.tc_index() == tc_index::SENT => false,
        V4::ETHER_TYPE => leaving::<V4>(skb, link_len),
        V6::ETHER_TYPE => leaving::<V6>(skb, link_len),
        _ => false,
    };
    if may_be_ours {
        stages::dispatch(context, Attachment::new(skb, Side::Egress, link_len));
    }
    NEXT
}

/// Gives a packet the priority that it would have had without us. Returns whether our `netdev` chain has
/// brought it here.
#[inline(never)]
fn untag(skb: Skb) -> bool {
    let tag = skb.priority();
    if tag & tag::KIND == tag::PICKED {
        // SAFETY: the helper takes any socket, and returns null or a full one.
        let socket = skb
            .socket()
            .map(|socket| unsafe { helpers::bpf_sk_fullsock(socket) });
        let picked = socket
            .filter(|socket| !socket.is_null())
            .and_then(|socket| stored_with(&SOCKETS, socket, false));
        skb.set_priority(picked.map_or(0, |socket| {
            socket.has_left = true;
            socket.priority
        }));
        return false;
    }
    skb.set_priority(tag & tag::OWN_PRIORITY);
    // Without that chain the stack has the packet, and may route it back here from the device's own address.
    tag & tag::KIND == tag::BOUNCE
        && skb.arrival_device() == skb.device()
        && DEVICES
            .find(&skb.device())
            .is_some_and(|device| !skb.has_mac(6, device.mac))
}

/// The verdict, or `None` for a packet that may be ours.
#[inline(always)]
fn arriving<A: Ip>(skb: Skb, link_len: u32, may_skip_stack: bool) -> Option<i32> {
    let mut headers = Headers::<A>::unread(Side::Ingress, link_len);
    headers.read(InPlace(skb))?;
    let packet = &Packet {
        context: skb,
        headers: &headers,
    };
    fast_path::note_signal(packet);
    if may_skip_stack && let Some(verdict) = fast_path::in_tc(packet) {
        return Some(verdict);
    }
    let may_have_entry = flow::may_have_entry(&packet.tuple);
    (!may_be_ours(packet, may_have_entry)).then_some(NEXT)
}

/// Returns whether the packet may be ours.
#[inline(always)]
fn leaving<A: Ip>(skb: Skb, link_len: u32) -> bool {
    let mut headers = Headers::<A>::unread(Side::Egress, link_len);
    if headers.read(InPlace(skb)).is_none() {
        sample::discard(skb);
        return true;
    }
    let packet = &Packet {
        context: skb,
        headers: &headers,
    };
    fast_path::note_signal(packet);
    let may_have_entry = flow::may_have_entry(&packet.tuple);
    if link_len == ETHERNET_LEN && sample::may_teach(skb, may_have_entry) {
        fast_path::learn(packet);
    }
    sample::discard(skb);
    may_be_ours(packet, may_have_entry)
}

/// If not, this is the last that we see of the packet here.
#[inline(always)]
fn may_be_ours<A: Ip>(packet: &Packet<Skb, A>, may_have_entry: bool) -> bool {
    let may_be_ours = may_have_entry || open::may_matter(packet) || retry::may_be_failure(packet);
    if !may_be_ours {
        datagrams::note(packet);
    }
    may_be_ours
}
