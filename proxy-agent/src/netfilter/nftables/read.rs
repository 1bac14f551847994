//! Reading nf_tables. Attributes are taken by number, since other people's rules may hold anything.

use std::collections::{BTreeMap, HashMap};
use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily;
use netlink_packet_netfilter::nftables::{
    ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute, SetElementList,
    SetElementMessage, SetMessage, TableMessage,
};

use crate::host::netlink::{
    Attributes, NETFILTER_HEADER_LEN, Netlink, Raw, netfilter_message, unless_absent,
};

const LIST_ELEMENT: u16 = 1;

/// A rule, as the kernel lists it.
pub struct StoredRule(Raw);

impl StoredRule {
    fn attributes(&self) -> Attributes<'_> {
        self.0.attributes(NETFILTER_HEADER_LEN)
    }

    pub fn handle(&self) -> u64 {
        const HANDLE: u16 = 3;
        self.attributes()
            .array(HANDLE)
            .map_or(0, u64::from_be_bytes)
    }

    pub fn comment(&self) -> String {
        const USER_DATA: u16 = 7;
        let data = self.attributes().text(USER_DATA);
        data.strip_prefix('\0')
            .and_then(|rest| rest.get(1..))
            .unwrap_or_default()
            .to_owned()
    }

    /// Each with its name.
    pub fn expressions(&self) -> impl Iterator<Item = (String, Attributes<'_>)> {
        const EXPRESSIONS: u16 = 4;
        let expressions = self.attributes().nested(EXPRESSIONS).each(LIST_ELEMENT);
        expressions.map(|expression| (expression.text(1), expression.nested(2)))
    }

    /// The code of a rule's verdict, and the chain that it leads to.
    pub fn verdict(&self) -> Option<(i32, String)> {
        let (_, immediate) = self
            .expressions()
            .filter(|(name, _)| name == "immediate")
            .last()?;
        immediate.nested(2).verdict()
    }
}

impl Attributes<'_> {
    /// The code and the chain of nf_tables' data, if that is a verdict.
    pub fn verdict(self) -> Option<(i32, String)> {
        let verdict = self.nested(2);
        Some((i32::from_be_bytes(verdict.array(1)?), verdict.text(2)))
    }
}

/// Empty where the kernel has no nf_tables, or not what the request names.
fn list(family: NetfilterProtoFamily, request: NfTablesMessage) -> io::Result<Vec<Raw>> {
    let replies = Netlink::netfilter()
        .and_then(|mut netlink| netlink.list(netfilter_message(family, request)));
    unless_absent(replies)
}

pub fn rules(
    family: NetfilterProtoFamily,
    table: &str,
    chain: &str,
) -> io::Result<Vec<StoredRule>> {
    let rules = list(family, NfTablesMessage::GetRule(rule(table, chain, None)))?;
    Ok(rules.into_iter().map(StoredRule).collect())
}

pub struct StoredSet {
    pub key_len: usize,
    /// It is written into a rule, and has no name of its own.
    pub is_anonymous: bool,
    pub has_intervals: bool,
    /// Rules can add to it.
    pub is_dynamic: bool,
    /// In a map to objects, their `NFT_OBJECT_*`.
    pub object_type: Option<i32>,
}

/// By their names.
pub fn sets(family: NetfilterProtoFamily, table: &str) -> io::Result<HashMap<String, StoredSet>> {
    let attributes = vec![SetAttribute::Table(table.into())];
    let sets = list(family, NfTablesMessage::GetSet(SetMessage { attributes }))?;
    let read = |set: &Raw| {
        let attributes = set.attributes(NETFILTER_HEADER_LEN);
        let number = |kind| attributes.array(kind).map(i32::from_be_bytes);
        let has = |flag| number(3).is_some_and(|flags| flags & flag != 0);
        let stored = StoredSet {
            key_len: number(5).unwrap_or(0) as usize,
            is_anonymous: has(libc::NFT_SET_ANONYMOUS),
            has_intervals: has(libc::NFT_SET_INTERVAL),
            is_dynamic: has(libc::NFT_SET_EVAL),
            object_type: number(15),
        };
        (attributes.text(2), stored)
    };
    Ok(sets.iter().map(read).collect())
}

pub fn has_set(family: NetfilterProtoFamily, table: &str, set: &str) -> io::Result<bool> {
    Ok(sets(family, table)?.contains_key(set))
}

/// A set's elements, each with its key, flags and so on.
pub fn elements(family: NetfilterProtoFamily, table: &str, set: &str) -> io::Result<Vec<Element>> {
    const ELEMENTS: u16 = 3;
    let attributes = vec![
        SetElementList::Table(table.into()),
        SetElementList::Set(set.into()),
    ];
    let mut elements = Vec::new();
    for part in list(
        family,
        NfTablesMessage::GetSetElement(SetElementMessage { attributes }),
    )? {
        let value = |element: Attributes, kind| element.nested(kind).bytes(1).map(<[u8]>::to_vec);
        elements.extend(
            part.attributes(NETFILTER_HEADER_LEN)
                .nested(ELEMENTS)
                .each(LIST_ELEMENT)
                .map(|element| Element {
                    key: value(element, 1).unwrap_or_default(),
                    last: value(element, 10),
                    value: value(element, 2),
                    verdict: element.nested(2).verdict(),
                    ends_interval: element
                        .array(3)
                        .is_some_and(|flags| u32::from_be_bytes(flags) & 1 != 0),
                }),
        );
    }
    Ok(elements)
}

pub struct Element {
    pub key: Vec<u8>,
    /// In a set of concatenated intervals, where this one ends.
    pub last: Option<Vec<u8>>,
    /// In a set of plain intervals, this is the key just past one.
    pub ends_interval: bool,
    /// In a map, what it leads to.
    pub value: Option<Vec<u8>>,
    pub verdict: Option<(i32, String)>,
}

pub struct StoredChain {
    pub family: NetfilterProtoFamily,
    pub table: String,
    pub name: String,
    /// A base chain's number and priority.
    pub hook: Option<(u32, i32)>,
    pub drops: bool,
    pub is_nat: bool,
    /// Those whose own hook it is on.
    pub devices: Vec<String>,
}

/// The handle of each that is not dormant, by its family and name.
pub fn awake_tables() -> io::Result<BTreeMap<(u8, String), u64>> {
    let request = NfTablesMessage::GetTable(TableMessage { attributes: vec![] });
    let tables = list(NetfilterProtoFamily::Unspec, request)?;
    let read = |table: &Raw| {
        let attributes = table.attributes(NETFILTER_HEADER_LEN);
        let is_dormant = u32::from_be_bytes(attributes.array(2)?) & 1 != 0;
        let handle = u64::from_be_bytes(attributes.array(4)?);
        (!is_dormant).then_some(((*table.payload.first()?, attributes.text(1)), handle))
    };
    Ok(tables.iter().filter_map(read).collect())
}

/// `Unspec` stands for every family.
pub fn chains(family: NetfilterProtoFamily) -> io::Result<Vec<StoredChain>> {
    let chains = list(
        family,
        NfTablesMessage::GetChain(ChainMessage { attributes: vec![] }),
    )?;
    let read = |chain: &Raw| {
        let attributes = chain.attributes(NETFILTER_HEADER_LEN);
        let hook = attributes.nested(4);
        StoredChain {
            family: chain.payload.first().copied().unwrap_or_default().into(),
            table: attributes.text(1),
            name: attributes.text(3),
            hook: hook
                .array(1)
                .map(u32::from_be_bytes)
                .zip(hook.array(2).map(i32::from_be_bytes)),
            drops: attributes.array(5) == Some(libc::NF_DROP.to_be_bytes()),
            is_nat: attributes.text(7) == "nat",
            devices: hook.nested(4).texts(1).chain(hook.texts(3)).collect(),
        }
    };
    Ok(chains.iter().map(read).collect())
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
