//! The tunnel between an entry node and a backend's node.
//!
//! A VXLAN-GPE device carries it, so that routes, the firewall and IPsec see the outer packets.
//! [`divert`] takes packets to that device, where [`send`] says where they go and [`receive`] what
//! becomes of them.

mod direct;
pub mod divert;

pub mod receive;
pub mod send;
pub mod split;

use proxy_common::flow_table::Flow;
use proxy_common::metadata::tc_index;
use proxy_common::tunnel::Peer;
use proxy_common::{Family, Protocol, Side, State, Tuple};

use crate::fib::{FibLookup, Reach};
use crate::global::global_fn;
use crate::kernel::LOOPBACK;
use crate::maps::Lookup;
use crate::nat::{DROP, redirect, reject};
use crate::packet::{Bytes, Headers, Ip, Packet, Skb};
use crate::{constants, kernel, report};

/// Whether a flow's packets may be for the tunnel: requests on an entry node, and replies on a backend's.
#[inline(always)]
pub fn may_take<A>(flow: &Flow<A>, is_request: bool) -> bool {
    constants::has_tunnel()
        && flow.state.has(if is_request {
            State::TUNNELLED
        } else {
            State::FROM_TUNNEL
        })
}

/// Whether new flows may be tunnelled to this node.
#[inline(always)]
pub fn answers<A: Ip>(node: &A) -> bool {
    A::nodes().find(node).is_some_and(|peer| peer.answers())
}

/// Whether a flow that this node cannot take yet is to wait for it.
#[inline(always)]
pub fn is_awaited<A: Ip>(node: &A) -> bool {
    A::nodes()
        .find(node)
        .is_some_and(|peer| kernel::now() < peer.waits_until)
}

/// What may be fragmented always fits, since the outer packet then is.
#[inline(always)]
fn fits<A: Ip>(packet: &Packet<Skb, A>, peer: &Peer<A>) -> bool {
    const DONT_FRAGMENT: u8 = 0x40;
    let flags = || packet.context.read::<u8>(packet.ip.start + 6);
    packet.wire_len() <= peer.mtu.into()
        || (A::FAMILY == Family::V4 && flags().is_some_and(|flags| flags & DONT_FRAGMENT == 0))
}

#[inline(always)]
fn rewrite<A: Ip>(&Packet { context, headers }: &Packet<Skb, A>, to: &Tuple<A>) -> bool {
    global_fn!(tunnel_rewrite, A, fn(context: Skb, headers: &Headers<A>, to: &Tuple<A>) -> bool {
        Packet { context, headers }.rewrite(to, 0).is_some()
    })
}

/// Turns the packet into the ICMP error that says so.
#[inline(always)]
fn become_too_big<A: Ip>(&Packet { context, headers }: &Packet<Skb, A>, mut mtu: u32) -> bool {
    report::dropped(&headers.tuple, 0, proxy_common::Counter::TooBig);
    let mtu = &mut mtu;
    global_fn!(too_big, A, fn(context: Skb, headers: &Headers<A>, mtu: &mut u32) -> bool {
        reject::become_error(&Packet { context, headers }, A::TOO_BIG, *mtu).is_some()
    })
}

/// Where a packet of `len` bytes for `destination` would leave.
#[derive(Clone, Copy)]
struct Route {
    reach: Reach,
    mtu: u16,
    device: u32,
}

#[inline(always)]
fn route_to<A: Ip>(skb: Skb, destination: &A, len: u32) -> Route {
    #[inline(never)]
    fn ask<A: Ip>(skb: Skb, destination: &A, len: u32, route: &mut Route) {
        let tuple = Tuple::towards(*destination, 0, Protocol::Tcp).on(Side::Egress);
        let mut lookup = FibLookup::of(&tuple, LOOPBACK, len);
        route.reach = lookup.look_up(skb);
        (route.mtu, route.device) = (lookup.mtu, lookup.device);
    }
    let mut route = Route {
        reach: Reach::Nowhere,
        mtu: 0,
        device: 0,
    };
    ask(skb, destination, len, &mut route);
    route
}

/// Sends on a packet from the tunnel's egress, which no other program of ours is to touch.
#[inline(always)]
fn leave_for<A: Ip>(skb: Skb, destination: &A) -> i32 {
    let route = route_to(skb, destination, 1);
    skb.set_tc_index(tc_index::SENT);
    match skb.add_ethernet() {
        Some(()) if route.reach.has_device() => redirect::redirect_by_route::<A>(skb, route.device),
        Some(()) if A::addresses().holds(destination) => {
            // The stack takes a packet from one of the node's own addresses only if it comes with a route.
            skb.set_for_host();
            redirect::redirect_by_route::<A>(skb, LOOPBACK)
        }
        _ => DROP,
    }
}
