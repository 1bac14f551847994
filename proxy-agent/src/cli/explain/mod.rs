//! `proxy-agent explain`: where a new connection would go, and what would stop it.
//!
//! The decision is made from the pinned maps with the datapath's own rules. The checks then follow it
//! through the rest of the node, and the client's own recent connections have the last word.

mod cause;
mod checks;
mod decision;
pub(super) mod explanation;
pub(super) mod finding;
mod forwarding;
mod history;
mod pick;
mod policies;
mod probe;
pub(super) mod subject;
pub(super) mod text;

use std::io::{self, Write};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nix::net::if_::if_nametoindex;
use proxy_common::{Protocol, V4, V6};
use serde_json::json;

use self::checks::{Inbound, Node};
use self::decision::Connection;
use self::explanation::{Explanation, Verdict};
use self::history::History;
use self::subject::{Asked, Subject};
use super::fast_path::Obstacles;
use super::filter::{in_datapath, protocol};
use super::flows::progress::{Fate, PATIENCE};
use super::output::{Format, Output, write_json};
use super::pins::Pins;
use super::view::View;
use crate::bpf::service_maps::PinnedMaps;
use crate::config::parse;
use crate::model::ObjectName;

/// Of a Service with more ways in than this, the others are left out.
const MOST_CONNECTIONS: usize = 64;
const REREAD_PERIOD: Duration = Duration::from_millis(400);
/// How long a connection that has had no answer is watched, to see whether its client goes on sending.
const WATCH: Duration = Duration::from_secs(2);

const EXAMPLES: &str = "\
It looks at the client's recent connections, probes the backends, checks this node's programs, routes and
firewall, and ends with the likeliest cause and its fix.

Examples:
  proxy-agent explain shop/web                                 from this node, and from one of its pods
  proxy-agent explain kube-system/kube-dns:53 --from=10.244.1.7 --protocol=udp
  proxy-agent explain 192.0.2.11:30080 --from=198.51.100.4     a NodePort, from outside
  proxy-agent explain '[fd00:96::a]:443' --output=json         from this node";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Explain {
    /// What the client connects to. A Service's PORT is a name or a number
    #[arg(value_name = "NAMESPACE/NAME[:PORT] | ADDRESS:PORT", value_parser = Subject::parse)]
    subject: Subject,
    /// The client's address [default: this node's]
    #[arg(long, value_name = "IP", value_parser = parse::ip)]
    from: Option<IpAddr>,
    /// The device that the client's packets come in by [default: as flows, neighbours and routes suggest]
    #[arg(long, value_name = "NAME", requires = "from")]
    device: Option<String>,
    /// tcp, udp or sctp [default: each that the port has]
    #[arg(long, value_parser = protocol)]
    protocol: Option<Protocol>,
    /// Send the backends nothing. Otherwise each gets a TCP connection with no data, or an empty datagram
    #[arg(long)]
    no_probe: bool,
    /// ADDRESS:PORT is a backend on this node, and another node has translated the connection
    #[arg(long, requires = "from")]
    as_backend: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pins: Pins,
}

impl Explain {
    pub fn run(self) -> Result<()> {
        let pin_path = &self.pins.pin_path;
        let index = |name: &str| {
            if_nametoindex(name)
                .with_context(|| format!("--device={name} is no device of this node"))
        };
        let device = self.device.as_deref().map(index).transpose()?;
        if self.as_backend {
            return self.explain_inbound(device);
        }
        let mut connections = self.connections()?;
        let view = View::read(pin_path);
        if let (Subject::Service(name, _), []) = (&self.subject, &connections[..]) {
            return self.explain_absence(name, &view);
        }
        let history = in_datapath(pin_path, History::read(pin_path, &connections))?;
        let watched_until = Instant::now() + WATCH;
        let omission = keep_the_busiest(&mut connections, &history);
        let mut stories = self.decide(&connections)?;
        stories
            .iter_mut()
            .for_each(|story| story.notes.extend(omission.clone()));

        let mut node = Node::read(pin_path, &view, history)?;
        let arrivals = stories.iter_mut().map(|story| node.locate(story, device));
        let arrivals = arrivals.collect::<Result<Vec<_>>>()?;
        let located = stories.iter().zip(&arrivals);
        let attempts =
            Vec::from_iter(located.map(|(story, arrival)| node.attempts(story, arrival.as_ref())));
        node.probe(attempts.iter().flatten().filter(|_| !self.no_probe))?;
        // A connection that has only just been opened may be about to fail.
        let deadline = Instant::now() + PATIENCE + REREAD_PERIOD;
        let mut is_watched = true;
        loop {
            for ((story, arrival), attempts) in stories.iter_mut().zip(&arrivals).zip(&attempts) {
                node.examine(story, arrival.as_ref(), attempts)?;
            }
            let is_open = |story: &Explanation| {
                let record = node.record(story);
                (story.outcome != Verdict::Failing && record.is_awaited)
                    || (is_watched && record.is_watched)
            };
            if Instant::now() >= deadline || !stories.iter().any(is_open) {
                break;
            }
            std::thread::sleep(REREAD_PERIOD);
            is_watched = Instant::now() < watched_until;
            node.history.reread(pin_path, &connections)?;
        }
        let out = &mut io::stdout().lock();
        Ok(match self.output.format {
            Format::Json => write_json(out, &stories),
            Format::Table => {
                text::write(out, &stories, matches!(self.subject, Subject::Service(..)))
            }
        }?)
    }

    fn explain_inbound(&self, device: Option<u32>) -> Result<()> {
        let (Subject::Address(backend), Some(client)) = (&self.subject, self.from) else {
            bail!("--as-backend takes the backend's ADDRESS:PORT");
        };
        ensure!(
            client.is_ipv4() == backend.is_ipv4(),
            "--from={client} and {backend} are of different families"
        );
        let inbound = Inbound {
            client,
            device,
            backend: *backend,
            protocol: self.protocol.unwrap_or(Protocol::Tcp),
        };
        let pin_path = &self.pins.pin_path;
        let view = View::read(pin_path);
        let checks = Node::read(pin_path, &view, History::default())?
            .examine_inbound(&inbound, !self.no_probe)?;
        let out = &mut io::stdout().lock();
        Ok(match self.output.format {
            Format::Json => write_json(out, &checks),
            Format::Table => text::write_checks(out, &checks),
        }?)
    }

    fn connections(&self) -> Result<Vec<Connection<'_>>> {
        let pin_path = &self.pins.pin_path;
        let asked = Asked {
            pin_path,
            from: self.from,
            protocol: self.protocol,
        };
        match &self.subject {
            Subject::Address(address) => asked.to_address(*address),
            Subject::Service(name, port) => {
                let maps = in_datapath(pin_path, PinnedMaps::open(pin_path))?;
                asked.to_service(&maps, name, port.as_deref())
            }
        }
    }

    fn decide(&self, connections: &[Connection]) -> Result<Vec<Explanation>> {
        let pin_path = &self.pins.pin_path;
        let obstacles = &mut Obstacles::read(pin_path)?;
        let decide = |connection: &Connection| match connection.source {
            IpAddr::V4(_) => connection.explain::<V4>(obstacles),
            IpAddr::V6(_) => connection.explain::<V6>(obstacles),
        };
        let mut stories: Vec<_> = in_datapath(pin_path, connections.iter().map(decide).collect())?;
        // One is enough to say that nothing is there.
        match stories.iter().any(|story| story.service.is_some()) {
            true => stories.retain(|story| story.service.is_some()),
            false => stories.truncate(1),
        }
        Ok(stories)
    }

    fn explain_absence(&self, name: &ObjectName, view: &View) -> Result<()> {
        let subject = format!("Service {name}");
        let problem = view
            .live()
            .and_then(|live| live.problems.iter().find(|it| it.subject == subject));
        let (cause, fix) = match (view.staleness(), problem) {
            (Some(stale), _) => (stale.cause, stale.fix),
            (None, Some(problem)) => (
                problem.to_string(),
                "put that right; `proxy-agent status` lists all problems",
            ),
            (None, None) => (
                format!(
                    "{name} does not exist, is headless or an ExternalName, or is labelled for another proxy"
                ),
                "see `kubectl get service`; `proxy-agent services` lists what this node has",
            ),
        };
        let out = &mut io::stdout().lock();
        if self.output.format == Format::Json {
            let story = json!({"service": name.to_string(), "outcome": Verdict::Untouched, "rule": "no_service", "cause": cause, "fix": fix});
            write_json(out, &[story])?;
        } else {
            text::write_facts(out, [("Cause", cause), ("Fix", fix.into())])?;
        }
        out.flush()?;
        bail!("this node's maps have no Service {name}")
    }
}

/// Keeps those on which the client has failed, and then those that it uses. Returns a note if any is left out.
fn keep_the_busiest(connections: &mut Vec<Connection>, history: &History) -> Option<String> {
    let total = connections.len();
    if total <= MOST_CONNECTIONS {
        return None;
    }
    connections.sort_by_cached_key(|connection| {
        let pasts = history
            .to(connection.destination, connection.protocol)
            .iter();
        let mut own = pasts.filter(|it| it.client.ip() == connection.source);
        own.next().map_or(2, |newest| {
            u8::from(matches!(
                newest.progress.fate,
                Fate::Answered | Fate::Connected
            ))
        })
    });
    connections.truncate(MOST_CONNECTIONS);
    Some(format!(
        "only {MOST_CONNECTIONS} of the Service's {total} ways in are explained, first those in use: name a port for another"
    ))
}
