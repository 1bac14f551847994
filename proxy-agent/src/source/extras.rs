//! What a source says beside each [`crate::model::Change`], which is released and has no room for it.
//! It is set before that is sent.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

use crate::model::{EndpointNodes, MoreSteering, Nodes, ObjectName};

#[derive(Default)]
pub struct Extras {
    /// Only what is not the default.
    services: Mutex<HashMap<ObjectName, MoreSteering>>,
    slices: Mutex<HashMap<ObjectName, EndpointNodes>>,
    /// `None` until they are listed.
    pub nodes: watch::Sender<Option<Nodes>>,
    /// The API server is asked for every Node only once this is set.
    pub wants_nodes: watch::Sender<bool>,
}

impl Extras {
    pub fn steering(&self, service: &ObjectName) -> MoreSteering {
        lock(&self.services)
            .get(service)
            .copied()
            .unwrap_or_default()
    }

    pub fn endpoint_nodes(&self, slice: &ObjectName) -> EndpointNodes {
        lock(&self.slices).get(slice).cloned().unwrap_or_default()
    }

    pub(super) fn set_steering(&self, service: &ObjectName, steering: MoreSteering) {
        let steering = (steering != MoreSteering::default()).then_some(steering);
        set(&self.services, service, steering);
    }

    pub(super) fn set_endpoint_nodes(&self, slice: &ObjectName, nodes: Option<EndpointNodes>) {
        set(&self.slices, slice, nodes);
    }
}

fn set<T>(all: &Mutex<HashMap<ObjectName, T>>, name: &ObjectName, value: Option<T>) {
    match value {
        Some(value) => lock(all).insert(name.clone(), value),
        None => lock(all).remove(name),
    };
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
