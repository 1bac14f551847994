//! Following a flow's state. Most packets touch only their entry, and report to the flow every few
//! seconds.

use proxy_common::{BackendKey, Flow, NatEntry, Path, Protocol, Role, State, Tuple};

use super::{expiry, filter, table};
use crate::kernel;
use crate::maps::{Lookup, SERVICES};
use crate::packet::{Context, Headers, Ip, Kind, Packet, Signal};
use crate::service::find_frontend;

/// How far from the highest sequence number a reset or a FIN is believed. A blind guess rarely is.
const SEQUENCE_WINDOW: u32 = 1 << 22;
/// How far one packet may move that number on: more than a burst of losses leaves out.
const SEQUENCE_STEP: u32 = 1 << 24;

/// Notes a packet in its entry, and returns whether that is enough. If not, it needs [`track`].
#[inline(always)]
pub fn track_in_entry<A: Ip>(packet: &Headers<A>, entry: &mut NatEntry<A>) -> bool {
    // Each direction may have two entries, of which one is enough.
    let is_tracked = entry.role != Role::ToBackend
        && (entry.role != Role::FromBackend || entry.path != Path::Stack);
    if !is_tracked || packet.kind != Kind::Transport {
        return true;
    }
    if packet.signal != Signal::None {
        return false;
    }
    if !entry.has_sequence || packet.sequence.wrapping_sub(entry.sequence) <= SEQUENCE_STEP {
        (entry.sequence, entry.has_sequence) = (packet.sequence, true);
    }
    let now = kernel::jiffies();
    let has_reported =
        entry.reported != 0 && now.wrapping_sub(entry.reported) < kernel::PACE.load().report;
    let is_enough = has_reported && (entry.checked == now as u16 || !has_lost_backend(entry));
    if is_enough {
        entry.checked = now as u16;
    }
    is_enough
}

/// UDP has no end of its own, so requests check that their backend still serves, once a jiffy.
#[inline(always)]
fn has_lost_backend<A: Ip>(entry: &NatEntry<A>) -> bool {
    entry.to.protocol == Protocol::Udp
        && entry.role == Role::FromClient
        && entry.service != 0
        && !A::members().holds(&BackendKey::new(
            entry.service,
            entry.to.destination,
            entry.to.destination_port,
        ))
}

/// Tells an entry's flow of a packet. Fails if the flow is over.
#[inline(always)]
pub fn track<C: Context, A: Ip>(packet: &Packet<C, A>, entry: &mut NatEntry<A>) -> bool {
    let Some(flow) = A::flows().find(&{ entry.flow }) else {
        filter::remove(&{ packet.tuple });
        return false;
    };
    if entry.role == Role::FromClient && (has_lost_backend(entry) || is_superseded(packet, flow)) {
        table::end(&{ packet.tuple }, flow);
        return false;
    }
    (flow.last_seen, entry.reported) = (kernel::now(), kernel::jiffies());
    report(packet, entry, flow)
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
fn report<C: Context, A: Ip>(
    packet: &Packet<C, A>,
    entry: &mut NatEntry<A>,
    flow: &mut Flow<A>,
) -> bool {
    let is_original = entry.role == Role::FromClient;
    let mut seen = if is_original { 0 } else { State::REPLIED };
    // Routers fail over, and devices are made anew.
    if is_original {
        flow.client = packet.way_back();
    } else {
        (entry.fits, entry.next_hop) = (0, flow.client);
    }
    let distance = packet
        .sequence
        .wrapping_sub(entry.sequence)
        .wrapping_add(SEQUENCE_WINDOW);
    let plausible = !entry.has_sequence || distance <= 2 * SEQUENCE_WINDOW;
    match packet.signal {
        Signal::Fin if plausible => {
            seen |= if is_original {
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
            (entry.sequence, entry.has_sequence) =
                (packet.sequence, packet.tuple.protocol == Protocol::Tcp);
            if !is_original && flow.state.has(State::CONFIRMED) {
                reopen(&entry.flow, flow);
            }
        }
        Signal::None => {}
    }
    if is_original && packet.signal != Signal::Open && flow.state.has(State::REPLIED) {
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
    if is_original && packet.tuple.protocol != Protocol::Udp && !flow.state.has(State::CONFIRMED) {
        entry.reported = 0;
    }
    true
}

/// The backend has accepted a new connection on the tuple of one whose end we missed.
#[inline(always)]
fn reopen<A: Ip>(key: &Tuple<A>, flow: &mut Flow<A>) {
    if let Some(requests) = A::nat_entries().find(&{ *key }) {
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
