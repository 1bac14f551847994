//! Frontends that the node takes for neighbours, such as a balancer's address in its own subnet.
//!
//! Our programs see the node's own packets only once their next hop has answered, and for such an
//! address nobody may. So those packets, and no others, are routed to a dummy gateway.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::stream;
use prometheus_client::metrics::counter::Counter;
use proxy_common::{Flow, Frontend, FrontendKey, FrontendKind, Protocol, Side, Tuple, V4, V6};
use tokio::sync::Notify;

use super::reconciler::{Cause, Outcome, Reconciler, Resource};
use crate::datapath::bpf::table::{StoredAddress, Table};
use crate::datapath::host::changes;
use crate::datapath::host::inventory::Inventory;
use crate::datapath::host::netlink::Netlink;
use crate::datapath::host::routes::{Exit, Routes, Target, Wanted};

/// Follows the frontends and the node's routes, and at each `sync_period` repairs what others change.
pub async fn follow(
    pin_path: PathBuf,
    frontend_changes: Arc<Notify>,
    sync_period: Duration,
    repairs: Counter,
) -> Result<Infallible> {
    let node = changes::subscribe(changes::DEVICES | changes::ROUTES)?;
    let frontends = stream::unfold(frontend_changes, |changes| async {
        changes.notified().await;
        Some((Ok(()), changes))
    });
    let routes = Reconciler::new(sync_period, repairs).start(OnLinkRoutes(pin_path))?;
    routes.wake_on(stream::select(node, frontends)).await
}

struct OnLinkRoutes(PathBuf);

impl Resource for OnLinkRoutes {
    const NAME: &str = "the node's own routes to on-link frontends";
    /// A pass reads every frontend.
    const REST: u32 = 10;
    type Desired = Wanted;

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<Wanted>> {
        reconcile(&self.0).map(|(desired, writes)| Outcome::InSync { desired, writes })
    }
}

pub fn remove_all() -> Result<()> {
    let mut routes = Routes::read()?;
    routes.keep_only(|_| false)?;
    let inventory = Inventory::read(&mut Netlink::route()?)?;
    routes.remove_gateways(inventory.interfaces.into_keys())
}

/// Returns what is wanted, and how much of it was missing.
fn reconcile(pin_path: &Path) -> Result<(Wanted, u64)> {
    let mut routes = Routes::read()?;
    let mut survey = Survey {
        inventory: Inventory::read(&mut Netlink::route()?)?,
        routes: &mut routes,
        exits: HashMap::new(),
    };
    let mut wanted = survey.frontends::<V4>(pin_path)?;
    wanted.extend(survey.frontends::<V6>(pin_path)?);
    let added = routes.add(&wanted);

    // A connection outlives its frontend.
    let mut in_use = HashSet::new();
    if routes.targets().any(|target| !wanted.contains_key(target)) {
        in_use.extend(connections::<V4>(pin_path)?);
        in_use.extend(connections::<V6>(pin_path)?);
    }
    routes.keep_only(|target| wanted.contains_key(target) || in_use.contains(target))?;
    Ok((wanted, added?))
}

struct Survey<'a> {
    inventory: Inventory,
    routes: &'a mut Routes,
    exits: HashMap<IpAddr, Option<Exit>>,
}

impl Survey<'_> {
    fn frontends<A: StoredAddress>(&mut self, pin_path: &Path) -> Result<Wanted> {
        let table =
            Table::<FrontendKey<A>, Frontend>::open_family(pin_path, "frontends", A::FAMILY)?;
        let mut frontends = table.entries()?;
        frontends.retain(|(_, frontend)| frontend.kind != FrontendKind::NodePort);

        // ClusterIPs are many, and routed as a range, so its two ends speak for the rest.
        let is_cluster_ip = |frontend: &Frontend| frontend.kind == FrontendKind::ClusterIp;
        let cluster_ips = (frontends.iter())
            .filter(|(_, frontend)| is_cluster_ip(frontend))
            .map(|(key, _)| key.address.to_ip());
        let ends = [cluster_ips.clone().min(), cluster_ips.max()];
        if ends
            .into_iter()
            .flatten()
            .all(|end| self.exit(end).is_none())
        {
            frontends.retain(|(_, frontend)| !is_cluster_ip(frontend));
        }
        let on_link = frontends.into_iter().filter_map(|(key, _)| {
            let target = target(key.address, key.port, key.protocol);
            Some((target, self.exit(target.address.ip())?))
        });
        Ok(on_link.collect())
    }

    /// `None` unless the node would ask for this address on a device that has our programs.
    fn exit(&mut self, address: IpAddr) -> Option<Exit> {
        *self.exits.entry(address).or_insert_with(|| {
            let exit = self.routes.on_link_exit(address)?;
            let interface = self.inventory.interfaces.get(&exit.device)?;
            interface.resolves_neighbours().then_some(exit)
        })
    }
}

/// Where the connections that were caught on their way out go to.
fn connections<A: StoredAddress>(pin_path: &Path) -> Result<HashSet<Target>> {
    let mut targets = HashSet::new();
    Table::<Tuple<A>, Flow<A>>::open_family(pin_path, "flows", A::FAMILY)?.scan(|key, flow| {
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
