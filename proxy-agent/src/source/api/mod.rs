//! Objects from the API server.

mod client;
mod events;
pub(crate) mod learnt;
mod list;
mod liveness;
mod metrics;
mod pods;
mod request;
mod watch;
mod watched;

use std::convert::Infallible;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use kube::api::WatchParams;
use tokio::sync::mpsc;

pub use self::client::{client, learning_client};
use self::liveness::Liveness;
pub use self::metrics::Metrics;
use self::pods::{Pending, PodWatches};
use self::watch::{Seen, State, Watch};
use self::watched::Kind;
use super::wire::{self, PROXY_NAME_LABEL};
use super::{Doubt, Sink, Update};
use crate::model::{Change, NodeAddresses, NodeId, Nodes};

/// How long Services wait for the Node and the Pods, which refine them but may never come.
const PATIENCE: Duration = Duration::from_secs(10);

/// How new a list must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// Whatever the server's cache holds, which is the quickest. It may be behind what a node
    /// serves already, so it suits only a first start.
    Cached,
    Latest,
}

#[derive(Clone)]
struct Context {
    first_list: Freshness,
    client: Client,
    liveness: Liveness,
    metrics: Metrics,
    node_name: Arc<str>,
    sink: Sink,
}

pub async fn follow(
    client: Client,
    node_name: &str,
    first_list: Freshness,
    sink: Sink,
    metrics: Metrics,
) -> Infallible {
    let context = Context {
        first_list,
        liveness: Liveness::new(client.clone()),
        metrics,
        client,
        node_name: node_name.into(),
        sink,
    };
    let (essential, mut essentials_listed) = mpsc::channel(1);
    let (optional, mut options_listed) = mpsc::channel(1);
    let announce = async {
        essentials_listed.recv().await;
        if tokio::time::timeout(PATIENCE, options_listed.recv())
            .await
            .is_err()
        {
            tracing::warn!("serving without the Node or some Pods, which are not listed yet");
        }
        context
            .sink
            .send(Update::Listed(Doubt::Only([].into())))
            .await;
    };
    let watches = tokio::join!(
        context.services(essential.clone(), optional.clone()),
        context.slices(essential),
        context.node(optional),
        context.all_nodes(),
        pods::watch_own_pods(&context),
        announce,
    );
    watches.0
}

impl Context {
    fn watch_all<K: Kind>(&self, selection: WatchParams) -> Watch<K> {
        Watch::new(self.clone(), None, selection)
    }

    async fn services(&self, listing: Pending, listing_pods: Pending) -> Infallible {
        let selection = WatchParams::default().labels(&format!("!{PROXY_NAME_LABEL}"));
        let mut watch = self.watch_all::<wire::Service>(selection);
        let mut pods = PodWatches::new(self.clone());
        let mut pending = Some((listing, listing_pods));
        loop {
            let mut changes = Vec::new();
            for (name, service) in next_states(&mut watch).await {
                let pending = pending.as_ref().map(|(_, pods)| pods);
                changes.extend(pods.follow(&name, service.as_deref(), pending).await);
                changes.push(Change::Service(name, service));
            }
            self.sink.changes(changes, watch.arrived).await;
            pending = None;
        }
    }

    async fn slices(&self, listing: Pending) -> Infallible {
        let (owner, headless) = (wire::Slice::SERVICE_LABEL, wire::Slice::HEADLESS_LABEL);
        let selection =
            WatchParams::default().labels(&format!("{owner},!{headless},!{PROXY_NAME_LABEL}"));
        let mut watch = self.watch_all::<wire::Slice>(selection);
        let mut pending = Some(listing);
        loop {
            let states = next_states(&mut watch).await;
            for slice in states.iter().flat_map(|(_, slice)| slice) {
                learnt::learn(&self.sink.api_servers, slice);
            }
            let changes = states
                .into_iter()
                .map(|(name, slice)| Change::Slice(name, slice));
            self.sink.changes(changes.collect(), watch.arrived).await;
            drop(pending.take());
        }
    }

    /// Most updates of a Node leave its addresses as they were, and wake nobody.
    async fn all_nodes(&self) -> Infallible {
        let mut wanted = self.sink.wants_nodes.subscribe();
        let _ = wanted.wait_for(|&is_wanted| is_wanted).await;
        let mut watch = self.watch_all::<wire::AnyNode>(WatchParams::default());
        let (mut sent, mut is_first) = (Nodes::default(), true);
        loop {
            let mut news = NodeAddresses::new();
            for (name, addresses) in next_states(&mut watch).await {
                let node = NodeId::of(name.name());
                let addresses = addresses.map(Arc::unwrap_or_clone).unwrap_or_default();
                if sent.set(node, &addresses) {
                    news.push((node, addresses.into()));
                }
            }
            if mem::take(&mut is_first) || !news.is_empty() {
                self.sink
                    .changes(vec![Change::Nodes(news)], watch.arrived)
                    .await;
            }
        }
    }

    async fn node(&self, listing: Pending) -> Infallible {
        let selection = WatchParams::default().fields(&format!("metadata.name={}", self.node_name));
        let mut watch = self.watch_all::<wire::Node>(selection);
        let mut pending = Some(listing);
        loop {
            let node = match watch.next().await {
                Seen::List(mut states) => states.pop().and_then(|(_, node)| node),
                Seen::One((_, node)) => node,
                Seen::Failure { forbidden } => {
                    pending.take_if(|_| forbidden);
                    continue;
                }
            };
            match node {
                Some(node) => {
                    self.sink
                        .changes(vec![Change::Node(node)], watch.arrived)
                        .await
                }
                None => tracing::warn!(
                    "there is no Node {:?}, so endpoints on this node may not be recognised; \
                     if it has another name, give that with --hostname-override",
                    self.node_name
                ),
            }
            drop(pending.take());
        }
    }
}

/// Waits out failures. The first result is always a whole list.
async fn next_states<K: Kind>(watch: &mut Watch<K>) -> Vec<State<K>> {
    loop {
        match watch.next().await {
            Seen::List(states) => return states,
            Seen::One(state) => return vec![state],
            Seen::Failure { .. } => {}
        }
    }
}
