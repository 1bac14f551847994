//! Following a flow's state. Most packets touch only their NAT entry, and report to the flow every
//! few seconds.

use proxy_common::flow_table::{Flow, FlowEntry};
use proxy_common::tunnel::{Message, Vni};
use proxy_common::{BackendKey, NatEntry, Path, Protocol, Role, State, Tuple};

use super::tcp::{self, Transition};
use super::{failover, slots, table};
use crate::maps::Lookup;
use crate::packet::{Headers, Ip, Kind, Packet, Signal, Skb};
use crate::service::{find_frontend, health};
use crate::{kernel, tunnel};

/// Notes a packet in its entry if that is enough. If not, it changes nothing, and needs [`track`].
#[inline(always)]
pub fn track_in_entry<A: Ip>(packet: &Headers<A>, entry: &mut NatEntry<A>) -> bool {
    if !is_tracked(entry.role, entry.path) || packet.kind != Kind::Transport {
        return true;
    }
    let now = kernel::jiffies();
    let has_reported =
        entry.reported != 0 && now.wrapping_sub(entry.reported) < kernel::PACE.load().report;
    if packet.signal != Signal::None || !has_reported {
        return false;
    }
    match packet.tuple.protocol {
        Protocol::Tcp => tcp::advance(packet, packet.data_end(), entry),
        Protocol::Udp if entry.checked != now as u16 && has_lost_backend(entry) => return false,
        Protocol::Udp => entry.checked = now as u16,
        Protocol::Sctp => {}
    }
    true
}

/// Each direction may have two entries, of which one is enough.
#[inline(always)]
pub fn is_tracked(role: Role, path: Path) -> bool {
    match role {
        Role::FromClient | Role::ToClient => true,
        Role::FromBackend => path != Path::Stack,
        Role::ToBackend => false,
    }
}

/// UDP has no end of its own, so requests check that their backend still serves, once a jiffy.
#[inline(always)]
fn has_lost_backend<A: Ip>(entry: &NatEntry<A>) -> bool {
    let backend = BackendKey::new(
        entry.service,
        entry.to.destination,
        entry.to.destination_port,
    );
    entry.role == Role::FromClient && entry.service != 0 && !A::members().holds(&backend)
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Tracking {
    Followed,
    /// The packet needs a new flow.
    #[default]
    Over,
    /// It is to be answered with a reset.
    Drained,
}

/// Tells an entry's flow of a packet.
#[inline(always)]
pub fn track<A: Ip>(packet: &Packet<Skb, A>, entry: &mut NatEntry<A>) -> Tracking {
    let is_original = entry.role == Role::FromClient;
    let Some(stored) = A::flows().find(&{ entry.flow }) else {
        // Replies have their entries before the flow is there, so it may be opening on another CPU.
        return if is_original {
            Tracking::Over
        } else {
            Tracking::Followed
        };
    };
    let before = stored.flow.state;
    if is_original && is_superseded(packet, entry, &stored.flow) {
        table::end(&{ packet.tuple }, &mut stored.flow);
        return Tracking::Over;
    }
    if before.has(State::DRAINED) {
        return if packet.signal == Signal::Reset {
            Tracking::Followed
        } else {
            Tracking::Drained
        };
    }
    let is_unanswered = health::has_failover() && !before.has(State::REPLIED);
    if is_unanswered
        && is_original
        && packet.signal == Signal::Open
        && failover::is_retried(packet, stored)
    {
        return Tracking::Over;
    }
    report(packet, entry, stored);
    if health::has_failover() && stored.flow.attempts.limit != 0 && !before.has(State::CONFIRMED) {
        note_progress(packet, &entry.flow, &stored.flow, before);
    }
    Tracking::Followed
}

/// Tells failover how a handshake goes on. Returns whether that has ejected a backend.
#[inline(never)]
fn note_progress<A: Ip>(
    packet: &Headers<A>,
    key: &Tuple<A>,
    flow: &Flow<A>,
    before: State,
) -> bool {
    let is_answer = packet.signal == Signal::Accept || packet.tuple.protocol == Protocol::Udp;
    if is_answer && !before.has(State::REPLIED) && flow.state.has(State::REPLIED) {
        health::note_success(&flow.backend());
    } else if flow.attempts.count() != 0
        && flow.state.phase().is_live()
        // Only a client that has got the answer knows its number.
        && (flow.state.has(State::DIRECT)
            || reply_entry(key, flow).is_some_and(|reply| reply.sequence as u16 == packet.acknowledged))
    {
        return failover::confirm(&key.source, flow);
    }
    false
}

/// Has a flow reset whatever its ends still send. Returns the next sequence number of its backend.
#[inline(always)]
pub fn drain<A: Ip>(
    key: &Tuple<A>,
    FlowEntry { original, flow }: &mut FlowEntry<A>,
) -> Option<u32> {
    flow.last_seen = kernel::now();
    change_state(flow, State::DRAINED | State::RESET, 0);
    let reply = reply_entry(key, flow)?;
    (original.reported, original.fits, reply.reported, reply.fits) = (0, 0, 0, 0);
    Some(reply.sequence)
}

/// Under `direct`, the backend's node tells the entry node what it would have seen of the replies.
#[inline(never)]
pub fn hear_of_reply<A: Ip>(FlowEntry { original, flow }: &mut FlowEntry<A>, vni: Vni) -> bool {
    let (mut set, mut clear) = (State::REPLIED, 0);
    if vni.is(Message::Reset) {
        set |= State::RESET;
    } else if vni.is(Message::Finished) {
        set |= State::BACKEND_FIN;
    } else if flow.state.has(State::NEW_SYN) {
        // A new connection, on the tuple of one whose end we missed.
        (original.has_sequence, clear) = (false, State::ENDING | State::NEW_SYN);
    }
    if flow.state.has(State::ACKNOWLEDGED) {
        set |= State::CONFIRMED;
    }
    if !flow.state.has(State::REPLIED) && flow.attempts.limit != 0 {
        health::note_success(&flow.backend());
    }
    (original.reported, flow.last_seen) = (0, kernel::now());
    change_state(flow, set, clear)
}

/// For a flow from the tunnel whose entry node is another now, or waits to hear of a reply.
#[inline(always)]
pub fn renew_reply_entry<A: Ip>(key: &Tuple<A>, flow: &Flow<A>) {
    if let Some(entry) = reply_entry(key, flow) {
        entry.set_peer(A::from_words(flow.peer));
        (entry.flags, entry.fits) = (table::flags(flow, Role::ToClient), 0);
    }
}

/// Whether a request belongs to a new flow on this one's tuple.
#[inline(always)]
fn is_superseded<A: Ip>(packet: &Headers<A>, entry: &NatEntry<A>, flow: &Flow<A>) -> bool {
    if packet.tuple.protocol == Protocol::Udp {
        let owner = || find_frontend(&packet.tuple).map(|frontend| frontend.service);
        let has_frontend = flow.service != 0 && !flow.state.has(State::MOVED | State::FROM_TUNNEL);
        return flow.state.has(State::RETRY)
            || has_lost_backend(entry)
            || has_lost_tunnel(flow)
            || (has_frontend && owner() != Some(flow.service));
    }
    packet.signal == Signal::Open
        && (tcp::supersedes(packet, flow)
            || (!flow.state.has(State::REPLIED) && has_lost_tunnel(flow)))
}

#[inline(always)]
fn has_lost_tunnel<A: Ip>(flow: &Flow<A>) -> bool {
    tunnel::is_on()
        && flow.state.has(State::TUNNELLED)
        && !tunnel::answers(&A::from_words(flow.peer))
}

/// Returns whether the packet counts.
#[inline(never)]
fn report<A: Ip>(
    packet: &Packet<Skb, A>,
    entry: &mut NatEntry<A>,
    stored: &mut FlowEntry<A>,
) -> bool {
    let FlowEntry { original, flow } = stored;
    let is_original = entry.role == Role::FromClient;
    let transition = match packet.tuple.protocol {
        Protocol::Tcp => {
            let other = match is_original {
                true => reply_entry(&entry.flow, flow),
                false => Some(original),
            };
            other.and_then(|other| {
                // Conntrack must see what follows a SYN, a FIN or a reset, even a stray one.
                if packet.signal != Signal::None {
                    (entry.fits, other.fits) = (0, 0);
                    (entry.probed, other.probed) = (kernel::jiffies(), kernel::jiffies());
                }
                tcp::follow(packet, entry, other, flow)
            })
        }
        Protocol::Udp => Some(Transition::default()),
        Protocol::Sctp => follow_sctp(packet, entry),
    };
    let Some(Transition { mut set, clear }) = transition else {
        return false;
    };
    let is_open = packet.signal == Signal::Open;
    // Routers fail over, and devices are made anew.
    if !is_original {
        if entry.fits == 0 || entry.next_hop.device != flow.client.device {
            (entry.fits, entry.next_hop) = (0, flow.client);
        }
        set |= State::REPLIED;
    } else if !is_open || !flow.state.has(State::CONFIRMED) {
        flow.client = packet.way_back();
    }
    if is_original && !is_open && flow.state.has(State::REPLIED) {
        set |= State::CONFIRMED;
    } else if is_original
        && !is_open
        && packet.tuple.protocol == Protocol::Tcp
        && flow.state.has(State::DIRECT)
    {
        set |= State::ACKNOWLEDGED;
    }
    if !is_open || !flow.state.has(State::CONFIRMED) {
        flow.last_seen = kernel::now();
    }
    change_state(flow, set, clear);
    // The connection may be silent after the handshake's last packet, or the one that belies an end.
    let is_handshake = is_original && !flow.state.has(State::CONFIRMED);
    let is_watched =
        packet.tuple.protocol != Protocol::Udp && (is_handshake || flow.state.phase().is_over());
    entry.reported = if is_watched { 0 } else { kernel::jiffies() };
    true
}

#[inline(never)]
fn reply_entry<A: Ip>(key: &Tuple<A>, flow: &Flow<A>) -> Option<&'static mut NatEntry<A>> {
    let role = match flow.has_entry(Role::ToClient) {
        true => Role::ToClient,
        false => Role::FromBackend,
    };
    A::nat_entries().find(&flow.entry_key(key, role))
}

/// An ABORT counts if it bears the association's tag.
#[inline(always)]
fn follow_sctp<A>(packet: &Headers<A>, entry: &mut NatEntry<A>) -> Option<Transition> {
    let set = match packet.signal {
        Signal::Reset if entry.has_sequence && packet.sequence != entry.sequence => return None,
        Signal::Reset => State::RESET,
        // An INIT's tag is the one that the other side will use.
        Signal::Open => 0,
        _ => {
            (entry.sequence, entry.has_sequence) = (packet.sequence, true);
            0
        }
    };
    Some(Transition { set, clear: 0 })
}

#[inline(always)]
fn change_state<A: Ip>(flow: &mut Flow<A>, set: u32, clear: u32) -> bool {
    let before = flow.state;
    if (before.bits & !clear | set) == before.bits {
        return false;
    }
    kernel::clear_bits(&mut flow.state.bits, clear);
    kernel::set_bits(&mut flow.state.bits, set);
    if flow.state.has(State::ENDING) {
        table::uncount_connection(flow);
    } else if before.has(State::ENDING) {
        table::count_if_wanted(flow);
    }
    slots::update(flow);
    true
}
