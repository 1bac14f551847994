//! `BPF_PROG_TEST_RUN`: the kernel runs a program on one frame, as if it were on a given device.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::network::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Ingress,
    Egress,
    Xdp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next program, and the stack.
    Pass,
    Drop,
    /// Out of a device, around the stack.
    Send,
}

#[repr(C)]
#[derive(Default)]
struct Attr {
    program: u32,
    verdict: i32,
    size_in: u32,
    size_out: u32,
    data_in: u64,
    data_out: u64,
    repeat: u32,
    duration: u32,
    context_size_in: u32,
    context_size_out: u32,
    context_in: u64,
    context_out: u64,
}

/// Fails for a frame that the kernel would not give to a program.
pub fn run(
    program: &OwnedFd,
    hook: Hook,
    device: Device,
    frame: &[u8],
) -> io::Result<(Verdict, Vec<u8>)> {
    run_for_mark(program, hook, device, frame).map(|(verdict, out, _)| (verdict, out))
}

/// Also returns the firewall mark that a TC program leaves.
pub fn run_for_mark(
    program: &OwnedFd,
    hook: Hook,
    device: Device,
    frame: &[u8],
) -> io::Result<(Verdict, Vec<u8>, u32)> {
    const PROG_TEST_RUN: libc::c_int = 10;
    let index = device.index();
    // The leading words of `xdp_md` or `__sk_buff`.
    let context: &[u32] = match hook {
        Hook::Xdp => &[0, frame.len() as u32, 0, index, 0, 0],
        Hook::Ingress => &[0, 0, 0, 0, 0, 0, 0, 0, 0, index, index],
        Hook::Egress => &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, index],
    };
    let mut out = vec![0_u8; frame.len() + 2048];
    let mut context_out = [0_u32; 64];
    let mut attr = Attr {
        context_size_out: size_of_val(&context_out) as u32,
        context_out: context_out.as_mut_ptr() as u64,
        program: program.as_raw_fd() as u32,
        size_in: frame.len() as u32,
        size_out: out.len() as u32,
        data_in: frame.as_ptr() as u64,
        data_out: out.as_mut_ptr() as u64,
        context_size_in: size_of_val(context) as u32,
        context_in: context.as_ptr() as u64,
        ..Attr::default()
    };
    // SAFETY: each address in `attr` is valid for the size that goes with it.
    if unsafe {
        libc::syscall(
            libc::SYS_bpf,
            PROG_TEST_RUN,
            &raw mut attr,
            size_of::<Attr>(),
        )
    } != 0
    {
        return Err(io::Error::last_os_error());
    }
    out.truncate(attr.size_out as usize);
    // `TC_ACT_OK` is missing on purpose: it would keep the packet from the device's other programs.
    let verdict = match (hook, attr.verdict) {
        (Hook::Xdp, 2) | (Hook::Ingress | Hook::Egress, -1) => Verdict::Pass,
        (Hook::Xdp, 1) | (Hook::Ingress | Hook::Egress, 2) => Verdict::Drop,
        (Hook::Xdp, 3 | 4) | (Hook::Ingress | Hook::Egress, 7) => Verdict::Send,
        (_, verdict) => panic!("{hook:?} returned {verdict}"),
    };
    Ok((verdict, out, context_out[2]))
}
