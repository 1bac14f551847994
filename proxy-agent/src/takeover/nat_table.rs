//! An nftables table that lasts as long as connections from kube-proxy's time do.
//!
//! Conntrack translates those only while the node has some NAT chain, so this table holds one. Its
//! presence also records that a takeover is not finished.

use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use netlink_packet_netfilter::nftables::{InetHookNumber, NfTablesMessage};
use rtnetlink::packet_core::NLM_F_CREATE;

use crate::datapath::host::netfilter::expression::{equals, expression};
use crate::datapath::host::netfilter::nftables::{
    base_chain, commit, delete_table, has_table, table,
};

pub const TABLE: &str = "ebpf-proxy-takeover";

pub fn exists() -> io::Result<bool> {
    has_table(Inet, TABLE)
}

pub fn delete() -> io::Result<()> {
    delete_table(Inet, TABLE)
}

/// Its one rule, `ct direction original`, does nothing but keep connection tracking on.
pub fn add() -> io::Result<()> {
    const CT_REGISTER: u16 = 1;
    const CT_KEY: u16 = 2;
    if exists()? {
        return Ok(());
    }
    let load = [
        (CT_REGISTER, libc::NFT_REG_1),
        (CT_KEY, libc::NFT_CT_DIRECTION),
    ];
    let (hook, rules) = (
        InetHookNumber::PreRouting,
        vec![vec![expression("ct", &load), equals(&[0])]],
    );
    let mut messages = vec![NfTablesMessage::NewTable(table(TABLE))];
    messages.extend(base_chain(TABLE, "inherited", "nat", hook, 0, rules));
    commit(Inet, messages, NLM_F_CREATE)
}
