//! The expressions of an nftables rule. Unless told otherwise, they work on the first register.

use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload,
    Register, Verdict, VerdictAttribute,
};
use rtnetlink::packet_core::DefaultNla;

use super::xt::Extension;

pub const NETWORK_HEADER: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
pub const TRANSPORT_HEADER: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
/// Places in a transport header.
pub const DESTINATION_PORT: u32 = 2;
pub const TCP_FLAGS: u32 = 13;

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

pub fn meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![
        Meta::Key(key),
        Meta::DestinationRegister(Register::Reg1),
    ])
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
    const REGISTER: u16 = 1;
    const KEY: u16 = 2;
    expression("ct", &[(REGISTER, libc::NFT_REG_1), (KEY, key)])
}

pub fn is_tcp() -> [Expressions; 2] {
    [meta(MetaKey::L4Proto), equals(&[libc::IPPROTO_TCP as u8])]
}

pub fn has_mark(bit: u32) -> [Expressions; 3] {
    [
        meta(MetaKey::Mark),
        mask(&bit.to_ne_bytes(), &[0; 4]),
        equals(&bit.to_ne_bytes()),
    ]
}

/// Sets or clears one bit of the firewall mark.
pub fn set_mark(bit: u32, on: bool) -> [Expressions; 3] {
    let store = vec![
        Meta::Key(MetaKey::Mark),
        Meta::SourceRegister(Register::Reg1),
    ];
    let flip = if on { bit } else { 0 };
    [
        meta(MetaKey::Mark),
        mask(&(!bit).to_ne_bytes(), &flip.to_ne_bytes()),
        Expressions::Meta(store),
    ]
}

pub fn is_in(set: &str) -> Expressions {
    Expressions::Lookup(vec![
        Lookup::Set(set.into()),
        Lookup::SourceRegister(Register::Reg1),
    ])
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
