//! Keeping values off the stack. BPF has ten registers, and the compiler likes to load everything
//! first and use it later.

use core::arch::asm;
use core::mem::{MaybeUninit, transmute};
use core::ptr;

use proxy_common::Stored;
use proxy_common::checksum::Sum;

/// An assignment that stores each word before it loads the next.
#[inline(always)]
pub fn copy<T: Copy>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() >= align_of::<u32>()) };
    let (to, from) = (
        ptr::from_mut(to).cast::<MaybeUninit<u32>>(),
        ptr::from_ref(from).cast::<MaybeUninit<u32>>(),
    );
    for index in 0..size_of::<T>() / size_of::<u32>() {
        // SAFETY: each word lies within a `T` at both ends, and is aligned.
        unsafe {
            to.add(index)
                .write_volatile(from.add(index).read_volatile())
        };
    }
}

/// A plain fill would become a slow loop over bytes.
#[inline(always)]
pub fn clear<T: Stored>(value: &mut T) {
    const { assert!(align_of::<T>() >= align_of::<u32>()) };
    for index in 0..size_of::<T>() / size_of::<u32>() {
        // SAFETY: each word lies within the value, and is aligned. What is stored in a map starts as zeros.
        unsafe {
            ptr::from_mut(value)
                .cast::<u32>()
                .add(index)
                .write_volatile(0)
        };
    }
}

/// Has a sum added up here, so that its terms need not be kept.
#[inline(always)]
pub fn add_up(sum: Sum) -> Sum {
    // SAFETY: a `Sum` is one `u64`, with any value, and the assembly changes nothing.
    unsafe {
        let mut word = transmute::<Sum, u64>(sum);
        asm!("{0} = {0}", inout(reg) word, options(nostack));
        transmute::<u64, Sum>(word)
    }
}
