//! A packet's [`Key`]. It is compared and written a field at a time, since it is too large for the stack.

use proxy_common::fast_path::Key;
use proxy_common::{Family, Macs, Protocol};

use crate::packet::{Bytes, Context, Frame, Headers, InPlace, Ip, Skb};
use crate::spill::copy;

/// What a hook knows of a packet beside its bytes.
pub trait Hook: Context {
    fn bytes(self) -> impl Bytes;
    fn mark(self) -> u32;
    fn priority(self) -> u32;
    fn has_vlan_tag(self) -> bool;
}

impl Hook for Skb {
    #[inline(always)]
    fn bytes(self) -> impl Bytes {
        InPlace(self)
    }

    #[inline(always)]
    fn mark(self) -> u32 {
        self.mark()
    }

    #[inline(always)]
    fn priority(self) -> u32 {
        self.priority()
    }

    #[inline(always)]
    fn has_vlan_tag(self) -> bool {
        self.has_vlan_tag()
    }
}

/// A VLAN tag is in the frame, since the agent has NICs leave it there.
impl Hook for Frame {
    #[inline(always)]
    fn bytes(self) -> impl Bytes {
        self
    }

    #[inline(always)]
    fn mark(self) -> u32 {
        0
    }

    #[inline(always)]
    fn priority(self) -> u32 {
        0
    }

    #[inline(always)]
    fn has_vlan_tag(self) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub struct Arrival<'a, H, A> {
    pub hook: H,
    pub packet: &'a Headers<A>,
    pub is_in_tunnel: bool,
}

impl<'a, H: Hook, A: Ip> Arrival<'a, H, A> {
    /// `None` for a packet that only the stack can forward.
    #[inline(always)]
    pub fn new(hook: H, packet: &'a Headers<A>, is_in_tunnel: bool) -> Option<Self> {
        let has_options = packet.ip.transport != packet.ip.start + A::HEADER_LEN;
        (!has_options && packet.tuple.protocol != Protocol::Sctp && !hook.has_vlan_tag()).then_some(
            Self {
                hook,
                packet,
                is_in_tunnel,
            },
        )
    }

    #[inline(always)]
    pub fn has(self, key: &Key<A>) -> bool {
        let Self { hook, packet, .. } = self;
        let tuple = &packet.tuple;
        key.tuple.source_port == tuple.source_port
            && key.tuple.destination_port == tuple.destination_port
            && key.tuple.source.is(&tuple.source)
            && key.tuple.destination.is(&tuple.destination)
            && key.tuple.protocol == tuple.protocol
            && key.device == hook.device()
            && hook
                .bytes()
                .read::<Macs>(0)
                .is_some_and(|macs| macs.is(&key.macs))
            && class(hook.bytes(), packet) == Some(key.class)
            && key.hop_limit == packet.ip.hop_limit.into()
            && key.mark == hook.mark()
            && key.priority == hook.priority()
            && key.is_in_tunnel == self.is_in_tunnel
    }

    #[inline(always)]
    pub fn write(self, key: &mut Key<A>) -> Option<()> {
        let Self { hook, packet, .. } = self;
        copy(&mut key.tuple, &packet.tuple);
        key.macs = hook.bytes().read(0)?;
        key.class = class(hook.bytes(), packet)?;
        (key.device, key.mark, key.priority) = (hook.device(), hook.mark(), hook.priority());
        (key.hop_limit, key.is_in_tunnel) = (packet.ip.hop_limit.into(), self.is_in_tunnel);
        Some(())
    }
}

#[inline(always)]
pub fn class<A: Ip>(frame: impl Bytes, packet: &Headers<A>) -> Option<u32> {
    let without_ecn: u32 = match A::FAMILY {
        Family::V4 => 0xfffc_0000,
        Family::V6 => 0xffcf_ffff,
    };
    Some(frame.read::<u32>(packet.ip.start)? & without_ecn.to_be())
}
