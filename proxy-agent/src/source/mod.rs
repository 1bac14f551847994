//! Where objects come from: the API server, or a directory of manifests.

pub mod api;
pub mod files;
mod wire;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use tokio::sync::mpsc;

use crate::events::Report;
use crate::model::{Change, Failover, FeatureGates, ObjectName};

#[derive(Debug)]
pub enum Update {
    /// Changes that belong together, and when they arrived.
    Changes(Vec<Change>, Instant),
    /// Every first list has been sent. This comes again when less is in doubt.
    Listed(Doubt),
    /// All that now keeps a file or an object from being read.
    Report(Report),
}

/// The Services that may exist although they have not been sent. What is pinned of them stays.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// A file has never been readable.
    Any,
    /// These have never had a version that could be used.
    Only(BTreeSet<ObjectName>),
}

/// The way to the agent's loop. It is bounded, so a source waits while the loop is behind.
#[derive(Clone)]
pub struct Sink {
    sender: mpsc::Sender<Update>,
    gates: FeatureGates,
    pub(crate) failover: FailoverByService,
}

/// What goes with each [`Change::Service`], which is released and has no room for it. It is set before
/// that is sent.
#[derive(Clone, Default)]
pub(crate) struct FailoverByService(Arc<Mutex<HashMap<ObjectName, Failover>>>);

impl FailoverByService {
    pub fn get(&self, service: &ObjectName) -> Failover {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.get(service).copied().unwrap_or_default()
    }

    fn set(&self, service: &ObjectName, failover: Failover) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.remove(service);
        all.extend((failover != Failover::default()).then(|| (service.clone(), failover)));
    }
}

pub fn channel() -> (Sink, mpsc::Receiver<Update>) {
    let (sender, receiver) = mpsc::channel(256);
    let (gates, failover) = Default::default();
    (
        Sink {
            sender,
            gates,
            failover,
        },
        receiver,
    )
}

impl Sink {
    pub(crate) fn with_gates(self, gates: FeatureGates) -> Self {
        Self { gates, ..self }
    }

    async fn send(&self, update: Update) {
        // The receiver goes only when the agent stops, and the sources with it.
        let _ = self.sender.send(update).await;
    }

    async fn changes(&self, mut changes: Vec<Change>, arrived: Instant) {
        changes
            .iter_mut()
            .for_each(|change| self.gates.apply(change));
        if !changes.is_empty() {
            self.send(Update::Changes(changes, arrived)).await;
        }
    }
}
