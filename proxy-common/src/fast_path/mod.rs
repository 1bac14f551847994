//! The fast path: a cache, from how a packet arrives to what the stack last made of one like it.

mod cache;
mod exclusion;

pub use cache::*;
pub use exclusion::*;

/// The bits of [`crate::Device::fast_path`]. The first three are also those of [`Entry::hooks`].
pub mod device {
    /// XDP may send from here and to here.
    pub const XDP: u8 = 1;
    /// So may TC.
    pub const TC: u8 = 1 << 1;
    /// A pod's veth that does nothing to a packet, so one may go straight to its other end.
    pub const PEER: u8 = 1 << 2;
    /// Conntrack puts up with the segments that it misses.
    pub const TCP: u8 = 1 << 3;
    /// Somebody else has a TC program or filter here.
    pub const IS_SHARED: u8 = 1 << 4;
}
