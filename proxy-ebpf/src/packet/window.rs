//! A packet's first bytes, read and written in place.
//!
//! One call to a helper costs about as much as a whole rewrite, so the common packets avoid them.

use core::arch::asm;

use proxy_common::{Macs, Stored, V4, V6};

/// Types for which any bytes are a value.
pub trait Plain: Copy {}

impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for Macs {}
impl Plain for V4 {}
impl Plain for V6 {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

/// Further in, the verifier would lose track of an offset.
const REACH: u32 = 0xff;

/// The addresses of a packet's first byte, and of the one past the last that lies in one piece.
#[derive(Clone, Copy)]
pub struct Window(pub usize, pub usize);

impl Window {
    #[inline(always)]
    pub fn len(self) -> u32 {
        (self.1 - self.0) as u32
    }

    #[inline(always)]
    pub fn read<T: Plain>(self, offset: u32) -> Option<T> {
        // SAFETY: `at` checked the bounds, and any bytes make a `Plain` type.
        self.at::<T>(offset).map(|from| unsafe { from.read() })
    }

    #[inline(always)]
    pub fn write<T: Stored>(self, offset: u32, value: &T) -> Option<()> {
        // SAFETY: `at` checked the bounds, and the kernel unshares a packet for a program that writes.
        self.at::<T>(offset).map(|to| unsafe { to.write(*value) })
    }

    /// The pointer may be unaligned. BPF allows that in packets on x86-64 and arm64, whereas
    /// `read_unaligned` would be compiled to a load for each byte.
    #[inline(always)]
    fn at<T>(self, offset: u32) -> Option<*mut T> {
        let mut bounded = offset as usize;
        // SAFETY: one instruction on one register. The compiler would drop a mask that it could see.
        unsafe { asm!("{} &= {}", inout(reg) bounded, const REACH, options(pure, nomem, nostack)) };
        let address = self.0 + bounded;
        (offset <= REACH && address + size_of::<T>() <= self.1).then_some(address as *mut T)
    }
}
