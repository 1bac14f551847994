//! Resets and ICMP errors that say that a backend has failed. One that answers a SYN is turned back
//! into that SYN, and sent in where the client's came in. So it passes the firewall as any first packet.

use proxy_common::failover::{Cause, Syn};
use proxy_common::flow_table::Flow;
use proxy_common::metadata::{mark, tc_index};
use proxy_common::{Family, Macs, Protocol, Side, State};

use super::attempts::Blame;
use super::{attempts, earlier, syn};
use crate::constants;
use crate::fib::FibLookup;
use crate::flow::legs;
use crate::flow::track::change_state;
use crate::kernel::LOOPBACK;
use crate::maps::{DEVICES, Lookup};
use crate::nat::redirect::{DROP, NEXT, inject};
use crate::packet::{Bytes, ICMP_HEADER_LEN, Ip, IpHeader, Kind, Packet, Signal, Skb};

/// False if [`handle`] would certainly do nothing.
#[inline(always)]
pub fn may_be_failure<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    constants::has_failover()
        && packet.tuple.side == Side::Egress
        // A reset that answers a SYN has no number of its own.
        && (packet.kind == Kind::IcmpError || packet.signal == Signal::Reset && packet.sequence == 0)
}

/// [`NEXT`] if the client is to get the packet.
#[inline(always)]
pub fn handle<A: Ip>(packet: &Packet<Skb, A>) -> i32 {
    let is_gone = packet.kind == Kind::IcmpError && is_gone(packet);
    let cause = match packet.signal {
        Signal::Reset => Cause::Reset,
        _ if is_gone || is_unreachable(packet) => Cause::Unreachable,
        _ => return NEXT,
    };
    let Some(flow) = legs::flow_of(&packet.tuple).filter(|flow| flow.attempt_limit != 0) else {
        return NEXT;
    };
    let origin = origin(packet, flow);
    let is_udp = packet.tuple.protocol == Protocol::Udp;
    if origin == Origin::Client || !((is_udp && is_gone) || is_about(packet, flow)) {
        return NEXT;
    }
    // The node's own firewall is no failure of the backend's, but its failing to find a neighbour is.
    let is_credible = origin == Origin::Backend || (origin == Origin::Node && is_gone);
    let blame = if is_gone { Blame::Address } else { Blame::Port };
    let is_retried =
        (origin != Origin::Node || is_gone) && attempts::fail(flow, cause, blame, is_credible);
    let is_earlier = flow.place != 0;
    if is_udp {
        return if is_earlier { DROP } else { NEXT };
    }
    if is_earlier || is_retried || flow.other_attempts != 0 {
        change_state(flow, State::REFUSED, 0);
    }
    if is_earlier || !is_retried {
        // The client hears of no refusal while an answer may be on its way.
        return if is_earlier || earlier::return_to_silent(flow) {
            DROP
        } else {
            NEXT
        };
    }
    // Without it, the client's own next SYN goes to another backend.
    let (skb, Some(syn)) = (packet.context, syn::of(flow)) else {
        return DROP;
    };
    if !rebuild(packet, flow, syn) || (!packet.has_ethernet() && skb.add_ethernet().is_none()) {
        return DROP;
    }
    skb.set_mark(syn.mark);
    address_as_request(skb, flow);
    skb.set_tc_index(tc_index::NONE);
    inject(skb, flow.client.device, mark::INJECTED)
}

#[inline(never)]
fn rebuild<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>, syn: &Syn) -> bool {
    let offsets = [packet.ip.start, packet.ip.transport];
    packet
        .context
        .become_segment(offsets, &flow.key(), syn)
        .is_some()
}

/// Readies a request of our own making for the ingress of the client's device.
#[inline(always)]
pub fn address_as_request<A: Ip>(skb: Skb, flow: &Flow<A>) {
    skb.set_priority(0);
    let back = &flow.client;
    // A flow from the tunnel knows no addresses.
    let destination = match back.has_macs() {
        true => back.macs.source,
        false => DEVICES
            .find(&back.device)
            .map_or([0xff; 6], |device| device.mac),
    };
    skb.set_macs(&Macs {
        destination,
        source: back.macs.destination,
    });
}

/// Whether an error says that nothing has the address, or that no route leads there.
#[inline(always)]
fn is_gone<A: Ip>(error: &Packet<Skb, A>) -> bool {
    let codes: [u8; 2] = if A::FAMILY == Family::V4 {
        [0, 1]
    } else {
        [0, 3]
    };
    let header = error.context.read::<[u8; 2]>(error.ip.transport);
    header.is_some_and(|[kind, code]| {
        kind == A::PORT_UNREACHABLE[0] && (code == codes[0] || code == codes[1])
    })
}

#[inline(always)]
fn is_unreachable<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    packet
        .context
        .read::<[u8; 2]>(packet.ip.transport)
        .is_some_and(|error| match packet.tuple.protocol {
            Protocol::Tcp => {
                error[0] == A::PORT_UNREACHABLE[0]
                    && u16::from_ne_bytes(error) != u16::from_ne_bytes(A::TOO_BIG)
            }
            Protocol::Udp => u16::from_ne_bytes(error) == u16::from_ne_bytes(A::PORT_UNREACHABLE),
            Protocol::Sctp => false,
        })
}

/// Whether it answers the flow's SYN, or under UDP, comes from the backend itself.
#[inline(never)]
fn is_about<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    /// The data that a SYN may carry.
    const FAST_OPEN: u16 = 1460;
    let skb = packet.context;
    if packet.tuple.protocol == Protocol::Udp {
        return skb
            .read::<A>(packet.ip.start + A::ADDRESSES)
            .is_some_and(|sender| sender.is(&packet.tuple.source));
    }
    if flow.state.has(State::REPLIED) {
        return false;
    }
    if packet.kind == Kind::Transport {
        return packet
            .acknowledged
            .wrapping_sub(flow.initial_sequence as u16)
            .wrapping_sub(1)
            <= FAST_OPEN;
    }
    let mut quote = IpHeader::at(packet.ip.transport + ICMP_HEADER_LEN);
    quote.read::<A>(skb).is_some()
        && skb.read(quote.transport + 4) == Some(flow.initial_sequence.to_be())
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum Origin {
    Backend,
    /// It is forged.
    Client,
    /// This node has made it.
    Node,
    Elsewhere,
}

/// By the device that the packet has come in by.
#[inline(never)]
fn origin<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> Origin {
    let arrival = packet.context.arrival_device();
    if arrival <= LOOPBACK {
        return match A::addresses().holds(&{ flow.inside.destination }) {
            true => Origin::Backend,
            false => Origin::Node,
        };
    }
    if flow.state.has(State::TUNNELLED) && arrival == constants::tunnel_device() {
        return Origin::Backend;
    }
    let routed = |device| {
        DEVICES
            .find(&device)
            .map(|it| it.bridge)
            .filter(|&bridge| bridge != 0)
            .unwrap_or(device)
    };
    let mut route = FibLookup::of(&flow.inside, LOOPBACK, 1);
    if route.look_up(packet.context).has_device() && route.device == routed(arrival) {
        Origin::Backend
    } else if routed(arrival) == routed(flow.client.device) {
        Origin::Client
    } else {
        Origin::Elsewhere
    }
}
