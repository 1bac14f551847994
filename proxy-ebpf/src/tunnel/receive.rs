//! The ingress of the tunnel's device. Nothing goes on from here into the stack as it is.

use proxy_common::flow_table::Flow;
use proxy_common::metadata::{mark, tc_index};
use proxy_common::tunnel::{Forwarding, LocalBackendKey, MOST_UNANSWERED, Message, Vni};
use proxy_common::*;

use super::{become_too_big, direct, is_awaited, rewrite, route_to, send};
use crate::failover::{earlier, retry};
use crate::fib::Reach;
use crate::maps::{self, Arrival, DEVICES, Lookup, SERVICES, SETTINGS};
use crate::nat::redirect::{inject, redirect, redirect_by_route};
use crate::nat::{DROP, NEXT};
use crate::packet::{
    Attachment, Bytes, Context, ETHERNET_LEN, Ip, Kind, Label, Packet, Signal, Skb,
};
use crate::service::{is_in_source_ranges, listed_or_range};
use crate::spill::copy;
use crate::{constants, flow, kernel, report};

/// Whether it is from a node. Our rules mark an outer packet once they have checked its source.
#[inline(always)]
pub fn is_trusted<A: Ip>(skb: Skb, label: &mut Label<A>) -> bool {
    let is_checked = skb.mark() & constants::masquerade_mark() != 0;
    skb.set_mark(0);
    if !skb.is_sample() {
        skb.set_tc_index(tc_index::NONE);
    }
    skb.read_label(label) && is_checked && A::nodes().holds(&label.sender)
}

/// `None` unless it is a hello or the answer to one.
#[inline(always)]
pub fn greeting<A: Ip>(skb: Skb, label: &Label<A>) -> Option<i32> {
    if label.vni.is(Message::Hello) {
        return Some(match is_draining() {
            true => send_back(skb, label, Message::Leaving),
            false => send_back(skb, label, Message::Answer),
        });
    }
    if label.vni.is(Message::Leaving) {
        let peer = A::nodes().find(&label.sender)?;
        (peer.unanswered, peer.waits_until) = (MOST_UNANSWERED, 0);
    }
    label.vni.is(Message::Answer).then_some(())?;
    A::nodes().find(&label.sender)?.unanswered = 0;
    Some(DROP)
}

/// [`NEXT`] for a request that is for `tc_serve`.
#[inline(always)]
pub fn receive<A: Ip>(packet: &Packet<Skb, A>, label: &Label<A>) -> i32 {
    let vni = label.vni;
    if vni.is(Message::Request)
        || vni.is(Message::DirectRequest)
        || vni.is(Message::UnansweredRequest)
    {
        if accept(packet, label) && ready_for_stack::<A>(packet.context, &packet.tuple.source) {
            return NEXT;
        }
        report::dropped(&packet.tuple, 0, Counter::TunnelRefused);
        let refusal = if is_draining() {
            Message::Leaving
        } else {
            Message::Refusal
        };
        return send_back(packet.context, label, refusal);
    }
    if vni.is(Message::Refusal) || vni.is(Message::Leaving) {
        return start_again(packet, label);
    }
    let Some(mut flow) = flow_of_reply(&packet.tuple, label) else {
        return DROP;
    };
    if vni.is(Message::Reply) {
        return reply(packet, flow);
    }
    if flow.place != 0 {
        let has_won = vni.is(Message::Replied) && earlier::wins(flow);
        match flow_of_reply(&packet.tuple, label).filter(|_| has_won) {
            Some(latest) => flow = latest,
            None => return DROP,
        }
    }
    direct::hear_of_reply(flow, vni);
    DROP
}

/// It may be an earlier attempt's.
#[inline(never)]
fn flow_of_reply<A: Ip>(tuple: &Tuple<A>, label: &Label<A>) -> Option<&'static mut Flow<A>> {
    let mut key = tuple.reply(Side::Ingress);
    (0..=failover::MAX_ATTEMPTS).find_map(|place| {
        key.attempt = place;
        A::flows().find(&key).filter(|flow| is_about(label, flow))
    })
}

#[inline(always)]
fn is_about<A: Ip>(label: &Label<A>, flow: &Flow<A>) -> bool {
    flow.state.has(State::TUNNELLED)
        && flow.peer.is(&label.sender)
        && flow.backend_id() == label.vni.backend()
}

#[inline(always)]
fn is_draining() -> bool {
    SETTINGS.find(&0).is_none_or(|settings| settings.draining)
}

#[inline(always)]
fn send_back<A: Ip>(skb: Skb, label: &Label<A>, message: Message) -> i32 {
    let vni = Vni::new(message, label.vni.backend());
    match A::nodes().find(&label.sender) {
        Some(peer) if send::go(skb, peer, &label.sender, vni) == NEXT => {
            skb.set_tc_index(tc_index::KEYED);
            redirect(skb.device())
        }
        _ => DROP,
    }
}

/// Whether a request may go on: as one of a flow that is here, or to open one.
#[inline(always)]
fn accept<A: Ip>(packet: &Packet<Skb, A>, label: &Label<A>) -> bool {
    let Some(arrival) = maps::arrival::<A>() else {
        return false;
    };
    let direct = if label.vni.is(Message::Request) {
        0
    } else {
        State::DIRECT
    };
    arrival.frontend.service = 0;
    arrival.state = State::FROM_TUNNEL | direct;
    copy(&mut arrival.entry_node, &label.sender);
    let Some(flow) = A::flows().find(&packet.tuple) else {
        return packet.may_open() && is_allowed(packet, label, arrival);
    };
    // An open connection outlives its Service's annotation, and its backend's readiness.
    let is_known = flow.state.has(State::FROM_TUNNEL);
    let is_same = flow.backend_id() == label.vni.backend();
    // UDP has no end that a drain could wait for.
    let is_renewed =
        packet.signal == Signal::Open || (packet.tuple.protocol == Protocol::Udp && is_draining());
    if is_known && is_same && !is_renewed {
        return follow(packet, label, flow);
    }
    let is_allowed = is_allowed(packet, label, arrival);
    let is_connection = packet.tuple.protocol == Protocol::Tcp && flow.state.phase().is_live();
    if packet.may_open() && !is_connection && !(is_known && is_same && is_allowed) {
        // The entry node's retry gives up no attempt, so neither do we. If it has crossed an answer, that stands.
        let is_retry = packet.signal == Signal::Open
            && packet.sequence == flow.initial_sequence
            && !flow.state.has(State::RESET);
        if !(constants::has_failover() && is_known && is_allowed && is_retry) {
            flow::end(flow);
        } else if !flow.state.has(State::REPLIED) {
            kernel::set_bits(&mut flow.state.bits, State::RETRY);
        }
        return is_allowed;
    }
    // A connection that has begun on this very node may have moved to another.
    (is_known || (is_allowed && flow.state.has(State::SKIPS_TUNNEL))) && follow(packet, label, flow)
}

/// Whether it is for a frontend that may use the tunnel, and for a backend of that on this node.
#[inline(never)]
fn is_allowed<A: Ip>(packet: &Packet<Skb, A>, label: &Label<A>, arrival: &mut Arrival<A>) -> bool {
    let tuple = &packet.tuple;
    let mut find = || {
        let mut key = FrontendKey::new(tuple.destination, tuple.destination_port, tuple.protocol);
        // A NodePort's address is the entry node's.
        let frontend = listed_or_range(&mut key).or_else(|| {
            key = FrontendKey::new(A::UNSPECIFIED, tuple.destination_port, tuple.protocol);
            A::frontends().find(&key).map(|frontend| &*frontend)
        })?;
        let service = frontend.service;
        let is_open = SERVICES.find(&service)?.options.forwarding != Forwarding::Nat
            && frontend.kind != FrontendKind::ClusterIp
            && !frontend.local_policy
            && (!frontend.restricted || is_in_source_ranges(service, &tuple.source))
            && !A::addresses().holds(&tuple.source)
            && !is_draining();
        is_open.then_some(())?;
        let id = label.vni.backend();
        copy(
            &mut arrival.backend,
            A::local_backends().find(&LocalBackendKey { service, id })?,
        );
        arrival.frontend = *frontend;
        Some(())
    };
    find().is_some()
}

/// Has the replies follow a flow that has moved to another entry node. Always succeeds.
#[inline(never)]
fn follow<A: Ip>(packet: &Packet<Skb, A>, label: &Label<A>, flow: &mut Flow<A>) -> bool {
    let has_moved = !flow.peer.is(&label.sender);
    let is_direct = !label.vni.is(Message::Request);
    let is_new_mode = packet.signal == Signal::Open && is_direct != flow.state.has(State::DIRECT);
    // A router may hash an ICMP error to another node than its flow.
    if packet.kind == Kind::Transport
        && (has_moved || is_new_mode || label.vni.is(Message::UnansweredRequest))
    {
        copy(&mut flow.peer, &label.sender);
        kernel::clear_bits(
            &mut flow.state.bits,
            State::TOLD | if is_direct { 0 } else { State::DIRECT },
        );
        let direct = if is_direct { State::DIRECT } else { 0 };
        kernel::set_bits(&mut flow.state.bits, State::FROM_TUNNEL | direct);
        flow::cell::raise(flow);
    }
    true
}

/// A request enters the stack by the device that leads to its client, as `rp_filter` and zones expect.
#[inline(always)]
pub fn ready_for_stack<A: Ip>(skb: Skb, client: &A) -> bool {
    let route = route_to(skb, client, 1);
    let Some(device) = DEVICES
        .find(&route.device)
        .filter(|_| route.reach.has_device())
    else {
        return false;
    };
    skb.set_attachment(Attachment {
        side: Side::Ingress,
        link_len: ETHERNET_LEN,
        device: route.device,
        is_bounced: false,
        is_from_tunnel: true,
    });
    let macs = Macs {
        destination: device.mac,
        source: [0; 6],
    };
    skb.write(0, &macs).is_some()
}

/// The verdict for such a request, once `tc_serve` is done with it.
#[inline(always)]
pub fn finish(skb: Skb) -> i32 {
    if !skb.is_translated() {
        return DROP;
    }
    inject(skb, skb.attachment().device, mark::INJECTED)
}

/// It leaves as any reply that the stack has routed, so tracking and failover meet it on the client's device.
#[inline(always)]
fn reply<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> i32 {
    let skb = packet.context;
    let route = route_to(skb, &packet.tuple.destination, packet.wire_len());
    if route.reach == Reach::TooBig && become_too_big(packet, route.mtu.into()) {
        return redirect(skb.device());
    }
    if route.reach.has_device() && rewrite_as_backends(packet, flow) {
        return redirect_by_route::<A>(skb, route.device);
    }
    report::dropped(&packet.tuple, flow.service, Counter::NoRoute);
    DROP
}

/// Its own frame keeps a tuple off the deepest stack.
#[inline(never)]
fn rewrite_as_backends<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    rewrite(packet, &flow.inside.reply(Side::Egress))
}

/// A request that the backend's node has sent back comes in again, as if it had never met the tunnel.
#[inline(always)]
fn start_again<A: Ip>(packet: &Packet<Skb, A>, label: &Label<A>) -> i32 {
    let (skb, key) = (packet.context, &packet.tuple);
    let Some(flow) = A::flows().find(key) else {
        return DROP;
    };
    let device = flow.client.device;
    retry::address_as_request(skb, flow);
    if flow.state.has(State::TUNNELLED) {
        if !is_about(label, flow) {
            return DROP;
        }
        flow::end(flow);
    }
    if label.vni.is(Message::Refusal) && is_awaited(&label.sender) {
        report::count(Counter::TunnelNotReady);
        return DROP;
    }
    skb.set_tc_index(tc_index::REFUSED);
    inject(skb, device, mark::INJECTED)
}
