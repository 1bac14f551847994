//! What the agent tells the fast path, and what that reports.

// Bits of a value in `fast_devices`, and of `NatEntry::fast_hooks`.

/// Our XDP program runs there.
pub const XDP: u8 = 1;
/// Nothing comes after us on ingress.
pub const TC: u8 = 1 << 1;
/// A pod's veth with nothing on its egress, so a packet may go straight to its other end.
pub const PEER: u8 = 1 << 2;
/// Conntrack puts up with the segments that it misses.
pub const TCP: u8 = 1 << 3;

/// The index in `counters` of the packets that took it in TC.
pub const PACKETS: u32 = crate::COUNTER_SLOTS as u32 - 1;
