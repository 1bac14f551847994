//! The flows that kube-proxy's rules opened, which live on in conntrack.

use std::io;

use netlink_packet_netfilter::conntrack::Status;
use proxy_common::Protocol;

use super::frontends::Frontends;
use crate::datapath::host::netfilter::conntrack::{self, Direction};
use crate::datapath::host::netfilter::ipvs;
use crate::datapath::host::netlink::{Netlink, unless_gone};

/// A UDP flow never ends by itself, and its entry would rewrite the replies of the flow that we
/// open for the same socket. Returns how many there were.
pub fn flush_udp(frontends: &Frontends) -> io::Result<usize> {
    let mut deletions = Vec::new();
    conntrack::each_with(Status::DstNat, |entry| {
        if entry.request().is_some_and(|request| {
            request.protocol == Protocol::Udp
                && frontends.contains(request.destination, Protocol::Udp as u8)
        }) {
            deletions.push(entry.deletion());
        }
    })?;
    let (count, mut netlink) = (deletions.len(), Netlink::netfilter()?);
    for deletion in deletions {
        unless_gone(netlink.change(deletion, 0))?;
    }
    Ok(count)
}

/// Counts those of Services that are gone by now too, and so cannot leave out the CNI's host ports.
pub fn open_connections() -> io::Result<usize> {
    let mut count = 0;
    conntrack::each_with(Status::DstNat, |entry| {
        let is_connection = entry
            .request()
            .is_some_and(|request| request.protocol != Protocol::Udp);
        count += usize::from(is_connection && !entry.is_closed());
    })?;
    Ok(count)
}

/// An entry of IPVS's rewrites the replies on its tuple, even after its connection has ended, and conntrack
/// may know them under another. So no new connection must get that tuple.
pub fn hold_ipvs_tuples() -> io::Result<()> {
    /// More than the time between two passes.
    const SECONDS: u32 = 180;
    // The table is slow to list, and without kube-proxy's device it is someone else's.
    if !ipvs::has_device() {
        return Ok(());
    }
    let netlink = &mut Netlink::netfilter()?;
    let mut connections = ipvs::connections()?;
    connections.retain(|connection| connection.service.protocol != Protocol::Udp);
    connections.iter().try_for_each(|connection| {
        let reply = Direction {
            source: connection.backend,
            destination: connection.client,
            protocol: connection.service.protocol,
        };
        conntrack::hold(netlink, &reply, SECONDS)
    })
}
