//! End-to-end tests. They need root; `cargo xtask test` sets up the rest.

#[macro_use]
mod support;

mod api;
mod api_proxy;
mod api_servers;
mod balancers;
mod capacity;
mod commands;
mod configuration;
mod credentials;
mod devices;
mod diagnosis;
mod differential;
mod drift;
mod dropped;
mod endpoints;
mod entry_nodes;

mod failover;
mod families;
mod fast_path;
mod files;
mod flows;
mod forwarding;
mod growth;
mod guest;
mod health;
mod lab;
mod locality;
mod loopback;
mod manifests;
mod masquerade;
mod netfilter;
mod networks;
mod plugin;
mod policies;
mod reach;
mod recipes;
mod released;
mod restarts;
mod schedulers;
mod servers;
mod soak;
mod socket_hooks;
mod sources;
mod startup;
mod takeover;
mod upgrade;
mod vm;
