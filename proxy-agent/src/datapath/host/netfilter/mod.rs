//! Netfilter's tables, through netlink and socket options: no other program is run.

pub mod conntrack;
pub mod expression;
pub mod ipvs;
pub mod legacy;
pub mod nftables;
