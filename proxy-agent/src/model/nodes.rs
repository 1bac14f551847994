//! Where endpoints run, and how the cluster's nodes are reached. Only the tunnel needs either.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use proxy_common::Family;

/// Stands for a node's name, which every endpoint has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(NonZeroU64);

impl NodeId {
    pub fn of(name: &str) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        Self(NonZeroU64::MIN | hash)
    }
}

/// The node of each of a slice's endpoints, in their order.
pub type EndpointNodes = Arc<[Option<NodeId>]>;

/// Each node's primary addresses: at most one in each family.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nodes(pub HashMap<NodeId, Vec<IpAddr>>);

impl Nodes {
    pub fn address(&self, node: NodeId, family: Family) -> Option<IpAddr> {
        let mut addresses = self.0.get(&node)?.iter().copied();
        addresses.find(|&address| Family::of(address) == family)
    }
}
