//! A packet as the other modules see it.

use core::ops::Deref;

use proxy_common::{Device, Hop, Macs, Protocol, Side, Tuple};

use super::context::Bytes;
use super::family::Ip;
use super::ip::IpHeader;
use super::skb::{InPlace, Skb};

/// A packet whose headers are whole and consistent.
pub struct Packet<'a, C, A> {
    pub context: C,
    pub headers: &'a Headers<A>,
}

impl<C, A> Deref for Packet<'_, C, A> {
    type Target = Headers<A>;

    #[inline(always)]
    fn deref(&self) -> &Headers<A> {
        self.headers
    }
}

/// What we have read of a packet.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Headers<A> {
    /// For an ICMP error, that of a reply to the packet it quotes: the error travels the same way.
    pub tuple: Tuple<A>,
    pub ip: IpHeader,
    /// TCP's sequence number, or the tag that an SCTP INIT proposes.
    pub sequence: u32,
    pub transport_len: u32,
    /// TCP's or UDP's, as it lies in memory.
    pub checksum: u16,
    /// The low half of TCP's acknowledgement number.
    pub acknowledged: u16,
    pub kind: Kind,
    pub signal: Signal,
    /// TC could reach the headers directly.
    pub in_place: bool,
    /// UDP, or a segment that only acknowledges, carries data and leaves its window open.
    pub is_plain: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// TCP, UDP or SCTP, with its header.
    Transport,
    /// Its tuple lacks protocol and ports until they are looked up.
    LaterFragment,
    IcmpError,
    IcmpRedirect,
}

/// What a packet means for its connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    None,
    /// A bare SYN, or an INIT.
    Open,
    /// A SYN with an ACK.
    Accept,
    Fin,
    Reset,
}

impl<A> Headers<A> {
    /// Whether it may be a flow's first. No other may open one: a reply to the node's own connection can
    /// arrive on a NodePort's number.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        self.kind == Kind::Transport
            && (self.signal == Signal::Open || self.tuple.protocol == Protocol::Udp)
    }

    /// For a flow's packet. We meet requests on ingress, and replies on egress.
    #[inline(always)]
    pub fn is_request(&self) -> bool {
        self.tuple.side == Side::Ingress
    }

    /// The sequence number after a TCP segment's data.
    #[inline(always)]
    pub fn data_end(&self) -> u32 {
        self.sequence
            .wrapping_add(self.ip.end - self.ip.transport - self.transport_len)
    }
}

impl<A: Ip> Packet<'_, Skb, A> {
    #[inline(always)]
    pub fn has_ethernet(&self) -> bool {
        self.ip.start != 0
    }

    /// Whether a frame that has come in is for the node, and not for a guest on the same link.
    #[inline(always)]
    pub fn is_for(&self, device: &Device) -> bool {
        self.context.is_for_host() || (self.has_ethernet() && self.context.has_mac(0, device.mac))
    }

    /// The sender's device, with the Ethernet addresses that an answer would have.
    #[inline(always)]
    pub fn way_back(&self) -> Hop {
        let macs = if self.has_ethernet() {
            InPlace(self.context).read::<Macs>(0)
        } else {
            None
        };
        let Macs {
            destination,
            source,
        } = macs.unwrap_or_default();
        Hop {
            device: self.context.attachment().device,
            macs: Macs {
                destination: source,
                source: destination,
            },
        }
    }

    /// The size of the largest IP packet that this one becomes on a wire.
    #[inline(always)]
    pub fn wire_len(&self) -> u32 {
        match self.context.gso_size() {
            0 => self.ip.len(),
            segment => self.ip.transport - self.ip.start + self.transport_len + segment,
        }
    }
}
