//! The tables of iptables-legacy.

use std::collections::BTreeMap;
use std::io;

use libc::{NFT_META_IIFNAME, NFT_META_L4PROTO, NFT_META_OIFNAME, NFT_PAYLOAD_NETWORK_HEADER};
use proxy_common::Family;

use super::{Part, xt};
use crate::netfilter::firewall::bits::number;
use crate::netfilter::firewall::rule::{End, Field, Opaque, Rule, Step, Value, Verdict};
use crate::netfilter::firewall::table::{Base, Chain, Hook, Table};
use crate::netfilter::legacy::{self, Entry, HOOKS};

pub fn tables(is_left_out: &impl Fn(Part) -> bool) -> io::Result<Vec<Table>> {
    let mut tables = Vec::new();
    for (family, number) in [
        (Family::V4, libc::NFPROTO_IPV4),
        (Family::V6, libc::NFPROTO_IPV6),
    ] {
        for name in legacy::existing_tables(family)? {
            let chain = |chain: &legacy::Chain| {
                let hook = HOOKS.iter().position(|hook| *hook == chain.name);
                let base = hook
                    .and_then(|hook| Hook::numbered(number, hook))
                    .map(|hook| Base {
                        hook,
                        priority: priority(&name, hook),
                        devices: Vec::new(),
                        is_nat: name == "nat",
                        drops: chain.drops(),
                        is_just_ahead: false,
                        is_bridge: false,
                    });
                let rules = chain.rules.iter().map(rule).collect();
                (chain.name.clone(), Chain { base, rules })
            };
            let chains = legacy::Table::read(family, &name)?.chains;
            let chains = chains
                .iter()
                .filter(|it| !is_left_out(Part::Chain(&it.name)));
            tables.push(Table {
                place: format!("{}tables-legacy table {name}", legacy::prefix(family)),
                handle: None,
                family: number,
                chains: chains.map(chain).collect(),
                sets: BTreeMap::new(),
                name,
            });
        }
    }
    Ok(tables)
}

fn priority(table: &str, hook: Hook) -> i32 {
    match (table, hook) {
        ("raw", _) => libc::NF_IP_PRI_RAW,
        ("mangle", _) => libc::NF_IP_PRI_MANGLE,
        ("nat", Hook::Prerouting | Hook::Output) => libc::NF_IP_PRI_NAT_DST,
        ("nat", _) => libc::NF_IP_PRI_NAT_SRC,
        ("security", _) => libc::NF_IP_PRI_SECURITY,
        _ => libc::NF_IP_PRI_FILTER,
    }
}

fn rule(entry: &Entry) -> Rule {
    let mut comment = String::new();
    let unknown = || vec![Step::Act(Opaque::new("entry", &[], End::both()))];
    Rule {
        handle: None,
        steps: steps(entry, &mut comment).unwrap_or_else(unknown),
        comment,
    }
}

/// `ipt_ip` and `ip6t_ip6` have two addresses, their masks, two devices' names, their masks, and the protocol.
fn steps(entry: &Entry, comment: &mut String) -> Option<Vec<Step>> {
    let family = entry.family;
    let (len, flags, goto) = match family {
        Family::V4 => (4, 82, 2),
        Family::V6 => (16, 131, 4),
    };
    let bytes = entry.bytes();
    let (flags, inversions) = (*bytes.get(flags)?, *bytes.get(flags + 1)?);
    let address = |index: usize| bytes.get(index * len..)?.get(..len).map(number);
    let name = |index: usize| bytes.get(4 * len + 16 * index..)?.get(..16).map(number);
    let protocol = number(&[u16::from_ne_bytes(*bytes.get(4 * len + 64..)?.first_chunk()?) as u8]);
    let has_protocol = if protocol == 0 { 0 } else { u128::MAX };
    let conditions = [
        (
            Field::address(family, End::Source),
            address(0)?,
            address(2)?,
            0x08,
        ),
        (
            Field::address(family, End::Destination),
            address(1)?,
            address(3)?,
            0x10,
        ),
        (Field::Meta(NFT_META_IIFNAME), name(0)?, name(2)?, 0x01),
        (Field::Meta(NFT_META_OIFNAME), name(1)?, name(3)?, 0x02),
        (Field::Meta(NFT_META_L4PROTO), protocol, has_protocol, 0x40),
    ];
    let mut steps = Vec::new();
    for (field, value, mask, inversion) in conditions {
        if mask != 0 {
            steps.push(
                (Value::from(field) & mask)
                    .equals(value & mask)
                    .step(inversions & inversion != 0),
            );
        }
    }
    // `-f`
    if family == Family::V4 && flags & 1 != 0 {
        let offset = Field::Payload {
            base: NFT_PAYLOAD_NETWORK_HEADER,
            offset: 6,
            len: 2,
        };
        steps.push(
            Value::from(offset)
                .has_any(number(&[0x1f, 0xff]))
                .step(inversions & 0x20 != 0),
        );
    }
    let mut extensions: Vec<_> = entry.extensions().collect();
    let target = extensions.pop()?;
    steps.extend(
        extensions
            .iter()
            .flat_map(|it| xt::matching(it, family, comment)),
    );
    let verdict = match (entry.jump.clone(), entry.verdict()) {
        (Some(chain), _) if flags & goto != 0 => Verdict::Goto(chain),
        (Some(chain), _) => Verdict::Jump(chain),
        (None, Some(Entry::ACCEPT)) => Verdict::Accept,
        (None, Some(Entry::DROP)) => Verdict::Drop,
        (None, Some(Entry::RETURN)) => Verdict::Return,
        (None, Some(_)) => Verdict::Continue,
        (None, None) => return Some([steps, xt::target(&target)].concat()),
    };
    steps.push(Step::Verdict(verdict));
    Some(steps)
}
