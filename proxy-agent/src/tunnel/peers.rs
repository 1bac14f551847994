//! `nodes_v*`: the other nodes, what fits on the way to each, and whether those with backends answer.
//!
//! We send a hello, and their programs answer ours, so a node whose agent is down goes on answering.
//! One that runs kube-proxy or an older release does not, nor one behind a firewall.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use proxy_common::tunnel::{MOST_UNANSWERED, Message, Peer, Vni, overhead};
use proxy_common::{Family, V4, V6};
use tokio::sync::watch;

use super::peer_maps::PeerMaps;
use super::prospect::{self, Prospect};
use super::setup::Progress;
use crate::bpf::table::StoredAddress;
use crate::model::{NodeId, Nodes};
use crate::options::Options;
use crate::reconcile::{Cause, Outcome, Resource};

pub const PERIOD: Duration = Duration::from_secs(1);
/// The most nodes of a family that are visited in a period.
const VISITS: usize = 500;
/// Nodes set their tunnels up at about the same time, so for this long a new one is greeted more often.
const HASTE: Duration = Duration::from_secs(2);
/// A node that says that its tunnel is pending is waited for up to this long.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Between two questions to its health port.
const ASKING_PAUSE: Duration = Duration::from_millis(500);
const HASTY_PAUSE: Duration = Duration::from_millis(5);
const HASTY_VISITS: usize = 16;

pub struct Peers {
    shared: Shared,
    v4: InFamily<V4>,
    v6: InFamily<V6>,
    progress: watch::Sender<Progress>,
    /// Names a node that does not answer.
    pub silence: watch::Sender<Option<String>>,
}

struct Shared {
    maps: Arc<PeerMaps>,
    own: NodeId,
    port: u16,
    health_port: u16,
    nodes: watch::Receiver<Option<Arc<Nodes>>>,
    hosts: watch::Receiver<HashMap<IpAddr, usize>>,
}

struct InFamily<A> {
    /// Bound to this node's address.
    socket: Option<(A, UdpSocket)>,
    /// What the map holds. `None` until that has been read.
    known: Option<BTreeMap<IpAddr, Standing>>,
    visits: usize,
}

#[derive(Clone, Copy, Default)]
struct Standing {
    /// `None` for a node with no backends.
    first_greeted: Option<Instant>,
    answers: bool,
    /// When its health port was last asked, and when that last said that the tunnel is pending.
    asked: Option<Instant>,
    pending: Option<Instant>,
}

impl Standing {
    fn is_overdue(&self) -> bool {
        let since = self.pending.max(self.first_greeted);
        !self.answers
            && self
                .first_greeted
                .and(since)
                .is_some_and(|it| it.elapsed() > HASTE)
    }
}

impl Peers {
    pub(super) fn new(
        maps: Arc<PeerMaps>,
        own: NodeId,
        options: &Options,
        nodes: watch::Receiver<Option<Arc<Nodes>>>,
        hosts: watch::Receiver<HashMap<IpAddr, usize>>,
        progress: watch::Sender<Progress>,
    ) -> Self {
        Self {
            shared: Shared {
                maps,
                own,
                port: options.tunnel_port,
                health_port: options.health_port,
                nodes,
                hosts,
            },
            v4: InFamily::new(),
            v6: InFamily::new(),
            progress,
            silence: watch::Sender::default(),
        }
    }
}

impl Resource for Peers {
    const NAME: &str = "the tunnel's other ends";
    const LONGEST_PAUSE: Duration = PERIOD;
    type Desired = ();

    fn reconcile(&mut self, cause: Cause) -> Result<Outcome<()>> {
        let Self { shared, v4, v6, .. } = self;
        // The device hears answers before it has the routes that a flow's first packet needs.
        if self.progress.borrow().outcome.is_none() {
            self.silence.send_replace(None);
            return v4
                .leave(shared)
                .and(v6.leave(shared))
                .map(|()| Outcome::Pending);
        }
        let has_nodes = shared.nodes.borrow().is_some();
        let mut outcome = v4.update(shared, cause).and(v6.update(shared, cause));
        self.progress
            .send_modify(|it| it.has_peers = has_nodes && it.outcome.is_some());
        let started = Instant::now();
        while outcome.is_ok() && started.elapsed() < PERIOD {
            match v4
                .hurry(shared)
                .and_then(|first| Ok(first | v6.hurry(shared)?))
            {
                Ok(true) => thread::sleep(HASTY_PAUSE),
                Ok(false) => break,
                Err(error) => outcome = Err(error),
            }
        }
        let silent: Vec<_> = v4.silent().chain(v6.silent()).collect();
        let silence = silent.first().map(|node| {
            let (others, port) = (silent.len() - 1, shared.port);
            format!(
                "the node at {node}, and {others} more with backends, do not answer on UDP port {port}. They run \
                 kube-proxy or an older release, have another --tunnel-port, or a firewall is in the way"
            )
        });
        self.silence.send_replace(
            outcome
                .as_ref()
                .err()
                .map(|error| format!("{error:#}"))
                .or(silence),
        );
        outcome.map(|()| Outcome::InSync {
            desired: (),
            writes: 0,
        })
    }
}

impl<A: StoredAddress> InFamily<A> {
    fn new() -> Self {
        Self {
            socket: None,
            known: None,
            visits: 0,
        }
    }

    /// Follows the list of nodes, and once a period visits the next few.
    fn update(&mut self, shared: &Shared, cause: Cause) -> Result<()> {
        let Some((local, wanted)) = shared.nodes.borrow().as_ref().map(|nodes| {
            let local = nodes.address(shared.own, A::FAMILY);
            let others = nodes.addresses(A::FAMILY);
            let others = others.filter(|&other| local.is_some_and(|local| local != other));
            (local, BTreeSet::from_iter(others))
        }) else {
            return Ok(());
        };
        if self.known.is_none() {
            let pinned = shared.maps.table::<A>()?.entries()?.into_iter();
            self.known = Some(
                pinned
                    .map(|(node, _)| (node.to_ip(), Standing::default()))
                    .collect(),
            );
        }
        let is_bound = self.socket.as_ref().map(|(bound, _)| bound.to_ip()) == local;
        if let Some((ip, local)) = local.zip(local.and_then(A::from_ip)).filter(|_| !is_bound) {
            let socket = UdpSocket::bind((ip, 0)).map_err(|error| {
                anyhow::anyhow!("cannot send from {ip}, the address in this node's Node: {error}")
            })?;
            socket.set_nonblocking(true)?;
            self.socket = Some((local, socket));
        }
        let known = self.known.get_or_insert_default();
        for gone in Vec::from_iter(known.keys().copied().filter(|node| !wanted.contains(node))) {
            shared.maps.change::<A>(gone, |_| None)?;
            known.remove(&gone);
        }
        let mut due = Vec::from_iter(
            wanted
                .iter()
                .filter(|node| !is_bound || !known.contains_key(node)),
        );
        if cause == Cause::Period && is_bound {
            let count = wanted.len().min(VISITS);
            due.extend(
                wanted
                    .iter()
                    .cycle()
                    .skip(self.visits % wanted.len().max(1))
                    .take(count),
            );
            self.visits = self.visits.wrapping_add(count);
        }
        due.into_iter()
            .try_for_each(|&node| self.visit(shared, node, true))
    }

    /// Once the tunnel is gone. A node whose agent is down would go on sending into it, so each is told.
    fn leave(&mut self, shared: &Shared) -> Result<()> {
        for &node in self.known.iter().flat_map(BTreeMap::keys) {
            if let Some((_, socket)) = &self.socket {
                let _ = socket.send_to(&greeting(Message::Leaving, A::FAMILY), (node, shared.port));
            }
            shared.maps.change::<A>(node, |_| None)?;
        }
        *self = Self::new();
        Ok(())
    }

    /// Greets those that have only just got a backend, until they answer. Returns whether there were any.
    fn hurry(&mut self, shared: &Shared) -> Result<bool> {
        let hosts = shared.hosts.borrow();
        let is_new = |(node, standing): &(&IpAddr, &Standing)| {
            hosts.contains_key(node)
                && (standing.first_greeted.is_none() || !standing.answers && !standing.is_overdue())
        };
        let new = self
            .known
            .iter()
            .flatten()
            .filter(is_new)
            .map(|(&node, _)| node);
        let new = Vec::from_iter(new.take(HASTY_VISITS));
        drop(hosts);
        new.iter()
            .try_for_each(|&node| self.visit(shared, node, false))?;
        self.ask_the_silent(shared, &new)?;
        Ok(!new.is_empty())
    }

    /// Has flows wait longer for those whose tunnel is pending, and not at all for those that will have none.
    fn ask_the_silent(&mut self, shared: &Shared, nodes: &[IpAddr]) -> Result<()> {
        let known = self.known.get_or_insert_default();
        let is_due = |node: &&IpAddr| {
            known.get(node).is_some_and(|it| {
                let waited = it.first_greeted.map(|first| first.elapsed());
                !it.answers
                    && waited.is_some_and(|waited| (HASTY_PAUSE..LONGEST_WAIT).contains(&waited))
                    && it.asked.is_none_or(|asked| asked.elapsed() > ASKING_PAUSE)
            })
        };
        let port = shared.health_port;
        let prospects: Vec<_> = thread::scope(|scope| {
            let ask = |&node| scope.spawn(move || (node, prospect::ask((node, port).into())));
            let questions = Vec::from_iter(nodes.iter().filter(is_due).map(ask));
            questions.into_iter().flat_map(|it| it.join()).collect()
        });
        for (node, prospect) in prospects {
            let standing = known.entry(node).or_default();
            standing.asked = Some(Instant::now());
            match prospect {
                Prospect::Pending => {
                    standing.pending = standing.asked;
                    shared.maps.expect_in::<A>(node, true)?;
                }
                Prospect::Never => (shared.maps).change::<A>(node, |old| {
                    old.map(|peer| Peer {
                        waits_until: 0,
                        ..peer
                    })
                })?,
                Prospect::Unknown => {}
            }
        }
        Ok(())
    }

    /// Measures the way there, and says hello if the node has backends. A hello that `counts` is held
    /// against the node until it is answered.
    fn visit(&mut self, shared: &Shared, node: IpAddr, counts: bool) -> Result<()> {
        let Some((local, socket)) = &self.socket else {
            return Ok(());
        };
        let is_host = shared.hosts.borrow().contains_key(&node);

        // With no route there, no hello is answered either.
        let mtu = path_mtu(local.to_ip(), node, shared.port).ok();
        let mtu =
            mtu.map(|mtu| mtu.min(u16::MAX.into()).saturating_sub(overhead(A::FAMILY)) as u16);
        let mut unanswered = MOST_UNANSWERED;
        shared.maps.change::<A>(node, |old| {
            unanswered = old.map_or(MOST_UNANSWERED, |peer| peer.unanswered);
            Some(Peer {
                local: *local,
                mtu: mtu.or(old.map(|peer| peer.mtu)).unwrap_or(1280),
                unanswered: (unanswered + u16::from(is_host && counts)).min(MOST_UNANSWERED),
                waits_until: old.map_or(0, |peer| peer.waits_until),
            })
        })?;
        let standing = self.known.get_or_insert_default().entry(node).or_default();
        standing.answers = unanswered < MOST_UNANSWERED;
        standing.first_greeted =
            is_host.then(|| standing.first_greeted.unwrap_or_else(Instant::now));
        if is_host {
            // One that cannot be sent stays unanswered.
            let _ = socket.send_to(&greeting(Message::Hello, A::FAMILY), (node, shared.port));
        }
        Ok(())
    }

    fn silent(&self) -> impl Iterator<Item = IpAddr> {
        let known = self.known.iter().flatten();
        known.filter_map(|(&node, it)| it.is_overdue().then_some(node))
    }
}

/// Around an IP header with nothing after it.
fn greeting(message: Message, family: Family) -> Vec<u8> {
    const NO_NEXT_HEADER: u8 = 59;
    let header = Vni::new(message, 0).header(family).map(u32::to_ne_bytes);
    let (start, len): (&[u8], _) = match family {
        Family::V4 => (&[0x45, 0, 0, 20, 0, 0, 0, 0, 1, NO_NEXT_HEADER], 20),
        Family::V6 => (&[0x60, 0, 0, 0, 0, 0, NO_NEXT_HEADER, 1], 40),
    };
    [header.as_flattened(), start, &vec![0; len - start.len()]].concat()
}

/// The kernel's answer allows for what ICMP has taught it, and for IPsec.
fn path_mtu(local: IpAddr, node: IpAddr, port: u16) -> io::Result<u32> {
    let socket = UdpSocket::bind((local, 0))?;
    socket.connect((node, port))?;
    let (level, option) = match Family::of(node) {
        Family::V4 => (libc::IPPROTO_IP, libc::IP_MTU),
        Family::V6 => (libc::IPPROTO_IPV6, libc::IPV6_MTU),
    };
    let (mut mtu, mut len) = (0_u32, size_of::<u32>() as libc::socklen_t);
    // SAFETY: the socket is open, and the kernel writes no more than `len` bytes to `mtu`.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            option,
            (&raw mut mtu).cast(),
            &raw mut len,
        )
    };
    nix::errno::Errno::result(result)?;
    Ok(mtu)
}
