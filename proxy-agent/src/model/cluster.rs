//! The objects as last seen, and which Services each change of them touches.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use proxy_common::{Family, Scheduler};

use super::claims::Claims;
use super::{
    Change, EntryNodes, Failover, MoreSteering, Node, ObjectName, Pods, Service, Slice, View,
};

/// For Services with no annotation.
#[derive(Clone, Copy, Debug)]
pub struct Defaults {
    pub scheduler: Scheduler,
    pub prefer_local: bool,
}

pub struct Model {
    defaults: Defaults,
    node: Arc<Node>,
    /// By the Service's name. Slices may come before their Service, or outlast it.
    groups: HashMap<ObjectName, Group>,
    /// Each slice's Service.
    owners: HashMap<ObjectName, ObjectName>,
    pods: HashMap<ObjectName, Pods>,
    /// Only what is not the default.
    more_steering: HashMap<ObjectName, MoreSteering>,
    /// What the flags say.
    more_defaults: MoreSteering,
    claims: Claims,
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
            more_steering: HashMap::new(),
            more_defaults: MoreSteering {
                failover: Failover {
                    is_off: true,
                    ..Failover::default()
                },
                ..MoreSteering::default()
            },
            claims: Claims::default(),
            touched: BTreeSet::new(),
        }
    }

    pub(crate) fn with_more_defaults(self, more_defaults: MoreSteering) -> Self {
        Self {
            more_defaults,
            ..self
        }
    }

    /// What is in force. It is the default for a Service that is gone.
    pub(crate) fn more_steering(&self, name: &ObjectName) -> MoreSteering {
        let service = self
            .groups
            .get(name)
            .and_then(|group| group.service.as_ref());
        service.map_or_else(MoreSteering::default, |service| {
            self.annotated(name).in_force(self.more_defaults, service)
        })
    }

    fn annotated(&self, service: &ObjectName) -> MoreSteering {
        self.more_steering.get(service).copied().unwrap_or_default()
    }

    /// Returns whether it differs from before.
    pub(crate) fn set_more_steering(&mut self, service: &ObjectName, new: MoreSteering) -> bool {
        if self.annotated(service) == new {
            return false;
        }
        self.more_steering.remove(service);
        self.more_steering
            .extend((new != MoreSteering::default()).then(|| (service.clone(), new)));
        self.touched.insert(service.clone());
        true
    }

    pub(crate) fn slices_of(&self, service: &ObjectName) -> &[(ObjectName, Arc<Slice>)] {
        self.groups.get(service).map_or(&[], |group| &group.slices)
    }

    /// Returns whether anything differs from before.
    pub fn apply(&mut self, change: Change) -> bool {
        match change {
            Change::Service(name, service) => self.set_service(name, service),
            Change::Slice(name, slice) => self.set_slice(name, slice),
            Change::Node(node) => self.set_node(node),
            Change::Pods(service, pods) => self.set_pods(service, pods),
        }
    }

    /// The Services whose result may have changed since the last call, deleted ones among them.
    pub fn take_touched(&mut self) -> BTreeSet<ObjectName> {
        mem::take(&mut self.touched)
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
    pub fn view<'a>(&'a self, name: &'a ObjectName) -> Option<View<'a>> {
        let group = self.groups.get(name)?;
        Some(View {
            name,
            service: group.service.as_ref()?,
            slices: &group.slices,
            pods: self.pods.get(name),
            node: &self.node,
            claims: &self.claims,
            defaults: self.defaults,
            spills_over: !self.more_defaults.failover.is_off
                && !self.annotated(name).failover.is_off,
        })
    }

    pub fn slice(&self, name: &ObjectName) -> Option<&Slice> {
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
        }
        if let Some(new) = new {
            self.claims.add(&name, &new, &mut self.touched);
        }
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
            let mut endpoints = group.slices.iter().flat_map(|(_, slice)| &slice.endpoints);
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
    fn position(&self, slice: &ObjectName) -> Result<usize, usize> {
        self.slices.binary_search_by(|(name, _)| name.cmp(slice))
    }
}
