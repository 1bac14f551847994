//! Netfilter's tables, through netlink and socket options: no other program is run.

pub mod changes;
pub mod conntrack;
pub mod expression;
pub mod firewall;
pub mod inserted;
pub mod ipset;
pub mod iptables;
pub mod ipvs;
pub mod legacy;
pub mod nftables;
pub mod xt;
