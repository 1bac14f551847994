//! Requests to the kernel's routing netlink, and word of changes from it.

use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{Socket, SocketAddr};
use tokio::io::unix::AsyncFd;
use tracing::warn;

/// A blocking client: it is used where attaching blocks anyway.
pub struct Netlink {
    socket: Socket,
    sequence: u32,
}

impl Netlink {
    pub fn connect() -> Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE).context("cannot open a netlink socket")?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self {
            socket,
            sequence: 0,
        })
    }

    /// The kernel then applies a dump's filters, and refuses a request that has stray fields.
    pub fn connect_strictly() -> Result<Self> {
        let netlink = Self::connect()?;
        netlink.socket.set_netlink_get_strict_chk(true)?;
        Ok(netlink)
    }

    pub fn ask(&mut self, request: RouteNetlinkMessage) -> io::Result<Option<RouteNetlinkMessage>> {
        Ok(self.exchange(request, NLM_F_ACK)?.pop())
    }

    pub fn dump(&mut self, request: RouteNetlinkMessage) -> io::Result<Vec<RouteNetlinkMessage>> {
        self.exchange(request, NLM_F_DUMP)
    }

    pub fn change(&mut self, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.exchange(request, flags | NLM_F_ACK).map(drop)
    }

    fn exchange(
        &mut self,
        request: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Vec<RouteNetlinkMessage>> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request = NetlinkMessage::from(request);
        (request.header.flags, request.header.sequence_number) =
            (flags | NLM_F_REQUEST, self.sequence);
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let mut answers = Vec::new();
        loop {
            let (datagram, _) = self.socket.recv_from_full()?;
            for message in split(&datagram) {
                match NetlinkMessage::<RouteNetlinkMessage>::deserialize(message) {
                    Ok(message) if message.header.sequence_number != self.sequence => {}
                    Ok(message) => match message.payload {
                        NetlinkPayload::InnerMessage(answer) => answers.push(answer),
                        NetlinkPayload::Error(error) if error.code.is_some() => {
                            return Err(error.to_io());
                        }
                        NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(answers),
                        _ => {}
                    },
                    // One odd device must not hide the others.
                    Err(error) => warn!("skipping a netlink message that cannot be read: {error}"),
                }
            }
        }
    }
}

/// For a deletion, where what is gone already is no failure.
pub fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    let gone = [libc::ENOENT, libc::ESRCH, libc::ENODEV, libc::EADDRNOTAVAIL];
    match result {
        Err(error)
            if error
                .raw_os_error()
                .is_some_and(|code| gone.contains(&code)) =>
        {
            Ok(())
        }
        result => result,
    }
}

/// The messages in a datagram. Each starts with its length.
fn split(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = u32::from_ne_bytes(*datagram.first_chunk()?) as usize;
        let message = datagram.get(..len).filter(|message| !message.is_empty())?;
        datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// Tells that a device, an address or a route has changed. The reader lists them afresh, so it does not
/// matter which, nor that the kernel drops notices when they come too fast.
pub struct Changes(AsyncFd<Socket>);

impl Changes {
    const DEVICES: i32 = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;

    pub fn of_devices() -> Result<Self> {
        Self::subscribe(Self::DEVICES)
    }

    pub fn of_devices_and_routes() -> Result<Self> {
        Self::subscribe(Self::DEVICES | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE)
    }

    fn subscribe(groups: i32) -> Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket
            .bind(&SocketAddr::new(0, groups as u32))
            .context("cannot listen for changes of devices")?;
        socket.set_non_blocking(true)?;
        // SAFETY: the socket owns its descriptor, and never replaces it.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    pub async fn next(&mut self) -> io::Result<()> {
        let mut ready = self
            .0
            .ready(tokio::io::Interest::READABLE | tokio::io::Interest::ERROR)
            .await?;
        loop {
            match nix::sys::socket::recv(
                self.0.as_raw_fd(),
                &mut [0],
                nix::sys::socket::MsgFlags::empty(),
            ) {
                Ok(_) | Err(nix::Error::ENOBUFS | nix::Error::EINTR) => {}
                Err(nix::Error::EAGAIN) => break,
                Err(error) => return Err(error.into()),
            }
        }
        ready.clear_ready();
        Ok(())
    }
}
