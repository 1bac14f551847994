//! Routes that bring the node's own packets to our device, where the sets of frontends do not: those of a
//! connected UDP socket whose backend has left.

use std::collections::HashSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream;
use prometheus_client::metrics::counter::Counter;
use proxy_common::{BackendKey, Member, Protocol, Side, V4, V6};
use tokio::sync::Notify;

use super::reconciler::{Cause, Outcome, Reconciler, Resource};
use super::second_pass::{self, FrontendSets};
use crate::datapath::bpf::flows;
use crate::datapath::bpf::table::{StoredAddress, Table};
use crate::datapath::host::inventory::Inventory;
use crate::datapath::host::netlink::Netlink;
use crate::datapath::host::routes::{Exit, Routes, Target, Wanted};
use crate::datapath::host::{changes, proc_net};

/// Follows the frontends and the node's routes, and at each `sync_period` repairs what others change.
pub async fn follow(
    pin_path: PathBuf,
    frontend_changes: Arc<Notify>,
    sync_period: Duration,
    repairs: Counter,
) -> Result<Infallible> {
    let node = changes::subscribe(changes::DEVICES | changes::ROUTES)?;
    let reconciler = Reconciler::new(sync_period, repairs);
    let sets = reconciler.start(FrontendSets(pin_path.clone()))?;
    let frontends = stream::unfold((frontend_changes, sets), |(changes, mut sets)| async {
        let change = tokio::select! {
            () = changes.notified() => Ok(()),
            error = sets.crashed() => Err(error),
        };
        sets.wake();
        Some((change, (changes, sets)))
    });
    let routes = reconciler.start(NodeRoutes(pin_path))?;
    routes.wake_on(stream::select(node, frontends)).await
}

struct NodeRoutes(PathBuf);

impl Resource for NodeRoutes {
    const NAME: &str = "the routes of UDP sockets whose backend has left";
    /// A pass may read every flow and socket.
    const REST: u32 = 10;
    type Desired = Wanted;

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<Wanted>> {
        reconcile(&self.0).map(|(desired, writes)| Outcome::InSync { desired, writes })
    }
}

pub fn remove_all() -> Result<()> {
    let mut routes = Routes::read()?;
    routes.keep_only(|_| false)?;
    remove_gateways(&mut routes)
}

/// Returns what is wanted, and how much of it was missing.
fn reconcile(pin_path: &Path) -> Result<(Wanted, u64)> {
    let mut routes = Routes::read()?;
    let device = second_pass::index().context("our device is not there yet")?;
    let mut wanted = lost_backends::<V4>(pin_path, &mut routes, device)?;
    wanted.extend(lost_backends::<V6>(pin_path, &mut routes, device)?);

    // The first release routed on-link frontends so, and a connection outlives its frontend.
    if routes
        .held()
        .keys()
        .any(|target| !wanted.contains_key(target))
    {
        for target in connections::<V4>(pin_path)?.union(&connections::<V6>(pin_path)?) {
            if let Some(&exit) = routes.held().get(target) {
                wanted.entry(*target).or_insert(Exit { device, ..exit });
            }
        }
    }
    let is_released = routes.held().values().any(|exit| exit.device != device);
    if is_released {
        FrontendSets(pin_path.to_owned()).reconcile(Cause::Work)?;
    }
    let added = routes.add(&wanted);
    routes.keep_only(|target| wanted.contains_key(target))?;
    if is_released {
        remove_gateways(&mut routes)?;
    }
    Ok((wanted, added?))
}

fn remove_gateways(routes: &mut Routes) -> Result<()> {
    let inventory = Inventory::read(&mut Netlink::route()?)?;
    routes.remove_gateways(inventory.interfaces.into_keys())
}

/// Also forgets the backends that have left, and that no socket is connected to.
fn lost_backends<A: StoredAddress>(
    pin_path: &Path,
    routes: &mut Routes,
    device: u32,
) -> Result<Wanted> {
    let placed = Table::<BackendKey<A>, u8>::open_family(pin_path, "placed", A::FAMILY)?;
    let members = Table::<BackendKey<A>, Member>::open_family(pin_path, "members", A::FAMILY)?;
    let mut wanted = Wanted::new();
    for (backend, _) in placed.entries()? {
        if members.get(&backend)?.is_some() {
            continue;
        }
        let target = target(backend.address, backend.port, Protocol::Udp);
        if proc_net::udp_peers()?.contains(&target.address) {
            let exit = routes.look_up(target.address.ip());
            let source = exit.and_then(|exit| exit.source);
            wanted.insert(target, Exit { device, source });
        } else {
            placed.delete(&backend)?;
        }
    }
    Ok(wanted)
}

/// Where the connections that were caught on their way out go to.
fn connections<A: StoredAddress>(pin_path: &Path) -> Result<HashSet<Target>> {
    let mut targets = HashSet::new();
    flows::scan::<A>(pin_path, |key, flow, _| {
        if key.side == Side::Egress && key.protocol != Protocol::Udp && flow.state.phase().is_live()
        {
            targets.insert(target(key.destination, key.destination_port, key.protocol));
        }
    })?;
    Ok(targets)
}

fn target<A: StoredAddress>(address: A, port: u16, protocol: Protocol) -> Target {
    Target {
        address: SocketAddr::new(address.to_ip(), port),
        protocol,
    }
}
