//! Handing open flows to conntrack, as entries with their DNAT and SNAT. Netfilter translates them from then on.

mod guard;
mod udp;
mod upgrade;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use netlink_packet_netfilter::conntrack::Status;
use proxy_common::flow_table::Flow;
use proxy_common::{Path, Protocol, Side, State, Tuple};

pub use self::guard::{Guard, remove as remove_guard};
pub use self::udp::leave_udp_to_netfilter;
pub use self::upgrade::Upgrade;
use crate::bpf::flows;
use crate::bpf::object::Object;
use crate::bpf::program::Program;
use crate::bpf::table::StoredAddress;
use crate::host::netlink::Netlink;
use crate::netfilter::conntrack::{self, Direction, Entry};

/// How often a flow is tried whose datagrams keep making new entries.
const ROUNDS: usize = 5;

/// Flows of one family.
pub struct Flows<A>(Vec<Found<A>>);

pub struct Found<A> {
    pub key: Tuple<A>,
    pub flow: Flow<A>,
    /// A request as it leaves the node.
    outside: Tuple<A>,
}

impl<A: StoredAddress> Flows<A> {
    /// Those that `is_wanted` picks in the table under `directory`. The tunnel's stay in TC.
    pub fn find(
        directory: &std::path::Path,
        is_wanted: impl Fn(&Found<A>) -> bool,
    ) -> Result<Self> {
        let mut found = Vec::new();
        flows::scan::<A>(directory, |key, &flow, &outside| {
            let one = Found { key, flow, outside };
            if !flow
                .state
                .has(State::TUNNELLED | State::FROM_TUNNEL | State::ENDED)
                && key.attempt == 0
                && is_wanted(&one)
            {
                found.push(one);
            }
        })?;
        Ok(Self(found))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes out those that the CNI has masqueraded before format 1 could. Conntrack has their SNAT already.
    fn take_masqueraded(&mut self) -> Result<Vec<Found<A>>> {
        let known = entries(self.0.iter().map(|it| direction(&it.flow.inside)).collect())?;
        let is_masqueraded = |Found { flow, .. }: &mut Found<A>| {
            let inside = direction(&flow.inside);
            let entry = known
                .get(&inside)
                .filter(|entry| entry.request() == Some(inside));
            flow.path == Path::Stack
                && flow.client.has_macs()
                && entry
                    .and_then(Entry::reply)
                    .is_some_and(|reply| reply.destination != inside.source)
        };
        Ok(self.0.extract_if(.., is_masqueraded).collect())
    }

    /// Gives each flow its entry, and calls `then` with it. To be followed by [`Self::stop_translating`], before the guard goes.
    pub fn give_to_conntrack(
        &self,
        _: &Guard,
        mut then: impl FnMut(&Found<A>) -> Result<()>,
    ) -> Result<()> {
        let is_open =
            |flow: &Flow<A>| flow.inside.protocol == Protocol::Udp || !flow.state.phase().is_over();
        let mut left: Vec<_> = self.0.iter().filter(|it| is_open(&it.flow)).collect();
        // Of two with the same addresses, one has ended unseen.
        left.sort_by_key(|it| Reverse((it.flow.state.phase().is_live(), it.flow.last_seen)));
        let netlink = &mut Netlink::netfilter()?;
        for _ in 0..ROUNDS {
            if left.is_empty() {
                return Ok(());
            }
            let known = entries(
                left.iter()
                    .flat_map(|it| [direction(&it.key), direction(&it.flow.inside)])
                    .collect(),
            )?;
            let mut again = Vec::new();
            for found in left {
                match give(netlink, found, &known) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => again.push(found),
                    given => given
                        .context("cannot add an entry to conntrack")
                        .and_then(|()| then(found))?,
                }
            }
            left = again;
        }
        if !left.is_empty() {
            tracing::warn!(
                flows = left.len(),
                "conntrack has other connections with the addresses of these flows"
            );
        }
        Ok(())
    }

    pub fn stop_translating(&self, object: &mut Object) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|found| found.stop_translating(object))
    }
}

impl<A: StoredAddress> Found<A> {
    /// TC goes on following it, unless it is the node's own.
    pub fn stop_translating(&self, object: &mut Object) -> Result<()> {
        const LOOPBACK: u32 = 1;
        let is_nodes = self.key.side == Side::Egress || self.flow.client.device == LOOPBACK;
        let program = object.program(if is_nodes {
            Program::EndFlow
        } else {
            Program::HandOverFlow
        })?;
        (flows::run_on(program.fd, self.key).map(drop))
            .with_context(|| format!("cannot run the program {}", program.name))
    }
}

fn give<A: StoredAddress>(
    netlink: &mut Netlink,
    found: &Found<A>,
    known: &HashMap<Direction, Entry>,
) -> std::io::Result<()> {
    let (request, inside) = (direction(&found.key), direction(&found.flow.inside));
    let as_sent = known.get(&request);
    if as_sent.is_some_and(Entry::has_dnat) {
        return Ok(());
    }
    let as_translated =
        (known.get(&inside)).filter(|entry| inside != request && entry.request() == Some(inside));
    let request = as_sent.and_then(Entry::request).unwrap_or(request);
    // TC has not known a packet again that netfilter had masqueraded first.
    let by_conntrack = as_translated
        .and_then(Entry::reply)
        .filter(|reply| !has_snat_in_tc(found) || reply.destination != inside.source);
    let reply = by_conntrack.unwrap_or(direction(&found.outside).reversed());
    let old = Vec::from_iter(as_translated.into_iter().chain(as_sent));
    conntrack::take_over(netlink, request, reply, &old)
}

/// Only format 1 did that.
fn has_snat_in_tc<A: StoredAddress>(Found { flow, outside, .. }: &Found<A>) -> bool {
    !flow.state.has(State::LEARNT) && !outside.is(&flow.inside)
}

/// Conntrack's entries for these requests. Format 1 met that of a pod with no programs only as it left the
/// node, after the CNI's masquerade.
fn entries(wanted: HashSet<Direction>) -> Result<HashMap<Direction, Entry>> {
    let mut found = HashMap::new();
    conntrack::each_with(Status::Confirmed, |entry| {
        if let Some(request) = entry.request().filter(|request| wanted.contains(request)) {
            found.insert(request, entry);
        } else if let Some(sent) = entry.reply().map(Direction::reversed)
            && wanted.contains(&sent)
            && !entry.has_dnat()
        {
            found.entry(sent).or_insert(entry);
        }
    })
    .context("cannot read conntrack's table")?;
    Ok(found)
}

fn direction<A: StoredAddress>(tuple: &Tuple<A>) -> Direction {
    Direction {
        source: SocketAddr::new(tuple.source.to_ip(), tuple.source_port),
        destination: SocketAddr::new(tuple.destination.to_ip(), tuple.destination_port),
        protocol: tuple.protocol,
    }
}
