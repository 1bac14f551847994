//! A rule, whichever tool has written it.

use std::ops::BitAnd;

use libc::{NFT_CT_MARK, NFT_META_MARK, NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER};
use proxy_common::Family;

use super::bits::Range;

pub struct Rule {
    /// By which `nft` deletes it.
    pub handle: Option<u64>,
    pub comment: String,
    pub steps: Vec<Step>,
}

/// The first test that fails ends the rule, and so does a verdict.
#[derive(Clone, Hash)]
pub enum Step {
    Test(Test),
    Set(Field, Value),
    NoTrack,
    /// Gives the connection a conntrack helper.
    Helper,
    /// Counts or logs the packet, and changes nothing.
    Record(String),
    /// Does something else to the packet, or with it.
    Act(Opaque),
    Verdict(Verdict),
    VerdictMap(Lookup),
}

#[derive(Clone, Hash)]
pub struct Test {
    pub condition: Condition,
    pub is_inverted: bool,
}

#[derive(Clone, Hash)]
pub enum Condition {
    Within(Value, Vec<Range>),
    Member(Lookup),
    Any(Vec<Condition>),
    Other(Opaque),
}

#[derive(Clone, Hash)]
pub struct Lookup {
    pub set: SetId,
    pub key: Vec<Value>,
    /// Rules fill the set as packets pass, and the kernel tells nobody.
    pub is_dynamic: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SetId {
    /// In the rule's table.
    Nftables(String, Layout),
    Ipset(u16),
}

/// How the kernel lists a set's keys.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Layout {
    /// Of each field.
    pub lens: Vec<usize>,
    pub has_intervals: bool,
}

/// An expression, a match or a target that we do not run.
#[derive(Clone, Hash)]
pub struct Opaque {
    pub name: String,
    /// Its settings, as the kernel lists them.
    pub data: Vec<u8>,
    /// Those of its inputs that can hold an address or a port.
    pub inputs: Vec<Value>,
}

/// `source & mask ^ xor`
#[derive(Clone, Hash)]
pub struct Value {
    pub source: Source,
    pub mask: u128,
    pub xor: u128,
}

#[derive(Clone, Hash)]
pub enum Source {
    Field(Field),
    Map(Lookup),
    /// Zero if there are none.
    Xor(Vec<Value>),
    Other(Opaque),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Field {
    /// The base is one of `NFT_PAYLOAD_*`.
    Payload {
        base: i32,
        offset: usize,
        len: usize,
    },
    /// One of `NFT_META_*`.
    Meta(i32),
    /// One of `NFT_CT_*`.
    Ct(i32),
    /// The same, for an address or a port of the reply's direction.
    CtReply(i32),
    /// With the numbers in [`fib`].
    Fib { result: i32, flags: i32 },
}

pub mod fib {
    pub const DEVICE: i32 = 1;
    pub const ADDRESS_TYPE: i32 = 3;

    pub const SOURCE: i32 = 1;
    pub const DESTINATION: i32 = 1 << 1;
    pub const MARK: i32 = 1 << 2;
    pub const INPUT: i32 = 1 << 3;
    pub const OUTPUT: i32 = 1 << 4;
    pub const PRESENT: i32 = 1 << 5;
}

#[derive(Clone, Copy)]
pub enum End {
    Source,
    Destination,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Continue,
    Jump(String),
    Goto(String),
    /// It goes elsewhere: to another address, a socket, a device or a program.
    Divert,
}

impl Field {
    pub const MARK: Self = Self::Meta(NFT_META_MARK);
    pub const CONNECTION_MARK: Self = Self::Ct(NFT_CT_MARK);

    pub fn address(family: Family, end: End) -> Self {
        let (offset, len) = end.address_place(family);
        let base = NFT_PAYLOAD_NETWORK_HEADER;
        Self::Payload { base, offset, len }
    }

    pub fn port(end: End) -> Self {
        let (offset, len) = end.port_place();
        let base = NFT_PAYLOAD_TRANSPORT_HEADER;
        Self::Payload { base, offset, len }
    }
}

impl End {
    /// The offset in its header, and the length.
    pub fn address_place(self, family: Family) -> (usize, usize) {
        let (start, len) = match family {
            Family::V4 => (12, 4),
            Family::V6 => (8, 16),
        };
        (start + self as usize * len, len)
    }

    pub fn port_place(self) -> (usize, usize) {
        (2 * self as usize, 2)
    }

    /// Values that change whenever its address or its port does, in either family.
    pub fn inputs(self) -> Vec<Value> {
        let fields = [
            Field::address(Family::V6, self),
            Field::address(Family::V4, self),
            Field::port(self),
        ];
        fields.map(Value::from).into()
    }

    pub fn both() -> Vec<Value> {
        [Self::Source.inputs(), Self::Destination.inputs()].concat()
    }
}

/// Asked of a field, and of the bits that are taken from it.
type Sought = fn(Field, u128) -> bool;

fn any_reads(values: &[Value], is_sought: Sought) -> bool {
    values.iter().any(|value| value.reads(is_sought))
}

impl Value {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            mask: u128::MAX,
            xor: 0,
        }
    }

    pub fn constant(value: u128) -> Self {
        Self::new(Source::Xor(Vec::new())).flipped(value)
    }

    pub fn flipped(mut self, bits: u128) -> Self {
        self.xor ^= bits;
        self
    }

    fn reads(&self, is_sought: Sought) -> bool {
        match &self.source {
            Source::Field(field) => is_sought(*field, self.mask),
            Source::Xor(values)
            | Source::Map(Lookup { key: values, .. })
            | Source::Other(Opaque { inputs: values, .. }) => any_reads(values, is_sought),
        }
    }

    pub fn within(self, range: Range) -> Condition {
        Condition::Within(self, vec![range])
    }

    pub fn equals(self, value: u128) -> Condition {
        self.within(Range::only(value))
    }

    pub fn has_any(self, bits: u128) -> Condition {
        (self & bits).within(Range(1, u128::MAX))
    }
}

impl BitAnd<u128> for Value {
    type Output = Self;

    fn bitand(mut self, mask: u128) -> Self {
        self.mask &= mask;
        self.xor &= mask;
        self
    }
}

impl From<Field> for Value {
    fn from(field: Field) -> Self {
        Self::new(Source::Field(field))
    }
}

impl Condition {
    fn reads(&self, is_sought: Sought) -> bool {
        match self {
            Self::Within(value, _) => value.reads(is_sought),
            Self::Member(Lookup { key: values, .. })
            | Self::Other(Opaque { inputs: values, .. }) => any_reads(values, is_sought),
            Self::Any(conditions) => conditions.iter().any(|it| it.reads(is_sought)),
        }
    }

    pub fn step(self, is_inverted: bool) -> Step {
        Step::Test(Test {
            condition: self,
            is_inverted,
        })
    }
}

impl Opaque {
    pub fn new(name: &str, data: &[u8], inputs: Vec<Value>) -> Self {
        let padding = data.iter().rev().take_while(|&&byte| byte == 0).count();
        Self {
            name: name.into(),
            data: data[..data.len() - padding].into(),
            inputs,
        }
    }

    /// The steps of a statement that does this, and then comes to a verdict.
    pub fn then(self, verdict: Verdict) -> Vec<Step> {
        vec![Step::Act(self), Step::Verdict(verdict)]
    }
}

impl Step {
    pub fn reads(&self, is_sought: Sought) -> bool {
        match self {
            Self::Test(test) => test.condition.reads(is_sought),
            Self::Set(_, value) => value.reads(is_sought),
            Self::Act(Opaque { inputs: values, .. })
            | Self::VerdictMap(Lookup { key: values, .. }) => any_reads(values, is_sought),
            Self::NoTrack | Self::Helper | Self::Record(_) | Self::Verdict(_) => false,
        }
    }

    /// Whether it can change what becomes of a packet that gets to it, beyond ending the rule.
    pub fn has_effect(&self) -> bool {
        !matches!(
            self,
            Self::Test(_) | Self::Record(_) | Self::Verdict(Verdict::Continue)
        )
    }

    /// The value of a map is taken only after a test that it has the key, so that is here too.
    pub fn lookup(&self) -> Option<&Lookup> {
        match self {
            Self::VerdictMap(lookup) => Some(lookup),
            Self::Test(test) => match &test.condition {
                Condition::Member(lookup) => Some(lookup),
                _ => None,
            },
            _ => None,
        }
    }
}

impl Verdict {
    /// From nf_tables' code for it.
    pub fn of((code, chain): (i32, String)) -> Self {
        match code {
            libc::NF_ACCEPT => Self::Accept,
            libc::NF_DROP => Self::Drop,
            libc::NFT_RETURN => Self::Return,
            libc::NFT_CONTINUE | libc::NFT_BREAK => Self::Continue,
            libc::NFT_JUMP => Self::Jump(chain),
            libc::NFT_GOTO => Self::Goto(chain),
            _ => Self::Divert,
        }
    }

    pub fn chain(&self) -> Option<&str> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

impl Rule {
    pub fn name(&self, index: usize) -> String {
        match self.handle {
            Some(handle) => format!("rule {} (handle {handle})", index + 1),
            None => format!("rule {}", index + 1),
        }
    }
}
