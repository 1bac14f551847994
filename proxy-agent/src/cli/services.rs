//! `proxy-agent services`: the Services that the pinned maps hold.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use clap::Args;
use proxy_common::tunnel::Forwarding;
use proxy_common::{BackendKey, Scheduler, ServiceId, SetKind, V4, V6};
use serde::Serialize;

use super::ejections::Ejection;
use super::filter::{Filter, in_datapath};
use super::latencies::{self, Latencies};
use super::output::{Output, frontend_type, or_empty, word, write_json};
use super::pins::Pins;
use crate::bpf::service_maps::PinnedMaps;
use crate::bpf::table::{StoredAddress, Table};
use crate::failover::ejections::Ejections;
use crate::plan::{Planner, PortView, ports_of};

const EXAMPLES: &str = "\
Examples:
  proxy-agent services
  proxy-agent services kube-system/kube-dns --protocol=udp
  proxy-agent services --address=10.244.1.7       the Services that this pod backs
  proxy-agent services -n shop --output=json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Services {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pins: Pins,
}

type Counts = HashMap<(ServiceId, SocketAddr), u64>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    service: String,
    port: Box<str>,
    protocol: &'static str,
    family: String,
    id: ServiceId,
    scheduler: &'static str,
    forwarding: &'static str,
    prefer_local: bool,
    local_max_connections: Option<u32>,
    affinity_seconds: Option<u32>,
    /// False if an annotation turns it off.
    failover: bool,
    slow_start_seconds: Option<u64>,
    drain_timeout_seconds: Option<u64>,
    /// Its backends are those of the Services in its split.
    split: bool,
    max_connections: Option<u32>,
    max_connection_age_seconds: Option<u64>,
    waits_when_empty: bool,
    source_ranges: Vec<String>,
    frontends: Vec<Frontend>,
    backends: Vec<Backend>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Frontend {
    address: SocketAddr,
    /// For a range, whose first port is in `address`.
    last_port: Option<u16>,
    r#type: &'static str,
    local_policy: bool,
    restricted: bool,
    closed: bool,
    by_netfilter: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Backend {
    address: SocketAddr,
    /// None for an endpoint that takes no new flows.
    sets: Vec<String>,
    weight: u16,
    /// In a split: its part of the cluster set's new connections.
    share: Option<f64>,
    connections: Option<u64>,
    latency_microseconds: Option<u32>,
    ejected: Option<Ejection>,
}

impl Services {
    pub fn run(self) -> Result<()> {
        let ports = read(&self.pins.pin_path, &self.filter)?;
        let header = [
            "SERVICE",
            "PORT",
            "PROTOCOL",
            "FRONTEND",
            "TYPE",
            "SCHEDULER",
            "OPTIONS",
            "BACKENDS",
        ];
        Ok(self.output.print(&ports, header, Port::rows)?)
    }
}

pub fn write_all(out: &mut impl Write, pin_path: &Path) -> Result<()> {
    Ok(write_json(out, &read(pin_path, &Filter::default())?)?)
}

fn read(pin_path: &Path, filter: &Filter) -> Result<Vec<Port>> {
    let maps = in_datapath(pin_path, PinnedMaps::open(pin_path))?;
    let mut views = match filter.names_services() {
        true => ports_of(&maps, &|service| filter.admits_service(Some(service)))?,
        false => Planner::recover(&maps, [])?.ports().collect(),
    };
    views.retain(|view| admits(filter, view));
    let mut counts = read_counts::<V4>(pin_path)?;
    counts.extend(read_counts::<V6>(pin_path)?);

    let ejections = Ejections::read(pin_path)?;

    views.sort_unstable_by(|a, b| (&a.service, &a.port.name).cmp(&(&b.service, &b.port.name)));
    let is_timed = views
        .iter()
        .any(|view| view.port.scheduler == Scheduler::Latency);
    let latencies = is_timed.then(|| Latencies::open(pin_path)).transpose()?;
    Ok(views
        .into_iter()
        .map(|view| Port::new(view, &counts, &ejections, latencies.as_ref()))
        .collect())
}

fn admits(filter: &Filter, PortView { service, port, .. }: &PortView) -> bool {
    let frontends = port.frontends.iter().map(|frontend| {
        let sought = filter.port.filter(|port| frontend.ports().contains(port));
        SocketAddr::new(
            frontend.address.ip(),
            sought.unwrap_or(frontend.address.port()),
        )
    });
    let backends = port
        .sets()
        .into_iter()
        .flatten()
        .map(|backend| backend.address);
    let addresses = frontends
        .chain(backends)
        .chain(port.serving.iter().copied());
    filter.admits_service(Some(service)) && filter.admits_traffic(port.name.protocol, addresses)
}

fn read_counts<A: StoredAddress>(pin_path: &Path) -> Result<Counts> {
    let table = Table::<BackendKey<A>, u64>::open_family(pin_path, "connections", A::FAMILY)?;
    let mut counts = Counts::new();
    table.scan(|key, count| {
        let address = SocketAddr::new(key.address.to_ip(), key.port);
        counts.insert((key.service, address), count);
    })?;
    Ok(counts)
}

impl Port {
    fn new(
        view: PortView,
        counts: &Counts,
        ejections: &Ejections,
        latencies: Option<&Latencies>,
    ) -> Self {
        let port = view.port;
        let latencies = latencies.filter(|_| port.scheduler == Scheduler::Latency);
        let total: f64 = port.cluster.iter().map(|it| f64::from(it.weight)).sum();
        let idle = |address| Backend {
            address,
            sets: Vec::new(),
            weight: 0,
            share: None,
            latency_microseconds: latencies.map(|it| it.microseconds(view.id, address)),
            ejected: ejections.of(view.id, address).map(Ejection::from),
            connections: (view.counts_connections)
                .then(|| counts.get(&(view.id, address)).copied().unwrap_or(0)),
        };
        let mut backends: BTreeMap<_, _> = port.serving.iter().map(|&at| (at, idle(at))).collect();
        for (kind, set) in SetKind::ALL.into_iter().zip(port.sets()) {
            for member in set {
                let backend = backends
                    .entry(member.address)
                    .or_insert_with(|| idle(member.address));
                backend.sets.push(word(kind));
                backend.weight = member.weight;
                if port.is_split && kind == SetKind::Cluster {
                    backend.share = Some(f64::from(member.weight) / total);
                }
            }
        }
        let frontend = |frontend: &crate::model::Frontend| Frontend {
            address: frontend.address,
            last_port: frontend.last_port,
            r#type: frontend_type(frontend.kind),
            local_policy: frontend.local_policy,
            restricted: frontend.restricted,
            closed: frontend.closed,
            by_netfilter: frontend.by_netfilter,
        };
        let mut frontends = port.frontends;
        frontends.sort_by_key(|frontend| frontend.kind);
        Self {
            service: view.service.to_string(),
            port: port.name.name,
            protocol: port.name.protocol.name(),
            family: format!("IPv{}", port.name.family as u8),
            id: view.id,
            scheduler: port.scheduler.name(),
            forwarding: port.forwarding.name(),
            prefer_local: port.prefer_local,
            local_max_connections: Some(port.local_max_connections).filter(|&limit| limit != 0),
            affinity_seconds: Some(port.affinity_seconds).filter(|&seconds| seconds != 0),
            failover: !port.failover.is_off,
            slow_start_seconds: Some(port.failover.slow_start)
                .filter(|it| !it.is_zero())
                .map(|it| it.as_secs()),
            drain_timeout_seconds: port.failover.drain_timeout.map(|it| it.as_secs()),
            split: port.is_split,
            max_connections: Some(port.limits.max_connections).filter(|&limit| limit != 0),
            max_connection_age_seconds: Some(port.limits.max_age.as_secs()).filter(|&age| age != 0),
            waits_when_empty: port.limits.waits_when_empty,
            source_ranges: port.source_ranges.iter().map(ToString::to_string).collect(),
            frontends: frontends.iter().map(frontend).collect(),
            backends: backends.into_values().collect(),
        }
    }

    /// One for each frontend, so that every line stands alone for `grep`.
    fn rows(&self) -> Vec<[String; 8]> {
        let backends: Vec<_> = self.backends.iter().map(Backend::cell).collect();
        let row = |frontend: Option<&Frontend>| {
            [
                self.service.clone(),
                self.port.to_string(),
                self.protocol.to_owned(),
                or_empty(frontend.map(|it| match it.last_port {
                    Some(last) => format!("{}-{last}", it.address),
                    None => it.address.to_string(),
                })),
                or_empty(frontend.map(|frontend| frontend.r#type)),
                self.scheduler.to_owned(),
                self.options(frontend),
                backends.join(" "),
            ]
        };
        if self.frontends.is_empty() {
            return vec![row(None)];
        }
        self.frontends.iter().map(Some).map(row).collect()
    }

    fn options(&self, frontend: Option<&Frontend>) -> String {
        let has = |flag: fn(&Frontend) -> bool| frontend.is_some_and(flag);
        join([
            has(|it| it.local_policy).then(|| "policy=Local".to_owned()),
            (self.forwarding != Forwarding::Nat.name())
                .then(|| format!("forwarding={}", self.forwarding)),
            has(|it| it.closed).then(|| "closed".to_owned()),
            has(|it| it.by_netfilter).then(|| "by-netfilter".to_owned()),
            has(|it| it.restricted).then(|| format!("source-ranges={}", self.source_ranges.len())),
            self.prefer_local.then(|| "prefer-local".to_owned()),
            self.local_max_connections
                .map(|limit| format!("local-max={limit}")),
            self.affinity_seconds
                .map(|seconds| format!("affinity={seconds}s")),
            (!self.failover).then(|| "failover=false".to_owned()),
            self.slow_start_seconds
                .map(|seconds| format!("slow-start={seconds}s")),
            self.drain_timeout_seconds
                .map(|seconds| format!("drain={seconds}s")),
            self.split.then(|| "split".to_owned()),
            self.max_connections
                .map(|limit| format!("max-connections={limit}")),
            self.max_connection_age_seconds
                .map(|seconds| format!("max-connection-age={seconds}s")),
            self.waits_when_empty.then(|| "when-empty=wait".to_owned()),
        ])
    }
}

impl Backend {
    fn cell(&self) -> String {
        let notes = join([
            self.sets
                .iter()
                .find(|set| **set == word(SetKind::Local))
                .cloned(),
            (self.sets == [word(SetKind::Overflow)]).then(|| "spare".to_owned()),
            (self.sets == [word(SetKind::Backup)]).then(|| "backup".to_owned()),
            self.sets.is_empty().then(|| "unused".to_owned()),
            match self.share {
                Some(share) => Some(format!("share={:.1}%", 100.0 * share)),
                None => (self.weight > 1).then(|| format!("weight={}", self.weight)),
            },
            self.connections.map(|count| format!("open={count}")),
            self.latency_microseconds.map(latencies::describe),
            self.ejected.as_ref().map(Ejection::to_string),
        ]);
        // A range's backends have no port of their own.
        let address = match self.address.port() {
            0 => self.address.ip().to_string(),
            _ => self.address.to_string(),
        };
        if notes.is_empty() {
            address
        } else {
            format!("{address}({notes})")
        }
    }
}

fn join(notes: impl IntoIterator<Item = Option<String>>) -> String {
    notes.into_iter().flatten().collect::<Vec<_>>().join(",")
}
