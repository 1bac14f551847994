//! Traffic that is for no Service, but whose tuple clashes with a flow's.

use proxy_common::flow_table::Flow;
use proxy_common::{Path, Protocol, Side, State, Tuple, seconds_to_ticks};

use super::datagrams;
use crate::flow::{filter, legs, table};
use crate::maps::{self, Lookup, SETTINGS};
use crate::packet::{Headers, Ip, Kind, Packet, Signal, Skb};
use crate::{kernel, service};

/// Whether a new connection uses the very tuple that one of our flows was translated to. Its replies would
/// then be translated too, so it gets a flow of its own, with another port. A flow that is over is ended instead.
#[inline(never)]
pub fn clashes<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    legs::flow_of_translated(&packet.tuple).is_some_and(|flow| {
        flow.path == Path::Stack
            && flow.client.device == packet.context.attachment().device
            && !(flow.state.phase().is_over() && table::end(flow))
    })
}

/// False if [`clashes`] would certainly be. It makes no call.
#[inline(always)]
pub fn may_clash<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    filter::may_have_entry(&packet.tuple.reply(Side::Egress))
}

/// Whether a backend answers a new flow's SYN as part of a connection that it has on that tuple already. Nothing
/// tells us of one between two other machines. The flow must then end, before the client's reset gets through and ends
/// that connection. The SYN that follows the reset gets another port.
#[inline(always)]
pub fn has_met_a_connection<A: Ip>(reply: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    const NO_SIGN: u32 = State::REPLIED | State::FAST_OPEN | State::TUNNELLED | State::FROM_TUNNEL;
    reply.tuple.protocol == Protocol::Tcp
        && reply.signal == Signal::None
        && flow.path == Path::Stack
        && flow.service != 0
        && !flow.state.has(NO_SIGN)
        && reply.acknowledged != flow.initial_sequence.wrapping_add(1) as u16
        && note_connection(&reply.tuple)
}

/// Its own frame keeps a tuple off the deepest stack.
#[inline(never)]
fn note_connection<A: Ip>(reply: &Tuple<A>) -> bool {
    maps::put(A::expected(), &{ *reply }, &kernel::now())
}

/// Whether [`has_met_a_connection`] or [`datagrams::note`] has found replies with this tuple to be another connection's.
#[inline(always)]
pub fn is_a_connections<A: Ip>(reply: &Tuple<A>) -> bool {
    match reply.protocol {
        Protocol::Udp => datagrams::has(reply),
        _ => A::expected().holds(reply),
    }
}

/// False if [`expect_reply`] would certainly do nothing. It makes no call.
#[inline(always)]
pub fn may_be_answered_on_a_frontend<A>(request: &Headers<A>) -> bool {
    request.kind == Kind::Transport
        && request.tuple.protocol == Protocol::Udp
        && service::is_frontend_port(request.tuple.source_port)
}

/// Remembers a UDP reply that we could take for a request. Masquerade may send from a NodePort's number.
#[inline(never)]
pub fn expect_reply<A: Ip>(request: &Headers<A>) {
    let reply = &request.tuple.reply(Side::Ingress);
    let at_risk = reply.protocol == Protocol::Udp
        && service::frontend_at(&reply.destination, reply.destination_port, Protocol::Udp)
            .is_some();
    if at_risk {
        let now = kernel::now();
        match A::expected().find(reply) {
            Some(asked) => *asked = now,
            None => drop(A::expected().insert(reply, now, 0)),
        }
    }
}

/// Whether UDP to a frontend's port answers something that went out from that port.
#[inline(always)]
pub fn is_expected_reply<A: Ip>(tuple: &Tuple<A>) -> bool {
    if tuple.protocol != Protocol::Udp {
        return false;
    }
    let (Some(asked), Some(settings)) = (A::expected().find(tuple), SETTINGS.find(&0)) else {
        return false;
    };
    let now = kernel::now();
    let fresh = now.saturating_sub(*asked) <= seconds_to_ticks(settings.timeouts.udp_stream);
    if fresh {
        *asked = now;
    }
    fresh
}
