//! What conntrack knows: the SNAT of every flow, and the connections that netfilter translates.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use netlink_packet_netfilter::conntrack::Status;
use proxy_common::tunnel::Forwarding;
use proxy_common::{Frontend, FrontendKey, FrontendKind, LocalAddress, Path, Protocol, ServiceId};

use super::progress::{Progress, TrackedMeter};
use super::row::Row;
use crate::bpf::table::{StoredAddress, Table};
use crate::cli::fast_path::BY_NETFILTER;
use crate::cli::output::word;
use crate::netfilter::conntrack::{self, Direction, Entry};

/// The entries that have any NAT, by their requests.
#[derive(Default)]
pub struct Tracked(HashMap<Direction, Translation>);

pub struct Wanted {
    pub request: Direction,
    /// Otherwise conntrack may have forgotten it.
    pub is_open: bool,
}

struct Translation {
    reply: Direction,
    state: &'static str,
    progress: Progress,
}

impl Tracked {
    /// On a node that outside clients use, most entries have SNAT alone. If only `some` of those are wanted, they
    /// are looked up.
    pub fn read(some: Option<Vec<Wanted>>) -> io::Result<Self> {
        let (mut entries, meter) = (HashMap::new(), TrackedMeter::open());
        let mut add = |entry: Entry| {
            if let Some((request, reply)) = entry.request().zip(entry.reply()) {
                let state = state(&entry, request.protocol);
                let progress = meter.read(&entry, &request);
                entries.insert(
                    request,
                    Translation {
                        reply,
                        state,
                        progress,
                    },
                );
            }
        };
        match some.and_then(look_up) {
            Some(found) => found.into_iter().for_each(&mut add),
            None => conntrack::each_with(Status::SrcNat, &mut add)?,
        }
        conntrack::each_with(Status::DstNat, add)?;
        Ok(Self(entries))
    }

    pub fn seen_as(&self, request: &Direction) -> Option<SocketAddr> {
        self.0.get(request).map(|it| it.reply.destination)
    }

    /// The connections to this family's frontends, each with its Service, which its row does not name yet.
    pub fn to_frontends<A: StoredAddress>(
        &self,
        pin_path: &std::path::Path,
    ) -> Result<Vec<(ServiceId, Row)>> {
        let frontends =
            Table::<FrontendKey<A>, Frontend>::open_family(pin_path, "frontends", A::FAMILY)?;
        let addresses = Table::<A, LocalAddress>::open_family(pin_path, "addresses", A::FAMILY)?;
        let mut rows = Vec::new();
        for (request, translation) in &self.0 {
            let to = request.destination;
            let Some(address) = A::from_ip(to.ip()).filter(|_| translation.reply.source != to)
            else {
                continue;
            };
            let at =
                |address| frontends.get(&FrontendKey::new(address, to.port(), request.protocol));
            let mut frontend = at(address)?.filter(|it| it.kind != FrontendKind::NodePort);
            for key in FrontendKey::new(address, to.port(), request.protocol).of_ranges_near() {
                if frontend.is_none() {
                    frontend = frontends.get(&key)?.filter(|it| it.has_in_range(to.port()));
                }
            }
            if frontend.is_none()
                && addresses
                    .get(&address)?
                    .is_some_and(|it| it.serves_node_ports)
            {
                frontend = at(A::UNSPECIFIED)?;
            }
            rows.extend(frontend.map(|it| (it.service, translation.row(*request))));
        }
        Ok(rows)
    }
}

impl Translation {
    fn row(&self, request: Direction) -> Row {
        Row {
            service: None,
            protocol: request.protocol.name(),
            client: request.source,
            frontend: request.destination,
            backend: self.reply.source,
            seen_as: Some(self.reply.destination).filter(|&it| it != request.source),
            state: self.state.into(),
            path: word(Path::Netfilter),
            forwarding: Forwarding::Nat.name(),
            tunnel_peer: None,
            age_seconds: None,
            idle_seconds: None,
            timeout_seconds: None,
            fast_path: false,
            slow_because: Some(BY_NETFILTER),
            tracked_as: request,
            progress: Some(self.progress),
        }
    }
}

/// `None` if an open one is missing, as it would be in another zone.
fn look_up(wanted: Vec<Wanted>) -> Option<Vec<Entry>> {
    let mut entries = Vec::new();
    for Wanted { request, is_open } in wanted {
        match conntrack::get(request).ok()? {
            None if is_open => return None,
            found => entries.extend(found),
        }
    }
    Some(entries)
}

fn state(entry: &Entry, protocol: Protocol) -> &'static str {
    match protocol {
        _ if !entry.is_answered() => "unanswered",
        Protocol::Udp => "answered",
        _ if entry.is_closed() => "closed",
        _ => "established",
    }
}
