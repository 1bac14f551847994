//! The expressions of an nftables rule. Unless told otherwise, they work on the first register.

use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Meta, MetaKey, Operator, Payload, Register,
};
use rtnetlink::packet_core::DefaultNla;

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

pub fn mask(keep: u8, flip: u8) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(1),
        Bitwise::Mask(DataAttribute::Value(vec![keep])),
        Bitwise::Xor(DataAttribute::Value(vec![flip])),
    ])
}
