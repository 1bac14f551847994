//! Asking the backends themselves, and watching what the kernel does to a question that gets no answer.

mod client;
mod counters;
mod node;
mod passage;
mod reply;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::Result;
use proxy_common::Protocol;
use rtnetlink::packet_route::neighbour::NeighbourState::{Delay, Permanent, Probe, Reachable};

pub use self::client::{BURST, Injection};
pub use self::counters::Counters;
use self::passage::Tracer;
use self::reply::Reply::{Answered, Silent, Unconfirmed};
pub use self::reply::{Reply, Sent};
use crate::host::inventory::Inventory;
use crate::host::lookup::{self, Neighbour, Question};

/// The kernel takes 8 seconds to give up on a neighbour that it knew.
const NEIGHBOUR_TIMEOUT: Duration = Duration::from_secs(8);
pub const MOST: usize = 256;

type Backend = (SocketAddr, Protocol);

#[derive(Default)]
pub struct Probes {
    /// From the clients' addresses.
    pub injected: HashMap<Injection, Sent>,
    /// From the node's.
    pub own: HashMap<Backend, Sent>,
    /// By how much the kernel's counts of drops have risen meanwhile.
    pub rises: Counters,
    /// The next hops to silent backends that are silent themselves, though the kernel trusts their entries.
    pub silent_hops: HashSet<IpAddr>,
    /// Whether a backend that accepts the node's connection reacts to its end.
    pub reacts: HashMap<SocketAddr, bool>,
    /// The UDP clients for which a qdisc drops what this node sends.
    pub cut_off: HashSet<IpAddr>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Wanted {
    pub backend: Backend,
    pub injection: Option<Injection>,
    /// Nothing shows that a process is at work behind the port.
    pub may_hang: bool,
}

impl Probes {
    /// The node asks a backend only if a probe from the client's address leaves the question open. SCTP is
    /// left out, since a socket for it would load its module.
    pub fn send(wanted: impl Iterator<Item = Wanted>, inventory: &Inventory) -> Result<Self> {
        let mut seen = HashSet::new();
        let wanted =
            wanted.filter(|&probe| probe.backend.1 != Protocol::Sctp && seen.insert(probe));
        let wanted: Vec<_> = wanted.take(MOST).collect();
        let (before, tracer) = (Counters::read()?, &mut Tracer::new(inventory));

        let injections = || wanted.iter().filter_map(|it| it.injection);
        let injected = client::ask(injections(), tracer);
        let of_client = |it: &Wanted| injected.get(&it.injection?);
        let is_settled = |it: &Sent| matches!(it.reply, Answered | Unconfirmed) || it.is_dropped();
        let open = wanted
            .iter()
            .filter(|it| !of_client(it).is_some_and(is_settled));
        let own = node::ask(open.map(|it| it.backend).collect(), Some(tracer))?;

        // TCP's handshake shows that the answer gets to the client, and nothing in UDP does.
        let queued =
            injections().filter(|it| it.protocol == Protocol::Udp && before.queues_on(it.device));
        let mut cut_off = HashSet::from_iter(queued.map(|it| it.client));
        cut_off.retain(|&client| node::is_lost_in_a_qdisc(client, tracer));
        let rises = Counters::read()?.since(&before);
        let silent_hops = question_neighbours(&own)?;

        let accepts = |it: &&Wanted| {
            own.get(&it.backend)
                .or(of_client(it))
                .is_some_and(|it| matches!(it.reply, Answered))
        };
        let doubted = wanted.iter().filter(|it| it.may_hang).filter(accepts);
        let reacts = node::ask_to_close(doubted.map(|it| it.backend.0).collect())?;
        Ok(Self {
            injected,
            own,
            rises,
            silent_hops,
            reacts,
            cut_off,
        })
    }

    /// Whether it has answered any probe, whoever's.
    pub fn has_answered(&self, backend: Backend) -> bool {
        let injected = self
            .injected
            .iter()
            .filter(|(it, _)| (it.backend, it.protocol) == backend);
        let mut sent = injected.map(|(_, sent)| sent).chain(self.own.get(&backend));
        sent.any(|it| matches!(it.reply, Answered))
    }
}

/// Silence may be a neighbour's. The kernel finds that out in time, but never for a permanent entry.
fn question_neighbours(probes: &HashMap<Backend, Sent>) -> Result<HashSet<IpAddr>> {
    let silent = probes
        .iter()
        .filter(|(_, sent)| matches!(sent.reply, Silent) && !sent.is_dropped());
    let mut silent = Vec::from_iter(silent.map(|(backend, _)| *backend));
    // The last to a hop counts, and silence tells more in TCP.
    silent.sort_by_key(|&(_, protocol)| protocol == Protocol::Tcp);
    let hops: HashMap<_, _> = silent
        .into_iter()
        .filter_map(|(backend, protocol)| {
            let way = Question::to(backend.ip()).ask().ok()?;
            Some((
                (way.device, way.gateway.unwrap_or(backend.ip())),
                (backend, protocol),
            ))
        })
        .collect();
    let behind = |it: &Neighbour| hops.get(&(it.device, it.address?)).copied();
    let owes_answer =
        |it: &Neighbour| behind(it).is_some_and(|(_, protocol)| protocol == Protocol::Tcp);
    let is_in_doubt = |it: &Neighbour| matches!(it.state, Delay | Probe) && owes_answer(it);
    let start = Instant::now();
    while start.elapsed() < NEIGHBOUR_TIMEOUT && lookup::neighbours()?.iter().any(is_in_doubt) {
        std::thread::sleep(Duration::from_millis(200));
    }
    let neighbours = lookup::neighbours()?;
    let trusted = neighbours.iter().filter_map(|it| {
        let (hop, (backend, _)) = (it.address?, behind(it)?);
        let is_asked = it.state == Permanent
            || (it.state == Reachable && owes_answer(it) && hop != backend.ip());
        is_asked.then(|| SocketAddr::new(hop, backend.port()))
    });
    let replies = node::ask(trusted.map(|it| (it, Protocol::Tcp)).collect(), None)?;
    let silent = replies
        .into_iter()
        .filter(|(_, sent)| matches!(sent.reply, Silent));
    Ok(silent.map(|((hop, _), _)| hop.ip()).collect())
}
