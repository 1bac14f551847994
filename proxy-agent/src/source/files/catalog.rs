//! The objects of all files together, and the changes that a file's new content makes to them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::path::Path;
use std::sync::Arc;

use super::content::{Content, Key, Object};
use crate::events::{Report, Subject};
use crate::model::{Change, Labels, NodeId, ObjectName, Pod, Reason, WeightedPods, selects};
use crate::source::wire::{self, Convert};

#[derive(Default)]
pub struct Catalog {
    files: HashMap<Arc<Path>, Vec<Key>>,
    /// Sorted by file. The last one counts.
    versions: HashMap<Key, Vec<(Arc<Path>, Object)>>,
    changed: BTreeSet<Key>,
    /// The objects whose versions differ.
    conflicts: BTreeSet<Key>,
    reports: Vec<Report>,
    has_listed_nodes: bool,
    pods: BTreeMap<ObjectName, Arc<Pod>>,
    pod_selectors: BTreeMap<ObjectName, Labels>,
}

impl Catalog {
    /// Replaces what `path` holds.
    pub fn set(&mut self, path: &Arc<Path>, content: Content) {
        self.reports.push(Report::new(
            Subject::File(path.clone()),
            "",
            content.problems,
        ));
        let mut keys = Vec::with_capacity(content.objects.len());
        for key in self.files.remove(path).unwrap_or_default() {
            match content.objects.get(&key) {
                Some(Some(_)) => {}
                None if !content.broken => self.remove(path, key),
                _ => keys.push(key),
            }
        }
        for (key, object) in content.objects {
            let Some(object) = object else { continue };
            self.insert(path, &key, object);
            keys.push(key);
        }
        if !keys.is_empty() {
            self.files.insert(path.clone(), keys);
        }
    }

    /// What is to be said of the files and objects that have changed. Call after [`Self::take_changes`].
    pub fn take_reports(&mut self) -> Vec<Report> {
        mem::take(&mut self.reports)
    }

    /// The changes since the last call.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        let (mut reselect, mut has_new_pods) = (false, false);
        let mut nodes = Vec::new();
        for key in mem::take(&mut self.changed) {
            self.compare_versions(&key);
            let current = self.versions.get(&key).and_then(|all| all.last());
            let (kind, name) = key;
            match (kind, current.map(|(_, object)| object.clone())) {
                (_, Some(Object::Service(service))) => {
                    if let Some(selector) = &service.steering.pod_selector {
                        self.pod_selectors.insert(name.clone(), selector.clone());
                        reselect = true;
                    } else {
                        changes.extend(self.stop_selecting(&name));
                    }
                    changes.push(Change::Service(name, Some(service)));
                }
                (wire::Service::KIND, None) => {
                    changes.extend(self.stop_selecting(&name));
                    changes.push(Change::Service(name, None));
                }
                (_, Some(Object::Slice(slice))) => changes.push(Change::Slice(name, Some(slice))),
                (wire::Slice::KIND, None) => changes.push(Change::Slice(name, None)),
                (_, Some(Object::Pod(pod))) => {
                    self.pods.insert(name, pod);
                    has_new_pods = true;
                }
                (wire::Pod::KIND, None) => has_new_pods |= self.pods.remove(&name).is_some(),
                (_, Some(Object::Node(node))) => {
                    nodes.push((NodeId::of(name.name()), node.primary_addresses[..].into()));
                    changes.push(Change::Node(node));
                }
                (_, Some(Object::OtherNode(addresses))) => {
                    nodes.push((NodeId::of(name.name()), addresses[..].into()));
                }
                // As with the API server, all else that was last known of this node stays.
                (_, None) => nodes.push((NodeId::of(name.name()), [].into())),
            }
        }
        if !mem::replace(&mut self.has_listed_nodes, true) || !nodes.is_empty() {
            changes.push(Change::Nodes(nodes));
        }
        if has_new_pods {
            changes.push(Change::WeightedPods(WeightedPods::among(&self.pods)));
        }
        if reselect || has_new_pods {
            changes.extend(
                self.pod_selectors
                    .iter()
                    .map(|(name, selector)| self.select(name, selector)),
            );
        }
        changes
    }

    fn stop_selecting(&mut self, service: &ObjectName) -> Option<Change> {
        self.pod_selectors.remove(service)?;
        Some(Change::Pods(service.clone(), None))
    }

    fn select(&self, service: &ObjectName, selector: &Labels) -> Change {
        let namespace = service.namespace();
        let pods = (self.pods.range(ObjectName::new(namespace, "")..))
            .take_while(|(name, _)| name.namespace() == namespace)
            .filter(|(_, pod)| selects(selector, &pod.labels));
        Change::Pods(
            service.clone(),
            Some(Ok(pods.map(|(_, pod)| pod.clone()).collect())),
        )
    }

    fn insert(&mut self, path: &Arc<Path>, key: &Key, object: Object) {
        let versions = self.versions.entry(key.clone()).or_default();
        let position = versions.binary_search_by(|(file, _)| file.cmp(path));
        if !position.is_ok_and(|index| versions[index].1 == object) {
            versions.retain(|(file, _)| file != path);
            versions.reserve_exact(1);
            versions.insert(
                position.unwrap_or_else(|index| index),
                (path.clone(), object),
            );
            self.changed.insert(key.clone());
        }
    }

    fn compare_versions(&mut self, key: &Key) {
        let conflict = self.versions.get(key).and_then(|versions| {
            let ((winner, counted), others) = versions.split_last()?;
            let (loser, _) = others.iter().find(|(_, other)| other != counted)?;
            let (winner, loser) = (winner.display(), loser.display());
            Some(Reason::InvalidObject.because(format!(
                "ignoring the version in {loser} for that in {winner}"
            )))
        });
        if conflict.is_some() {
            self.conflicts.insert(key.clone());
        } else if !self.conflicts.remove(key) {
            return;
        }
        let subject = Subject::Unusable(key.0, key.1.clone());
        self.reports
            .push(Report::new(subject, "", Vec::from_iter(conflict)));
    }

    fn remove(&mut self, path: &Arc<Path>, key: Key) {
        if let Some(versions) = self.versions.get_mut(&key) {
            versions.retain(|(file, _)| file != path);
            if versions.is_empty() {
                self.versions.remove(&key);
            }
        }
        self.changed.insert(key);
    }
}
