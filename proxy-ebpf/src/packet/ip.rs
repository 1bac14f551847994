//! The IPv4 and IPv6 headers.

use proxy_common::checksum::Sum;
use proxy_common::{Family, V4, V6};

use super::context::Bytes;
use super::family::Ip;

pub const HOP_LIMIT: u8 = 64;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
/// RFC 8200 orders at most five before the transport header.
const MAX_EXTENSIONS: u32 = 6;

/// What an IP header says besides its addresses. Offsets count from the start of the frame.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct IpHeader {
    pub start: u32,
    /// Past any options and extension headers.
    pub transport: u32,
    /// Where the header says that the packet ends.
    pub end: u32,
    pub fragment_id: u32,
    /// IPv4's, as it lies in memory.
    pub checksum: u16,
    pub protocol: u8,
    /// The protocol that every fragment of the datagram names.
    pub fragment_protocol: u8,
    pub hop_limit: u8,
    pub fragment: Fragment,
    pub _pad: u16,
}

impl IpHeader {
    /// Nothing is read yet.
    #[inline(always)]
    pub fn at(start: u32) -> Self {
        Self {
            start,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn len(&self) -> u32 {
        self.end - self.start
    }

    /// Reads the header at `start`, but for its addresses.
    #[inline(always)]
    pub fn read<A: Ip>(&mut self, context: impl Bytes) -> Option<()> {
        match A::FAMILY {
            Family::V4 => self.read_v4(context),
            Family::V6 => self.read_v6(context),
        }
    }

    #[inline(always)]
    fn read_v4(&mut self, context: impl Bytes) -> Option<()> {
        let [first, second, third] = context.read::<[u32; 3]>(self.start)?;
        let (first, second) = (u32::from_be(first), u32::from_be(second));
        let header_len = (first >> 24 & 0xf) * 4;
        if first >> 28 != 4 || header_len < V4::HEADER_LEN {
            return None;
        }
        let [hop_limit, protocol, checksum @ ..] = third.to_ne_bytes();
        self.transport = self.start + header_len;
        self.end = self.start + (first & 0xffff);
        self.fragment_id = second >> 16;
        self.fragment = Fragment::new(second as u16 & 0x1fff, second & 0x2000 != 0);
        self.checksum = u16::from_ne_bytes(checksum);
        (self.protocol, self.fragment_protocol, self.hop_limit) = (protocol, protocol, hop_limit);
        Some(())
    }

    #[inline(always)]
    fn read_v6<C: Bytes>(&mut self, context: C) -> Option<()> {
        let [first, second] = context.read::<[u32; 2]>(self.start)?;
        if u32::from_be(first) >> 28 != 6 {
            return None;
        }
        let [len @ .., protocol, hop_limit] = second.to_ne_bytes();
        self.transport = self.start + V6::HEADER_LEN;
        self.end = self.transport + u32::from(u16::from_be_bytes(len));
        (self.protocol, self.hop_limit) = (protocol, hop_limit);
        (!is_extension(protocol) || (!C::IS_DIRECT && skip_extensions(context, self))).then_some(())
    }

    /// Accounts for a change of addresses and lowers the hop limit by `hops`. Returns how that
    /// changed the header's other bytes.
    #[inline(always)]
    pub fn patch<A: Ip>(&self, context: impl Bytes, addresses: Sum, hops: u8) -> Option<Sum> {
        let lowered = self.hop_limit.wrapping_sub(hops);
        if A::FAMILY == Family::V6 {
            if hops != 0 {
                context.write(self.start + 7, &lowered)?;
            }
            // Only a quoted header's sum is of use, and its hop limit stays.
            return Some(Sum::default());
        }
        let old = u16::from_ne_bytes([self.hop_limit, self.protocol]);
        let new = u16::from_ne_bytes([lowered, self.protocol]);
        let hop_limit = Sum::default().replacing(old.into(), new.into());
        let checksum = addresses.and(hop_limit).applied_to(self.checksum);
        context.write(self.start + 8, &[new, checksum])?;
        Some(hop_limit.replacing(self.checksum.into(), checksum.into()))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Fragment {
    #[default]
    Whole,
    First,
    Later,
}

impl Fragment {
    #[inline(always)]
    fn new(offset: u16, more: bool) -> Self {
        match (offset, more) {
            (0, false) => Self::Whole,
            (0, true) => Self::First,
            _ => Self::Later,
        }
    }
}

/// Writes a new header with no options.
#[inline(always)]
pub fn write_ip_header<A: Ip>(
    context: impl Bytes,
    start: u32,
    addresses: &[A; 2],
    protocol: u8,
    payload_len: u32,
) -> Option<()> {
    write_ip_header_like(
        context,
        start,
        addresses,
        protocol,
        payload_len,
        (0, HOP_LIMIT),
    )
}

/// The same, with the traffic class and flow label of an earlier header's first word, and a hop limit.
#[inline(always)]
pub fn write_ip_header_like<A: Ip>(
    context: impl Bytes,
    start: u32,
    addresses: &[A; 2],
    protocol: u8,
    payload_len: u32,
    (first, hop_limit): (u32, u8),
) -> Option<()> {
    const DONT_FRAGMENT: u32 = 0x4000;
    if A::FAMILY == Family::V6 {
        let second = payload_len << 16 | u32::from(protocol) << 8 | u32::from(hop_limit);
        context.write(start, &[0x6000_0000_u32.to_be() | first, second.to_be()])?;
        return context.write(start + A::ADDRESSES, addresses);
    }
    let mut words = [
        (0x4500_0000 | (A::HEADER_LEN + payload_len)).to_be() | first & 0x00ff_0000_u32.to_be(),
        DONT_FRAGMENT.to_be(),
        u32::from_ne_bytes([hop_limit, protocol, 0, 0]),
        addresses[0].word(0),
        addresses[1].word(0),
    ];
    let [high, low] = (!Sum::of(&words).to_u16()).to_ne_bytes();
    words[2] |= u32::from_ne_bytes([0, 0, high, low]);
    context.write(start, &words)
}

#[inline(always)]
fn is_extension(protocol: u8) -> bool {
    matches!(
        protocol,
        HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS
    )
}

#[inline(never)]
fn skip_extensions<C: Bytes>(context: C, header: &mut IpHeader) -> bool {
    for _ in 0..MAX_EXTENSIONS {
        let Some([first, id]) = context.read::<[u32; 2]>(header.transport) else {
            return false;
        };
        let [next, units, rest @ ..] = first.to_ne_bytes();
        let mut len = 8 + 8 * u32::from(units);
        if header.protocol == FRAGMENT {
            let offset = u16::from_be_bytes(rest);
            header.fragment = Fragment::new(offset >> 3, offset & 1 != 0);
            (header.fragment_id, header.fragment_protocol, len) = (id, next, 8);
        } else if header.protocol == ROUTING && rest[1] != 0 {
            // With segments left, the destination is only a waypoint.
            return false;
        }
        header.protocol = next;
        header.transport += len;
        if header.fragment == Fragment::Later || !is_extension(next) {
            return true;
        }
    }
    false
}
