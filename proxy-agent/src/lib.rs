//! The agent of ebpf-proxy: it keeps the datapath's maps in step with the cluster's Services.

pub mod agent;
pub mod cli;
pub mod config;
pub mod datapath;
pub mod document;
pub mod events;
pub mod health;
pub mod http;
pub mod logging;
pub mod metrics;
pub mod model;
pub mod plan;
mod registry;
mod released;
mod shadowed;
pub mod source;
pub mod takeover;

pub use released::conntrack;
