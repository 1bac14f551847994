//! The programs. A packet enters by `hooks`; `service` finds its frontend and picks a backend,
//! `flow` remembers that, and `nat` rewrites and sends it, with what `packet` has read of it.
//! `tunnel` takes some to their backend's node. `docs/architecture.md` follows one through.

#![no_std]
#![no_main]
#![expect(
    internal_features,
    reason = "the BPF target has atomics only as intrinsics"
)]
#![feature(asm_experimental_arch, core_intrinsics)]

mod hooks;

mod flow;
mod nat;
mod packet;
mod service;
mod tunnel;

mod fib;
mod global;
mod kernel;
mod maps;
mod report;
mod spill;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Unreachable: the verifier refuses any program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
