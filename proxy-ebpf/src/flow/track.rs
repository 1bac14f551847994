//! Following a flow's state. Most packets are only noted in their [`Direction`], and one every few seconds is
//! looked at in full.

use proxy_common::flow_table::{Departure, Direction, Flow};
use proxy_common::{Protocol, State};

use super::tcp::{self, Transition};
use super::{cell, count, departure, index};
use crate::global::global_fn;
use crate::maps::Lookup;
use crate::packet::{Headers, Ip, Kind, Packet, Signal, Skb};
use crate::service::find_frontend;
use crate::{constants, kernel};

/// Notes a packet if that is enough. If not, it changes nothing, and needs [`update`].
#[inline(always)]
pub fn note<A: Ip>(packet: &Headers<A>, flow: &mut Flow<A>, is_request: bool) -> bool {
    if packet.kind != Kind::Transport {
        return true;
    }
    let (now, (own, _)) = (kernel::jiffies(), flow.directions(is_request));
    let has_reported =
        own.reported != 0 && now.wrapping_sub(own.reported) < constants::pace().report;
    if packet.signal != Signal::None || !has_reported {
        return false;
    }
    if packet.tuple.protocol == Protocol::Tcp {
        tcp::advance(packet, packet.data_end(), own);
    } else if packet.tuple.protocol == Protocol::Udp && is_request && own.checked != now as u16 {
        if has_lost_backend(flow) {
            return false;
        }
        flow.requests.checked = now as u16;
    }
    true
}

/// UDP has no end of its own, so requests check that their backend still serves, once a jiffy.
#[inline(always)]
fn has_lost_backend<A: Ip>(flow: &Flow<A>) -> bool {
    flow.service != 0 && !A::members().holds(&flow.backend())
}

/// Whether a request belongs to a new flow on this one's tuple.
#[inline(never)]
pub fn is_superseded<A: Ip>(packet: &Headers<A>, flow: &Flow<A>) -> bool {
    if packet.tuple.protocol == Protocol::Udp {
        let owner = || find_frontend(&packet.tuple).map(|frontend| frontend.service);
        let has_frontend = flow.service != 0 && !flow.state.has(State::FROM_TUNNEL);
        return has_lost_backend(flow) || (has_frontend && owner() != Some(flow.service));
    }
    packet.signal == Signal::Open && tcp::supersedes(packet, flow)
}

/// Returns whether the packet counts.
#[inline(never)]
pub fn update<A: Ip>(packet: &Packet<Skb, A>, flow: &mut Flow<A>) -> bool {
    let is_request = packet.is_request();
    let transition = follow(packet, flow);
    // Conntrack must see what follows a FIN or a reset, even a stray one, and a SYN on a tuple that is in use.
    let is_news = match packet.signal {
        Signal::None | Signal::Accept => false,
        Signal::Open => flow.state.has(State::REPLIED),
        Signal::Fin | Signal::Reset => true,
    };
    let Some(Transition { mut set, clear }) = transition else {
        if is_news {
            cell::raise(flow);
        }
        return false;
    };
    let is_open = packet.signal == Signal::Open;
    if !is_open || !flow.state.has(State::CONFIRMED) {
        flow.last_seen = kernel::now();
        // Routers fail over, and devices are made anew.
        if is_request {
            flow.client = packet.way_back();
        }
    }
    if !is_request {
        set |= State::REPLIED;
    } else if !is_open && flow.state.has(State::REPLIED) {
        set |= State::CONFIRMED;
    } else if !is_open && packet.tuple.protocol == Protocol::Tcp && flow.state.has(State::DIRECT) {
        set |= State::ACKNOWLEDGED;
    }
    // The firewall tells UDP that has been answered from UDP that has not.
    let is_changed = change_state(flow, set, clear);
    if is_news || (is_changed && packet.tuple.protocol == Protocol::Udp) {
        cell::raise(flow);
    }
    if set & State::RESET_BY_CLIENT != 0 && flow.departure >= Departure::Seen {
        flow.departure = Departure::ResetAwaited;
        departure::expect(packet.context, flow, false);
    } else if is_request && flow.has_never_left() {
        departure::expect(packet.context, flow, true);
    }
    flow.directions(is_request).0.reported = reported(flow, is_request);
    true
}

/// A global function, or the verifier would go through its caller once for each of TCP's transitions.
#[inline(always)]
fn follow<A: Ip>(packet: &Headers<A>, flow: &mut Flow<A>) -> Option<Transition> {
    let mut found = Transition::default();
    let transition = &mut found;
    let counts = global_fn!(follow, A, fn(packet: &Headers<A>, flow: &mut Flow<A>, transition: &mut Transition) -> bool {
        let found = match packet.tuple.protocol {
            Protocol::Tcp => tcp::follow(packet, flow),
            Protocol::Udp => Some(Transition::default()),
            Protocol::Sctp => follow_sctp(packet, flow.directions(packet.is_request()).0),
        };
        found.map(|found| *transition = found).is_some()
    });
    counts.then_some(found)
}

/// For a direction whose packet has just been looked at.
#[inline(always)]
fn reported<A: Ip>(flow: &Flow<A>, is_request: bool) -> u32 {
    // The connection may be silent after the handshake's last packet, or the one that belies an end.
    let is_handshake = is_request && !flow.state.has(State::CONFIRMED);
    let is_watched =
        flow.inside.protocol != Protocol::Udp && (is_handshake || flow.state.phase().is_over());
    let pace = constants::pace();
    match is_watched || flow.state.has(State::TIMED) || flow.has_never_left() {
        true => 0,
        // A resolver's flow is asked after often, to find that its backend has fallen silent.
        false if flow.is_dns() => kernel::jiffies().wrapping_sub(pace.report - pace.moment),
        false => kernel::jiffies(),
    }
}

/// An ABORT counts if it bears the association's tag.
#[inline(always)]
fn follow_sctp<A>(packet: &Headers<A>, own: &mut Direction) -> Option<Transition> {
    let set = match packet.signal {
        Signal::Reset if own.has_sequence && packet.sequence != own.sequence => return None,
        Signal::Reset => State::RESET,
        // An INIT's tag is the one that the other side will use.
        Signal::Open => 0,
        _ => {
            (own.sequence, own.has_sequence) = (packet.sequence, true);
            0
        }
    };
    Some(Transition { set, clear: 0 })
}

#[inline(always)]
pub fn change_state<A: Ip>(flow: &mut Flow<A>, set: u32, clear: u32) -> bool {
    let (bits, transition) = (flow.state.bits, &Transition { set, clear });
    (bits & !clear | set) != bits
        && global_fn!(change_state, A, fn(flow: &mut Flow<A>, transition: &Transition) -> bool {
            apply(flow, *transition);
            true
        })
}

#[inline(always)]
fn apply<A: Ip>(flow: &mut Flow<A>, Transition { set, clear }: Transition) {
    let before = flow.state;
    if before.has(clear) {
        kernel::clear_bits(&mut flow.state.bits, clear);
    }
    kernel::set_bits(&mut flow.state.bits, set);
    if flow.state.has(State::ENDING) {
        count::take_off(flow);
    } else if before.has(State::ENDING) {
        count::add(flow);
    }
    index::update(flow);
}
