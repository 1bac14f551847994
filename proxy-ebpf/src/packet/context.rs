//! What the code that TC and XDP share needs of a packet.

use core::ffi::c_void;

use proxy_common::checksum::Sum;
use proxy_common::{Macs, Protocol, Stored, V4, V6};

/// Types for which any bytes are a value.
pub trait Plain: Copy {}

impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for Macs {}
impl Plain for V4 {}
impl Plain for V6 {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

/// How a rewrite changed what a TCP or UDP checksum covers.
pub struct Change {
    pub pseudo_header: Sum,
    pub ports: Sum,
    /// The IP header's own checksum has made up for the addresses.
    pub has_ip_checksum: bool,
}

/// A way to a packet's bytes. Offsets count from the start of the frame.
pub trait Bytes: Copy {
    /// Quick, but only for whole TCP, UDP and SCTP packets whose headers lie near the start.
    const IS_DIRECT: bool;

    /// Whether the packet is at least this long.
    fn reaches(self, end: u32) -> bool;

    /// The length of a packet that segmentation offload has made too long for its length field.
    #[inline(always)]
    fn oversize(self, _ip_start: u32) -> Option<u32> {
        None
    }

    fn read<T: Plain>(self, offset: u32) -> Option<T>;

    fn write<T: Stored>(self, offset: u32, value: &T) -> Option<()>;

    /// Brings the checksum at `offset`, now `old`, up to date.
    fn patch_checksum(
        self,
        offset: u32,
        old: u16,
        change: &Change,
        protocol: Protocol,
    ) -> Option<()>;
}

pub trait Context: Bytes {
    const IS_XDP: bool;

    fn raw(self) -> *mut c_void;

    fn device(self) -> u32;

    /// Whether the device has taken the frame for the node's own. XDP runs before it has.
    fn is_for_host(self) -> bool;
}

/// Reads a field of a context. The verifier rewrites each such access, so it must stay one load.
macro_rules! field {
    ($context:expr, $field:ident) => {
        // SAFETY: the kernel's context is valid while the program runs.
        unsafe { (&raw const (*$context.0).$field).read_volatile() }
    };
}

pub(super) use field;
