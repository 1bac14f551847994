//! What the agent and our rules tell the fast path, and what that reports.

// Bits of a value in `fast_devices`. The first three are also those of `NatEntry::fast_hooks`.

/// XDP may send from here and to here.
pub const XDP: u8 = 1;
/// So may TC.
pub const TC: u8 = 1 << 1;
/// A pod's veth with no qdisc, so a packet may go straight to its other end.
pub const PEER: u8 = 1 << 2;
/// Conntrack puts up with the segments that it misses.
pub const TCP: u8 = 1 << 3;
/// Only for the tools: somebody else has a TC program or filter here.
pub const IS_SHARED: u8 = 1 << 4;
/// A pod's veth. Whatever `--detect-local-mode` says, its flows are not for the tunnel.
pub const IS_PODS: u8 = 1 << 5;

/// In `skb->priority`: conntrack has a helper for this connection, which must see every packet.
pub const HAS_HELPER: u32 = 0x0ebb_0000;

/// The index in `counters` of the packets that took the fast path in TC.
pub const PACKETS: u32 = crate::COUNTER_SLOTS as u32 - 1;
