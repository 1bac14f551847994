//! `proxy-agent flows`: the connections that TC or netfilter is translating.

pub(super) mod progress;
mod row;
pub(super) mod summary;
mod tracked;

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use clap::Args;
use netlink_packet_netfilter::conntrack::Status;
use proxy_common::flow_table::Flow;
use proxy_common::{Path, Protocol, ServiceId, Settings, State, Timeouts, Tuple, V4, V6};

use self::progress::{Meter, request_of};
use self::row::{HEADER, Row};
use self::tracked::{Tracked, Wanted};
use super::fast_path::{BY_NETFILTER, Obstacles};
use super::filter::{Filter, Names};
use super::output::{Output, word, write_json};
use super::pins::Pins;
use crate::bpf::flows;
use crate::bpf::flows::EndFlow;
use crate::bpf::table::{StoredAddress, Table};
use crate::host::sockets::Sockets;
use crate::model::ObjectName;
use crate::netfilter::conntrack;
use crate::netfilter::conntrack::Direction;

/// With more flows, reading all of conntrack is quicker than asking it for each.
const MOST_LOOKUPS: usize = 2000;

const EXAMPLES: &str = "\
Examples:
  proxy-agent flows
  proxy-agent flows shop/web
  proxy-agent flows --address=10.244.1.7 --protocol=tcp
  proxy-agent flows --summary
  proxy-agent flows --port=53 --output=json
  proxy-agent flows --delete kube-system/kube-dns --protocol=udp";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flows {
    #[command(flatten)]
    filter: Filter,
    /// Delete the flows that the filters choose, and list them. A TCP connection is reset at both ends
    #[arg(long, short = 'D')]
    delete: bool,
    /// Give a row for each client and backend: connections, failures, time to connect, and bytes
    #[arg(long, conflicts_with = "delete")]
    summary: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pins: Pins,
}

impl Flows {
    pub fn run(self) -> Result<()> {
        ensure!(
            !(self.delete && self.filter.admits_all()),
            "--delete needs a filter, or it would break every connection: give a SERVICE, --namespace, --address, --port or --protocol"
        );
        let (filter, pin_path) = (&self.filter, &self.pins.pin_path);
        let mut listing = Listing::open(filter, pin_path, self.summary)?;
        listing.end_flow = self.delete.then(|| EndFlow::open(pin_path)).transpose()?;

        let rows = listing.rows()?;
        if self.summary {
            return Ok(self
                .output
                .print(&summary::of(&rows), summary::HEADER, |total| {
                    vec![total.cells()]
                })?);
        }
        if self.delete {
            let requests = HashSet::<_>::from_iter(rows.iter().map(|row| row.tracked_as));
            // While conntrack still translates their resets.
            abort_sockets(&requests).context("cannot reset the node's own connections")?;
            // Or the next packet would still get the old flow's SNAT, and pass as established.
            conntrack::delete(Status::Confirmed, |entry| {
                entry.request().is_some_and(|it| requests.contains(&it))
            })
            .context("the flows are deleted, but their entries in conntrack are not")?;
            eprintln!("flows deleted: {}", rows.len());
        }

        Ok(self.output.print(&rows, HEADER, |row| vec![row.cells()])?)
    }
}

fn abort_sockets(requests: &HashSet<Direction>) -> std::io::Result<()> {
    let mut sockets = Sockets::open()?;
    let mut listed = sockets.list(&[])?;
    // One that the application has closed has nobody to tell, and older kernels refuse to abort it.
    listed.retain(|socket| socket.transfer().is_some());
    listed.retain(|socket| request_of(socket).is_some_and(|it| requests.contains(&it)));
    listed.iter().try_for_each(|socket| sockets.abort(socket))
}

pub fn write_all(out: &mut impl Write, pin_path: &std::path::Path) -> Result<()> {
    Ok(write_json(
        out,
        &Listing::open(&Filter::default(), pin_path, false)?.rows()?,
    )?)
}

struct Listing<'a> {
    filter: &'a Filter,
    pin_path: &'a std::path::Path,
    /// Of the Services that the filter admits.
    names: HashMap<ServiceId, ObjectName>,
    tracked: Tracked,
    /// If the flows that are listed are to be deleted.
    end_flow: Option<EndFlow>,
    /// Whether each row gets its progress, which takes two more lookups.
    measures: bool,
}

impl<'a> Listing<'a> {
    fn open(filter: &'a Filter, pin_path: &'a std::path::Path, measures: bool) -> Result<Self> {
        // A summary does not show what SNAT has made of a client.
        let with_snat = !measures || (filter.address, filter.port) != (None, None);
        let mut names = Names::open(pin_path)?.all()?;
        names.retain(|_, name| filter.admits_service(Some(name)));
        let wanted = match (with_snat, filter.names_services()) {
            (false, _) => Some(Vec::new()),
            (true, false) => None,
            (true, true) => {
                let mut requests = requests_to::<V4>(pin_path, &names)?;
                requests.extend(requests_to::<V6>(pin_path, &names)?);
                (requests.len() <= MOST_LOOKUPS).then_some(requests)
            }
        };
        Ok(Self {
            filter,
            pin_path,
            names,
            tracked: Tracked::read(wanted).unwrap_or_else(|error| {
                tracing::warn!(
                    "what netfilter translates is left out, as conntrack cannot be read: {error}"
                );
                Tracked::default()
            }),
            end_flow: None,
            measures,
        })
    }

    fn rows(&self) -> Result<Vec<Row>> {
        let mut rows = self.read::<V4>()?;
        rows.extend(self.read::<V6>()?);
        // TC follows some of those that netfilter translates, and knows more of them.
        let listed = HashSet::<_>::from_iter(rows.iter().map(|row| row.tracked_as));
        let mut tracked = self.tracked.to_frontends::<V4>(self.pin_path)?;
        tracked.extend(self.tracked.to_frontends::<V6>(self.pin_path)?);
        for (id, mut row) in tracked {
            let service = self.names.get(&id);
            let ends = [
                row.client,
                row.frontend,
                row.seen_as.unwrap_or(row.client),
                row.backend,
            ];
            if !listed.contains(&row.tracked_as)
                && self.filter.admits_service(service)
                && self.filter.admits_traffic(row.tracked_as.protocol, ends)
            {
                row.service = service.map(ObjectName::to_string);
                rows.push(row);
            }
        }
        rows.sort_unstable_by(|a, b| a.order().cmp(&b.order()));
        Ok(rows)
    }

    fn read<A: StoredAddress>(&self) -> Result<Vec<Row>> {
        let (names, tracked) = (&self.names, &self.tracked);
        let settings = Table::<u32, Settings>::open(self.pin_path, "settings")?.get(&0)?;
        let timeouts = settings.map_or(Timeouts::DEFAULT, |settings| settings.timeouts);

        let mut obstacles = Obstacles::read(self.pin_path)?;
        let meter = Meter::start()?;
        let seconds_since = |time| meter.since(time).as_secs();
        let (mut keys, mut rows) = (Vec::new(), Vec::new());
        flows::scan::<A>(self.pin_path, |key, flow, outside| {
            let service = names.get(&flow.service);
            let [client, frontend] = ends(&key);
            let [_, backend] = ends(outside);
            let request = before_snat(&key, flow, outside);
            let seen_as = tracked.seen_as(&request).unwrap_or(request.source);
            // An attempt that another has replaced is no connection, but a summary counts its failure.
            if !flow.state.has(State::ENDED)
                && (key.attempt == 0 || self.measures)
                && self.filter.admits_service(service)
                && self
                    .filter
                    .admits_traffic(key.protocol, [client, frontend, seen_as, backend])
            {
                let tunnel_peer = Some(flow.peer.to_ip()).filter(|peer| !peer.is_unspecified());
                let next = tunnel_peer.filter(|_| flow.state.has(State::TUNNELLED));
                let slow_because = match flow.path {
                    Path::Stack => obstacles
                        .between(
                            Some(flow.client.device),
                            next.unwrap_or(backend.ip()),
                            key.protocol,
                            [client, frontend, backend],
                        )
                        .or_else(|| {
                            let is_cached =
                                flow.state.has(State::CACHED) && !flow.state.has(State::ENDING);
                            (!is_cached).then_some("it is new or ending, or has IPsec".into())
                        }),
                    Path::Netfilter => Some(BY_NETFILTER),
                    _ => Some("an earlier release opened it".into()),
                };
                keys.push((key, flow.state));
                rows.push(Row {
                    tracked_as: tracked_as(&key, flow),
                    // The entry node counts a flow from the tunnel.
                    progress: (self.measures && !flow.state.has(State::FROM_TUNNEL))
                        .then(|| meter.read(&key, flow)),
                    fast_path: slow_because.is_none(),
                    slow_because,
                    service: service.map(ObjectName::to_string),
                    protocol: key.protocol.name(),
                    client,
                    frontend,
                    backend,
                    seen_as: Some(seen_as).filter(|&seen_as| seen_as != client),
                    state: state(key.protocol, flow.state),
                    path: word(flow.path),
                    forwarding: flow.forwarding().name(),
                    tunnel_peer,
                    age_seconds: Some(seconds_since(flow.opened)),
                    idle_seconds: Some(seconds_since(flow.last_seen)),
                    timeout_seconds: Some(timeouts.idle_seconds(key.protocol, flow.state)),
                });
            }
        })?;
        let Some(end_flow) = &self.end_flow else {
            return Ok(rows);
        };
        let ended = keys
            .into_iter()
            .zip(rows)
            .map(|((key, state), row)| Ok(end_flow.run(key, state)?.then_some(row)));
        ended.filter_map(Result::transpose).collect()
    }
}

/// Those of these ports' flows, as conntrack has them.
fn requests_to<A: StoredAddress>(
    pin_path: &std::path::Path,
    ports: &HashMap<ServiceId, ObjectName>,
) -> Result<Vec<Wanted>> {
    let mut requests = Vec::new();
    flows::scan::<A>(pin_path, |key, flow, outside| {
        if ports.contains_key(&flow.service) && key.attempt == 0 && !flow.state.has(State::ENDED) {
            requests.push(Wanted {
                request: before_snat(&key, flow, outside),
                is_open: !flow.state.has(State::ENDING),
            });
        }
    })?;
    Ok(requests)
}

/// Its requests as they reach the node's SNAT.
fn before_snat<A: StoredAddress>(key: &Tuple<A>, flow: &Flow<A>, outside: &Tuple<A>) -> Direction {
    let ([client, frontend], [source, backend]) = (ends(key), ends(outside));
    let (source, destination) = match flow.path {
        Path::Netfilter => (client, frontend),
        // The backend's node gets the client's own port.
        _ if flow.state.has(State::TUNNELLED) => (client, backend),
        _ => (source, backend),
    };
    Direction {
        source,
        destination,
        protocol: key.protocol,
    }
}

/// Its requests as conntrack has them.
pub fn tracked_as<A: StoredAddress>(key: &Tuple<A>, flow: &Flow<A>) -> Direction {
    let [source, destination] = ends(if flow.path == Path::Netfilter {
        key
    } else {
        &flow.inside
    });
    Direction {
        source,
        destination,
        protocol: key.protocol,
    }
}

pub fn ends<A: StoredAddress>(tuple: &Tuple<A>) -> [SocketAddr; 2] {
    [
        SocketAddr::new(tuple.source.to_ip(), tuple.source_port),
        SocketAddr::new(tuple.destination.to_ip(), tuple.destination_port),
    ]
}

fn state(protocol: Protocol, state: State) -> String {
    match protocol {
        _ if !state.has(State::REPLIED | State::RESET) => "unanswered".to_owned(),
        Protocol::Udp => "answered".to_owned(),
        _ => word(state.phase()),
    }
}
