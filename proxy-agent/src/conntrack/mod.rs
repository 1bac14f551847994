//! Netfilter's connection tracking. Our flows do not use it, but the CNI's and kube-proxy's do.

pub(crate) mod entries;
pub(crate) mod ipvs;
pub mod reservations;
mod sysctls;

pub use self::sysctls::Settings;
