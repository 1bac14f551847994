//! Whether somebody else has a filter chain in a forwarded packet's way.

use std::io;

use libc::{NF_INET_FORWARD, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING};
use netlink_packet_netfilter::NetfilterProtoFamily::{IPv4, IPv6, Inet, Unspec};

use crate::host::kernel::families;
use crate::netfilter::legacy;
use crate::netfilter::nftables::{self, StoredChain};
use crate::rules::TABLE;

#[derive(Default)]
pub struct ForwardRules {
    /// One such chain of nftables. Asking for it is much quicker than listing all.
    known: Option<StoredChain>,
}

impl ForwardRules {
    pub fn exist(&mut self, others_have_committed: bool) -> io::Result<bool> {
        let must_list = match &self.known {
            Some(chain) => !nftables::has_chain(chain.family, &chain.table, &chain.name)?,
            None => others_have_committed,
        };
        if must_list {
            self.known = nftables::chains(Unspec)?.into_iter().find(sees_forwarded);
        }
        let mut exist = self.known.is_some();
        for family in families() {
            exist = exist || (legacy::existing_tables(family)?.iter()).any(|table| table != "nat");
        }
        Ok(exist)
    }
}

fn sees_forwarded(chain: &StoredChain) -> bool {
    let is_on_the_way = |(hook, _)| {
        matches!(
            hook as i32,
            NF_INET_PRE_ROUTING | NF_INET_FORWARD | NF_INET_POST_ROUTING
        )
    };
    matches!(chain.family, IPv4 | IPv6 | Inet)
        && chain.hook.is_some_and(is_on_the_way)
        && !chain.is_nat
        && !chain.table.starts_with(TABLE)
}
