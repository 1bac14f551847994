//! The little that the model needs of each Kubernetes object.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::SystemTime;

use ipnet::IpNet;
use proxy_common::tunnel::Forwarding;
use proxy_common::{Family, Protocol};

use super::{
    Defaults, NodeAddresses, NodeId, ObjectName, Placement, Problem, Steering, Taint, WeightedPods,
};

/// Labels or annotations.
pub type Labels = BTreeMap<String, String>;

/// A new state of one object. `None` means that it is gone, or no longer ours to serve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Service(ObjectName, Option<Arc<Service>>),
    Slice(ObjectName, Option<Arc<Slice>>),
    /// The node that the agent runs on.
    Node(Arc<Node>),
    /// Any of the cluster's nodes. The first such change has them all.
    Nodes(NodeAddresses),
    /// All that the named Service's [`Steering::pod_selector`] selects.
    Pods(ObjectName, Option<Pods>),
    /// Of an API server's Pods, only this node's.
    WeightedPods(WeightedPods),
}

/// The error says why they cannot be listed.
pub type Pods = Result<Vec<Arc<Pod>>, String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub uid: Box<str>,
    /// Unix seconds. A manifest that does not say is younger than any that does.
    pub created: i64,
    /// At most one in each family. The Service answers in no other family.
    pub cluster_ips: Box<[IpAddr]>,
    pub external_ips: Box<[IpAddr]>,
    pub balancer_ips: Box<[IpAddr]>,
    pub source_ranges: Box<[IpNet]>,
    pub ports: Box<[Port]>,
    pub internal_policy_local: bool,
    pub external_policy_local: bool,
    pub health_check_node_port: Option<u16>,
    /// Zero for no session affinity.
    pub affinity_seconds: u32,
    /// Most Services share the default.
    pub steering: Arc<Steering>,
    pub problems: Box<[Problem]>,
}

impl Service {
    /// Such a range must be kept off the nodes' addresses.
    pub(crate) fn has_external_range(&self) -> bool {
        let is_external = !self.external_ips.is_empty() || !self.balancer_ips.is_empty();
        is_external && !self.steering.policies().port_ranges.is_empty()
    }

    /// The mode in force: only outside clients under the `Cluster` policy have a use for the tunnel.
    pub(super) fn forwarding(&self, defaults: Defaults) -> Forwarding {
        let is_external = self.ports.iter().any(|port| port.node_port.is_some())
            || !self.external_ips.is_empty()
            || !self.balancer_ips.is_empty();
        if is_external && !self.external_policy_local {
            self.steering.forwarding.unwrap_or(defaults.forwarding)
        } else {
            Forwarding::Nat
        }
    }
}

/// A port of a Service, or of an EndpointSlice, where `number` is the backends'.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: ObjectName,
    pub family: Family,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
    pub weight: Option<u16>,
    /// When the change of a Pod or Service happened that led to this state.
    pub triggered: Option<SystemTime>,
    pub problems: Box<[Problem]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<NodeId>,
    /// It runs on this node.
    pub local: bool,
    /// Whether its node hints name this node; `None` if it has none.
    pub hinted_for_node: Option<bool>,
    pub zone_hints: Box<[Box<str>]>,
    pub pod: Option<PodId>,
}

/// Stands for a Pod's name. Nearly every endpoint has one, and few Services ever look at it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PodId(NonZeroU64);

impl PodId {
    pub fn of(name: &str) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        Self(NonZeroU64::MIN | hash)
    }
}

/// The node that the agent runs on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    pub deleting: bool,
    /// At most one in each family.
    pub primary_addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
}

impl Node {
    pub fn zone(&self) -> Option<&str> {
        let zone = self.labels.get("topology.kubernetes.io/zone");
        zone.map(String::as_str)
    }

    /// Whether balancers should keep sending here, as kube-proxy's `/healthz` reports it.
    pub fn is_eligible(&self) -> bool {
        let doomed = |taint: &Taint| taint.key == "ToBeDeletedByClusterAutoscaler";
        !self.deleting && !self.taints.iter().any(doomed)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Pod {
    pub id: PodId,
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
    pub weight: Option<u16>,
    pub placement: Placement,
    pub problem: Option<Problem>,
}
