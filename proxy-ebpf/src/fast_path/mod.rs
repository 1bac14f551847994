//! The fast path: a packet goes from its first device to its last, as the stack last took one like it.
//!
//! A packet that misses the [`cache`] is a [`sample`], from which egress may [`learn()`]. An entry lasts a few
//! seconds at most, so conntrack and the neighbours see the flow again and again.

mod cache;
mod forward;
mod key;
mod learn;
pub mod sample;
mod tunnel;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_TX};
use aya_ebpf::helpers;
use proxy_common::fast_path::device::{TC, XDP};
use proxy_common::fast_path::{Entry, Owner};
use proxy_common::flow_table::Flow;
use proxy_common::{BackendKey, Counter, Side};

use self::key::{Arrival, Hook};
pub use self::learn::learn;
use crate::flow::cell;
use crate::maps::Lookup;
use crate::nat::DROP;
use crate::packet::{Context, Encapsulate, Frame, Headers, Ip, Packet, Signal, Skb};
use crate::{constants, flow, kernel, report};

/// The verdict, or `None` for a packet that is to take the stack.
#[inline(always)]
pub fn in_tc<A: Ip>(packet: &Packet<Skb, A>) -> Option<i32> {
    let (skb, epoch) = (packet.context, cache::epoch()?);
    if tunnel::is_outer(packet) {
        return tunnel::take_out(packet, epoch);
    }
    let arrival = Arrival::new(skb, packet, false)?;
    let Some((entry, owner)) = hit(arrival, packet.wire_len(), epoch) else {
        sample::take(arrival, epoch);
        return None;
    };
    (entry.hooks & TC != 0).then_some(())?;
    let is_done = match owner.filter(|_| tunnel::encapsulates(entry)) {
        Some(owner) => {
            (tunnel::has_room(packet) && skb.make_room::<A>().is_some()).then_some(())?;
            tunnel::write_headers(packet, skb, entry, owner)
        }
        None => forward::rewrite_in_tc(packet, entry),
    };
    Some(if is_done {
        forward::send_on(packet, entry)
    } else {
        DROP
    })
}

#[inline(always)]
pub fn in_xdp<A: Ip>(packet: &Packet<Frame, A>) -> Option<u32> {
    let frame = packet.context;
    let arrival = Arrival::new(frame, packet, false)?;
    let (entry, owner) = hit(arrival, packet.ip.len(), cache::epoch()?)?;
    (entry.hooks & XDP != 0 && !packet.checksum_looks_unfinished()).then_some(())?;
    let is_done = match owner.filter(|_| tunnel::encapsulates(entry)) {
        Some(owner) => {
            frame.make_room::<A>().is_some() && tunnel::write_headers(packet, frame, entry, owner)
        }
        None => forward::rewrite(packet, frame, entry),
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

/// Conntrack must see what follows a SYN, a FIN or a reset. A flow sees to that itself, and this is for other
/// traffic. It runs on both sides, since NAT may give each direction another cell.
#[inline(always)]
pub fn note_signal<A: Ip>(packet: &Headers<A>) {
    if constants::caches_all() && !matches!(packet.signal, Signal::None | Signal::Accept) {
        cell::raise_at(cell::of_tuple(&packet.tuple));
    }
}

type Hit<A> = (&'static mut Entry<A>, Option<&'static Flow<A>>);

/// The entry by which a packet of `len` bytes may go, and its flow, which has then been told of it.
#[inline(always)]
fn hit<A: Ip>(arrival: Arrival<impl Hook, A>, len: u32, epoch: u32) -> Option<Hit<A>> {
    let packet = arrival.packet;
    (packet.signal == Signal::None).then_some(())?;
    let entry = cache::find(&packet.tuple, arrival.hook.device())?;
    (arrival.has(&entry.key) && cache::is_current(entry, epoch)).then_some(())?;
    if !packet.is_plain {
        // Conntrack goes by a closed window until it sees that open.
        cell::raise_at(entry.cell.into());
        return None;
    }
    (len <= entry.fits.into()).then_some(())?;
    let owner = match entry.owner {
        Owner::None => return Some((entry, None)),
        Owner::Backend => return has_backend(entry).then_some((entry, None)),
        Owner::Request => A::flows().find(&entry.key.tuple)?,
        Owner::Reply => flow_of_reply(entry)?,
    };
    flow::track::note(packet, owner, entry.owner == Owner::Request).then_some((entry, Some(owner)))
}

/// Its own frame keeps a tuple off the deepest stack.
#[inline(never)]
fn flow_of_reply<A: Ip>(entry: &Entry<A>) -> Option<&'static mut Flow<A>> {
    A::flows().find(&entry.to.reply(Side::Ingress))
}

/// UDP has no end of its own, so requests ask, once a jiffy.
#[inline(always)]
fn has_backend<A: Ip>(entry: &mut Entry<A>) -> bool {
    let (now, to) = (kernel::jiffies() as u16, &entry.to);
    let backend = || BackendKey::new(entry.service, to.destination, entry.slot_port);
    let serves = entry.checked == now || A::members().holds(&backend());
    if serves {
        entry.checked = now;
    }
    serves
}
