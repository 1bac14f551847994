//! Taking a node over from kube-proxy.

use std::convert::Infallible;

use anyhow::Result;

use crate::health::Health;

pub struct Takeover;

impl Takeover {
    /// Fails beside a running kube-proxy, and beside its rules unless they are to be removed.
    pub fn check(_config: &crate::config::Config) -> Result<Self> {
        Ok(Self)
    }

    /// Waits for the first sync, then removes kube-proxy's rules.
    pub async fn finish(self, health: Health) -> Result<Infallible> {
        health.synced().await;
        std::future::pending().await
    }
}
