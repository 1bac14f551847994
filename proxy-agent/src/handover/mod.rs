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

#[derive(Clone)]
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
        let known = Known::read(self.0.iter())?;
        let is_masqueraded = |Found { flow, .. }: &mut Found<A>| {
            let inside = direction(&flow.inside);
            let entry = known.by_request.get(&inside);
            flow.path == Path::Stack
                && flow.client.has_macs()
                && entry
                    .and_then(Entry::reply)
                    .is_some_and(|reply| reply.destination != inside.source)
        };
        Ok(self.0.extract_if(.., is_masqueraded).collect())
    }

    /// Gives each flow its entry, and calls `then` with it. To be followed by [`Self::stop_translating`], before the guard goes.
    /// Returns those whose addresses other connections have.
    pub fn give_to_conntrack(
        &self,
        _: &Guard,
        mut then: impl FnMut(&Found<A>) -> Result<()>,
    ) -> Result<Self> {
        let is_open =
            |flow: &Flow<A>| flow.inside.protocol == Protocol::Udp || !flow.state.phase().is_over();
        let mut left: Vec<_> = self.0.iter().filter(|it| is_open(&it.flow)).collect();
        // Of two with the same addresses, one has ended unseen.
        left.sort_by_key(|it| Reverse((it.flow.state.phase().is_live(), it.flow.last_seen)));
        let netlink = &mut Netlink::netfilter()?;
        for _ in 0..ROUNDS {
            if left.is_empty() {
                break;
            }
            let known = Known::read(left.iter().copied())?;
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
        Ok(Self(left.into_iter().cloned().collect()))
    }

    /// For those that conntrack has not taken.
    pub fn give_up(self) {
        if !self.is_empty() {
            tracing::warn!(
                flows = self.0.len(),
                "conntrack has other connections with the addresses of these flows"
            );
        }
    }

    pub fn stop_translating(&self, object: &mut Object) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|found| found.stop_translating(object))
    }
}

impl<A: StoredAddress> Found<A> {
    /// A request as it arrives, as the stack sees it, and as it leaves.
    fn directions(&self) -> [Direction; 3] {
        [&self.key, &self.flow.inside, &self.outside].map(direction)
    }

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
    known: &Known,
) -> std::io::Result<()> {
    let [request, inside, outside] = found.directions();
    // Format 1 met the node's requests, and those of a pod with no programs, only as they left netfilter. It also gave
    // another port to any whose own it was using, as to one that our chains have just masqueraded.
    let has_moved_aside = found.flow.service == 0
        && found.key.side == Side::Egress
        && !known.by_exit.contains_key(&outside);
    let on_exit =
        (known.by_exit.get(&request)).filter(|entry| !entry.has_dnat() || has_moved_aside);
    let as_sent = on_exit.or(known.by_request.get(&request));
    if on_exit.is_none() && as_sent.is_some_and(Entry::has_dnat) {
        return Ok(());
    }
    let has_both_in_tc = found.flow.path == Path::Rerouted && has_snat_in_tc(found);
    let translated = if has_both_in_tc { outside } else { inside };
    let as_translated = known
        .by_request
        .get(&translated)
        .filter(|_| inside != request);
    let request = as_sent.and_then(Entry::request).unwrap_or(request);
    // TC has not known a packet again that netfilter had masqueraded first.
    let by_conntrack = as_translated.and_then(Entry::reply).filter(|reply| {
        !has_both_in_tc && (!has_snat_in_tc(found) || reply.destination != inside.source)
    });
    let reply = by_conntrack.unwrap_or(outside.reversed());
    let old = Vec::from_iter(as_translated.into_iter().chain(as_sent));
    conntrack::take_over(netlink, request, reply, &old)
}

/// Only format 1 did that.
fn has_snat_in_tc<A: StoredAddress>(Found { flow, outside, .. }: &Found<A>) -> bool {
    !flow.state.has(State::LEARNT) && !outside.is(&flow.inside)
}

/// Conntrack's entries, by their request as it enters netfilter and as it leaves.
#[derive(Default)]
struct Known {
    by_request: HashMap<Direction, Entry>,
    by_exit: HashMap<Direction, Entry>,
}

impl Known {
    /// Those that may be about these flows.
    fn read<'a, A: StoredAddress + 'a>(flows: impl Iterator<Item = &'a Found<A>>) -> Result<Self> {
        let wanted = HashSet::<_>::from_iter(flows.flat_map(Found::directions));
        let mut known = Self::default();
        conntrack::each_with(Status::Confirmed, |entry| {
            let exit = entry.reply().map(Direction::reversed);
            for (entries, request) in [
                (&mut known.by_request, entry.request()),
                (&mut known.by_exit, exit),
            ] {
                entries.extend(
                    request
                        .filter(|it| wanted.contains(it))
                        .map(|it| (it, entry.clone())),
                );
            }
        })
        .context("cannot read conntrack's table")?;
        Ok(known)
    }
}

fn direction<A: StoredAddress>(tuple: &Tuple<A>) -> Direction {
    Direction {
        source: SocketAddr::new(tuple.source.to_ip(), tuple.source_port),
        destination: SocketAddr::new(tuple.destination.to_ip(), tuple.destination_port),
        protocol: tuple.protocol,
    }
}
