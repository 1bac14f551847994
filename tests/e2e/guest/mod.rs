//! Nodes as people run them. Nothing may get through that kube-proxy would stop, and the rest must work.

mod bridged;
mod by_netfilter;
pub mod firewalls;
mod inserted;
mod invalid;
mod marks;
mod nat;
mod neighbours;
pub mod new_pods;
mod node_as_client;
mod own_traffic;
mod plain_node;
pub mod policy_engines;
mod priority;
mod real_software;

mod uplinks;

use std::time::Duration;

use crate::support::*;

/// Runs a script in which `$iptables` is each family's command of this backend in turn.
fn iptables(node: &Node, backend: &str, script: &str) -> Result<String> {
    node.sh(format!(
        "for iptables in iptables-{backend} ip6tables-{backend}; do {script}; done"
    ))
}

/// For what holds only once the agent has noticed a change to the node.
fn soon<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_within(Duration::from_secs(20), attempt)
}
