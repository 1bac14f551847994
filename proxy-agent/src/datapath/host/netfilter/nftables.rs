//! Tables, chains and rules in nf_tables.

use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily::{self, Unspec};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Expressions, Hook, HookNumber, InetHookNumber, NfTablesMessage,
    RuleAttribute, RuleMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner};
use rtnetlink::packet_core::NLM_F_ACK;

use crate::datapath::host::netlink::{Netlink, netfilter_message, unless_absent, unless_gone};

/// Few enough for a socket's default buffer.
pub const MESSAGES_PER_BATCH: usize = 1000;

pub fn has_table(family: NetfilterProtoFamily, name: &str) -> io::Result<bool> {
    let request = netfilter_message(family, NfTablesMessage::GetTable(table(name)));
    let reply = Netlink::netfilter().and_then(|mut netlink| netlink.request(request));
    Ok(unless_absent(reply)?.is_some())
}

pub fn delete_table(family: NetfilterProtoFamily, name: &str) -> io::Result<()> {
    if has_table(family, name)? {
        unless_gone(commit(
            family,
            vec![NfTablesMessage::DeleteTable(table(name))],
            0,
        ))?;
    }
    Ok(())
}

pub fn table(name: &str) -> TableMessage {
    TableMessage {
        attributes: vec![TableAttribute::Name(name.into())],
    }
}

/// With no `detail`, every rule of the chain.
pub fn rule(table: &str, chain: &str, detail: Option<RuleAttribute>) -> RuleMessage {
    let place = [
        RuleAttribute::Table(table.into()),
        RuleAttribute::Chain(chain.into()),
    ];
    RuleMessage {
        attributes: place.into_iter().chain(detail).collect(),
    }
}

pub fn dump(
    family: NetfilterProtoFamily,
    request: NfTablesMessage,
    mut visit: impl FnMut(NfTablesMessage),
) -> io::Result<()> {
    Netlink::netfilter()?.dump(netfilter_message(family, request), |reply| {
        if let NetfilterMessageInner::NfTables(message) = reply.inner {
            visit(message);
        }
    })
}

/// Applies all of `messages` or none.
pub fn commit(
    family: NetfilterProtoFamily,
    messages: Vec<NfTablesMessage>,
    flags: u16,
) -> io::Result<()> {
    let bracket = |message: ControlMessage| {
        let header = NetfilterHeader::new(Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
        (NetfilterMessage::new(header, message), 0)
    };
    // Errors are always reported, and come before this one acknowledgement.
    let count = messages.len();
    let body = messages.into_iter().zip(1..).map(|(message, number)| {
        let acknowledge = if number == count { NLM_F_ACK } else { 0 };
        (netfilter_message(family, message), flags | acknowledge)
    });
    let batch = [bracket(ControlMessage::BatchBegin)]
        .into_iter()
        .chain(body)
        .chain([bracket(ControlMessage::BatchEnd)]);
    Netlink::netfilter()?.exchange(batch, drop).map(drop)
}

/// The messages that make a base chain hold just these rules.
pub fn base_chain(
    table: &str,
    name: &str,
    kind: &str,
    hook: InetHookNumber,
    priority: i32,
    rules: Vec<Vec<Expressions>>,
) -> Vec<NfTablesMessage> {
    let attributes = vec![
        ChainAttribute::Table(table.into()),
        ChainAttribute::Name(name.into()),
        ChainAttribute::Type(kind.into()),
        ChainAttribute::Hook(vec![
            Hook::Number(HookNumber::Inet(hook)),
            Hook::Priority(priority as _),
        ]),
    ];
    let mut messages = vec![
        NfTablesMessage::NewChain(ChainMessage { attributes }),
        NfTablesMessage::DeleteRule(rule(table, name, None)),
    ];
    messages.extend(rules.into_iter().map(|expressions| {
        let expressions = expressions.into_iter().map(Into::into).collect();
        let expressions = RuleAttribute::Expressions(expressions);
        NfTablesMessage::NewRule(rule(table, name, Some(expressions)))
    }));
    messages
}
