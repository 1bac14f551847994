//! What one file holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::document::{self, Fault};
use crate::model::{self, ObjectName, Problem, Reason};
use crate::source::Doubt;
use crate::source::wire::{Convert, Item, Manifest, Service};

pub const MAX_FILE_MIB: u64 = 256;

/// An object's kind and name.
pub type Key = (&'static str, ObjectName);

#[derive(Clone, PartialEq)]
pub enum Object {
    Service(Arc<model::Service>),
    Slice(Arc<model::Slice>),
    Node(Arc<model::Node>),
    Pod(Arc<model::Pod>),
}

#[derive(Default)]
pub struct Content {
    /// `None` for an object that cannot be used, whose last good version stays in force.
    pub objects: BTreeMap<Key, Option<Object>>,
    /// Part of the file is unknown, so an object that is missing here may not be deleted.
    pub broken: bool,
    pub problems: Vec<Problem>,
}

impl Content {
    pub fn read(path: &Path, node_name: &str) -> Self {
        let mut content = Self::default();
        let manifests = document::read(path, MAX_FILE_MIB).unwrap_or_else(|error| {
            content.broken = true;
            let message = format!("{}; its last good content stays in force", error.fault);
            content.problems.push(Reason::InvalidFile.because(message));
            match error.fault {
                Fault::Invalid(_) => salvage(path),
                Fault::Unreadable(_) | Fault::TooLarge(_) => vec![],
            }
        });
        let mut skipped = BTreeSet::new();
        for item in manifests.into_iter().flat_map(|Manifest(items)| items) {
            match item {
                Item::Service(service) => content.add(*service, node_name, Object::Service),
                Item::Slice(slice) => content.add(*slice, node_name, Object::Slice),
                Item::Node(node) => content.add(*node, node_name, Object::Node),
                Item::Pod(pod) => content.add(*pod, node_name, Object::Pod),
                Item::Other(kind) if kind == "Endpoints" => {
                    let message = "ignoring an Endpoints object: write it as an EndpointSlice";
                    content
                        .problems
                        .push(Reason::InvalidObject.because(message));
                }
                Item::Other(kind) => drop(skipped.insert(kind)),
            }
        }
        if !skipped.is_empty() {
            tracing::info!("{}: skipping the kinds {skipped:?}", path.display());
        }
        content
    }

    pub fn doubt(&self) -> Doubt {
        if self.broken {
            return Doubt::Any;
        }
        let unusable = self
            .objects
            .iter()
            .filter(|((kind, _), object)| *kind == Service::KIND && object.is_none());
        Doubt::Only(unusable.map(|((_, name), _)| name.clone()).collect())
    }

    fn add<K: Convert>(&mut self, written: K, node_name: &str, wrap: fn(Arc<K::Model>) -> Object) {
        let (kind, name) = (K::KIND, written.metadata().object_name());
        let mut report = |message| self.problems.push(Reason::InvalidObject.because(message));
        let object = match written.convert(node_name) {
            Ok(Some(object)) => Some(wrap(Arc::new(object))),
            Ok(None) => return,
            Err(cause) => {
                report(format!("ignoring this version of {kind} {name}: {cause}"));
                None
            }
        };
        if self.objects.insert((kind, name.clone()), object).is_some() {
            report(format!("{kind} {name} is here twice; the last one counts"));
        }
    }
}

/// If the syntax is sound and only some objects are bad, the others.
fn salvage(path: &Path) -> Vec<Manifest> {
    let documents: Vec<Value> = document::read(path, MAX_FILE_MIB).unwrap_or_default();
    let objects = documents
        .iter()
        .flat_map(|document| match &document["items"] {
            Value::Array(items) => items.as_slice(),
            _ => std::slice::from_ref(document),
        });
    objects
        .filter_map(|object| Manifest::deserialize(object).ok())
        .collect()
}
