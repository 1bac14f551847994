//! Sockets that belong to a host's cgroup as well as to its network namespace.
//!
//! A socket takes its cgroup from the process that makes it, and socket hooks go by the cgroup.
//! So each host has a small process that makes sockets and passes them back.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, Protocol, Socket, Type};

const ONE_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

pub(crate) struct SocketMaker {
    process: Child,
    orders: UnixStream,
}

impl SocketMaker {
    /// `command` says where the process lives. Its program is never run: the fork does the work.
    pub fn start(mut command: Command) -> io::Result<Self> {
        let (orders, theirs) = UnixStream::pair()?;
        command.stdin(OwnedFd::from(theirs));
        // SAFETY: `fill_orders` only makes system calls and never returns, so nothing in the fork
        // uses the descriptors that are closed. Closing them is also what lets `spawn` return.
        unsafe {
            command.pre_exec(|| {
                libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0);
                _ = fill_orders(std::os::fd::BorrowedFd::borrow_raw(0));
                libc::_exit(0)
            })
        };
        Ok(Self {
            process: command.spawn()?,
            orders,
        })
    }

    pub fn make(
        &mut self,
        domain: Domain,
        kind: Type,
        protocol: Option<Protocol>,
    ) -> io::Result<Socket> {
        let order = [domain.into(), kind.into(), protocol.map_or(0, i32::from)];
        self.orders
            .write_all(order.map(i32::to_ne_bytes).as_flattened())?;

        let mut errno = [0; 4];
        let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            &self.orders,
            &mut [IoSliceMut::new(&mut errno)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let socket = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        // The second reply says that the maker has closed its copy, so that ours is the only one.
        rustix::io::read(&self.orders, &mut [0])?;
        socket
            .map(Socket::from)
            .ok_or_else(|| io::Error::from_raw_os_error(i32::from_ne_bytes(errno)))
    }
}

impl Drop for SocketMaker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn fill_orders(orders: impl AsFd) -> io::Result<()> {
    let mut order = [[0; 4]; 3];
    while rustix::io::read(&orders, order.as_flattened_mut())? > 0 {
        let [domain, kind, protocol] = order.map(i32::from_ne_bytes);
        deliver(
            &orders,
            Socket::new(domain.into(), kind.into(), Some(protocol.into())),
        )?;
        rustix::io::write(&orders, &[0])?;
    }
    Ok(())
}

fn deliver(orders: impl AsFd, made: io::Result<Socket>) -> io::Result<()> {
    let descriptor = made.as_ref().ok().map(Socket::as_fd);
    let errno = made
        .as_ref()
        .err()
        .and_then(io::Error::raw_os_error)
        .unwrap_or(0);
    let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    net::sendmsg(
        orders,
        &[IoSlice::new(&errno.to_ne_bytes())],
        &mut control,
        SendFlags::empty(),
    )?;
    Ok(())
}
