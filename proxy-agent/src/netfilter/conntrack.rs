//! Conntrack's table.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_netfilter::NetfilterProtoFamily::{self, Unspec};
use netlink_packet_netfilter::conntrack::ConntrackAttribute::{
    self, CtaMark, CtaProtoInfo, CtaStatus, CtaTimeout, CtaTupleOrig, CtaTupleReply, Other,
};
use netlink_packet_netfilter::conntrack::{
    ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status, Tuple,
};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner};
use proxy_common::Protocol;
use rtnetlink::packet_core::{DefaultNla, NLA_F_NESTED, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, Nla};

use super::expression::octets;
use crate::host::netlink::{Netlink, attribute, nest, netfilter_message, unless_gone};

const CTA_PROTOINFO: u16 = 4;
const CTA_ZONE: u16 = 18;

#[derive(Clone)]
pub struct Entry {
    family: NetfilterProtoFamily,
    attributes: Vec<ConntrackAttribute>,
}

/// One direction of a flow.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Direction {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub protocol: Protocol,
}

/// Visits the entries that have this status. The kernel leaves out the rest.
pub fn each_with(status: Status, mut visit: impl FnMut(Entry)) -> io::Result<()> {
    let request = netfilter_message(Unspec, ConntrackMessage::Get(vec![CtaStatus(status)]));
    Netlink::netfilter()?.dump(request, |reply| {
        Entry::of(reply).into_iter().for_each(&mut visit);
    })
}

/// The entry that has this direction, in the default zone.
pub fn get(direction: Direction) -> io::Result<Option<Entry>> {
    let question = ConntrackMessage::Get(vec![CtaTupleOrig(direction.tuple())]);
    match Netlink::netfilter()?.request(netfilter_message(direction.family(), question)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        reply => Ok(reply?.and_then(Entry::of)),
    }
}

/// Deletes those of the entries with this status that `is_stale` picks, and returns how many.
pub fn delete(status: Status, is_stale: impl Fn(&Entry) -> bool) -> io::Result<usize> {
    let mut deletions = Vec::new();
    each_with(status, |entry| {
        if is_stale(&entry) {
            deletions.push(entry.deletion());
        }
    })?;
    let (count, mut netlink) = (deletions.len(), Netlink::netfilter()?);
    for deletion in deletions {
        unless_gone(netlink.change(deletion, 0))?;
    }
    Ok(count)
}

/// Has conntrack translate a connection that is open already, in place of the entries that it has for it.
/// The first of those gives its state, mark and zone.
pub fn take_over(
    netlink: &mut Netlink,
    request: Direction,
    reply: Direction,
    old: &[&Entry],
) -> io::Result<()> {
    const CTA_NAT_SRC: u16 = 6;
    const CTA_NAT_DST: u16 = 13;
    /// Until its next packet.
    const TIMEOUT: u32 = 86_400;
    const UDP_TIMEOUT: u32 = 120;
    let kept = old.first().map_or(&[][..], |entry| &entry.attributes);
    let status = attribute!(kept, CtaStatus).map_or(Status::all(), |status| *status);
    let timeout = if request.protocol == Protocol::Udp {
        UDP_TIMEOUT
    } else {
        TIMEOUT
    };
    let mut attributes = vec![
        CtaTupleOrig(request.tuple()),
        // As it is before NAT, which the kernel then applies to it.
        CtaTupleReply(request.reversed().tuple()),
        CtaStatus(status & (Status::SeenReply | Status::Assured) | Status::Confirmed),
        CtaTimeout(
            attribute!(kept, CtaTimeout)
                .map_or(timeout, |left| *left)
                .max(1),
        ),
    ];
    attributes.extend(
        kept.iter()
            .filter(|it| matches!(it, CtaMark(_)) || it.kind() == CTA_ZONE)
            .cloned(),
    );
    match request.protocol {
        Protocol::Tcp => {
            attributes.push(liberal_tcp(old.first().and_then(|entry| entry.tcp_state())))
        }
        // With the association's tags, without which conntrack calls each packet invalid.
        Protocol::Sctp => attributes.extend(
            kept.iter()
                .filter(|it| it.kind() & !NLA_F_NESTED == CTA_PROTOINFO)
                .cloned(),
        ),
        Protocol::Udp => {}
    }
    for (kind, from, to) in [
        (CTA_NAT_DST, request.destination, reply.source),
        (CTA_NAT_SRC, request.source, reply.destination),
    ] {
        attributes.extend((from != to).then(|| nat_range(kind, to)));
    }
    let new = netfilter_message(request.family(), ConntrackMessage::New(attributes));
    // While conntrack did not know of its SNAT, it may have given the port to another connection.
    let other = get(reply)?.filter(|other| old.iter().all(|it| it.request() != other.request()));
    if other
        .as_ref()
        .is_some_and(|it| it.is_answered() && !it.is_closed())
    {
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    // In one call, since a datagram that comes in between would start an entry of its own.
    let deletions = old
        .iter()
        .copied()
        .chain(&other)
        .map(|entry| (entry.clone().deletion(), 0));
    let addition = (new.clone(), NLM_F_CREATE | NLM_F_EXCL | NLM_F_ACK);
    match netlink.exchange(deletions.chain([addition]), drop) {
        // An old entry had gone, and that error hides how the addition has fared.
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            netlink.change(new, NLM_F_CREATE | NLM_F_EXCL)
        }
        outcome => outcome.map(drop),
    }
}

/// An entry that has missed the handshake does not know the windows' scale.
fn liberal_tcp(state: Option<u8>) -> ConntrackAttribute {
    const ESTABLISHED: u8 = 3;
    const BE_LIBERAL: [u8; 2] = [8, 8];
    let fields = [
        (1, vec![state.unwrap_or(ESTABLISHED)]),
        (4, BE_LIBERAL.into()),
        (5, BE_LIBERAL.into()),
    ];
    let fields = fields.map(|(kind, value)| DefaultNla::new(kind, value));
    Other(nest(CTA_PROTOINFO, &[nest(1, &fields)]))
}

fn nat_range(kind: u16, to: SocketAddr) -> ConntrackAttribute {
    let address = DefaultNla::new(if to.is_ipv4() { 1 } else { 4 }, octets(to.ip()));
    let port = DefaultNla::new(1, to.port().to_be_bytes().into());
    Other(nest(kind, &[address, nest(3, &[port])]))
}

impl Entry {
    fn of(message: NetfilterMessage) -> Option<Self> {
        let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message.inner
        else {
            return None;
        };
        Some(Self {
            family: message.header.family,
            attributes,
        })
    }

    pub fn has_dnat(&self) -> bool {
        attribute!(self.attributes, CtaStatus).is_some_and(|status| status.contains(Status::DstNat))
    }

    /// As the client sends it. `None` for a protocol that no Service has.
    pub fn request(&self) -> Option<Direction> {
        Direction::of(attribute!(self.attributes, CtaTupleOrig)?)
    }

    /// As the server sends it. `None` for a protocol that no Service has.
    pub fn reply(&self) -> Option<Direction> {
        Direction::of(attribute!(self.attributes, CtaTupleReply)?)
    }

    /// The client's address after SNAT.
    pub fn seen_as(&self) -> Option<IpAddr> {
        self.reply().map(|it| it.destination.ip())
    }

    pub fn seconds_left(&self) -> u32 {
        attribute!(self.attributes, CtaTimeout).map_or(0, |left| *left)
    }

    pub fn is_answered(&self) -> bool {
        attribute!(self.attributes, CtaStatus)
            .is_some_and(|status| status.contains(Status::SeenReply))
    }

    pub fn is_closed(&self) -> bool {
        const TCP_TIME_WAIT: u8 = 7;
        const TCP_CLOSE: u8 = 8;
        matches!(self.tcp_state(), Some(TCP_TIME_WAIT | TCP_CLOSE))
    }

    /// The request that deletes it.
    fn deletion(mut self) -> NetfilterMessage {
        self.attributes.retain(|attribute| {
            matches!(attribute, CtaTupleOrig(_)) || attribute.kind() == CTA_ZONE
        });
        netfilter_message(self.family, ConntrackMessage::Delete(self.attributes))
    }

    pub fn tcp_state(&self) -> Option<u8> {
        let tcp = attribute!(attribute!(self.attributes, CtaProtoInfo)?, ProtoInfo::TCP)?;
        attribute!(tcp, ProtoInfoTCP::State).copied()
    }
}

impl Direction {
    pub fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            ..self
        }
    }

    fn family(self) -> NetfilterProtoFamily {
        match self.source {
            SocketAddr::V4(_) => NetfilterProtoFamily::IPv4,
            SocketAddr::V6(_) => NetfilterProtoFamily::IPv6,
        }
    }

    fn tuple(self) -> Vec<Tuple> {
        vec![
            Tuple::Ip(vec![
                IPTuple::SourceAddress(self.source.ip()),
                IPTuple::DestinationAddress(self.destination.ip()),
            ]),
            Tuple::Proto(vec![
                ProtoTuple::Protocol((self.protocol as u8).into()),
                ProtoTuple::SourcePort(self.source.port()),
                ProtoTuple::DestinationPort(self.destination.port()),
            ]),
        ]
    }

    fn of(tuple: &[Tuple]) -> Option<Self> {
        let ip = attribute!(tuple, Tuple::Ip)?;
        let transport = attribute!(tuple, Tuple::Proto)?;
        Some(Self {
            source: SocketAddr::new(
                *attribute!(ip, IPTuple::SourceAddress)?,
                *attribute!(transport, ProtoTuple::SourcePort)?,
            ),
            destination: SocketAddr::new(
                *attribute!(ip, IPTuple::DestinationAddress)?,
                *attribute!(transport, ProtoTuple::DestinationPort)?,
            ),
            protocol: Protocol::from_number(
                (*attribute!(transport, ProtoTuple::Protocol)?).into(),
            )?,
        })
    }
}
