//! Fragments after the first carry no ports, so they take the first one's.
//!
//! One that comes before the first cannot be told from other traffic yet. It goes on untouched, but
//! a copy is held; if the first then turns out to be ours, the copy is sent after it. The originals would
//! then fill the kernel's memory for reassembly until they time out, so a fragment that overlaps them has it drop them.

use core::ops::ControlFlow::{Break, Continue};

use proxy_common::checksum::Sum;
use proxy_common::metadata::tc_index;
use proxy_common::{
    BLOCK_BYTES, Datagram, DatagramKey, Family, FragmentRing, HELD_FRAGMENT_BYTES, HeldFragment,
    PIECE_BYTES, Protocol, RING_BLOCKS, Side, Tuple, seconds_to_ticks,
};

use crate::kernel;
use crate::maps::{self, EARLY_FRAGMENTS, Lookup};
use crate::packet::{Bytes, Context, Fragment, Headers, Ip, IpHeader, Packet, Skb};

/// As many as there are offsets.
const MOST_PER_DATAGRAM: u32 = 1 << 13;
/// In [`HeldFragment::offset`].
const MORE: u16 = 1;

/// Ports are soon forgotten, since a busy sender uses an id again. Held fragments wait as long as the kernel's do.
#[inline(always)]
fn lifetime(datagram: &Datagram) -> u32 {
    seconds_to_ticks(if datagram.protocol == 0 { 60 } else { 5 })
}

/// Reads any packet. Fails for one that is none of our business.
#[inline(always)]
pub fn read_headers<A: Ip>(skb: Skb, headers: &mut Headers<A>) -> bool {
    headers.read(skb).is_some()
        && (headers.ip.fragment == Fragment::Whole || identify(skb, headers))
}

/// Completes a later fragment's tuple, or remembers a first one's. Fails if there is none to go by.
#[inline(always)]
fn identify<A: Ip>(skb: Skb, packet: &mut Headers<A>) -> bool {
    let now = kernel::now();
    let key = key(packet);
    let known = A::datagrams()
        .find(&key)
        .filter(|datagram| now.wrapping_sub(datagram.seen) <= lifetime(datagram));
    let mut datagram = known.map_or(
        Datagram {
            seen: now,
            ..Datagram::default()
        },
        |datagram| *datagram,
    );
    let tuple = &mut packet.tuple;
    let first = packet.ip.fragment == Fragment::First;
    if first {
        (datagram.source_port, datagram.destination_port) =
            (tuple.source_port, tuple.destination_port);
        (datagram.protocol, datagram.seen) = (tuple.protocol as u8, now);
    } else if let Some(protocol) = Protocol::from_number(datagram.protocol) {
        (tuple.source_port, tuple.destination_port, tuple.protocol) =
            (datagram.source_port, datagram.destination_port, protocol);
        return true;
    } else if packet.ip.fragment_protocol == A::ICMP || !hold::<A>(skb, &packet.ip, &mut datagram) {
        return false;
    }
    maps::put(A::datagrams(), &key, &datagram) && first
}

#[inline(always)]
fn hold<A: Ip>(skb: Skb, ip: &IpHeader, datagram: &mut Datagram) -> bool {
    let payload_len = ip.end.wrapping_sub(ip.transport);
    (0..=u32::from(u16::MAX) / PIECE_BYTES)
        .map(|piece| piece * PIECE_BYTES)
        .all(|skipped| skipped >= payload_len || hold_piece::<A>(skb, ip, datagram, skipped))
}

#[inline(never)]
fn hold_piece<A: Ip>(skb: Skb, ip: &IpHeader, datagram: &mut Datagram, skipped: u32) -> bool {
    let mut hold = || {
        let (ring, left) = (EARLY_FRAGMENTS.find(&0)?, ip.end - ip.transport - skipped);
        let header_len = checked_len(ip.transport - ip.start)? as u32;
        let len = checked_len(header_len + left.min(PIECE_BYTES))? as u32;
        let field = u16::from_be(skb.read(ip.start + offset_field::<A>(header_len))?);
        let offset = match A::FAMILY {
            Family::V4 => field << 3 | field >> 13 & MORE,
            Family::V6 => field & !6,
        };
        if datagram.held == 0 || offset < datagram.lowest {
            datagram.lowest = offset & !MORE;
        }
        let position = kernel::add(&mut ring.taken, (1 + len.div_ceil(BLOCK_BYTES)).into()) as u32;
        let held = &mut ring.blocks[(position % RING_BLOCKS) as usize];
        (held.id, held.previous) = (ip.fragment_id, datagram.held);
        (held.len, held.header_len) = (len as u16, header_len as u16);
        held.offset = offset.wrapping_add(skipped as u16) | u16::from(left > PIECE_BYTES);
        held.lowest = datagram.lowest;
        datagram.held = position.wrapping_add(1);
        // SAFETY: `checked_len` keeps both within the ring.
        unsafe {
            skb.copy_out(ip.start + skipped, bytes_at(ring, position), len)?;
            skb.copy_out(ip.start, bytes_at(ring, position), header_len)
        }
    };
    hold().is_some()
}

/// The ring has room for [`HELD_FRAGMENT_BYTES`] from there on.
#[inline(always)]
fn bytes_at(ring: &mut FragmentRing, position: u32) -> *mut u8 {
    let blocks = ring.blocks.as_mut_ptr();
    blocks
        .wrapping_add((position % RING_BLOCKS) as usize + 1)
        .cast()
}

/// Sends a clone of this first fragment through our hook for each one held, marked to become it.
#[inline(never)]
pub fn release_held<A: Ip>(packet: &Packet<Skb, A>, to: &Tuple<A>) -> bool {
    let Some(datagram) = A::datagrams().find(&key(packet)) else {
        return false;
    };
    // If no address changes, the originals were right as they were.
    if to.source.is(&packet.tuple.source) && to.destination.is(&packet.tuple.destination) {
        return false;
    }
    let skb = packet.context;

    kernel::repeat(MOST_PER_DATAGRAM + 1, |round| {
        let Some(ring) = EARLY_FRAGMENTS.find(&0) else {
            return Break(());
        };
        let position = datagram.held.wrapping_sub(1);
        let held = &ring.blocks[(position % RING_BLOCKS) as usize];
        let is_overwritten = (ring.taken as u32).wrapping_sub(position) > RING_BLOCKS;
        if datagram.held == 0 || is_overwritten || held.id != packet.ip.fragment_id {
            return Break(());
        }
        let index = if round == 0 {
            tc_index::OVERLAP
        } else {
            datagram.held = held.previous;
            tc_index::REPLAY
        };
        skb.set_held_position(position);
        let sent = match packet.tuple.side {
            // Others' programs have seen the originals, and may clear `tc_index`.
            Side::Ingress if skb.attachment().is_bounced => skb.bounce_clone(index),
            Side::Ingress => skb.inject_clone(skb.device(), index),
            Side::Egress => skb.send_clone(skb.device(), index),
        };
        if sent.is_some() {
            Continue(())
        } else {
            Break(())
        }
    });
    true
}

#[inline(never)]
pub fn become_held<A: Ip>(skb: Skb, link_len: u32) -> bool {
    let overlaps = skb.tc_index() == tc_index::OVERLAP;
    skb.set_tc_index(if overlaps {
        tc_index::SENT
    } else {
        tc_index::NONE
    });
    let replace = || {
        let (ring, position) = (EARLY_FRAGMENTS.find(&0)?, skb.held_position());
        let mut held = ring.blocks[(position % RING_BLOCKS) as usize];
        let len = checked_len(if overlaps { held.header_len } else { held.len }.into())?;
        if overlaps {
            (held.len, held.offset) = (held.header_len + 16, held.lowest.wrapping_sub(8) | MORE);
        }
        skb.resize(link_len + u32::from(held.len))?;
        // SAFETY: `checked_len` keeps `len` within the ring.
        skb.write_bytes(link_len, unsafe {
            core::slice::from_raw_parts(bytes_at(ring, position), len)
        })?;
        fit_header::<A>(skb, link_len, &held)
    };
    replace().is_some()
}

/// Gives the header of a fragment the length and the offset of one of its pieces.
#[inline(always)]
fn fit_header<A: Ip>(skb: Skb, start: u32, piece: &HeldFragment) -> Option<()> {
    const CHECKSUM: u32 = 10;
    const DONT_FRAGMENT: u16 = 0x4000;
    let (len_at, len) = match A::FAMILY {
        Family::V4 => (2, piece.len),
        Family::V6 => (4, piece.len - A::HEADER_LEN as u16),
    };
    let offset_at = offset_field::<A>(piece.header_len.into());
    let (old_len, old_offset): (u16, u16) =
        (skb.read(start + len_at)?, skb.read(start + offset_at)?);
    let offset = match A::FAMILY {
        Family::V4 => {
            u16::from_be(old_offset) & DONT_FRAGMENT
                | (piece.offset & MORE) << 13
                | piece.offset >> 3
        }
        Family::V6 => piece.offset,
    };
    skb.write_bytes(start + len_at, &len.to_be_bytes())?;
    skb.write_bytes(start + offset_at, &offset.to_be_bytes())?;
    if A::FAMILY == Family::V6 {
        return Some(());
    }
    let change = (Sum::default().replacing(old_len.into(), len.to_be().into()))
        .replacing(old_offset.into(), offset.to_be().into());
    let checksum = change.applied_to(skb.read(start + CHECKSUM)?);
    skb.write_bytes(start + CHECKSUM, &checksum.to_ne_bytes())
}

/// Where it is among a later fragment's headers.
#[inline(always)]
fn offset_field<A: Ip>(header_len: u32) -> u32 {
    if A::FAMILY == Family::V4 {
        6
    } else {
        header_len - 6
    }
}

#[inline(always)]
fn checked_len(len: u32) -> Option<usize> {
    // Linux 6.1's verifier learns nothing from `len != 0`, so this is one unsigned comparison, and
    // hidden from the compiler so that it is on the register that is used.
    let last = core::hint::black_box((len as usize).wrapping_sub(1));
    (last < HELD_FRAGMENT_BYTES).then_some(last + 1)
}

#[inline(always)]
fn key<A: Ip>(packet: &Headers<A>) -> DatagramKey<A> {
    let Headers { tuple, ip, .. } = packet;
    DatagramKey {
        source: tuple.source,
        destination: tuple.destination,
        id: ip.fragment_id,
        next_header: ip.fragment_protocol,
        side: tuple.side,
        _pad: [0; 2],
    }
}
