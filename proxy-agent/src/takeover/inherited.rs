//! The flows that kube-proxy's rules opened, which live on in conntrack.

use std::io;
use std::path::Path;

use anyhow::Result;
use netlink_packet_netfilter::conntrack::Status;
use proxy_common::{Protocol, Side, Tuple, V4, V6, seconds_to_ticks};

use super::frontends::Frontends;
use crate::bpf::clock;
use crate::bpf::table::{StoredAddress, Table};
use crate::netfilter::conntrack::{self, Direction, Entry};
use crate::netfilter::ipvs;

/// IPVS's UDP flows have lost their service, and their entries in conntrack keep them from our DNAT.
pub fn flush_ipvs_udp(frontends: &Frontends) -> io::Result<usize> {
    conntrack::delete(Status::Confirmed, |entry| {
        udp_request(entry, frontends).is_some() && !entry.has_dnat()
    })
}

/// A UDP flow never ends by itself, and its entry would rewrite the replies of the flow that TC opens
/// for the same socket. The node's own stay in conntrack, as ours do. Returns how many there were.
pub fn flush_udp(frontends: &Frontends) -> io::Result<usize> {
    conntrack::delete(Status::DstNat, |entry| {
        udp_request(entry, frontends).is_some_and(|it| !frontends.is_nodes(it.source.ip()))
    })
}

fn udp_request(entry: &Entry, frontends: &Frontends) -> Option<Direction> {
    entry.request().filter(|request| {
        request.protocol == Protocol::Udp
            && frontends.contains(request.destination, Protocol::Udp as u8)
    })
}

/// An entry of IPVS's rewrites the replies on its tuple, even after its connection has ended, and even
/// if netfilter has given a new connection another port. So the programs must do that.
pub fn hold_ipvs_tuples(pin_path: &Path) -> Result<()> {
    // The table is slow to list, and without kube-proxy's device it is someone else's.
    let mut connections = if ipvs::has_device() {
        ipvs::connections()?
    } else {
        Vec::new()
    };
    connections.retain(|connection| connection.service.protocol != Protocol::Udp);
    hold::<V4>(pin_path, &connections).and(hold::<V6>(pin_path, &connections))
}

fn hold<A: StoredAddress>(pin_path: &Path, connections: &[ipvs::Connection]) -> Result<()> {
    /// More than the time between two passes, and than IPVS keeps a closed connection.
    const SECONDS: u32 = 180;
    let table = Table::<Tuple<A>, u32>::open_family(pin_path, "ipvs_tuples", A::FAMILY)?;
    let now = clock::now()?;
    for (reply, _) in table.entries()?.iter().filter(|(_, until)| *until < now) {
        table.delete(reply)?;
    }
    for ipvs::Connection {
        client,
        service,
        backend,
        ..
    } in connections
    {
        if let Some((from, to)) = A::from_ip(client.ip()).zip(A::from_ip(backend.ip())) {
            let request = Tuple {
                source: from,
                source_port: client.port(),
                ..Tuple::towards(to, backend.port(), service.protocol)
            };
            table.put(
                &request.reply(Side::Egress),
                &(now + seconds_to_ticks(SECONDS)),
            )?;
        }
    }
    Ok(())
}
