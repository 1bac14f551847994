//! A packet that belongs to no flow: is it for a Service, and which way shall its flow go?

mod backend;
pub mod clash;
mod commit;
pub mod datagrams;
mod draft;
mod forwarding;
mod path;
mod ports;

use proxy_common::metadata::tag;
use proxy_common::tunnel::Forwarding;
use proxy_common::{Counter, Path, Side, State};

use crate::choice::Verdict;
use crate::failover::earlier::{self, Tried};
use crate::packet::{Ip, Packet, Skb};
use crate::service::{frontend_at, may_be_frontend};
use crate::spill::copy;
use crate::{constants, maps, report, takeover};

/// False if [`open`] would certainly do nothing for this packet.
#[inline(always)]
pub fn may_matter<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    match packet.tuple.side {
        Side::Egress => clash::may_be_answered_on_a_frontend(packet),
        Side::Ingress if packet.may_open() => {
            may_be_frontend(&packet.tuple.destination, packet.tuple.destination_port)
                || clash::may_clash(packet)
        }
        Side::Ingress => forwarding::may_have_moved(packet),
    }
}

/// After [`Verdict::Serve`] the packet has a flow.
#[inline(always)]
pub fn open<A: Ip>(packet: &Packet<Skb, A>) -> Verdict {
    let tuple = &packet.tuple;
    let is_from_tunnel = constants::has_tunnel() && packet.context.attachment().is_from_tunnel;
    if !is_from_tunnel && !may_matter(packet) {
        return Verdict::NotOurs;
    }
    if tuple.side == Side::Egress {
        clash::expect_reply(packet);
        return Verdict::NotOurs;
    }
    let frontend;
    if is_from_tunnel {
        frontend = maps::arrival::<A>().map(|arrival| &arrival.frontend);
        if !packet.may_open() || frontend.is_none_or(|frontend| frontend.service == 0) {
            return Verdict::Drop;
        }
    } else {
        frontend = frontend_at(&tuple.destination, tuple.destination_port, tuple.protocol);
        if !packet.may_open() && !frontend.is_some_and(forwarding::survives_a_move) {
            return Verdict::NotOurs;
        }
    }
    if frontend.is_none() && !clash::clashes(packet) {
        return Verdict::NotOurs;
    }

    // SAFETY: each step below writes the fields that the later ones read.
    let room = unsafe { draft::room::<A>() };
    let Some((headers, draft)) = room else {
        return Verdict::NotOurs;
    };
    // Its tuple becomes a map's key: see `global`.
    copy(headers, packet.headers);
    let packet = &Packet {
        context: packet.context,
        headers,
    };
    draft.tried = Tried::default();
    earlier::make_way(&packet.tuple, &mut draft.tried);
    if !draft.begin(packet) {
        return Verdict::NotOurs;
    }

    let mut verdict = match frontend {
        Some(_) if !draft.is_bridged && takeover::goes_first(packet.context) => {
            packet.context.set_tag(tag::OFFERED);
            Verdict::NotOurs
        }
        Some(frontend) if !draft.is_bridged => {
            draft.frontend = *frontend;
            backend::choose::<A>(packet.context)
        }
        Some(_) => Verdict::NotOurs,
        None => Verdict::Serve,
    };
    if verdict == Verdict::Serve && frontend.is_some() {
        // A borrowed address must not choose for its owner.
        if draft.choice.pick.service.affinity_seconds != 0 && backend::is_borrowed(packet) {
            draft.choice.pick.service.affinity_seconds = 0;
        }
        if !backend::settle::<A>() {
            verdict = Verdict::Refuse;
        } else if constants::has_tunnel()
            && draft.forwarding != Forwarding::Nat
            && forwarding::choose::<A>(packet.context)
        {
            verdict = Verdict::Drop;
        }
    }
    // Only the tunnel takes a connection that has begun elsewhere to its backend.
    if !packet.may_open() && !draft.flow.state.has(State::TUNNELLED) {
        return Verdict::NotOurs;
    }
    if verdict == Verdict::Serve {
        if frontend.is_some() {
            draft.defer_to_conntrack();
        }
        draft.choose_path(packet);
        if !(draft.make_room(&packet.tuple) && commit::commit::<A>(packet.context)) {
            verdict = draft.leave_to_netfilter(packet.context);
        }
    }
    match verdict {
        Verdict::NotOurs => {}
        Verdict::Serve => draft.report(tuple),
        Verdict::Refuse | Verdict::Drop => {
            report::dropped(tuple, draft.flow.service, draft.choice.failure)
        }
    }
    // Netfilter turns it away too, unless a rule of the node has another use for it. It knows nothing of limits.
    let is_turned_away = verdict != Verdict::Serve && draft.choice.failure != Counter::BackendsFull;
    if is_turned_away && draft.flow.path == Path::Netfilter {
        return Verdict::NotOurs;
    }
    verdict
}
