//! Translating a packet by its flow, and sending it on.

use proxy_common::flow_table::Flow;
use proxy_common::metadata::tag;
use proxy_common::{Counter, Macs, Path, Side, State, Tuple};

use super::fragment;
use super::redirect::{DROP, NEXT, go_on, send};
use crate::fib::FibLookup;
use crate::maps::{DEVICES, Lookup};
use crate::packet::{Context, Fragment, Headers, InPlace, Ip, Packet, Skb};
use crate::{constants, report, service};

/// Whether a packet only needs its tuple rewritten, to go on along its way.
#[inline(always)]
pub fn is_simple<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    packet.can_write_in_place()
        && flow.path != Path::Netfilter
        && !is_on_another_device(packet, flow)
}

#[inline(never)]
pub fn in_place<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> i32 {
    if !packet.write_in_place(InPlace(packet.context), &target(packet, flow), 0) {
        report::count(Counter::RewriteFailed);
        return DROP;
    }
    tag_and_count(packet, flow);
    go_on(packet)
}

#[inline(always)]
pub fn translate<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> i32 {
    if flow.path == Path::Netfilter {
        if packet.is_request() && !is_untagged(&packet.tuple) {
            packet.context.set_priority(tag_for_netfilter(flow));
        }
        report::count_packet(flow.service, packet.ip.len());
        return go_on(packet);
    }
    let to = &target(packet, flow);
    if packet.ip.fragment == Fragment::First {
        fragment::release_held(packet, to);
    }
    let goes_back =
        is_on_another_device(packet, flow) && can_go_back(packet, to, flow.client.device);
    if packet.rewrite(to, 0).is_none() {
        report::dropped(&packet.tuple, flow.service, Counter::RewriteFailed);
        return DROP;
    }
    tag_and_count(packet, flow);
    if goes_back {
        send(packet, &flow.client)
    } else {
        go_on(packet)
    }
}

/// What a packet becomes.
#[inline(always)]
pub fn target<A: Ip>(packet: &Headers<A>, flow: &Flow<A>) -> Tuple<A> {
    match packet.is_request() {
        true => flow.inside,
        false => flow.answer(),
    }
}

#[inline(always)]
pub fn tag_for_netfilter<A: Ip>(flow: &Flow<A>) -> u32 {
    tag::picked_for(
        &flow.inside.source,
        &flow.inside.destination,
        flow.slot_port(),
    )
}

/// The flow may be older than the rule that has made its frontend so.
#[inline(never)]
fn is_untagged<A: Ip>(request: &Tuple<A>) -> bool {
    service::find_frontend(request).is_some_and(|frontend| frontend.untagged)
}

/// Every request is tagged, so that a flow outlives the loss of its entry in conntrack.
#[inline(always)]
fn tag_and_count<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) {
    report::count_packet(flow.service, packet.ip.len());
    if !packet.is_request() {
        return report::count(Counter::TcEgress);
    }
    report::count(Counter::TcIngress);
    let kind = if flow.state.has(State::TUNNELLED) {
        // The mark gets it past a FORWARD policy of DROP. It never reaches the rule that masquerades.
        tag::FOR_TUNNEL | tag::MASQUERADE
    } else {
        tag::MASQUERADE * u32::from(flow.state.has(State::MASQUERADED))
    };
    packet.context.set_tag(tag::TRANSLATED | kind);
}

/// Bridged straight to the client, a reply would miss netfilter, which saw the request.
#[inline(never)]
pub fn turn_to_gateway<A: Ip>(packet: &Packet<Skb, A>) -> i32 {
    let Some(port) = DEVICES
        .find(&packet.context.attachment().device)
        .filter(|it| it.bridge != 0)
    else {
        return go_on(packet);
    };
    let macs = Macs {
        destination: port.mac,
        source: packet.way_back().macs.destination,
    };
    if packet.has_ethernet() && packet.context.set_macs(&macs).is_none() {
        return DROP;
    }
    go_on(packet)
}

/// Whether a reply is leaving by another device than its request came in on.
#[inline(always)]
fn is_on_another_device<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    !packet.is_request()
        && !constants::replies_follow_routes()
        && flow.client.device != packet.context.device()
}

/// AWS's VPC CNI needs a reply to leave by the device of its request, by a rule on the frontend's address that
/// our DNAT has hidden. So it does, while a route of that device leads to the client and the packet fits.
#[inline(never)]
fn can_go_back<A: Ip>(packet: &Packet<Skb, A>, to: &Tuple<A>, device: u32) -> bool {
    let Some(known) = DEVICES.find(&device) else {
        return false;
    };
    let device = if known.bridge == 0 {
        device
    } else {
        known.bridge
    };
    let mut route = FibLookup::of(to, device, packet.wire_len());
    route.look_up_through_device(packet.context).has_device() && route.device == device
}

/// The node tells a sender to bypass it when it routes a packet back where it came from. For a
/// translated packet, that advice is wrong.
#[inline(never)]
pub fn filter_icmp_redirect<A: Ip>(tuple: &Tuple<A>) -> i32 {
    if tuple.side == Side::Egress
        && (A::legs().holds(tuple) || A::legs().holds(&tuple.reply(Side::Egress)))
    {
        report::count(Counter::IcmpRedirect);
        return DROP;
    }
    NEXT
}
