//! Following a flow's state. Most packets touch only their leg, and report to the flow every few
//! seconds.

use proxy_common::{BackendKey, Flow, Leg, Path, Protocol, Role, State, Tuple};

use super::{expiry, filter, inherit, table};
use crate::kernel;
use crate::maps::{Lookup, SERVICES};
use crate::open::find_frontend;
use crate::packet::{Context, Ip, Kind, Packet, Signal};
use crate::stages::Stages;

/// How far from the highest sequence number a reset or a FIN is believed. A blind guess rarely is.
const SEQUENCE_WINDOW: u32 = 1 << 22;
/// How far one packet may move that number on: more than a burst of losses leaves out.
const SEQUENCE_STEP: u32 = 1 << 24;

/// The leg that translates this packet. A flow that the packet shows to be over is ended.
#[inline(always)]
pub fn find<C: Context, A: Stages<C>>(packet: &Packet<C, A>) -> Option<&'static mut Leg<A>> {
    let leg = inherit::find_leg(&packet.tuple)?;
    // A request or a reply may pass two legs, of which one is enough.
    let is_tracked =
        leg.role != Role::ToBackend && (leg.role != Role::FromBackend || leg.path != Path::Stack);
    if !is_tracked || packet.kind != Kind::Transport {
        return Some(leg);
    }
    if packet.signal == Signal::None {
        if !leg.has_sequence || packet.sequence.wrapping_sub(leg.sequence) <= SEQUENCE_STEP {
            (leg.sequence, leg.has_sequence) = (packet.sequence, true);
        }
        let now = kernel::jiffies();
        let has_reported =
            leg.reported != 0 && now.wrapping_sub(leg.reported) < kernel::PACE.load().report;
        if has_reported && (leg.checked == now as u16 || !has_lost_backend(leg)) {
            leg.checked = now as u16;
            return Some(leg);
        }
    }
    A::follow(packet, leg).then_some(leg)
}

/// UDP has no end of its own, so requests check that their backend still serves, once a jiffy.
#[inline(always)]
fn has_lost_backend<A: Ip>(leg: &Leg<A>) -> bool {
    leg.to.protocol == Protocol::Udp
        && leg.role == Role::FromClient
        && leg.service != 0
        && !A::members().holds(&BackendKey::new(
            leg.service,
            leg.to.destination,
            leg.to.destination_port,
        ))
}

/// Tells a leg's flow of a packet. Fails if the flow is over.
#[inline(always)]
pub fn follow<C: Context, A: Ip>(packet: &Packet<C, A>, leg: &mut Leg<A>) -> bool {
    let Some(flow) = A::flows().find(&{ leg.flow }) else {
        filter::remove(&{ packet.tuple });
        return false;
    };
    if leg.role == Role::FromClient && (has_lost_backend(leg) || is_superseded(packet, flow)) {
        table::end(&{ packet.tuple }, flow);
        return false;
    }
    (flow.last_seen, leg.reported) = (kernel::now(), kernel::jiffies());
    report(packet, leg, flow)
}

/// Whether a request belongs to a new flow on this one's tuple.
#[inline(always)]
fn is_superseded<C: Context, A: Ip>(packet: &Packet<C, A>, flow: &Flow<A>) -> bool {
    if packet.tuple.protocol == Protocol::Udp {
        let owner = || find_frontend(&packet.tuple).map(|frontend| frontend.service);
        return flow.service != 0 && owner() != Some(flow.service);
    }
    // A live connection keeps its backend, which will answer a stray SYN as TCP prescribes.
    let phase = flow.state.phase();
    packet.signal == Signal::Open
        && !phase.is_live()
        && (phase.is_over() || packet.sequence != flow.initial_sequence)
}

#[inline(never)]
fn report<C: Context, A: Ip>(packet: &Packet<C, A>, leg: &mut Leg<A>, flow: &mut Flow<A>) -> bool {
    let request = leg.role == Role::FromClient;
    let mut seen = if request { 0 } else { State::REPLIED };
    // Routers fail over, and devices are made anew.
    if request {
        flow.client = packet.way_back();
    } else {
        (leg.fits, leg.next_hop) = (0, flow.client);
    }
    let distance = packet
        .sequence
        .wrapping_sub(leg.sequence)
        .wrapping_add(SEQUENCE_WINDOW);
    let plausible = !leg.has_sequence || distance <= 2 * SEQUENCE_WINDOW;
    match packet.signal {
        Signal::Fin if plausible => {
            seen |= if request {
                State::CLIENT_FIN
            } else {
                State::BACKEND_FIN
            }
        }
        Signal::Reset if plausible => seen |= State::RESET,
        Signal::Fin | Signal::Reset => {}
        // A stray SYN must not move the window of a live connection.
        Signal::Open if flow.state.has(State::CONFIRMED) => {}
        Signal::Open | Signal::Accept => {
            // An INIT's tag is the one that the other side will use.
            (leg.sequence, leg.has_sequence) =
                (packet.sequence, packet.tuple.protocol == Protocol::Tcp);
            if !request && flow.state.has(State::CONFIRMED) {
                reopen(&leg.flow, flow);
            }
        }
        Signal::None => {}
    }
    if request && packet.signal != Signal::Open && flow.state.has(State::REPLIED) {
        seen |= State::CONFIRMED;
    }
    if seen & !flow.state.bits != 0 {
        kernel::set_bits(&mut flow.state.bits, seen);
        if seen & State::ENDING != 0 {
            table::uncount_connection(flow);
        }
        expiry::reconsider(flow);
    }
    // The handshake's last packet must not be missed: the connection may be silent after it.
    if request && packet.tuple.protocol != Protocol::Udp && !flow.state.has(State::CONFIRMED) {
        leg.reported = 0;
    }
    true
}

/// The backend has accepted a new connection on the tuple of one whose end we missed.
#[inline(always)]
fn reopen<A: Ip>(key: &Tuple<A>, flow: &mut Flow<A>) {
    if let Some(requests) = A::legs().find(&{ *key }) {
        requests.has_sequence = false;
    }
    kernel::clear_bits(&mut flow.state.bits, State::ENDING);
    if SERVICES
        .find(&flow.service)
        .is_some_and(|service| service.counts_connections())
    {
        table::count_connection(flow);
    }
}
