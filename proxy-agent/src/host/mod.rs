//! The node as it is without us: its devices, addresses, routes and sysctls.

pub mod bridges;
pub mod cgroup;
pub mod changes;
pub mod ethtool;
pub mod interfaces;
pub mod inventory;
pub mod kernel;
pub mod lookup;
pub mod netlink;
pub mod proc_net;
pub mod routes;
pub mod saved_sysctls;
pub mod sockets;
pub mod sysctls;
pub mod tracepoints;
pub mod tunables;
