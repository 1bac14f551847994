//! The ipsets that iptables' rules look in. The numbers are those of `ip_set.h`.

use std::collections::BTreeMap;
use std::io;

use crate::host::netlink::{Attributes, NETFILTER_HEADER_LEN};
use crate::netfilter::firewall::bits::{Range, hash, number};
use crate::netfilter::firewall::set::{Element, Set};
use crate::netfilter::ipset;

const TYPE_NAME: u16 = 3;
const DATA: u16 = 7;
const MEMBERS: u16 = 8;

/// Those that have been read, each with a hash of what it held. The kernel tells of no change to them.
#[derive(Default)]
pub struct Ipsets(BTreeMap<u16, u64>);

impl Ipsets {
    /// `None` if it is gone, or the kernel cannot say.
    pub(super) fn read(&mut self, index: u16) -> io::Result<Option<Set>> {
        let set = read(index)?;
        self.0.insert(index, hash(&set));
        Ok(set)
    }

    pub fn have_changed(&self) -> io::Result<bool> {
        for (&index, &before) in &self.0 {
            if hash(read(index)?) != before {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn read(index: u16) -> io::Result<Option<Set>> {
    let Some(name) = ipset::name_at(index)? else {
        return Ok(None);
    };
    let (mut elements, mut is_partial) = (Vec::new(), false);
    let mut names = vec![name];
    while let Some(name) = names.pop() {
        let parts = ipset::list(&name)?;
        let Some(head) = parts
            .first()
            .map(|part| part.attributes(NETFILTER_HEADER_LEN))
        else {
            return Ok(None);
        };
        let kind = head.text(TYPE_NAME);
        let members = parts.iter().flat_map(|part| {
            part.attributes(NETFILTER_HEADER_LEN)
                .nested(MEMBERS)
                .each(DATA)
        });
        for member in members {
            const MEMBER_NAME: u16 = 18;
            // The kernel lets no such list hold another.
            if kind == "list:set" {
                names.push(member.text(MEMBER_NAME));
            } else {
                elements.push(element(&kind, head.nested(DATA), member, &mut is_partial));
            }
        }
    }
    Ok(Some(Set::new(elements, is_partial)))
}

/// With an address, a protocol and a port for each dimension of a `kind` such as `hash:ip,port`.
fn element(kind: &str, header: Attributes, member: Attributes, is_partial: &mut bool) -> Element {
    /// The attributes of the first address and its prefix, and of the second.
    const ADDRESSES: [(u16, u16); 2] = [(1, 3), (20, 21)];
    const PORT: u16 = 4;
    const TRANSPORT: u16 = 7;
    const FLAGS: u16 = 8;
    const NETMASK: u16 = 20;
    const BITMASK: u16 = 12;
    const NO_MATCH: u32 = 1 << 2;
    *is_partial |= member
        .array(FLAGS)
        .is_some_and(|flags| u32::from_be_bytes(flags) & NO_MATCH != 0);
    let mut addresses = ADDRESSES.into_iter();
    let mut address = || {
        let (address, prefix) = addresses
            .next()
            .filter(|_| header.bytes(BITMASK).is_none())?;
        let bytes = member
            .nested(address)
            .bytes(1)
            .or(member.nested(address).bytes(2))?;
        let [len] = member
            .array(prefix)
            .or(header.array(NETMASK))
            .unwrap_or([u8::MAX]);
        let rest = u128::MAX.unbounded_shr(u32::from(len).min(8 * bytes.len() as u32));
        Some(Range(number(bytes), number(bytes) | rest))
    };
    let only = |kind| member.bytes(kind).map(|bytes| Range::only(number(bytes)));
    let mut key = Vec::new();
    for dimension in kind.split([':', ',']).skip(1) {
        let fields = match dimension {
            "ip" | "net" => [address(), None, None],
            "port" => [None, only(TRANSPORT), only(PORT)],
            _ => [None; 3],
        };
        *is_partial |= fields == [None; 3];
        key.extend(fields.map(|field| field.unwrap_or(Range::ALL)));
    }
    Element {
        key,
        ..Element::default()
    }
}
