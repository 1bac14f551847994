//! Netfilter's DNAT, for the connections that TC does not translate.
//!
//! [`crate::plan::nat`] says what its sets hold. The writer has a thread, so the BPF maps never wait for it.

mod chains;
mod ejections;
mod forward;
mod hooks;
mod layout;
pub mod lease;
mod localhost;
mod pace;
mod sets;
mod settings;
mod udp;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use tokio::sync::watch;

use self::writer::{Inbox, Ports, Writer};
use crate::config::Config;
use crate::model::{ObjectName, ServicePort};
use crate::netfilter::firewall::RulesAhead;
use crate::netfilter::nftables;
use crate::options::NodeNetwork;
use crate::plan::PortView;
use crate::rules::TABLE;

/// The update thread's end of the writer.
pub struct Nat {
    staged: BTreeMap<ObjectName, Ports>,
    inbox: Arc<Inbox>,
}

impl Nat {
    /// The `pinned` ports stand until a sync names their Services, as they do in the BPF maps.
    pub fn new(pinned: impl Iterator<Item = PortView>) -> Self {
        let inbox = Inbox::default();
        for PortView { service, port, .. } in pinned {
            inbox.services().entry(service).or_default().push(&port);
        }
        Self {
            staged: BTreeMap::new(),
            inbox: Arc::new(inbox),
        }
    }

    /// Notes a Service's ports for [`Self::submit`]. With none, it is deleted.
    pub fn stage(&mut self, service: &ObjectName, ports: &[ServicePort]) {
        let mut staged = Ports::default();
        ports.iter().for_each(|port| staged.push(port));
        self.staged.insert(service.clone(), staged);
    }

    /// Hands over a whole sync, after its writes to the BPF maps.
    pub fn submit(&mut self) {
        self.inbox.submit(&mut self.staged);
    }

    /// Whether the first sync is in the kernel, and the latest commit has not failed.
    pub fn is_working(&self) -> watch::Receiver<bool> {
        self.inbox.is_working.subscribe()
    }

    pub fn writer(
        &self,
        config: &Config,
        network: watch::Receiver<Option<NodeNetwork>>,
        rules_ahead: watch::Receiver<Vec<RulesAhead>>,
    ) -> Writer {
        Writer::new(config, network, rules_ahead, Arc::clone(&self.inbox))
    }
}

/// Whether the chains are there, whoever has written them.
pub fn has_chains() -> std::io::Result<bool> {
    crate::netfilter::nftables::has_chain(Inet, crate::rules::TABLE, hooks::OUTPUT.search)
}

/// Leaves new connections to whatever comes after us, until an agent starts. Open ones stay in conntrack.
pub fn stop_translating() -> Result<()> {
    hooks::BOTH
        .iter()
        .flat_map(|hook| [hook.search, hook.search_ahead])
        .chain([localhost::OPENING])
        .try_for_each(|chain| nftables::flush_chain(Inet, TABLE, chain))
        .with_context(|| format!("cannot empty a chain in nftables table inet {TABLE}"))
}
