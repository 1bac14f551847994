//! The fast path: a packet goes from its first device to its last, as the last [`probe`] did.
//!
//! What was learnt holds for three seconds. So the firewall, the routes and the neighbours have their
//! say again and again, and conntrack's entry stays alive.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_TX};
use aya_ebpf::{Global, helpers};
use proxy_common::checksum::Sum;
use proxy_common::fast_path::{PACKETS, PEER, TC, XDP};
use proxy_common::{Counter, Family, NatEntry, Path, Protocol, Role, Side, Tuple, entry_flags};

use super::probe;
use super::redirect::{DROP, NEXT, redirect};
use crate::maps::Lookup;
use crate::packet::{
    Bytes, Context, Encapsulate, Frame, Headers, InPlace, Ip, Packet, Skb, TcIndex,
};
use crate::{flow, report, tunnel};

/// When it is off, the verifier removes all of it.
#[unsafe(no_mangle)]
static FAST_PATH: Global<u8> = Global::new(0);

#[inline(always)]
pub fn is_on() -> bool {
    FAST_PATH.load() != 0
}

/// A NIC that strips VLAN tags does not tell XDP, but no flow of another VLAN gets this far.
#[inline(always)]
pub fn in_xdp<A: Ip>(packet: &Packet<Frame, A>, entry: &'static mut NatEntry<A>) -> Option<u32> {
    let (frame, entry) = (packet.context, learner(packet, entry)?);
    let may_go = entry.fast_hooks & XDP != 0
        && is_like_probe(entry, frame.device(), packet.ip.len())
        && !packet.checksum_looks_unfinished()
        && flow::track_in_entry(packet, entry);
    if !may_go {
        return None;
    }
    let is_done = if is_tunnelled(entry) {
        frame.make_room::<A>().is_some() && tunnel::fast_path::write_headers(packet, frame, entry)
    } else {
        rewrite(packet, frame, entry)
    };
    if !is_done {
        return Some(XDP_DROP);
    }
    report::count(Counter::Xdp);
    report::count_packet(entry.service, packet.ip.len());
    if entry.next_hop.device == frame.device() {
        return Some(XDP_TX);
    }
    // SAFETY: the helper only records where the packet is to go.
    Some(unsafe { helpers::bpf_redirect(entry.next_hop.device, 0) as u32 })
}

/// [`NEXT`] for a packet that is to take the stack, perhaps as a probe.
#[inline(always)]
pub fn in_tc<A: Ip>(packet: &Packet<Skb, A>, entry: &mut NatEntry<A>) -> i32 {
    let skb = packet.context;
    let Some(entry) = learner(packet, entry).filter(|_| packet.in_place) else {
        return NEXT;
    };
    // What comes out of the tunnel's device has passed its checks, wherever it has come in.
    let is_from_tunnel = tunnel::is_on() && skb.attachment().is_from_tunnel;
    if is_from_tunnel && skb.is_probe() {
        return NEXT;
    }
    let device = if is_from_tunnel {
        entry.arrives_on
    } else {
        skb.device()
    };
    if !is_like_probe(entry, device, packet.wire_len()) {
        probe::send_if_due(packet, entry);
        return NEXT;
    }
    if entry.fast_hooks & TC == 0
        || !(is_tunnelled(entry) || packet.can_write_in_place())
        || !flow::track_in_entry(packet, entry)
    {
        return NEXT;
    }
    if is_tunnelled(entry) {
        if !tunnel::fast_path::has_room(packet) || skb.make_room::<A>().is_none() {
            return NEXT;
        }
        if !tunnel::fast_path::write_headers(packet, skb, entry) {
            return DROP;
        }
    } else if !rewrite_in_tc(packet, entry) {
        return DROP;
    }
    send_on(packet, entry)
}

#[inline(always)]
pub fn rewrite_in_tc<A: Ip>(packet: &Packet<Skb, A>, entry: &NatEntry<A>) -> bool {
    let is_done = rewrite(packet, InPlace(packet.context), entry);
    // IPv6 has no header checksum to make up for the hop limit, in the sum that a NIC has taken.
    if A::FAMILY == Family::V6 {
        packet
            .context
            .take_from_packet_sum(Sum::default().plus(u16::from_ne_bytes([0, 1]).into()));
    }
    is_done
}

#[inline(always)]
pub fn send_on<A: Ip>(packet: &Packet<Skb, A>, entry: &NatEntry<A>) -> i32 {
    let skb = packet.context;
    report::count(Counter::TcIngress);
    report::count_at(PACKETS);
    report::count_packet(entry.service, packet.ip.len());
    if entry.fast_hooks & PEER != 0 {
        // SAFETY: the helper only records where the packet is to go.
        return unsafe { helpers::bpf_redirect_peer(entry.next_hop.device, 0) as i32 };
    }
    skb.set_tc_index(TcIndex::SENT);
    redirect(entry.next_hop.device, 0)
}

/// The entry that follows this direction of the flow: the one on the client's side.
#[inline(always)]
fn learner<'a, A: Ip>(
    packet: &Headers<A>,
    entry: &'a mut NatEntry<A>,
) -> Option<&'a mut NatEntry<A>> {
    if packet.tuple.protocol == Protocol::Sctp
        || entry.path != Path::Stack
        || packet.ip.hop_limit <= 1
    {
        return None;
    }
    match entry.role {
        Role::FromClient => Some(entry),
        _ => A::nat_entries().find(&entry.to.on(Side::Egress)),
    }
}

/// Whether it is a request that goes into the tunnel. Replies that do are never on the fast path.
#[inline(always)]
fn is_tunnelled<A>(entry: &NatEntry<A>) -> bool {
    tunnel::is_on() && entry.flags & entry_flags::TUNNEL != 0 && entry.role == Role::FromClient
}

#[inline(always)]
pub fn is_like_probe<A: Ip>(entry: &NatEntry<A>, device: u32, len: u32) -> bool {
    len <= entry.fits.into() && entry.arrives_on == device && probe::is_recent(entry)
}

#[inline(always)]
fn rewrite<A: Ip, B: Bytes>(packet: &Headers<A>, bytes: B, entry: &NatEntry<A>) -> bool {
    let to = Tuple {
        source: entry.seen_as,
        source_port: entry.seen_as_port,
        ..entry.to
    };
    let is_done =
        bytes.write(0, &entry.next_hop.macs).is_some() && packet.write_in_place(bytes, &to, 1);
    if !is_done {
        report::count(Counter::RewriteFailed);
    }
    is_done
}
