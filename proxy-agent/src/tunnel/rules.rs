//! The tunnel's netfilter rules, in a table for each family since `inet` has no `dup`.

use anyhow::{Context, Result};
use libc::{NFT_CT_LABELS, NFT_CT_STATUS, NFT_META_L4PROTO, NFT_REG_1};
use netlink_packet_netfilter::NetfilterProtoFamily;
use netlink_packet_netfilter::nftables::Expressions;
use netlink_packet_netfilter::nftables::InetHookNumber::{
    Forward, LocalIn, PostRouting, PreRouting,
};
use proxy_common::Family;
use proxy_common::metadata::tag;
use proxy_common::tunnel::gateway;

use crate::netfilter::expression::*;
use crate::netfilter::nftables::{self, Base, Rule};
use crate::rules::{before_filter, comment};

const TABLE: &str = "ebpf-proxy-tunnel";
/// After everybody's NAT and filters.
const LATE: i32 = 190;
/// Conntrack's label 126, which outlasts the priority that routing overwrites.
const LABEL: [u8; 16] = (1_u128 << 126).to_ne_bytes();

/// Returns the number of writes.
pub fn ensure(family: Family, port: u16, mark: u32) -> Result<u64> {
    const HAS_SNAT: u32 = 1 << 4;
    // The FIB's device towards the source, if that is the one that the packet has come in by.
    const REVERSE_PATH: [(u16, i32); 3] = [(1, NFT_REG_1), (2, 1), (3, 1 | 1 << 3)];
    let is_outer = [
        meta(NFT_META_L4PROTO),
        equals(&[libc::IPPROTO_UDP as u8]),
        destination_port(NFT_REG_1),
        equals(&port.to_be_bytes()),
    ];
    let to_device = [vec![value(&octets(gateway(family)))], move_there()].concat();
    let is_forged = vec![expression("fib", &REVERSE_PATH), equals(&[0; 4])];
    let is_masqueraded = [
        vec![ct(NFT_CT_STATUS)],
        has_any(&HAS_SNAT.to_ne_bytes()).into(),
    ]
    .concat();
    let has_label = [vec![ct(NFT_CT_LABELS)], has_any(&LABEL).into()].concat();
    let label = [
        has_tag(
            tag::KIND | tag::FOR_TUNNEL,
            tag::TRANSLATED | tag::FOR_TUNNEL,
        ),
        vec![value(&LABEL), set_ct(NFT_CT_LABELS)],
    ];
    let late = |hook| Base {
        kind: "filter",
        hook,
        priority: LATE,
    };
    // The mark says that the rules before it are in place, so it comes last.
    let chains = [
        (
            "forward",
            late(Forward),
            vec![(
                "the firewall has let it through",
                [has_label, to_device.clone()].concat(),
            )],
        ),
        (
            "prerouting",
            late(PreRouting),
            vec![
                ("for the tunnel", label.concat()),
                (
                    "refuse a forged source",
                    [&is_outer[..], &is_forged, &to_device].concat(),
                ),
            ],
        ),
        (
            "postrouting",
            late(PostRouting),
            vec![(
                "refuse to lend the node's address",
                [&is_outer[..], &is_masqueraded, &to_device].concat(),
            )],
        ),
        (
            "input",
            before_filter(LocalIn, 1),
            vec![(
                "let the tunnel in",
                [&is_outer[..], &set_mark(mark, true)].concat(),
            )],
        ),
    ];
    let mut writes = 0;
    for (name, base, rules) in chains {
        let rule = |(what, expressions)| Rule {
            expressions,
            comment: comment(&format!("{what} (port {port})"), mark),
        };
        let rules = Vec::from_iter(rules.into_iter().map(rule));
        let written = nftables::ensure_chain(table_family(family), TABLE, name, Some(base), &rules);
        writes +=
            u64::from(written.with_context(|| {
                format!("cannot write the chain {name} in nftables table {TABLE}")
            })?);
    }
    Ok(writes)
}

pub fn remove(family: Family) -> Result<()> {
    nftables::delete_table(table_family(family), TABLE)
        .with_context(|| format!("cannot delete nftables table {TABLE}"))
}

/// `dup` and then `drop` moves a packet: its copy leaves through `OUTPUT`, untracked, by the route to the
/// address that was loaded last.
fn move_there() -> Vec<Expressions> {
    const GATEWAY: u16 = 1;
    vec![
        expression("dup", &[(GATEWAY, NFT_REG_1)]),
        decide(libc::NF_DROP),
    ]
}

fn table_family(family: Family) -> NetfilterProtoFamily {
    match family {
        Family::V4 => NetfilterProtoFamily::IPv4,
        Family::V6 => NetfilterProtoFamily::IPv6,
    }
}
