//! Keeping an attached datapath as it should be.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures::stream;
use prometheus_client::metrics::counter::Counter;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::cache_growth::CacheSize;
use super::growth::{FlowTables, SharedDatapath};
use super::open_flows::EarlierFlows;
use super::{Surroundings, growth};
use crate::bpf::other_tc;
use crate::host::changes;
use crate::options::NodeNetwork;
use crate::reconcile::{Cause, Outcome, Reconciler, Resource, changes_of};

/// Follows devices, addresses and the Node, and repairs what others change.
pub async fn follow(
    datapath: SharedDatapath,
    node: watch::Receiver<Option<NodeNetwork>>,
    sync_period: Duration,
    repairs: Counter,
) -> Result<Infallible> {
    let devices = changes::subscribe(changes::DEVICES | changes::TC)?;
    let devices = stream::select(devices, other_tc::tcx_changes());
    let devices = stream::select(devices, crate::netfilter::changes::subscribe()?);
    let pin_path = {
        let mut datapath = datapath.lock();
        datapath.carry_log(Some(Handle::current()));
        datapath.options.pin_path.clone()
    };
    let reconciler = Reconciler::new(sync_period, repairs);
    let _adoption = reconciler.start(EarlierFlows(pin_path))?;

    let mut growth = Reconciler::new(growth::PERIOD, Counter::default())
        .start(FlowTables::new(datapath.clone()))?;
    let mut cache = Reconciler::new(growth::PERIOD, Counter::default())
        .start(CacheSize::new(datapath.clone()))?;
    let nodes = changes_of(node.clone());
    let attachments = reconciler.start(Attachments { datapath, node })?;
    tokio::select! {
        result = attachments.wake_on(stream::select(devices, nodes)) => result,


        error = growth.crashed() => Err(error),
        error = cache.crashed() => Err(error),
    }
}

struct Attachments {
    datapath: SharedDatapath,
    node: watch::Receiver<Option<NodeNetwork>>,
}

impl Resource for Attachments {
    const NAME: &str = "the attachments and the node's entries";
    /// A device that lacks our programs may be a pod's.
    const LONGEST_PAUSE: Duration = Duration::from_secs(1);
    type Desired = Surroundings;

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<Surroundings>> {
        let node = self.node.borrow().clone();
        self.datapath.lock().reconcile(node)
    }
}
