//! The expressions of an nftables rule. Unless told otherwise, they work on the first register.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Operator, Payload, Register,
    Verdict, VerdictAttribute,
};
use proxy_common::{Family, Protocol};
use rtnetlink::packet_core::DefaultNla;

use super::xt::Extension;

/// A part of a rule.
pub type Steps = Vec<Expressions>;

pub const IPV4_SOURCE: u32 = 12;
pub const IPV4_DESTINATION: u32 = 16;
pub const SOURCE_PORT: u32 = 0;
pub const DESTINATION_PORT: u32 = 2;
const NETWORK_HEADER: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
pub const TRANSPORT_HEADER: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
/// Attributes of both `meta` and `ct`.
const DESTINATION: u16 = 1;
const KEY: u16 = 2;
const REJECT_TYPE: u16 = 1;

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
    compare(Operator::Equal, bytes)
}

pub fn differs(bytes: &[u8]) -> Expressions {
    compare(Operator::NotEqual, bytes)
}

fn compare(operator: Operator, bytes: &[u8]) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(operator),
        Cmp::Data(DataAttribute::Value(bytes.into())),
    ])
}

pub fn value(bytes: &[u8]) -> Expressions {
    Expressions::Immediate(vec![
        Immediate::DestinationRegister(Register::Reg1),
        Immediate::Data(DataAttribute::Value(bytes.into())),
    ])
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// Loads one of the `NFT_META_*` keys.
pub fn meta(key: i32) -> Expressions {
    meta_into(key, libc::NFT_REG_1)
}

pub fn meta_into(key: i32, register: i32) -> Expressions {
    expression("meta", &[(DESTINATION, register), (KEY, key)])
}

/// Stores what was loaded last.
pub fn set_meta(key: i32) -> Expressions {
    const SOURCE: u16 = 3;
    expression("meta", &[(KEY, key), (SOURCE, libc::NFT_REG_1)])
}

pub fn source_address(family: Family) -> Expressions {
    source_address_into(family, libc::NFT_REG_1)
}

pub fn source_address_into(family: Family, register: i32) -> Expressions {
    match family {
        Family::V4 => load(NETWORK_HEADER, IPV4_SOURCE, 4, (register as u32).into()),
        Family::V6 => load(NETWORK_HEADER, 8, 16, (register as u32).into()),
    }
}

pub fn destination_address(family: Family) -> Expressions {
    destination_address_into(family, libc::NFT_REG_1)
}

pub fn destination_address_into(family: Family, register: i32) -> Expressions {
    match family {
        Family::V4 => load(
            NETWORK_HEADER,
            IPV4_DESTINATION,
            4,
            (register as u32).into(),
        ),
        Family::V6 => load(NETWORK_HEADER, 24, 16, (register as u32).into()),
    }
}

pub fn destination_port(register: i32) -> Expressions {
    port_at(DESTINATION_PORT, register)
}

pub fn port_at(offset: u32, register: i32) -> Expressions {
    load(TRANSPORT_HEADER, offset, 2, (register as u32).into())
}

/// Whether the address that `load` loads is inside the range, or else outside it.
pub fn in_range(load: Expressions, range: IpNet, inside: bool) -> Steps {
    if range.prefix_len() == 0 && inside {
        return Steps::new();
    }
    let (netmask, network) = (octets(range.netmask()), octets(range.network()));
    let test = if inside { equals } else { differs };
    vec![
        load,
        mask(&netmask, &vec![0; netmask.len()]),
        test(&network),
    ]
}

/// Rewrites an address, and the checksums, with no word to conntrack.
pub fn set_ipv4_address(offset: u32, address: IpAddr) -> Steps {
    let (source, base, at, len) = (
        (5, libc::NFT_REG_1),
        (2, NETWORK_HEADER as i32),
        (3, offset as i32),
        (4, 4),
    );
    let (checksum, checksum_at, in_pseudo_header) =
        ((6, libc::NFT_PAYLOAD_CSUM_INET), (7, 10), (8, 1));
    let attributes = [
        source,
        base,
        at,
        len,
        checksum,
        checksum_at,
        in_pseudo_header,
    ];
    vec![value(&octets(address)), expression("payload", &attributes)]
}

/// The register of a key's part that follows a destination address.
pub fn after_address(family: Family) -> i32 {
    libc::NFT_REG32_00 + if family == Family::V4 { 1 } else { 4 }
}

pub fn load(base: u32, offset: u32, len: u32, register: Register) -> Expressions {
    Expressions::Payload(vec![
        Payload::DestinationRegister(register),
        Payload::Base(base),
        Payload::Offset(offset),
        Payload::Len(len),
    ])
}

/// Keeps some bits of what was loaded last, and then flips some.
pub fn mask(keep: &[u8], flip: &[u8]) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(keep.len() as u32),
        Bitwise::Mask(DataAttribute::Value(keep.into())),
        Bitwise::Xor(DataAttribute::Value(flip.into())),
    ])
}

/// Loads a key of conntrack's.
pub fn ct(key: i32) -> Expressions {
    ct_into(key, libc::NFT_REG_1)
}

pub fn ct_into(key: i32, register: i32) -> Expressions {
    expression("ct", &[(DESTINATION, register), (KEY, key)])
}

pub fn set_ct(key: i32) -> Expressions {
    const SOURCE: u16 = 4;
    expression("ct", &[(KEY, key), (SOURCE, libc::NFT_REG_1)])
}

/// Whether what was loaded last has any of these bits.
pub fn has_any(bits: &[u8]) -> [Expressions; 2] {
    let zero = vec![0; bits.len()];
    [mask(bits, &zero), differs(&zero)]
}

/// By the bits in [`super::xt`].
pub fn in_state(states: u16) -> Vec<Expressions> {
    [
        vec![ct(libc::NFT_CT_STATE)],
        has_any(&u32::from(states).to_ne_bytes()).into(),
    ]
    .concat()
}

/// Whether it is the packet that has got its connection a DNAT.
pub fn is_first_after_dnat() -> Steps {
    const DNAT: u32 = 1 << 5;
    is_unconfirmed_with(DNAT)
}

pub fn is_first_packet() -> Steps {
    is_unconfirmed_with(0)
}

fn is_unconfirmed_with(status: u32) -> Steps {
    const CONFIRMED: u32 = 1 << 3;
    vec![
        ct(libc::NFT_CT_STATUS),
        mask(&(status | CONFIRMED).to_ne_bytes(), &[0; 4]),
        equals(&status.to_ne_bytes()),
    ]
}

pub fn is_family(family: Family) -> Steps {
    vec![
        meta(libc::NFT_META_NFPROTO),
        equals(&[nfproto(family) as u8]),
    ]
}

fn nfproto(family: Family) -> i32 {
    match family {
        Family::V4 => libc::NFPROTO_IPV4,
        Family::V6 => libc::NFPROTO_IPV6,
    }
}

pub fn is_protocol(protocol: Protocol) -> Steps {
    vec![meta(libc::NFT_META_L4PROTO), equals(&[protocol as u8])]
}

pub fn is_echo_request(family: Family) -> Steps {
    let (icmp, echo) = match family {
        Family::V4 => (libc::IPPROTO_ICMP, 8),
        Family::V6 => (libc::IPPROTO_ICMPV6, 128),
    };
    vec![
        meta(libc::NFT_META_L4PROTO),
        equals(&[icmp as u8]),
        load(TRANSPORT_HEADER, 0, 1, Register::Reg1),
        equals(&[echo]),
    ]
}

/// Whether it is TCP, and these of its flags pass the `test`.
pub fn tcp_flags(flags: u8, test: Expressions) -> Steps {
    const OFFSET: u32 = 13;
    let load = load(TRANSPORT_HEADER, OFFSET, 1, Register::Reg1);
    [
        is_protocol(Protocol::Tcp),
        vec![load, mask(&[flags], &[0]), test],
    ]
    .concat()
}

/// Whether the destination is this node's, by an address or by a route.
pub fn is_local() -> Steps {
    has_local_type(equals)
}

pub fn is_not_local() -> Steps {
    has_local_type(differs)
}

fn has_local_type(test: fn(&[u8]) -> Expressions) -> Steps {
    let (register, address_type, of_destination) = ((1, libc::NFT_REG_1), (2, 3), (3, 1 << 1));
    vec![
        expression("fib", &[register, address_type, of_destination]),
        test(&u32::from(libc::RTN_LOCAL).to_ne_bytes()),
    ]
}

/// Whether these `bits` of the packet's priority are the `tag`.
pub fn has_tag(bits: u32, tag: u32) -> Steps {
    vec![
        meta(libc::NFT_META_PRIORITY),
        mask(&bits.to_ne_bytes(), &[0; 4]),
        equals(&tag.to_ne_bytes()),
    ]
}

pub fn lacks_mark(bit: u32) -> Steps {
    vec![
        meta(libc::NFT_META_MARK),
        mask(&bit.to_ne_bytes(), &[0; 4]),
        equals(&[0; 4]),
    ]
}

pub fn has_mark(bit: u32) -> Vec<Expressions> {
    [
        vec![meta(libc::NFT_META_MARK)],
        has_any(&bit.to_ne_bytes()).into(),
    ]
    .concat()
}

/// Sets or clears one bit of the firewall mark.
pub fn set_mark(bit: u32, on: bool) -> [Expressions; 3] {
    let flip = if on { bit } else { 0 };
    [
        meta(libc::NFT_META_MARK),
        mask(&(!bit).to_ne_bytes(), &flip.to_ne_bytes()),
        set_meta(libc::NFT_META_MARK),
    ]
}

pub fn has_connection_mark(bits: u32) -> Steps {
    [
        vec![ct(libc::NFT_CT_MARK)],
        has_any(&bits.to_ne_bytes()).into(),
    ]
    .concat()
}

/// As [`set_mark`], for the connection's.
pub fn set_connection_mark(bits: u32, on: bool) -> Steps {
    let [_, change, _] = set_mark(bits, on);
    vec![ct(libc::NFT_CT_MARK), change, set_ct(libc::NFT_CT_MARK)]
}

pub fn masquerade() -> Expressions {
    const FLAGS: u16 = 1;
    const FULLY_RANDOM: i32 = 1 << 4;
    expression("masq", &[(FLAGS, FULLY_RANDOM)])
}

/// `NF_ACCEPT` or `NF_DROP`.
pub fn decide(code: i32) -> Expressions {
    verdict(Verdict::Other(code as u32), None)
}

pub fn is_in(set: &str) -> Expressions {
    Expressions::Lookup(vec![
        Lookup::Set(set.into()),
        Lookup::SourceRegister(Register::Reg1),
    ])
}

pub fn is_not_in(set: &str) -> Expressions {
    Expressions::Lookup(vec![
        Lookup::Set(set.into()),
        Lookup::SourceRegister(Register::Reg1),
        Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32),
    ])
}

/// Puts a map's value in place of its key. If there is none, the rule ends.
pub fn look_up(map: &str) -> Expressions {
    Expressions::Lookup(vec![
        Lookup::Set(map.into()),
        Lookup::SourceRegister(Register::Reg1),
        Lookup::DestinationRegister(Register::Reg1),
    ])
}

/// Adds the key to a dynamic set, or starts its time again.
pub fn update(set: &str) -> Expressions {
    change_set(set, libc::NFT_DYNSET_OP_UPDATE)
}

pub fn delete_from(set: &str) -> Expressions {
    const DELETE: i32 = 2;
    change_set(set, DELETE)
}

fn change_set(set: &str, operation: i32) -> Expressions {
    let name = (1, [set.as_bytes(), &[0]].concat());
    let operation = (3, operation.to_be_bytes().into());
    let key = (4, libc::NFT_REG_1.to_be_bytes().into());
    let attributes = [name, operation, key].map(|(kind, value)| DefaultNla::new(kind, value));
    Expressions::Other {
        expression_type: "dynset".into(),
        attributes: attributes.into(),
    }
}

/// One of `count` numbers from `first` on.
pub fn random(count: u32, first: u32, register: i32) -> Expressions {
    let (modulus, kind, offset) = (
        (2, count as i32),
        (3, libc::NFT_NG_RANDOM),
        (4, first as i32),
    );
    expression("numgen", &[(DESTINATION, register), modulus, kind, offset])
}

/// As [`random`], but always the same for one source address. It overwrites the third register.
pub fn source_hash(family: Family, count: u32, first: u32, register: i32) -> Steps {
    let len = (3, if family == Family::V4 { 4 } else { 16 });
    let (source, destination) = ((1, libc::NFT_REG_3), (2, register));
    let (modulus, seed, offset) = ((4, count as i32), (5, 1), (6, first as i32));
    vec![
        source_address_into(family, libc::NFT_REG_3),
        expression("hash", &[source, destination, len, modulus, seed, offset]),
    ]
}

/// To the address that was loaded last, and perhaps to the port after it.
pub fn dnat(family: Family, with_port: bool) -> Expressions {
    let mut attributes = vec![
        (1, libc::NFT_NAT_DNAT),
        (2, nfproto(family)),
        (3, libc::NFT_REG_1),
    ];
    attributes.extend(with_port.then_some((5, after_address(family))));
    expression("nat", &attributes)
}

pub fn reset() -> Steps {
    let reject = expression("reject", &[(REJECT_TYPE, libc::NFT_REJECT_TCP_RST)]);
    [is_protocol(Protocol::Tcp), vec![reject]].concat()
}

pub fn port_unreachable() -> Steps {
    const CODE: u16 = 2;
    vec![Expressions::Other {
        expression_type: "reject".into(),
        attributes: vec![
            DefaultNla::new(
                REJECT_TYPE,
                libc::NFT_REJECT_ICMPX_UNREACH.to_be_bytes().into(),
            ),
            DefaultNla::new(CODE, vec![libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]),
        ],
    }]
}

pub fn jump_to(chain: &str) -> Steps {
    vec![verdict(Verdict::Jump, Some(chain))]
}

pub fn go_to(chain: &str) -> Steps {
    vec![verdict(Verdict::Goto, Some(chain))]
}

pub fn verdict(code: Verdict, chain: Option<&str>) -> Expressions {
    let mut verdict = vec![VerdictAttribute::Code(code)];
    verdict.extend(chain.map(|chain| VerdictAttribute::Chain(chain.into())));
    Expressions::Immediate(vec![
        Immediate::DestinationRegister(Register::Verdict),
        Immediate::Data(DataAttribute::Verdict(verdict)),
    ])
}

/// One of iptables' extensions, as a `match` or a `target`.
pub fn extension(kind: &str, extension: &Extension) -> Expressions {
    let name = [extension.name.as_bytes(), &[0]].concat();
    let revision = u32::from(extension.revision).to_be_bytes().into();
    let attributes = (1..).zip([name, revision, extension.data.clone()]);
    Expressions::Other {
        expression_type: kind.into(),
        attributes: attributes
            .map(|(kind, value)| DefaultNla::new(kind, value))
            .collect(),
    }
}
