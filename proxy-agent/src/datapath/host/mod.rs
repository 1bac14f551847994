//! The node as it is without us: its devices, addresses, routes, netfilter and sysctls.

pub mod changes;
pub mod interfaces;
pub mod inventory;
pub mod kernel;
pub mod lookup;
pub mod netfilter;
pub mod netlink;
pub mod proc_net;
pub mod routes;
pub mod sysctls;
pub mod tunables;
