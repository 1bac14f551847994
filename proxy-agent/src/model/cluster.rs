//! The objects as last seen, and which Services each change of them touches.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use proxy_common::Family;
use proxy_common::tunnel::Forwarding;

use super::claims::Claims;
use super::references::References;
use super::{
    Change, Defaults, Endpoint, EntryNodes, Node, NodeAddresses, Nodes, ObjectName, Pods, Service,
    Slice, View, WeightedPods,
};

pub struct Model {
    pub(super) defaults: Defaults,
    pub(super) node: Arc<Node>,
    /// By the Service's name. Slices may come before their Service, or outlast it.
    groups: HashMap<ObjectName, Group>,
    /// Each slice's Service.
    owners: HashMap<ObjectName, ObjectName>,
    pods: HashMap<ObjectName, Pods>,
    pub(super) weighted_pods: WeightedPods,
    /// `None` until they are listed.
    nodes: Option<Arc<Nodes>>,
    pub(super) claims: Claims,
    pub(super) references: References,
    touched: BTreeSet<ObjectName>,
}

#[derive(Default)]
struct Group {
    service: Option<Arc<Service>>,
    /// Sorted by name, so that no result depends on the order of events.
    slices: Vec<(ObjectName, Arc<Slice>)>,
}

impl Model {
    /// Until its object is seen, the node has no labels, taints or addresses.
    pub fn new(node_name: &str, defaults: Defaults) -> Self {
        Self {
            defaults,
            node: Arc::new(Node {
                name: node_name.to_owned(),
                ..Node::default()
            }),
            groups: HashMap::new(),
            owners: HashMap::new(),
            pods: HashMap::new(),
            weighted_pods: WeightedPods::default(),
            nodes: None,
            claims: Claims::default(),
            references: References::default(),
            touched: BTreeSet::new(),
        }
    }

    /// The cluster's, once they are listed.
    pub(crate) fn nodes(&self) -> Option<&Arc<Nodes>> {
        self.nodes.as_ref()
    }

    pub(crate) fn uses_tunnel(&self, service: &Service) -> bool {
        service.forwarding(self.defaults) != Forwarding::Nat
    }

    /// Returns whether anything differs from before.
    pub fn apply(&mut self, change: Change) -> bool {
        match change {
            Change::Service(name, service) => self.set_service(name, service),
            Change::Slice(name, slice) => self.set_slice(name, slice),
            Change::Node(node) => self.set_node(node),
            Change::Nodes(nodes) => self.set_nodes(nodes),
            Change::Pods(service, pods) => self.set_pods(service, pods),
            Change::WeightedPods(pods) => self.set_weighted_pods(pods),
        }
    }

    /// The Services whose result may have changed since the last call, deleted ones among them.
    pub fn take_touched(&mut self) -> BTreeSet<ObjectName> {
        let mut touched = mem::take(&mut self.touched);
        let users = Vec::from_iter(
            touched
                .iter()
                .flat_map(|name| self.references.users(name))
                .cloned(),
        );
        touched.extend(users);
        touched
    }

    pub fn services(&self) -> impl Iterator<Item = &ObjectName> {
        let groups = self.groups.iter();
        groups.filter_map(|(name, group)| group.service.is_some().then_some(name))
    }

    /// About how many ports, and backends summed over them, there are in a family.
    pub(crate) fn size(&self, family: Family) -> (usize, usize) {
        let (mut ports, mut backends) = (0, 0);
        for Group { service, slices } in self.groups.values() {
            let Some(service) = service else { continue };
            if service
                .cluster_ips
                .iter()
                .any(|&ip| Family::of(ip) == family)
            {
                let slices = slices.iter().filter(|(_, slice)| slice.family == family);
                ports += service.ports.len();
                backends += slices
                    .map(|(_, slice)| slice.ports.len() * slice.endpoints.len())
                    .sum::<usize>();
            }
        }
        (ports, backends)
    }

    /// `None` if there is no such Service.
    pub fn view(&self, name: &ObjectName) -> Option<View<'_>> {
        let (name, group) = self.groups.get_key_value(name)?;
        Some(View {
            name,
            service: group.service.as_ref()?,
            slices: &group.slices,
            pods: self.pods.get(name),
            model: self,
        })
    }

    fn slice(&self, name: &ObjectName) -> Option<&Slice> {
        let group = self.groups.get(self.owners.get(name)?)?;
        Some(&group.slices[group.position(name).ok()?].1)
    }

    fn set_service(&mut self, name: ObjectName, new: Option<Arc<Service>>) -> bool {
        let old = self.edit(&name, |group| mem::replace(&mut group.service, new.clone()));
        if old == new {
            return false;
        }
        if let Some(old) = old {
            self.claims.remove(&name, &old, &mut self.touched);
            self.references.remove(&name, &old);
        }
        if let Some(new) = new {
            self.claims.add(&name, &new, &mut self.touched);
            self.references.add(&name, &new);
        }
        // A cycle through it may have closed or opened.
        self.touched.extend(self.references.all_users(&name));
        self.touched.insert(name);
        true
    }

    fn set_slice(&mut self, name: ObjectName, new: Option<Arc<Slice>>) -> bool {
        if self.slice(&name) == new.as_deref() {
            return false;
        }
        if let Some(owner) = self.owners.remove(&name) {
            self.edit(&owner, |group| {
                group.slices.retain(|(other, _)| *other != name)
            });
            self.touched.insert(owner);
        }
        if let Some(slice) = new {
            let owner = slice.service.clone();
            self.edit(&owner, |group| {
                let (Ok(index) | Err(index)) = group.position(&name);
                group.slices.reserve_exact(1);
                group.slices.insert(index, (name.clone(), slice));
            });
            self.owners.insert(name, owner.clone());
            self.touched.insert(owner);
        }
        true
    }

    fn set_node(&mut self, new: Arc<Node>) -> bool {
        if self.node == new {
            return false;
        }
        let moved = self.node.zone() != new.zone();
        let renumbered = self.node.primary_addresses != new.primary_addresses;
        let affected = self.groups.iter().filter(|(_, group)| {
            let mut endpoints = group.endpoints();
            group.service.as_ref().is_some_and(|service| {
                service.steering.entry_nodes != EntryNodes::All
                    || (renumbered && !service.source_ranges.is_empty())
                    || (moved && endpoints.any(|endpoint| !endpoint.zone_hints.is_empty()))
            })
        });
        self.touched.extend(affected.map(|(name, _)| name.clone()));
        self.node = new;
        true
    }

    fn set_nodes(&mut self, new: NodeAddresses) -> bool {
        let is_first = self.nodes.is_none();
        let nodes = Arc::make_mut(self.nodes.get_or_insert_default());
        let changed = new
            .into_iter()
            .filter(|(node, addresses)| nodes.set(*node, addresses));
        let changed: HashSet<_> = changed.map(|(node, _)| node).collect();
        let affected = self.groups.iter().filter(|(name, group)| {
            let mut nodes = group.endpoints().filter_map(|endpoint| endpoint.node);
            let is_used = self.references.users(name).next().is_some();
            (is_used
                || group
                    .service
                    .as_ref()
                    .is_some_and(|it| self.uses_tunnel(it)))
                && nodes.any(|node| is_first || changed.contains(&node))
                || group
                    .service
                    .as_ref()
                    .is_some_and(|it| it.has_external_range())
        });
        let affected: Vec<_> = affected.map(|(name, _)| name.clone()).collect();
        self.touched.extend(affected);
        is_first || !changed.is_empty()
    }

    fn set_pods(&mut self, service: ObjectName, new: Option<Pods>) -> bool {
        if self.pods.get(&service) == new.as_ref() {
            return false;
        }
        match new {
            Some(pods) => self.pods.insert(service.clone(), pods),
            None => self.pods.remove(&service),
        };
        self.touched.insert(service);
        true
    }

    fn set_weighted_pods(&mut self, new: WeightedPods) -> bool {
        let old = mem::replace(&mut self.weighted_pods, new);
        let affected = self.groups.iter().filter(|(name, group)| {
            old.back_any(name, group.endpoints())
                != self.weighted_pods.back_any(name, group.endpoints())
        });
        self.touched.extend(affected.map(|(name, _)| name.clone()));
        old != self.weighted_pods
    }

    /// Makes the group for the edit if there is none, and drops it if the edit leaves it empty.
    fn edit<T>(&mut self, name: &ObjectName, edit: impl FnOnce(&mut Group) -> T) -> T {
        let group = self.groups.entry(name.clone()).or_default();
        let result = edit(group);
        if group.service.is_none() && group.slices.is_empty() {
            self.groups.remove(name);
        }
        result
    }
}

impl Group {
    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.slices.iter().flat_map(|(_, slice)| &slice.endpoints)
    }

    fn position(&self, slice: &ObjectName) -> Result<usize, usize> {
        self.slices.binary_search_by(|(name, _)| name.cmp(slice))
    }
}
