//! Traffic through a node. At the far end of its uplink a packet socket sends, and an XDP program
//! counts and drops what comes back for a backend.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::PerCpuArray;
use aya::programs::{Xdp, XdpMode};
use proxy_lab::Host;
use socket2::{Domain, Socket, Type};

use super::frames::{Device, Frame};
use super::{Turn, pin_to_cpu};
use crate::rounds::TimedOut;

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("XDP_OBJECT"));

/// As in the XDP programs.
pub const SINK_PORT: u16 = 9000;
const BATCH: usize = 64;

/// Loads a program of the benchmark's own.
pub fn load(name: &str) -> Result<Ebpf> {
    let mut object = Ebpf::load(OBJECT)?;
    program(&mut object, name)?.load()?;
    Ok(object)
}

pub fn program<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut Xdp> {
    let program = object.program_mut(name).context("no such XDP program")?;
    Ok(program.try_into()?)
}

/// The program stays attached until the result is dropped.
pub fn attach(name: &str, host: &Host, device: &str) -> Result<Ebpf> {
    host.enter(|| {
        let mut object = load(name)?;
        program(&mut object, name)?.attach(device, XdpMode::Driver)?;
        Ok(object)
    })
    .with_context(|| format!("cannot attach the {name} to {device} on {host}"))
}

pub struct Wire<'a> {
    router: &'a Host,
    port: Device,
    sink: Sink<'a>,
}

enum Sink<'a> {
    OnPort(Box<Ebpf>),
    InBackend(&'a Host),
}

impl<'a> Wire<'a> {
    /// On the router's port for `node`.
    pub fn to(node: &Host, router: &'a Host) -> Result<Self> {
        Ok(Self {
            router,
            port: Device::of(router, &node.name)?,
            sink: Sink::OnPort(attach("sink", router, &node.name)?.into()),
        })
    }

    /// The same, but what counts is what gets to `backend`.
    pub fn through(node: &Host, router: &'a Host, backend: &'a Host) -> Result<Self> {
        backend.nft(format!(
            "table inet sink {{ counter received {{}}; chain in {{ type filter hook prerouting priority raw
                udp dport {SINK_PORT} counter name received drop; }}; }}"
        ))?;
        Ok(Self {
            router,
            port: Device::of(router, &node.name)?,
            sink: Sink::InBackend(backend),
        })
    }

    /// Opens each frame's flow, then sends the frames over and over. Returns what arrives in a
    /// second.
    pub fn rate(&self, frames: &[Frame], turn: Turn, limit: Duration) -> Result<f64> {
        let batches: Vec<_> = frames.chunks(BATCH).collect();
        self.router.enter(|| {
            pin_to_cpu(0)?;
            let socket = self.socket()?;
            self.open_flows(&socket, &batches, limit)?;
            let (before, mut next) = (self.received()?, 0);
            let seconds = turn.repeat(|| {
                next = (next + 1) % batches.len();
                Ok(send(&socket, batches[next])?)
            })?;
            Ok((self.received()? - before) as f64 / seconds)
        })
    }

    /// The first pass may lose frames to a neighbour that is not known yet.
    fn open_flows(&self, socket: &Socket, batches: &[&[Frame]], limit: Duration) -> Result<()> {
        let start = Instant::now();
        let pass = || {
            let before = self.received()?;
            for batch in batches {
                send(socket, batch)?;
                ensure!(start.elapsed() < limit, TimedOut(limit));
            }
            Ok(self.received()? - before)
        };
        pass()?;
        let (sent, arrived) = ((batches.len() * BATCH) as u64, pass()?);
        ensure!(
            arrived >= sent - sent / 100,
            "only {arrived} of {sent} packets arrived"
        );
        Ok(())
    }

    fn received(&self) -> Result<u64> {
        let map = match &self.sink {
            Sink::OnPort(sink) => sink.map("received").context("the sink has no map")?,
            Sink::InBackend(backend) => {
                let script = "nft --json list counter inet sink received | jq '.nftables[1].counter.packets'";
                return Ok(backend.sh(script)?.trim().parse()?);
            }
        };
        Ok(PerCpuArray::<_, u64>::try_from(map)?
            .get(&0, 0)?
            .iter()
            .sum())
    }

    /// With no protocol, it receives nothing.
    fn socket(&self) -> Result<Socket> {
        let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_ifindex: self.port.index.try_into()?,
            // SAFETY: every field is a number.
            ..unsafe { mem::zeroed() }
        };
        let length = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the address has that length.
        let result = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) };
        ensure!(result == 0, io::Error::last_os_error());
        Ok(socket)
    }
}

/// Sends a whole batch, repeating `frames` if they are too few.
fn send(socket: &Socket, frames: &[Frame]) -> io::Result<()> {
    let mut parts: [_; BATCH] = std::array::from_fn(|index| libc::iovec {
        iov_base: frames[index % frames.len()].as_ptr().cast_mut().cast(),
        iov_len: size_of::<Frame>(),
    });
    let mut messages = parts.each_mut().map(|part| {
        // SAFETY: all zeros are a message with no address, data or control part.
        let mut message: libc::mmsghdr = unsafe { mem::zeroed() };
        (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (part, 1);
        message
    });
    // SAFETY: each message points to a part, and that to a frame, which outlive the call.
    let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), messages.as_mut_ptr(), BATCH as _, 0) };
    match io::Error::last_os_error() {
        // A full queue is a loss like any other, which the sink's count shows.
        error if sent < 0 && error.raw_os_error() != Some(libc::ENOBUFS) => Err(error),
        _ => Ok(()),
    }
}
