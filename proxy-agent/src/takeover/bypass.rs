//! Taking the node's own new connections past the IPVS services that still carry old ones.
//!
//! IPVS sees what the node sends before TC does, and has no way to pass a new connection on. But it
//! ignores a reset. So one chain adds that flag to a SYN just before IPVS, and another takes it off
//! just after. A third keeps kube-proxy's masquerade off them: the stack would drop their replies.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use netlink_packet_netfilter::nftables::InetHookNumber::{LocalOut, PostRouting};
use netlink_packet_netfilter::nftables::{
    DataAttribute, Expressions, ListAttribute, MetaKey, NfTablesMessage, Payload, Register,
    SetAttribute, SetElementAttribute, SetElementList, SetElementMessage, SetMessage,
};
use proxy_common::Family;
use rtnetlink::packet_core::NLM_F_CREATE;

use super::table::TABLE;
use crate::datapath::host::netfilter::expression::*;
use crate::datapath::host::netfilter::nftables::{
    Base, MESSAGES_PER_BATCH, Rule, commit, ensure_chain,
};

/// Where IPVS takes the node's own packets.
const IPVS_PRIORITY: i32 = libc::NF_IP_PRI_NAT_DST + 2;

const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;

/// A family's set of addresses and ports, and where a packet holds its key.
struct Services {
    name: &'static str,
    family: i32,
    /// nft's number for the address's type, by which it prints the set.
    address_type: u32,
    address_offset: u32,
    address_len: u32,
    port_register: Register,
}

/// Adds the chains to `table`, or renews them.
pub fn add(services: &[SocketAddr]) -> io::Result<()> {
    let sets = Family::ALL.map(Services::of);
    let hide = sets.iter().map(|set| flip_reset(SYN, set.lookup()));
    let reveal = [flip_reset(SYN | RST, Vec::new())];
    commit(
        Inet,
        sets.iter().map(Services::declare).collect(),
        NLM_F_CREATE,
    )?;
    let chain = |name: &str, kind, hook, priority, rules: Vec<_>| {
        let rule = |expressions| Rule {
            expressions,
            comment: "ebpf-proxy: past IPVS".into(),
        };
        let rules: Vec<_> = rules.into_iter().map(rule).collect();
        ensure_chain(
            Inet,
            TABLE,
            name,
            Some(Base {
                kind,
                hook,
                priority,
            }),
            &rules,
        )
    };
    // Each is there before the one whose work it undoes.
    let keep_sources = sets.iter().map(Services::keep_source).collect();
    chain(
        "no-masquerade",
        "nat",
        PostRouting,
        libc::NF_IP_PRI_NAT_SRC - 2,
        keep_sources,
    )?;
    chain(
        "after-ipvs",
        "filter",
        LocalOut,
        IPVS_PRIORITY + 1,
        reveal.into(),
    )?;
    chain(
        "before-ipvs",
        "filter",
        LocalOut,
        IPVS_PRIORITY - 1,
        hide.collect(),
    )?;
    for batch in services.chunks(MESSAGES_PER_BATCH) {
        commit(Inet, batch.iter().map(element).collect(), NLM_F_CREATE)?;
    }
    Ok(())
}

/// The rule for TCP packets that have these flags and meet `condition`. The checksum is left as
/// it is, since the two chains undo each other.
fn flip_reset(flags: u8, condition: Vec<Expressions>) -> Vec<Expressions> {
    let load_flags = || load(TRANSPORT_HEADER, TCP_FLAGS, 1, Register::Reg1);
    let mut rule = Vec::from(is_tcp());
    rule.extend([
        load_flags(),
        mask(&[SYN | RST | ACK], &[0]),
        equals(&[flags]),
    ]);
    rule.extend(condition);
    rule.extend([load_flags(), mask(&[u8::MAX], &[RST])]);
    rule.push(Expressions::Payload(vec![
        Payload::SourceRegister(Register::Reg1),
        Payload::Base(TRANSPORT_HEADER),
        Payload::Offset(TCP_FLAGS),
        Payload::Len(1),
    ]));
    rule
}

impl Services {
    fn of(family: Family) -> Self {
        match family {
            Family::V4 => Self {
                name: "ipvs-v4",
                family: libc::NFPROTO_IPV4,
                address_type: 7,
                address_offset: 16,
                address_len: 4,
                port_register: Register::Reg32_01,
            },
            Family::V6 => Self {
                name: "ipvs-v6",
                family: libc::NFPROTO_IPV6,
                address_type: 8,
                address_offset: 24,
                address_len: 16,
                port_register: Register::Reg2,
            },
        }
    }

    fn declare(&self) -> NfTablesMessage {
        const PORT_TYPE: u32 = 13;
        let attributes = vec![
            SetAttribute::Table(TABLE.into()),
            SetAttribute::Name(self.name.into()),
            SetAttribute::KeyType(self.address_type << 6 | PORT_TYPE),
            SetAttribute::KeyLen(self.address_len + 4),
            SetAttribute::Id(self.address_type),
        ];
        NfTablesMessage::NewSet(SetMessage { attributes })
    }

    /// SNAT to the address that the packet has, after which no other chain is asked.
    fn keep_source(&self) -> Vec<Expressions> {
        const NAT_TYPE: u16 = 1;
        const NAT_FAMILY: u16 = 2;
        const NAT_ADDRESS: u16 = 3;
        let source = self.address_offset - self.address_len;
        let nat = [
            (NAT_TYPE, libc::NFT_NAT_SNAT),
            (NAT_FAMILY, self.family),
            (NAT_ADDRESS, libc::NFT_REG_1),
        ];
        let mut rule = vec![
            meta(MetaKey::Oiftype),
            equals(&libc::ARPHRD_LOOPBACK.to_ne_bytes()),
        ];
        rule.extend(self.lookup());
        rule.push(load(
            NETWORK_HEADER,
            source,
            self.address_len,
            Register::Reg1,
        ));
        rule.push(expression("nat", &nat));
        rule
    }

    fn lookup(&self) -> Vec<Expressions> {
        let (offset, len) = (self.address_offset, self.address_len);
        vec![
            meta(MetaKey::Nfproto),
            equals(&[self.family as u8]),
            load(NETWORK_HEADER, offset, len, Register::Reg1),
            load(TRANSPORT_HEADER, DESTINATION_PORT, 2, self.port_register),
            is_in(self.name),
        ]
    }
}

fn element(service: &SocketAddr) -> NfTablesMessage {
    let mut key = match service.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    // Each part of a key fills whole words.
    key.extend((u32::from(service.port()) << 16).to_be_bytes());
    let key = SetElementAttribute::Key(DataAttribute::Value(key));
    let attributes = vec![
        SetElementList::Table(TABLE.into()),
        SetElementList::Set(Services::of(Family::of(service.ip())).name.into()),
        SetElementList::Elements(vec![ListAttribute::Element(vec![key])]),
    ];
    NfTablesMessage::NewSetElement(SetElementMessage { attributes })
}
