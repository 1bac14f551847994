//! `proxy-agent flows`: the connections that the datapath is translating.

use std::collections::HashMap;
use std::net::SocketAddr;

use anyhow::Result;
use clap::Args;
use netlink_packet_netfilter::conntrack::Status;
use proxy_common::{NatEntry, Path, Protocol, ServiceId, Settings, State, Timeouts, Tuple, V4, V6};
use serde::Serialize;

use super::Pins;
use super::fast_path::{FROM_THE_NODE, Obstacles};
use super::filter::{Filter, Names};
use super::output::{Output, or_empty, word};
use crate::datapath::bpf::{clock, flows};
use crate::datapath::host::netfilter::conntrack;
use crate::datapath::{StoredAddress, Table};
use crate::model::ObjectName;

const EXAMPLES: &str = "\
Examples:
  proxy-agent flows
  proxy-agent flows shop/web
  proxy-agent flows --address=10.244.1.7 --protocol=tcp
  proxy-agent flows --port=53 --output=json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flows {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pins: Pins,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "camelCase")]
struct Row {
    /// None if the Service has been deleted since.
    service: Option<String>,
    protocol: &'static str,
    client: SocketAddr,
    frontend: SocketAddr,
    backend: SocketAddr,
    /// What the backend takes for the client, if that is something else.
    seen_as: Option<SocketAddr>,
    state: String,
    path: String,
    age_seconds: u64,
    idle_seconds: u64,
    /// How long it may stay idle in its state.
    timeout_seconds: u32,
    fast_path: bool,
    /// Why it is not on that.
    slow_because: Option<&'static str>,
}

impl Flows {
    pub fn run(self) -> Result<()> {
        let names = Names::open(&self.pins.pin_path)?.all()?;
        let masqueraded = masqueraded().unwrap_or_else(|error| {
            tracing::warn!("SEEN-AS lacks netfilter's SNAT, as conntrack cannot be read: {error}");
            Masqueraded::new()
        });
        let mut rows = self.read::<V4>(&names, &masqueraded)?;
        rows.extend(self.read::<V6>(&names, &masqueraded)?);
        rows.sort_unstable();
        let header = [
            "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "BACKEND", "SEEN-AS", "STATE", "PATH",
            "AGE", "IDLE", "FAST",
        ];
        Ok(self.output.print(&rows, header, |row| vec![row.cells()])?)
    }

    fn read<A: StoredAddress>(
        &self,
        names: &HashMap<ServiceId, ObjectName>,
        masqueraded: &Masqueraded,
    ) -> Result<Vec<Row>> {
        let settings = Table::<u32, Settings>::open(&self.pins.pin_path, "settings")?.get(&0)?;
        let timeouts = settings.map_or(Timeouts::DEFAULT, |settings| settings.timeouts);

        let mut obstacles = Obstacles::read(&self.pins.pin_path)?;
        let now = clock::now()?;
        let mut rows = Vec::new();
        flows::scan::<A>(&self.pins.pin_path, |key, flow, original| {
            let service = names.get(&flow.service);
            let [client, frontend] = ends(&key);
            let [source, backend] = ends(&flow.outside);
            let seen_as = masqueraded
                .get(&(source, backend, key.protocol))
                .copied()
                .unwrap_or(source);
            if !flow.state.has(State::ENDED)
                && self.filter.admits_service(service)
                && self
                    .filter
                    .admits_traffic(key.protocol, [client, frontend, seen_as, backend])
            {
                let is_fast = |entry: &NatEntry<A>| entry.fits != 0 && entry.fast_hooks != 0;
                let slow_because = match flow.path {
                    Path::Stack => obstacles
                        .between(Some(flow.client.device), backend.ip(), key.protocol)
                        .or_else(|| {
                            let has_learnt = original.is_some_and(is_fast);
                            (!has_learnt).then_some("it is new or ending, or has IPsec or a helper")
                        }),
                    Path::Express => Some("the first release opened it"),
                    _ => Some(FROM_THE_NODE),
                };
                rows.push(Row {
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
                    age_seconds: clock::from_ticks(now.saturating_sub(flow.opened)).as_secs(),
                    idle_seconds: clock::from_ticks(now.saturating_sub(flow.last_seen)).as_secs(),
                    timeout_seconds: timeouts.idle_seconds(key.protocol, flow.state),
                });
            }
        })?;
        Ok(rows)
    }
}

impl Row {
    fn cells(&self) -> [String; 11] {
        [
            or_empty(self.service.as_ref()),
            self.protocol.to_owned(),
            self.client.to_string(),
            self.frontend.to_string(),
            self.backend.to_string(),
            or_empty(self.seen_as),
            self.state.clone(),
            self.path.clone(),
            duration(self.age_seconds),
            duration(self.idle_seconds),
            self.slow_because
                .map_or("yes".into(), |why| format!("no: {why}")),
        ]
    }
}

/// What netfilter makes of a source, by that, its destination and its protocol.
type Masqueraded = HashMap<(SocketAddr, SocketAddr, Protocol), SocketAddr>;

fn masqueraded() -> std::io::Result<Masqueraded> {
    let mut sources = Masqueraded::new();
    conntrack::each_with(Status::SrcNat, |entry| {
        if let Some((original, reply)) = entry.request().zip(entry.reply()) {
            sources.insert(
                (original.source, original.destination, original.protocol),
                reply.destination,
            );
        }
    })?;
    Ok(sources)
}

fn ends<A: StoredAddress>(tuple: &Tuple<A>) -> [SocketAddr; 2] {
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

fn duration(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
