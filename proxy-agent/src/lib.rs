//! The agent of ebpf-proxy: it keeps the datapath's maps in step with the cluster's Services.

pub mod datapath;
pub mod document;

pub mod agent;
pub mod cli;
pub mod config;
pub mod conntrack;
pub mod events;
pub mod health;
pub mod http;
mod interfaces;
pub mod logging;
pub mod metrics;
pub mod model;
mod netlink;
pub mod plan;
mod proc_net;
pub mod source;
pub mod takeover;
