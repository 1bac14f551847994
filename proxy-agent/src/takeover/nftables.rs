//! What kube-proxy keeps in nf_tables: its own tables, and its chains under iptables-nft.

use std::collections::BTreeMap;
use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily::{self, IPv4, IPv6, Unspec};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, DataAttribute, ExpressionAttribute, Expressions, Immediate,
    ListAttribute, NfTablesMessage, RuleAttribute, RuleMessage, TableAttribute, TableMessage,
    VerdictAttribute,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner};
use rtnetlink::packet_core::NLM_F_ACK;

use super::chains::{self, Removal};
use crate::datapath::unless_gone;
use crate::netlink::{Netlink, attribute, netfilter_message, unless_absent};

const KUBE_PROXY_TABLE: &str = "kube-proxy";
/// Few enough for a socket's default buffer.
pub const MESSAGES_PER_BATCH: usize = 1000;

/// Descriptions of what kube-proxy has left.
pub fn leftovers() -> io::Result<Vec<String>> {
    let mut found = Vec::new();
    for (family, name) in [(IPv4, "ip"), (IPv6, "ip6")] {
        if has_table(family, KUBE_PROXY_TABLE)? {
            found.push(format!("nftables table {name} {KUBE_PROXY_TABLE}"));
        }
        for (table, names) in iptables_chains(family)? {
            let leftover = names.iter().find(|chain| chains::is_leftover(chain));
            found.extend(
                leftover.map(|chain| format!("chain {chain} in {name}tables-nft table {table}")),
            );
        }
    }
    Ok(found)
}

pub fn remove_leftovers() -> io::Result<()> {
    for family in [IPv4, IPv6] {
        delete_table(family, KUBE_PROXY_TABLE)?;
        for (table, names) in iptables_chains(family)? {
            if names.iter().any(|chain| chains::is_leftover(chain)) {
                remove_chains(family, &table, &names)?;
            }
        }
    }
    Ok(())
}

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

/// The chains of each iptables table that kube-proxy uses.
fn iptables_chains(family: NetfilterProtoFamily) -> io::Result<BTreeMap<String, Vec<String>>> {
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    let request = NfTablesMessage::GetChain(ChainMessage { attributes: vec![] });
    unless_absent(dump(family, request, |message| {
        if let NfTablesMessage::NewChain(chain) = message
            && let Some(table) = attribute!(chain.attributes, ChainAttribute::Table)
            && let Some(name) = attribute!(chain.attributes, ChainAttribute::Name)
            && chains::TABLES.contains(&table.as_str())
        {
            tables.entry(table.clone()).or_default().push(name.clone());
        }
    }))?;
    Ok(tables)
}

/// The ways in go first, so that no packet meets chains that are half gone.
fn remove_chains(family: NetfilterProtoFamily, table: &str, names: &[String]) -> io::Result<()> {
    let mut jumps = Vec::new();
    for chain in names.iter().filter(|chain| !chains::is_leftover(chain)) {
        dump(
            family,
            NfTablesMessage::GetRule(rule(table, chain, None)),
            |message| {
                if let NfTablesMessage::NewRule(rule) = message
                    && let Some(&handle) = attribute!(rule.attributes, RuleAttribute::Handle)
                    && let Some(target) = jump_target(&rule)
                {
                    jumps.push((chain, handle, target.clone()));
                }
            },
        )?;
    }
    let removal = Removal::given(jumps.iter().map(|(.., target)| target.as_str()));
    let ways_in = (jumps.iter().filter(|(.., target)| removal.takes(target)))
        .map(|(chain, handle, _)| rule(table, chain, Some(RuleAttribute::Handle(*handle))));
    let taken = names.iter().filter(|chain| removal.takes(chain));
    let contents = taken.clone().map(|chain| rule(table, chain, None));
    let chains = taken.map(|chain| ChainMessage {
        attributes: vec![
            ChainAttribute::Table(table.into()),
            ChainAttribute::Name(chain.clone()),
        ],
    });
    let mut messages = (ways_in.chain(contents).map(NfTablesMessage::DeleteRule))
        .chain(chains.map(NfTablesMessage::DeleteChain))
        .peekable();
    while messages.peek().is_some() {
        commit(
            family,
            messages.by_ref().take(MESSAGES_PER_BATCH).collect(),
            0,
        )?;
    }
    Ok(())
}

fn jump_target(rule: &RuleMessage) -> Option<&String> {
    let ListAttribute::Element(last) =
        attribute!(rule.attributes, RuleAttribute::Expressions)?.last()?
    else {
        return None;
    };
    let Expressions::Immediate(immediate) = attribute!(last, ExpressionAttribute::Data)? else {
        return None;
    };
    let DataAttribute::Verdict(verdict) = attribute!(immediate, Immediate::Data)? else {
        return None;
    };
    attribute!(verdict, VerdictAttribute::Chain)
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

fn dump(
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
    let mut netlink = Netlink::netfilter()?;
    netlink.send(
        [bracket(ControlMessage::BatchBegin)]
            .into_iter()
            .chain(body)
            .chain([bracket(ControlMessage::BatchEnd)]),
    )?;
    netlink.receive(drop::<NetfilterMessage>)
}
