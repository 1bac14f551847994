//! A packet that belongs to no flow: is it for a Service, and which way shall its flow go?

mod backend;
mod commit;
mod draft;
mod forwarding;
mod path;
mod ports;

use proxy_common::tunnel::Forwarding;
use proxy_common::{Counter, Protocol, Side, State};

pub use self::draft::Opening;
use super::{clash, failover};
use crate::maps::{self, Lookup};
use crate::packet::{Headers, Ip, Kind, Packet, Signal, Skb, TcIndex};
use crate::service::{frontend_at, is_frontend_port, placed, successor};
use crate::spill::copy;
use crate::{report, tunnel};

/// False if [`open`] would certainly do nothing for this whole packet. It makes no call.
#[inline(always)]
pub fn may_matter<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    may_open(packet)
        && (is_frontend_port(packet.tuple.destination_port)
            || clash::may_clash(packet)
            || placed::may_be_from_one(packet))
}

/// Only the first packet may: a reply to the node's own connection can arrive on a NodePort's number.
#[inline(always)]
pub fn may_open<A>(headers: &Headers<A>) -> bool {
    headers.kind == Kind::Transport
        && (headers.signal == Signal::Open || headers.tuple.protocol == Protocol::Udp)
}

/// On egress that is only the node itself. What it forwards has passed the firewall under this address,
/// and a macvlan or ipvlan child sends through its device as another machine.
#[inline(never)]
fn is_from_a_client<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    let skb = packet.context;
    packet.tuple.side == Side::Ingress
        || ((!skb.has_arrived() || skb.tc_index() == TcIndex::RESENT)
            && !skb.is_translated()
            && A::addresses().holds(&{ packet.tuple.source }))
}

#[inline(always)]
pub fn open<A: Ip>(packet: &Packet<Skb, A>) -> Opening {
    let tuple = &packet.tuple;
    let (mut frontend, mut is_moved) = (None, false);
    if tunnel::is_on() && packet.context.attachment().is_from_tunnel {
        frontend = maps::arrival::<A>().map(|arrival| &arrival.frontend);
        if frontend.is_none_or(|frontend| frontend.service == 0) {
            return Opening::Drop;
        }
    } else if !may_open(packet) {
        frontend = frontend_at(&tuple.destination, tuple.destination_port, tuple.protocol);
        if !(tunnel::is_on() && frontend.is_some_and(forwarding::survives_a_move)) {
            return Opening::NotOurs;
        }
    } else if is_from_a_client(packet) {
        frontend = frontend_at(&tuple.destination, tuple.destination_port, tuple.protocol);
        if frontend.is_none() && placed::may_be_from_one(packet) && placed::has_lost_backend(packet)
        {
            (frontend, is_moved) = (placed::frontend_asked_for(packet), true);
            if frontend.is_none() {
                report::count(Counter::NoEndpoints);
                return Opening::Refuse;
            }
        }
    }
    if frontend.is_none() && !clash::clashes(packet) {
        return Opening::NoFrontend;
    }
    // SAFETY: each step below writes the fields that the later ones read.
    let room = unsafe { draft::room::<A>() };
    let Some((headers, draft)) = room else {
        return Opening::NotOurs;
    };
    // Its tuple becomes a map's key: see `global`.
    copy(headers, packet.headers);
    let packet = &Packet {
        context: packet.context,
        headers,
    };
    if !draft.begin(packet) {
        return Opening::NotOurs;
    }
    draft.new.flow.state.bits = if is_moved { State::MOVED } else { 0 };
    failover::resume(&packet.tuple, &mut draft.new.flow.attempts);
    let mut opening = match frontend {
        Some(_) if !draft.is_bridged && successor::goes_first(packet.context) => {
            successor::offer(packet.context);
            Opening::NoFrontend
        }
        Some(frontend) if !draft.is_bridged => {
            draft.frontend = *frontend;
            backend::choose::<A>(packet.context)
        }
        Some(_) => Opening::NotOurs,
        None => Opening::Opened,
    };
    if opening == Opening::Opened && frontend.is_some() {
        backend::settle::<A>();
        draft.keep_syn(packet);
        if tunnel::is_on() && draft.forwarding != Forwarding::Nat {
            forwarding::choose::<A>(packet.context);
        }
    }
    // Only the tunnel takes a connection that has begun elsewhere to its backend.
    if !may_open(packet) && !draft.new.flow.state.has(State::TUNNELLED) {
        return Opening::NotOurs;
    }
    if opening == Opening::Opened {
        draft.choose_path(packet);
        if !(draft.make_room(&packet.tuple) && commit::commit::<A>(packet.context)) {
            opening = Opening::Drop;
        }
    }
    match opening {
        Opening::NoFrontend | Opening::NotOurs => {}
        Opening::Opened => draft.report(tuple),
        Opening::Refuse | Opening::Drop => {
            report::dropped(tuple, draft.new.flow.service, draft.failure)
        }
    }
    opening
}
