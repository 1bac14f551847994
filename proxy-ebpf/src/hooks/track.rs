//! A packet that its flow must hear of: it may end the flow, or be for another backend.

use proxy_common::failover::Cause;
use proxy_common::flow_table::Flow;
use proxy_common::{Protocol, State};

use crate::failover::attempts::Blame;
use crate::failover::{attempts, earlier, syn, timing};
use crate::flow::track::{is_superseded, update};
use crate::flow::{departure, sender, table};
use crate::open::clash;
use crate::packet::{Ip, Packet, Signal, Skb};
use crate::{constants, tunnel};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Tracking {
    Followed,
    /// The packet needs a new flow.
    #[default]
    Over,
    /// It is to be answered with a reset.
    Refused,
    Dropped,
    /// Another attempt has become its connection's flow.
    Moved,
}

#[inline(always)]
pub fn track<A: Ip>(packet: &Packet<Skb, A>, flow: &mut Flow<A>) -> Tracking {
    let is_request = packet.is_request();
    if flow.place != 0 {
        return answer_to_earlier(packet, flow);
    }
    if is_request && sender::is_forged(packet, flow) {
        return Tracking::Followed;
    }
    let before = flow.state;
    if is_request && (is_superseded(packet, flow) || has_lost_tunnel(packet, flow)) {
        table::end(flow);
        return Tracking::Over;
    }
    if before.has(State::DRAINED) {
        return if packet.signal == Signal::Reset {
            Tracking::Followed
        } else {
            Tracking::Refused
        };
    }
    if is_request {
        let turn = turn_away(packet, flow);
        if turn != Tracking::Followed {
            return turn;
        }
    }
    if !is_request && clash::has_met_a_connection(packet, flow) {
        table::end(flow);
        return Tracking::Followed;
    }
    let had_never_left = flow.has_never_left();
    if !update(packet, flow) {
        return Tracking::Followed;
    }
    // A backend on the node has answered. A reset may be the firewall's.
    let is_first_answer = had_never_left && !is_request && packet.signal != Signal::Reset;
    if is_first_answer && !departure::take_effect(flow, true) && packet.signal == Signal::Accept {
        departure::turn_away(flow);
        return Tracking::Refused;
    }
    let is_udp = packet.tuple.protocol == Protocol::Udp;
    let is_awaited = !before.has(State::REPLIED) || (is_udp && before.has(State::ASKED));
    if !is_request && is_awaited && (is_udp || packet.signal == Signal::Accept) {
        // An earlier attempt has just won on another CPU.
        if flow.state.has(State::ENDED) {
            return Tracking::Dropped;
        }
        flow.backend_sequence = packet.sequence;
        attempts::note_answer(flow);
        if is_udp && before.has(State::ASKED) {
            timing::follow_reply(flow);
            flow.requests.reported = 0;
        }
    } else if !is_udp
        && flow.other_attempts != 0
        && !before.has(State::CONFIRMED)
        && flow.state.phase().is_live()
    {
        attempts::confirm(packet, flow);
    }
    if !is_udp && flow.state.has(State::TIMED) {
        timing::follow_tcp(packet, flow);
    }
    Tracking::Followed
}

/// Whether a request is for another backend, since its own has failed or is silent.
#[inline(always)]
fn turn_away<A: Ip>(request: &Packet<Skb, A>, flow: &mut Flow<A>) -> Tracking {
    let is_udp = request.tuple.protocol == Protocol::Udp;
    let is_unanswered_syn = request.signal == Signal::Open && !flow.state.has(State::REPLIED);
    if flow.state.has(State::RETRY) && (is_udp || is_unanswered_syn) {
        return Tracking::Over;
    }
    let is_watched = flow.attempt_limit > 1 || flow.state.has(State::TIMED);
    if is_udp && is_watched && !flow.state.has(State::DIRECT) && timing::follow_request(flow) {
        return Tracking::Over;
    }
    if constants::has_failover() && is_unanswered_syn && attempts::is_resent(request, flow) {
        let is_credible = syn::is_as_sound(request, flow);
        if attempts::fail(flow, Cause::Silence, Blame::Address, is_credible) {
            return Tracking::Over;
        }
        if !flow.state.has(State::HAS_SESSION) && earlier::return_to_silent(flow) {
            return Tracking::Moved;
        }
    }
    Tracking::Followed
}

/// The first answer wins, and the others are reset. A resolver may have use for each.
#[inline(always)]
fn answer_to_earlier<A: Ip>(reply: &Packet<Skb, A>, flow: &mut Flow<A>) -> Tracking {
    let next = flow.initial_sequence.wrapping_add(1) as u16;
    let is_answer = reply.tuple.protocol == Protocol::Udp
        || (reply.signal == Signal::Accept && reply.acknowledged == next);
    if !constants::has_failover() || !is_answer {
        return Tracking::Dropped;
    }
    if earlier::wins(flow) {
        return Tracking::Moved;
    }
    attempts::note_answer(flow);
    if flow.state.has(State::ASKED) {
        timing::follow_reply(flow);
    }
    match flow.is_dns() {
        true => Tracking::Followed,
        false => Tracking::Refused,
    }
}

#[inline(always)]
fn has_lost_tunnel<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    let may_move = packet.tuple.protocol == Protocol::Udp
        || (packet.signal == Signal::Open && !flow.state.has(State::REPLIED));
    constants::has_tunnel() && flow.state.has(State::TUNNELLED) && may_move && !peer_answers(flow)
}

/// The address is copied as [`crate::global`] says, and its own frame keeps that off the deepest stack.
#[inline(never)]
fn peer_answers<A: Ip>(flow: &Flow<A>) -> bool {
    tunnel::answers(&{ flow.peer })
}
