//! Our one nftables table, which lasts as long as connections from kube-proxy's time do.
//!
//! Conntrack translates those only while the node has some NAT chain, so this table holds one. Its
//! presence also records that a takeover is not finished.

use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Cmp, DataAttribute, Expressions, Hook, HookNumber,
    InetHookNumber, NfTablesMessage, Operator, Register, RuleAttribute,
};
use rtnetlink::packet_core::{DefaultNla, NLM_F_CREATE};

use super::nftables::{commit, delete_table, has_table, rule, table};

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
    messages.extend(chain("inherited", "nat", hook, 0, rules));
    commit(Inet, messages, NLM_F_CREATE)
}

/// The messages that make a base chain hold just these rules.
pub fn chain(
    name: &str,
    kind: &str,
    hook: InetHookNumber,
    priority: i32,
    rules: Vec<Vec<Expressions>>,
) -> Vec<NfTablesMessage> {
    let attributes = vec![
        ChainAttribute::Table(TABLE.into()),
        ChainAttribute::Name(name.into()),
        ChainAttribute::Type(kind.into()),
        ChainAttribute::Hook(vec![
            Hook::Number(HookNumber::Inet(hook)),
            Hook::Priority(priority as _),
        ]),
    ];
    let mut messages = vec![
        NfTablesMessage::NewChain(ChainMessage { attributes }),
        NfTablesMessage::DeleteRule(rule(TABLE, name, None)),
    ];
    messages.extend(rules.into_iter().map(|expressions| {
        let expressions = expressions.into_iter().map(Into::into).collect();
        let expressions = RuleAttribute::Expressions(expressions);
        NfTablesMessage::NewRule(rule(TABLE, name, Some(expressions)))
    }));
    messages
}

/// One that the crate has no type for, and whose attributes are all numbers.
pub fn expression(name: &str, attributes: &[(u16, i32)]) -> Expressions {
    let attribute = |&(kind, value): &(u16, i32)| DefaultNla::new(kind, value.to_be_bytes().into());
    Expressions::Other {
        expression_type: name.into(),
        attributes: attributes.iter().map(attribute).collect(),
    }
}

/// Compares what was loaded last.
pub fn equals(bytes: &[u8]) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(Operator::Equal),
        Cmp::Data(DataAttribute::Value(bytes.into())),
    ])
}
