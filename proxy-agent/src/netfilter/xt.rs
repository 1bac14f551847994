//! Rules as iptables makes them, which are the same bytes under both of its back ends. Older
//! releases of `iptables-save` can read no others.

use proxy_common::Protocol;

/// `--ctstate`'s bits.
pub const INVALID: u16 = 1;
pub const ESTABLISHED: u16 = 1 << 1;
pub const RELATED: u16 = 1 << 2;
pub const NEW: u16 = 1 << 3;

/// Places in `xt_conntrack_mtinfo3`.
pub mod conntrack {
    pub const PROTOCOL: usize = 136;
    pub const ORIGINAL_PORT: usize = 140;
    pub const MATCH_FLAGS: usize = 146;
    pub const INVERT_FLAGS: usize = 148;
    pub const STATES: usize = 150;
    pub const LAST_ORIGINAL_PORT: usize = 156;
    pub const LEN: usize = 164;

    pub const BY_STATE: u16 = 1;
    pub const BY_PROTOCOL: u16 = 1 << 1;
    pub const BY_ORIGINAL_PORT: u16 = 1 << 9;
    pub const BY_DIRECTION: u16 = 1 << 12;
}

#[derive(Clone)]
pub struct Rule {
    pub matches: Vec<Extension>,
    pub target: Target,
    /// It tells this rule from any other of ours.
    pub comment: String,
}

#[derive(Clone)]
pub enum Target {
    Accept,
    Drop,
    Return,
    Jump(&'static str),
    Extension(Extension),
}

/// A match or a target, with its structure padded as the kernel wants it.
#[derive(Clone)]
pub struct Extension {
    pub name: String,
    pub revision: u8,
    pub data: Vec<u8>,
}

impl Rule {
    pub fn new(what: &str, matches: Option<Extension>, target: Target) -> Self {
        Self {
            matches: Vec::from_iter(matches),
            target,
            comment: format!("ebpf-proxy: {what}"),
        }
    }
}

impl Extension {
    pub fn new(name: &str, revision: u8, data: &[u8], len: usize) -> Self {
        let mut data = data.to_vec();
        data.resize(len.next_multiple_of(8), 0);
        Self {
            name: name.into(),
            revision,
            data,
        }
    }

    /// `-m mark --mark BIT/BIT`
    pub fn has_mark(bit: u32) -> Self {
        Self::new("mark", 1, [bit.to_ne_bytes(); 2].as_flattened(), 12)
    }

    /// `-j MARK --or-mark BIT`
    pub fn set_mark(bit: u32) -> Self {
        Self::new("MARK", 2, [bit.to_ne_bytes(); 2].as_flattened(), 8)
    }

    /// `-m connmark ! --mark BIT/BIT`
    pub fn lacks_connection_mark(bit: u32) -> Self {
        let data = [[bit.to_ne_bytes(); 2].as_flattened(), &[1]].concat();
        Self::new("connmark", 1, &data, 12)
    }

    /// `-j CONNMARK --set-xmark 0/BIT`
    pub fn clear_connection_mark(bit: u32) -> Self {
        let data = [0, bit, u32::MAX].map(u32::to_ne_bytes);
        Self::new("CONNMARK", 1, data.as_flattened(), 16)
    }

    /// `-m conntrack --ctstate STATES`
    pub fn in_state(states: u16) -> Self {
        Self::conntrack(&[
            (conntrack::MATCH_FLAGS, conntrack::BY_STATE),
            (conntrack::STATES, states),
        ])
    }

    /// `-m conntrack --ctproto PROTOCOL --ctorigdstport PORT --ctdir ORIGINAL`
    pub fn to_port(protocol: Protocol, port: u16) -> Self {
        use conntrack::*;
        Self::conntrack(&[
            (MATCH_FLAGS, BY_PROTOCOL | BY_ORIGINAL_PORT | BY_DIRECTION),
            (PROTOCOL, protocol as u16),
            (ORIGINAL_PORT, port),
            (LAST_ORIGINAL_PORT, port),
        ])
    }

    fn conntrack(fields: &[(usize, u16)]) -> Self {
        let mut found = Self::new("conntrack", 3, &[], conntrack::LEN);
        for &(place, value) in fields {
            found.data[place..][..2].copy_from_slice(&value.to_ne_bytes());
        }
        found
    }

    /// `-m comment --comment TEXT`
    pub fn comment(text: &str) -> Self {
        Self::new("comment", 0, text.as_bytes(), 256)
    }
}
