//! Asking ipset. The numbers are those of `ip_set.h`.

use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily::IPv4;
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner, NetfilterSubsystem};
use rtnetlink::packet_core::{DefaultNla, NLA_F_NET_BYTEORDER, NLM_F_ACK, NLM_F_DUMP};

use crate::host::netlink::{NETFILTER_HEADER_LEN, Netlink, Raw, netfilter_message, unless_absent};

const DESTROY: u8 = 3;
const LIST: u8 = 7;
const GET_BY_INDEX: u8 = 15;
const PROTOCOL_VERSION: u8 = 7;

const PROTOCOL: u16 = 1;
const SET_NAME: u16 = 2;
const FLAGS: u16 = 6;
const INDEX: u16 = 11;

/// Empty where the kernel has no ipset.
pub fn names() -> io::Result<Vec<String>> {
    const NAMES_ONLY: u32 = 1 << 1;
    let flags = DefaultNla::new(FLAGS | NLA_F_NET_BYTEORDER, NAMES_ONLY.to_be_bytes().into());
    Ok(ask(LIST, flags, NLM_F_DUMP)?.iter().map(name_in).collect())
}

/// Of the set that iptables' rules know by this number.
pub fn name_at(index: u16) -> io::Result<Option<String>> {
    let index = DefaultNla::new(INDEX | NLA_F_NET_BYTEORDER, index.to_be_bytes().into());
    Ok(ask(GET_BY_INDEX, index, NLM_F_ACK)?.last().map(name_in))
}

/// The parts of a set's listing, the first with its header. Empty if it is gone.
pub fn list(name: &str) -> io::Result<Vec<Raw>> {
    ask(LIST, named(name), NLM_F_DUMP)
}

/// Fails while a rule uses the set.
pub fn destroy(name: &str) -> io::Result<()> {
    Netlink::netfilter()?.change(message(DESTROY, named(name)), 0)
}

fn named(name: &str) -> DefaultNla {
    DefaultNla::new(SET_NAME, [name.as_bytes(), &[0]].concat())
}

fn name_in(reply: &Raw) -> String {
    reply.attributes(NETFILTER_HEADER_LEN).text(SET_NAME)
}

fn ask(command: u8, attribute: DefaultNla, flags: u16) -> io::Result<Vec<Raw>> {
    let (request, mut replies) = ((message(command, attribute), flags), Vec::new());
    unless_absent(Netlink::netfilter()?.exchange([request], |reply| replies.push(reply)))?;
    Ok(replies)
}

fn message(command: u8, attribute: DefaultNla) -> NetfilterMessage {
    let body = NetfilterMessageInner::Other {
        subsys: NetfilterSubsystem::Other(libc::NFNL_SUBSYS_IPSET as u8),
        message_type: command,
        attributes: vec![DefaultNla::new(PROTOCOL, vec![PROTOCOL_VERSION]), attribute],
    };
    netfilter_message(IPv4, body)
}
