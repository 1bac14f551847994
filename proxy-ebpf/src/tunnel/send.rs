//! The egress of the tunnel's device. What is not given a node to go to here is dropped.

use proxy_common::flow_table::Flow;
use proxy_common::metadata::tc_index;
use proxy_common::tunnel::{Message, Peer, Vni};
use proxy_common::{Counter, Family, Protocol, Side, State};

use super::{become_too_big, fits, leave_for, rewrite, split};
use crate::flow::{departure, legs};
use crate::maps::Lookup;
use crate::nat::rewrite::ports;
use crate::nat::{DROP, NEXT};
use crate::packet::{Bytes, Context, Ip, Kind, Packet, Signal, Skb, write_ip_header};
use crate::{constants, kernel, report};

#[inline(always)]
pub fn send<A: Ip>(packet: &Packet<Skb, A>) -> i32 {
    let (skb, tuple) = (packet.context, &packet.tuple);
    let is_tunnelled = |flow: &&mut Flow<A>| flow.state.has(State::TUNNELLED);
    if skb.tc_index() == tc_index::NOTICE {
        return notice(packet);
    }
    if let Some(flow) = A::flows().find(tuple).filter(is_tunnelled) {
        return request(packet, flow);
    }
    if let Some(flow) = legs::flow_of(tuple).filter(|flow| flow.state.has(State::FROM_TUNNEL)) {
        return reply(packet, flow);
    }
    if let Some(flow) = legs::flow_of_translated(tuple).filter(is_tunnelled) {
        return admit(packet, flow);
    }
    // Our rules bring here what others send to the tunnel's port, so that it is counted.
    if tuple.protocol == Protocol::Udp && tuple.destination_port == constants::tunnel_port() {
        report::dropped(tuple, 0, Counter::TunnelRefused);
    }
    DROP
}

/// A request that has passed the firewall, as client to backend.
#[inline(always)]
fn admit<A: Ip>(packet: &Packet<Skb, A>, flow: &mut Flow<A>) -> i32 {
    kernel::set_bits(&mut flow.state.bits, State::ADMITTED);

    packet.context.set_tc_index(tc_index::NONE);
    if !departure::enter_tunnel(flow) {
        return DROP;
    }
    match A::nodes().find(&flow.peer) {
        Some(peer) if undo_dnat(packet, flow, true) => forward(packet, flow, peer),
        _ => DROP,
    }
}

#[inline(always)]
fn request<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> i32 {
    match A::nodes().find(&flow.peer) {
        Some(peer) if !fits(packet, peer) => too_big(packet, peer),
        Some(peer) if flow.state.has(State::ADMITTED) => forward(packet, flow, peer),
        _ => no_route(packet),
    }
}

#[inline(always)]
fn forward<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>, peer: &Peer<A>) -> i32 {
    let state = flow.state;
    let message = if !state.has(State::DIRECT) {
        if packet.signal == Signal::Open {
            packet.clamp_mss(peer.mtu);
        }
        Message::Request
    } else if packet.tuple.protocol == Protocol::Tcp && !state.has(State::REPLIED) {
        Message::UnansweredRequest
    } else {
        Message::DirectRequest
    };
    let vni = Vni::new(message, flow.backend_id());
    go(packet.context, peer, &flow.peer, vni)
}

#[inline(always)]
fn reply<A: Ip>(packet: &Packet<Skb, A>, flow: &mut Flow<A>) -> i32 {
    let skb = packet.context;
    let peer = A::nodes().find(&flow.peer);
    // The entry node can try another backend only if the client never sees the refusal.
    let is_failure = packet.kind == Kind::IcmpError
        || (packet.signal == Signal::Reset && !flow.state.has(State::CONFIRMED));
    let goes_straight = flow.state.has(State::DIRECT) && !is_failure;
    if let Some(peer) = &peer {
        if !goes_straight && !fits(packet, peer) {
            let is_sent = A::FAMILY == Family::V6
                && split::send_in_parts(skb, packet.ip.len(), !packet.checksum_looks_unfinished());
            return if is_sent { DROP } else { too_big(packet, peer) };
        }
        if packet.signal == Signal::Accept {
            packet.clamp_mss(peer.mtu);
        }
    }
    if !undo_dnat(packet, flow, false) {
        return DROP;
    }
    if goes_straight {
        kernel::set_bits(&mut flow.state.bits, State::TOLD);
        skb.send_clone(skb.device(), tc_index::NOTICE);
        return leave_for(skb, &flow.inside.source);
    }
    let vni = Vni::new(Message::Reply, flow.backend_id());
    peer.map_or_else(|| no_route(packet), |peer| go(skb, peer, &flow.peer, vni))
}

/// A packet travels with the frontend's address. Its own frame keeps a tuple off the deepest stack.
#[inline(never)]
fn undo_dnat<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>, is_request: bool) -> bool {
    rewrite(
        packet,
        &if is_request {
            flow.key()
        } else {
            flow.answer()
        },
    )
}

/// Cuts the clone of a reply down to its tuple, in a header that will do for TCP and for UDP.
#[inline(always)]
fn notice<A: Ip>(packet: &Packet<Skb, A>) -> i32 {
    const LEN: u32 = 20;
    let (skb, tuple) = (packet.context, &packet.tuple);
    let write = || {
        let flow = A::flows().find(&tuple.reply(Side::Ingress))?;
        let entry_node = &flow.peer;
        let peer = A::nodes().find(entry_node)?;
        skb.resize(A::HEADER_LEN + LEN)?;
        write_ip_header(skb, 0, tuple.addresses(), tuple.protocol as u8, LEN)?;
        let header = [ports(tuple), (LEN << 16).to_be(), 0, (LEN << 26).to_be(), 0];
        skb.write(A::HEADER_LEN, &header)?;
        Some(go(
            skb,
            peer,
            entry_node,
            Vni::new(news(flow), flow.backend_id()),
        ))
    };
    write().unwrap_or(DROP)
}

#[inline(always)]
fn news<A>(flow: &Flow<A>) -> Message {
    if flow.state.has(State::RESET) {
        Message::Reset
    } else if flow.state.has(State::BACKEND_FIN) {
        Message::Finished
    } else {
        Message::Replied
    }
}

#[inline(always)]
fn too_big<A: Ip>(packet: &Packet<Skb, A>, peer: &Peer<A>) -> i32 {
    match become_too_big(packet, peer.mtu.into()) {
        true => leave_for(packet.context, &packet.tuple.source),
        false => DROP,
    }
}

/// The node has left the cluster.
#[inline(always)]
fn no_route<A: Ip>(packet: &Packet<Skb, A>) -> i32 {
    report::dropped(&packet.tuple, 0, Counter::NoRoute);
    DROP
}

/// The outer packet inherits the mark and `tc_index`.
#[inline(always)]
pub fn go<A: Ip>(skb: Skb, peer: &Peer<A>, node: &A, vni: Vni) -> i32 {
    skb.set_mark(0);
    if !skb.is_sample() {
        skb.set_tc_index(tc_index::SENT);
    }
    if !skb.set_tunnel_key(&peer.local, node, vni) {
        return DROP;
    }
    if !vni.is(Message::Answer) {
        report::count(Counter::TunnelPackets);
    }
    NEXT
}
