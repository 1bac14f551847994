//! Translating a packet on its leg, and sending it on its flow's path.

use core::ptr;

use aya_ebpf::bindings::BPF_F_INGRESS;
use aya_ebpf::helpers;
use proxy_common::{Counter, Hop, Leg, Macs, Path, Protocol, Role, Side, Tuple};

use super::{DROP, NEXT, answer};
use crate::kernel::{self, LOOPBACK, OWN_NAMESPACE, Socket};
use crate::maps::Lookup;
use crate::packet::{Context, InPlace, Ip, Kind, Mark, Packet, Signal, Skb};
use crate::report;
use crate::route::{Reach, Route, device_mtu};

/// Where a packet goes once it is rewritten.
#[derive(Clone, Copy)]
pub enum Exit {
    /// On along its way.
    Onward,
    /// Out of a device, to the next hop that the kernel finds there.
    Routed,
    /// Out of a device, with the Ethernet addresses given.
    Direct,
    /// Into the stack, as if it had arrived on a device.
    Inject,
}

struct Way {
    exit: Exit,
    hop: Hop,
    /// Why the packet cannot go, with the MTU if that is the reason.
    obstacle: Counter,
    mtu: u32,
}

/// Whether a packet only needs its tuple rewritten, to go on along its way.
#[inline(always)]
pub fn is_simple<A: Ip>(packet: &Packet<Skb, A>, leg: &Leg<A>) -> bool {
    packet.can_write_in_place() && stays_in_stack(packet, leg) && !is_bridged_reply(leg)
}

#[inline(always)]
pub fn in_place<A: Ip>(packet: &Packet<Skb, A>, to: &Tuple<A>) -> i32 {
    if !packet.write_in_place(InPlace(packet.context), to, 0) {
        report::count(Counter::RewriteFailed);
        return DROP;
    }
    count(packet);
    go_on(packet)
}

#[inline(always)]
fn stays_in_stack<A: Ip>(packet: &Packet<Skb, A>, leg: &Leg<A>) -> bool {
    leg.path == Path::Stack
        && (leg.role != Role::ToClient || leg.next_hop.device == packet.context.device())
}

#[inline(always)]
fn is_bridged_reply<A>(leg: &Leg<A>) -> bool {
    leg.same_bridge && leg.role == Role::FromBackend
}

#[inline(always)]
fn count<A: Ip>(packet: &Packet<Skb, A>) {
    report::count(if packet.tuple.side == Side::Ingress {
        Counter::TcIngress
    } else {
        Counter::TcEgress
    });
}

#[inline(always)]
fn go_on<A: Ip>(packet: &Packet<Skb, A>) -> i32 {
    if packet.tuple.side == Side::Egress {
        packet.context.set_mark(Mark::SENT);
    }
    NEXT
}

#[inline(always)]
pub fn translate<A: Ip>(packet: &Packet<Skb, A>, leg: &Leg<A>) -> i32 {
    let mut way = Way {
        exit: Exit::Onward,
        hop: leg.next_hop,
        obstacle: Counter::RewriteFailed,
        mtu: 0,
    };
    if (stays_in_stack(packet, leg) || find_way(packet, leg, &mut way)) && rewrite(packet, leg) {
        return leave(packet, way.exit, &way.hop);
    }
    report::dropped(&packet.tuple, leg.service, way.obstacle);
    match way.obstacle {
        Counter::TooBig => answer::error(packet, A::TOO_BIG, way.mtu),
        Counter::PortClosed => answer::refuse(packet),
        Counter::HopLimit => answer::error(packet, A::TIME_EXCEEDED, 0),
        _ => DROP,
    }
}

#[inline(always)]
fn rewrite<A: Ip>(packet: &Packet<Skb, A>, leg: &Leg<A>) -> bool {
    if is_bridged_reply(leg) {
        // Bridged straight to the client, the reply would miss netfilter, which saw the request.
        let gateway = leg.next_hop.macs.source;
        return !packet.has_ethernet()
            || packet
                .context
                .set_macs(&Macs {
                    destination: gateway,
                    source: packet.way_back().macs.destination,
                })
                .is_some();
    }
    count(packet);
    packet
        .rewrite(&leg.to, (leg.path == Path::Express).into())
        .is_some()
}

/// Does the stack's work for a packet that skips it. Nothing is changed yet, so that an error can
/// still quote the packet as it came.
#[inline(never)]
fn find_way<A: Ip>(packet: &Packet<Skb, A>, leg: &Leg<A>, way: &mut Way) -> bool {
    let (context, device) = (packet.context, packet.context.device());
    if leg.path == Path::Express && packet.ip.hop_limit <= 1 {
        way.obstacle = Counter::HopLimit;
        return false;
    }
    let mut route = Route::of(
        &leg.to,
        if leg.path == Path::Express {
            device
        } else {
            LOOPBACK
        },
        packet.wire_len(),
    );
    if leg.role == Role::FromClient {
        (way.exit, way.hop.device) = match route.look_up(context) {
            Reach::Ready | Reach::NoNeighbour => (Exit::Routed, route.device),
            Reach::Nowhere if A::addresses().holds(&{ leg.to.destination }) => {
                if finds_no_socket(packet, leg) {
                    way.obstacle = Counter::PortClosed;
                    return false;
                }
                (Exit::Inject, LOOPBACK)
            }
            Reach::Nowhere => {
                way.obstacle = Counter::NoRoute;
                return false;
            }
            Reach::TooBig => {
                (way.obstacle, way.mtu) = (Counter::TooBig, route.mtu.into());
                return false;
            }
        };
        return true;
    }
    if leg.path == Path::Rerouted {
        way.exit = Exit::Inject;
        return true;
    }
    // A reply leaves by the device that its request came in on, if that still leads to the client.
    let Some(mtu) = device_mtu(context, leg.next_hop.device) else {
        way.obstacle = Counter::NoRoute;
        return leg.path == Path::Stack;
    };
    if packet.wire_len() > mtu {
        (way.obstacle, way.mtu) = (Counter::TooBig, mtu);
        return leg.path == Path::Stack;
    }
    if leg.next_hop.has_macs() {
        // Whoever brought the request need not take the reply, as a balancer with direct return.
        let is_routed_there = leg.path == Path::Express
            && route.look_up(context).has_device()
            && route.device == leg.next_hop.device;
        way.exit = if is_routed_there {
            Exit::Routed
        } else {
            Exit::Direct
        };
    } else {
        route.device = leg.next_hop.device;
        if route.look_up_through_device(context).has_device() {
            way.exit = Exit::Routed;
        }
    }
    true
}

/// The stack would owe such a packet a reset, but sends none for one that we have routed to it.
#[inline(always)]
fn finds_no_socket<A: Ip>(packet: &Packet<Skb, A>, leg: &Leg<A>) -> bool {
    leg.to.protocol == Protocol::Tcp
        && packet.kind == Kind::Transport
        && packet.signal != Signal::Reset
        && kernel::find_socket(packet.context.raw(), &leg.to, OWN_NAMESPACE) == Socket::None
}

#[inline(never)]
pub fn leave<A: Ip>(packet: &Packet<Skb, A>, exit: Exit, hop: &Hop) -> i32 {
    let skb = packet.context;
    match exit {
        Exit::Inject if !packet.is_routed() && hop.device == skb.device() => return NEXT,
        Exit::Onward => return go_on(packet),
        Exit::Inject => skb.set_mark(Mark::INJECTED),
        Exit::Routed | Exit::Direct => skb.set_mark(Mark::SENT),
    }
    if !packet.has_ethernet() && skb.add_ethernet().is_none() {
        return DROP;
    }
    match exit {
        Exit::Routed => redirect_by_route(hop.device),
        // It still carries conntrack's entry for its old tuple, which only this turn takes off.
        _ if hop.device == LOOPBACK && packet.is_routed() => {
            skb.set_mark(Mark::LOOPING);
            redirect(LOOPBACK, BPF_F_INGRESS)
        }
        _ if hop.device == LOOPBACK => deliver_locally(skb),
        _ if skb.set_macs(&hop.macs).is_none() => DROP,
        Exit::Inject => redirect(hop.device, BPF_F_INGRESS),
        _ => redirect(hop.device, 0),
    }
}

/// The stack takes a packet from one of the node's own addresses only if it comes with a route.
#[inline(always)]
pub fn deliver_locally(skb: Skb) -> i32 {
    skb.set_mark(Mark::INJECTED);
    skb.set_for_host();
    redirect_by_route(LOOPBACK)
}

#[inline(always)]
pub fn redirect_by_route(device: u32) -> i32 {
    // SAFETY: with no next hop given, the helper reads no memory.
    unsafe { helpers::bpf_redirect_neigh(device, ptr::null_mut(), 0, 0) as i32 }
}

#[inline(always)]
fn redirect(device: u32, flags: u32) -> i32 {
    // SAFETY: the helper only records where the packet is to go.
    unsafe { helpers::bpf_redirect(device, flags.into()) as i32 }
}
