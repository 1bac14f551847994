//! `BPF_PROG_TEST_RUN` on a program that someone else has loaded.
//!
//! The kernel's own repetition would feed a program the packet that it has just translated, so each
//! run is a call of its own, and its time includes reading the clock.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Result, ensure};
use aya::programs::{ProgramFd, ProgramInfo};
use proxy_lab::Host;

use super::frames::{Device, Frame, ends};
use super::pin_to_cpu;

const BPF_PROG_TEST_RUN: libc::c_int = 10;

/// The start of that command's part of `bpf_attr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    prog_fd: i32,
    retval: u32,
    data_size_in: u32,
    data_size_out: u32,
    data_in: u64,
    data_out: u64,
    repeat: u32,
    duration: u32,
    ctx_size_in: u32,
    ctx_size_out: u32,
    ctx_in: u64,
    ctx_out: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Translated,
    Untouched,
}

/// A program, as it runs on one of a node's devices.
pub struct Hook<'a> {
    node: &'a Host,
    program: ProgramFd,
    context: Vec<u32>,
}

impl<'a> Hook<'a> {
    pub fn tc(
        node: &'a Host,
        program: &ProgramInfo,
        came_by: &Device,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self {
            node,
            program: program.fd()?,
            // `__sk_buff`, up to `ingress_ifindex` and `ifindex`.
            context: vec![0, 0, 0, 0, 0, 0, 0, 0, 0, came_by.index, device.index],
        })
    }

    pub fn xdp(node: &'a Host, program: &ProgramInfo, device: &Device) -> Result<Self> {
        Ok(Self {
            node,
            program: program.fd()?,
            // `xdp_md`, with `data_end` and `ingress_ifindex`.
            context: vec![0, size_of::<Frame>() as u32, 0, device.index, 0, 0],
        })
    }

    /// What becomes of a frame.
    pub fn pass(&self, frame: &Frame) -> Result<Frame> {
        self.node.enter(|| Ok(self.run(frame)?.0))
    }

    /// A time for a path other than the one that was meant is an error.
    pub fn mean_nanos(&self, frames: &[Frame], expected: Fate) -> Result<f64> {
        self.node.enter(|| {
            pin_to_cpu(0)?;
            let mut total = 0.0;
            for frame in frames {
                let (result, nanos) = self.run(frame)?;
                let fate = if ends(&result)? == ends(frame)? {
                    Fate::Untouched
                } else {
                    Fate::Translated
                };
                ensure!(fate == expected, "a packet was {fate:?}, not {expected:?}");
                total += f64::from(nanos);
            }
            Ok(total / frames.len() as f64)
        })
    }

    fn run(&self, frame: &Frame) -> Result<(Frame, u32)> {
        let mut result: Frame = [0; _];
        let mut attributes = Attributes {
            prog_fd: self.program.as_fd().as_raw_fd(),
            data_size_in: frame.len() as u32,
            data_size_out: result.len() as u32,
            data_in: frame.as_ptr() as u64,
            data_out: result.as_mut_ptr() as u64,
            ctx_size_in: size_of_val(&*self.context) as u32,
            ctx_in: self.context.as_ptr() as u64,
            ..Attributes::default()
        };
        let size = size_of::<Attributes>();
        // SAFETY: each address in the attributes is of a live buffer with the size given beside it.
        let status =
            unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut attributes, size) };
        ensure!(status == 0, io::Error::last_os_error());
        Ok((result, attributes.duration))
    }
}
