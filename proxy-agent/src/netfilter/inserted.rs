//! Which rules others have put into iptables' tables with `-I`, and not with `-A`.
//!
//! The first rule makes its built-in chain, and only then can our jump go there. kube-proxy's would have been there
//! already, so it would be behind what was inserted and ahead of what was appended.

use std::collections::HashSet;
use std::io;
use std::os::fd::AsRawFd;

use libc::{NFNL_SUBSYS_NFTABLES, NFT_MSG_NEWRULE, NLM_F_APPEND, nlmsghdr};
use nix::sys::socket::{MsgFlags, recv};
use rtnetlink::packet_core::{NetlinkBuffer, NetlinkHeader, Parseable};
use rtnetlink::sys::Socket;

use super::changes;
use crate::host::netlink::Attributes;

/// The default hears of none.
#[derive(Default)]
pub struct Inserted {
    socket: Option<Socket>,
    /// Those of iptables-nft, by family, table and handle.
    rules: HashSet<(u8, String, u64)>,
}

impl Inserted {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            socket: Some(changes::listen_to_others()?),
            rules: HashSet::new(),
        })
    }

    pub fn contains(&mut self, family: u8, table: &str, handle: u64) -> bool {
        self.catch_up();
        self.rules.contains(&(family, table.into(), handle))
    }

    /// Runs a pass that puts every jump in place. Handles are used again after that.
    pub fn during<T>(&mut self, pass: impl FnOnce(&mut Self) -> T) -> T {
        self.catch_up();
        let result = pass(self);
        self.rules.clear();
        result
    }

    /// What the kernel has had to drop counts as appended.
    fn catch_up(&mut self) {
        let Some(socket) = &self.socket else { return };
        let mut buffer = vec![0; 1 << 16];
        loop {
            let mut notices = match recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
                Ok(len) => &buffer[..len],
                Err(nix::Error::ENOBUFS | nix::Error::EINTR) => continue,
                Err(_) => return,
            };
            while let Ok(header) =
                NetlinkBuffer::new_checked(&notices).and_then(|it| NetlinkHeader::parse(&it))
                && let len = (header.length as usize).max(size_of::<nlmsghdr>())
                && let Some(payload) = notices.get(size_of::<nlmsghdr>()..len)
            {
                self.rules.extend(inserted_rule(&header, payload));
                notices = notices.get(len.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn inserted_rule(header: &NetlinkHeader, payload: &[u8]) -> Option<(u8, String, u64)> {
    const TABLE: u16 = 1;
    const HANDLE: u16 = 3;
    let (&[family, ..], attributes) = payload.split_first_chunk::<4>()?;
    let attributes = Attributes::new(attributes);
    let table = attributes.text(TABLE);
    let is_inserted = i32::from(header.message_type) == NFNL_SUBSYS_NFTABLES << 8 | NFT_MSG_NEWRULE
        && i32::from(header.flags) & NLM_F_APPEND == 0
        && matches!(&*table, "filter" | "nat");
    is_inserted.then_some((family, table, u64::from_be_bytes(attributes.array(HANDLE)?)))
}
