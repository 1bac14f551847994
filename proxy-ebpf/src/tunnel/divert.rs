//! Which of a tunnelled flow's packets go to the tunnel's device, from the device where we meet them.

use proxy_common::flow_table::Flow;
use proxy_common::metadata::tc_index;
use proxy_common::{Counter, State};

use crate::maps::Lookup;
use crate::nat::redirect::redirect;
use crate::nat::{DROP, NEXT, fragment, translate};
use crate::packet::{Fragment, Ip, Kind, Packet, Signal, Skb};
use crate::{constants, report};

/// [`NEXT`] for a packet that is to be translated as any other.
#[inline(always)]
pub fn divert<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> i32 {
    let (skb, is_request) = (packet.context, packet.is_request());
    if (is_request && is_for_firewall(packet, flow)) || (!is_request && goes_straight(packet, flow))
    {
        return NEXT;
    }
    if packet.ip.fragment == Fragment::First {
        fragment::release_held(packet, &translate::target(packet, flow));
    }
    if !is_request || !skb.is_sample() {
        skb.set_tc_index(tc_index::NONE);
    }
    report::count(if is_request {
        Counter::TcIngress
    } else {
        Counter::TcEgress
    });
    report::count_packet(flow.service, packet.ip.len());
    if !packet.has_ethernet() && skb.add_ethernet().is_none() {
        return DROP;
    }
    redirect(constants::tunnel_device())
}

/// One that is too big is answered at once, or its sender would first learn the MTU of the backend's route.
#[inline(always)]
fn is_for_firewall<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    (!flow.state.has(State::ADMITTED) || packet.signal == Signal::Open)
        && A::nodes()
            .find(&{ flow.peer })
            .is_some_and(|peer| super::fits(packet, peer))
}

/// Under `direct`, all replies but those that the entry node must hear of.
#[inline(always)]
fn goes_straight<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    let is_news = packet.kind == Kind::IcmpError
        || packet.signal != Signal::None
        || (!flow.state.has(State::TOLD) && packet.ip.fragment == Fragment::Whole);
    flow.state.has(State::DIRECT) && !is_news
}
