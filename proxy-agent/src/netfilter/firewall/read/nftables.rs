//! The tables of nftables, among which are those of iptables-nft.

use std::collections::BTreeMap;
use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily::{self, Unspec};

use super::{Part, expression};
use crate::netfilter::firewall::bits::{Range, first_bytes, number};
use crate::netfilter::firewall::rule::{Layout, SetId, Step, Verdict};
use crate::netfilter::firewall::set::{Element, Set};
use crate::netfilter::firewall::table::{Base, Chain, Hook, Table};
use crate::netfilter::nftables::{self, StoredChain};

pub fn tables(is_left_out: &impl Fn(Part) -> bool) -> io::Result<Vec<Table>> {
    let handles = nftables::awake_tables()?;
    let mut bases = BTreeMap::<_, Vec<_>>::new();
    for chain in nftables::chains(Unspec)? {
        let key = (u8::from(chain.family), chain.table.clone());
        if chain.hook.is_some() && handles.contains_key(&key) && !is_left_out(Part::Table(&key.1)) {
            bases.entry(key).or_default().push(chain);
        }
    }
    let mut tables = Vec::new();
    for (key, bases) in bases {
        let handle = handles.get(&key).copied();
        if let Some(mut table) = empty_table(key.0.into(), key.1, handle) {
            read_chains(&mut table, bases, is_left_out)?;
            tables.push(table);
        }
    }
    Ok(tables)
}

/// `None` for a family that sees no IP.
fn empty_table(family: i32, name: String, handle: Option<u64>) -> Option<Table> {
    let word = match family {
        libc::NFPROTO_IPV4 => "ip",
        libc::NFPROTO_IPV6 => "ip6",
        libc::NFPROTO_INET => "inet",
        libc::NFPROTO_NETDEV => "netdev",
        libc::NFPROTO_BRIDGE => "bridge",
        _ => return None,
    };
    Some(Table {
        place: format!("nftables table {word} {}", name.escape_debug()),
        name,
        handle,
        family,
        chains: BTreeMap::new(),
        sets: BTreeMap::new(),
    })
}

fn family(table: &Table) -> NetfilterProtoFamily {
    (table.family as u8).into()
}

/// One at a time, since another's commit restarts a listing, and a long one might never end.
fn read_chains(
    table: &mut Table,
    bases: Vec<StoredChain>,
    is_left_out: &impl Fn(Part) -> bool,
) -> io::Result<()> {
    let declared = nftables::sets(family(table), &table.name)?;
    let mut pending = Vec::from_iter(bases.into_iter().filter_map(|stored| {
        let (hook, priority) = stored.hook?;
        let base = Base {
            hook: Hook::numbered(table.family, hook as usize)?,
            priority,
            devices: stored.devices,
            is_nat: stored.is_nat,
            drops: stored.drops,
            is_just_ahead: false,
            is_bridge: table.family == libc::NFPROTO_BRIDGE,
        };
        Some((stored.name, Some(base)))
    }));
    while let Some((name, base)) = pending.pop() {
        if table.chains.contains_key(&name) || is_left_out(Part::Chain(&name)) {
            continue;
        }
        let stored = nftables::rules(family(table), &table.name, &name)?;
        let rules = Vec::from_iter(
            stored
                .iter()
                .map(|it| expression::rule(it, table.family, &declared)),
        );
        for step in rules.iter().flat_map(|rule| &rule.steps) {
            if let Some(lookup) = step.lookup()
                && let SetId::Nftables(name, layout) = &lookup.set
                && (matches!(step, Step::VerdictMap(_))
                    || declared.get(name).is_some_and(|it| it.is_anonymous))
                && !table.sets.contains_key(&lookup.set)
            {
                table
                    .sets
                    .insert(lookup.set.clone(), set(table, name, layout)?);
            }
        }
        let targets = rules.iter().flat_map(|rule| table.targets(rule));
        pending.extend(targets.map(|chain| (chain.to_owned(), None)));
        table.chains.insert(name, Chain { base, rules });
    }
    Ok(())
}

/// `layout` is that of a rule which looks in it.
pub fn set(table: &Table, name: &str, layout: &Layout) -> io::Result<Set> {
    let mut stored = nftables::elements(family(table), &table.name, name)?;
    stored.sort_by(|a, b| (&a.key, !a.ends_interval).cmp(&(&b.key, !b.ends_interval)));
    let element = |(index, element): (usize, &nftables::Element)| {
        let first = &element.key;
        let key = match (&layout.lens[..], &element.last) {
            _ if first.is_empty() => Vec::new(),
            // An interval reaches up to the next element, which ends it or starts another.
            ([_], None) if layout.has_intervals => {
                let next = stored.get(index + 1).map(|next| number(&next.key));
                vec![Range(
                    number(first),
                    next.map_or(u128::MAX, |next| next.saturating_sub(1)),
                )]
            }
            (lens, last) => {
                let lasts = fields(last.as_ref().unwrap_or(first), lens);
                fields(first, lens)
                    .zip(lasts)
                    .map(|(first, last)| Range(first, last))
                    .collect()
            }
        };
        Element {
            key,
            value: element.value.as_deref().map(number),
            verdict: element.verdict.clone().map(Verdict::of),
        }
    };
    let starts = stored
        .iter()
        .enumerate()
        .filter(|(_, it)| !it.ends_interval);
    Ok(Set::new(starts.map(element).collect(), false))
}

fn fields<'a>(key: &'a [u8], lens: &'a [usize]) -> impl Iterator<Item = u128> {
    lens.iter().scan(key, |rest, &len| {
        let field = number(rest) & first_bytes(len);
        *rest = rest.get(len..).unwrap_or_default();
        Some(field)
    })
}
