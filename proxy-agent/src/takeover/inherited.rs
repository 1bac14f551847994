//! The flows that kube-proxy's rules opened, which live on in conntrack.

use std::io;
use std::net::SocketAddr;

use netlink_packet_netfilter::NetfilterMessageInner;
use netlink_packet_netfilter::NetfilterProtoFamily::{self, Unspec};
use netlink_packet_netfilter::conntrack::ConntrackAttribute::{
    self, CtaProtoInfo, CtaStatus, CtaTupleOrig,
};
use netlink_packet_netfilter::conntrack::{
    ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status, Tuple,
};
use proxy_common::Protocol;
use rtnetlink::packet_core::Nla;

use super::frontends::Frontends;
use super::netlink::{Netlink, netfilter_message};
use super::nftables::attribute;
use crate::datapath::unless_gone;

const TCP_TIME_WAIT: u8 = 7;
const TCP_CLOSE: u8 = 8;
const CTA_ZONE: u16 = 18;

/// A UDP flow never ends by itself, and its entry would rewrite the replies of the flow that we
/// open for the same socket. Returns how many there were.
pub fn flush_udp(frontends: &Frontends) -> io::Result<usize> {
    let mut flows = Vec::new();
    each_translated(|family, mut entry| {
        if destination(&entry).is_some_and(|(address, protocol)| {
            protocol == Protocol::Udp as u8 && frontends.contains(address, protocol)
        }) {
            entry.retain(|attribute| {
                matches!(attribute, CtaTupleOrig(_)) || attribute.kind() == CTA_ZONE
            });
            flows.push(netfilter_message(family, ConntrackMessage::Delete(entry)));
        }
    })?;
    let (count, mut netlink) = (flows.len(), Netlink::netfilter()?);
    for flow in flows {
        unless_gone(netlink.request(flow).map(drop))?;
    }
    Ok(count)
}

/// Counts those of Services that are gone by now too, and so cannot leave out the CNI's host ports.
pub fn open_connections() -> io::Result<usize> {
    let mut count = 0;
    each_translated(|_, entry| {
        let protocol = destination(&entry).map(|(_, protocol)| protocol);
        let is_connection = [Protocol::Tcp, Protocol::Sctp]
            .iter()
            .any(|&known| protocol == Some(known as u8));
        count += usize::from(
            is_connection && !matches!(tcp_state(&entry), Some(TCP_TIME_WAIT | TCP_CLOSE)),
        );
    })?;
    Ok(count)
}

fn each_translated(
    mut visit: impl FnMut(NetfilterProtoFamily, Vec<ConntrackAttribute>),
) -> io::Result<()> {
    Netlink::netfilter()?.dump(
        netfilter_message(Unspec, ConntrackMessage::Get(vec![])),
        |reply| {
            if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) = reply.inner
                && attribute!(entry, CtaStatus)
                    .is_some_and(|status| status.contains(Status::DstNat))
            {
                visit(reply.header.family, entry);
            }
        },
    )
}

/// As the client addressed it, with the protocol.
fn destination(entry: &[ConntrackAttribute]) -> Option<(SocketAddr, u8)> {
    let original = attribute!(entry, CtaTupleOrig)?;
    let address = attribute!(
        attribute!(original, Tuple::Ip)?,
        IPTuple::DestinationAddress
    )?;
    let transport = attribute!(original, Tuple::Proto)?;
    let port = attribute!(transport, ProtoTuple::DestinationPort)?;
    let protocol = attribute!(transport, ProtoTuple::Protocol)?;
    Some((SocketAddr::new(*address, *port), (*protocol).into()))
}

fn tcp_state(entry: &[ConntrackAttribute]) -> Option<u8> {
    let tcp = attribute!(attribute!(entry, CtaProtoInfo)?, ProtoInfo::TCP)?;
    attribute!(tcp, ProtoInfoTCP::State).copied()
}
