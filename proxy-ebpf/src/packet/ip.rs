//! The IPv4 and IPv6 headers: the only place where the two families differ.

use proxy_common::checksum::Sum;
use proxy_common::{Address, Tuple, V4, V6};

use super::context::{Bytes, Plain};
use crate::maps::Maps;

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
    #[inline(always)]
    pub fn len(&self) -> u32 {
        self.end - self.start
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

pub trait Ip: Maps + Plain {
    const ETHER_TYPE: u16;
    const SOCKET_FAMILY: u8;
    const HEADER_LEN: u32;
    /// Where the source address is; the destination follows it.
    const ADDRESSES: u32;

    const ICMP: u8;
    const ICMP_HAS_PSEUDO_HEADER: bool;
    const REDIRECT: u8;
    /// ICMP errors, as type and code.
    const PORT_UNREACHABLE: [u8; 2];
    const TOO_BIG: [u8; 2];
    const TIME_EXCEEDED: [u8; 2];

    fn is_icmp_error(icmp_type: u8) -> bool;

    /// Where the packet quoted by the redirect at `icmp` starts.
    fn redirect_quote<C: Bytes>(context: C, icmp: u32) -> Option<u32>;

    /// Whether a packet from this address can be answered.
    fn is_unicast(&self) -> bool;

    fn is_loopback(&self) -> bool;

    /// Reads the header at `header.start`, and its addresses into `tuple`.
    fn read_header<C: Bytes>(
        context: C,
        header: &mut IpHeader,
        tuple: &mut Tuple<Self>,
    ) -> Option<()>;

    /// Accounts for a change of addresses and lowers the hop limit by `hops`. Returns how that
    /// changed the header's other bytes.
    fn patch_header<C: Bytes>(
        context: C,
        header: &IpHeader,
        addresses: Sum,
        hops: u8,
    ) -> Option<Sum>;

    /// Writes a new header with no options.
    fn write_header<C: Bytes>(
        context: C,
        start: u32,
        addresses: &[Self; 2],
        protocol: u8,
        payload_len: u32,
    ) -> Option<()>;
}

const HOP_LIMIT: u8 = 64;

impl Ip for V4 {
    const ETHER_TYPE: u16 = 0x0800;
    const SOCKET_FAMILY: u8 = 2;
    const HEADER_LEN: u32 = 20;
    const ADDRESSES: u32 = 12;
    const ICMP: u8 = 1;
    const ICMP_HAS_PSEUDO_HEADER: bool = false;
    const REDIRECT: u8 = 5;
    const PORT_UNREACHABLE: [u8; 2] = [3, 3];
    const TOO_BIG: [u8; 2] = [3, 4];
    const TIME_EXCEEDED: [u8; 2] = [11, 0];

    #[inline(always)]
    fn is_icmp_error(icmp_type: u8) -> bool {
        matches!(icmp_type, 3 | 11 | 12)
    }

    #[inline(always)]
    fn redirect_quote<C: Bytes>(_: C, icmp: u32) -> Option<u32> {
        Some(icmp + 8)
    }

    #[inline(always)]
    fn is_unicast(&self) -> bool {
        !matches!(self.octets[0], 0 | 224..=239) && self.word(0) != u32::MAX
    }

    #[inline(always)]
    fn is_loopback(&self) -> bool {
        self.octets[0] == 127
    }

    #[inline(always)]
    fn read_header<C: Bytes>(
        context: C,
        header: &mut IpHeader,
        tuple: &mut Tuple<Self>,
    ) -> Option<()> {
        let [first, second, third, source, destination] = context.read::<[u32; 5]>(header.start)?;
        let (first, second) = (u32::from_be(first), u32::from_be(second));
        let header_len = (first >> 24 & 0xf) * 4;
        if first >> 28 != 4 || header_len < Self::HEADER_LEN {
            return None;
        }
        let [hop_limit, protocol, checksum @ ..] = third.to_ne_bytes();
        header.transport = header.start + header_len;
        header.end = header.start + (first & 0xffff);
        header.fragment_id = second >> 16;
        header.fragment = Fragment::new(second as u16 & 0x1fff, second & 0x2000 != 0);
        header.checksum = u16::from_ne_bytes(checksum);
        (header.protocol, header.fragment_protocol, header.hop_limit) =
            (protocol, protocol, hop_limit);
        tuple.source = Self::from_words([source, 0, 0, 0]);
        tuple.destination = Self::from_words([destination, 0, 0, 0]);
        Some(())
    }

    #[inline(always)]
    fn patch_header<C: Bytes>(
        context: C,
        header: &IpHeader,
        addresses: Sum,
        hops: u8,
    ) -> Option<Sum> {
        let old = u16::from_ne_bytes([header.hop_limit, header.protocol]);
        let new = u16::from_ne_bytes([header.hop_limit.wrapping_sub(hops), header.protocol]);
        let hop_limit = Sum::default().replacing(old.into(), new.into());
        let checksum = addresses.and(hop_limit).applied_to(header.checksum);
        context.write(header.start + 8, &[new, checksum])?;
        Some(hop_limit.replacing(header.checksum.into(), checksum.into()))
    }

    #[inline(always)]
    fn write_header<C: Bytes>(
        context: C,
        start: u32,
        addresses: &[Self; 2],
        protocol: u8,
        payload_len: u32,
    ) -> Option<()> {
        const DONT_FRAGMENT: u32 = 0x4000;
        let mut words = [
            (0x4500_0000 | (Self::HEADER_LEN + payload_len)).to_be(),
            DONT_FRAGMENT.to_be(),
            u32::from_ne_bytes([HOP_LIMIT, protocol, 0, 0]),
            addresses[0].word(0),
            addresses[1].word(0),
        ];
        let [high, low] = (!Sum::of(&words).to_u16()).to_ne_bytes();
        words[2] |= u32::from_ne_bytes([0, 0, high, low]);
        context.write(start, &words)
    }
}

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
/// RFC 8200 orders at most five before the transport header.
const MAX_EXTENSIONS: u32 = 6;

impl Ip for V6 {
    const ETHER_TYPE: u16 = 0x86dd;
    const SOCKET_FAMILY: u8 = 10;
    const HEADER_LEN: u32 = 40;
    const ADDRESSES: u32 = 8;
    const ICMP: u8 = 58;
    const ICMP_HAS_PSEUDO_HEADER: bool = true;
    const REDIRECT: u8 = 137;
    const PORT_UNREACHABLE: [u8; 2] = [1, 4];
    const TOO_BIG: [u8; 2] = [2, 0];
    const TIME_EXCEEDED: [u8; 2] = [3, 0];

    #[inline(always)]
    fn is_icmp_error(icmp_type: u8) -> bool {
        matches!(icmp_type, 1..=4)
    }

    #[inline(always)]
    fn redirect_quote<C: Bytes>(context: C, icmp: u32) -> Option<u32> {
        const TARGET_LINK_ADDRESS: u8 = 2;
        let options = icmp + 40;
        let [option, units] = context.read::<[u8; 2]>(options)?;
        let skipped = if option == TARGET_LINK_ADDRESS {
            8 * u32::from(units)
        } else {
            0
        };
        Some(options + skipped + 8)
    }

    #[inline(always)]
    fn is_unicast(&self) -> bool {
        self.octets[0] != 0xff && !self.is(&Self::UNSPECIFIED)
    }

    #[inline(always)]
    fn is_loopback(&self) -> bool {
        self.is(&Self::from_words([0, 0, 0, 1_u32.to_be()]))
    }

    #[inline(always)]
    fn read_header<C: Bytes>(
        context: C,
        header: &mut IpHeader,
        tuple: &mut Tuple<Self>,
    ) -> Option<()> {
        let [first, second, a, b, c, d, e, f, g, h] = context.read::<[u32; 10]>(header.start)?;
        if u32::from_be(first) >> 28 != 6 {
            return None;
        }
        let [len @ .., protocol, hop_limit] = second.to_ne_bytes();
        header.transport = header.start + Self::HEADER_LEN;
        header.end = header.transport + u32::from(u16::from_be_bytes(len));
        (header.protocol, header.hop_limit) = (protocol, hop_limit);
        tuple.source = Self::from_words([a, b, c, d]);
        tuple.destination = Self::from_words([e, f, g, h]);
        (!is_extension(protocol) || (!C::IS_DIRECT && skip_extensions(context, header)))
            .then_some(())
    }

    #[inline(always)]
    fn patch_header<C: Bytes>(context: C, header: &IpHeader, _: Sum, hops: u8) -> Option<Sum> {
        if hops != 0 {
            context.write(header.start + 7, &header.hop_limit.wrapping_sub(hops))?;
        }
        // Only a quoted header's sum is of use, and its hop limit stays.
        Some(Sum::default())
    }

    #[inline(always)]
    fn write_header<C: Bytes>(
        context: C,
        start: u32,
        addresses: &[Self; 2],
        protocol: u8,
        payload_len: u32,
    ) -> Option<()> {
        let second = payload_len << 16 | u32::from(protocol) << 8 | u32::from(HOP_LIMIT);
        context.write(start, &[0x6000_0000_u32.to_be(), second.to_be()])?;
        context.write(start + Self::ADDRESSES, addresses)
    }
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
