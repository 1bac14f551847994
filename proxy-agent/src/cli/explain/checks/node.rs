//! The node, as the checks see it.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use proxy_common::Family;

use super::attempt::Attempt;
use crate::bpf::flows;
use crate::cli::explain::finding::{Check, Finding};
use crate::cli::explain::history::History;
use crate::cli::explain::probe::{Probes, Sent, Wanted};
use crate::cli::view::View;
use crate::host::lookup::{self, Neighbour};
use crate::host::tunables;
use crate::inspect::hooks::Hooks;
use crate::netfilter::firewall::{Firewall, Part};
use crate::rules::TABLE;

/// What is read once, for every connection that is explained.
pub struct Node<'a> {
    pub history: History,
    pub(super) pin_path: &'a Path,
    pub(super) view: &'a View,
    pub(super) hooks: Hooks,
    pub(super) probes: Probes,
    pub(super) neighbours: Vec<Neighbour>,
    pub(super) firewall: std::io::Result<Firewall>,
}

impl<'a> Node<'a> {
    pub fn read(pin_path: &'a Path, view: &'a View, history: History) -> Result<Self> {
        Ok(Self {
            history,
            pin_path,
            view,
            probes: Probes::default(),
            hooks: Hooks::read(pin_path)?,
            neighbours: lookup::neighbours()?,
            // Our own table only translates, and its maps are large.
            firewall: Firewall::read(|part| matches!(part, Part::Table(TABLE))),
        })
    }

    pub fn probe<'b>(&mut self, attempts: impl Iterator<Item = &'b Attempt<'b>>) -> Result<()> {
        let wanted = attempts.map(|it| Wanted {
            backend: (it.backend, it.protocol),
            injection: it.injection,
            may_hang: it.may_hang,
        });
        self.probes = Probes::send(wanted, &self.hooks.inventory)?;
        // The kernel has now asked for the next hops.
        self.neighbours = lookup::neighbours()?;
        Ok(())
    }

    pub(super) fn injected(&self, attempt: &Attempt) -> Option<&Sent> {
        self.probes.injected.get(&attempt.injection?)
    }

    pub(super) fn own_probe(&self, attempt: &Attempt) -> Option<&Sent> {
        self.probes.own.get(&(attempt.backend, attempt.protocol))
    }

    pub(super) fn entry_for(&self, device: u32, address: IpAddr) -> Option<&Neighbour> {
        self.neighbours
            .iter()
            .find(|it| (it.device, it.address) == (device, Some(address)))
    }

    pub(super) fn tables(&self, family: Family) -> Result<Finding> {
        let flows = flows::fill(self.pin_path, family)?;
        Ok(if tunables::conntrack_is_full() {
            Check::Tables.warning(
                "conntrack's table is full",
                "raise --conntrack-max-per-core",
            )
        } else if flows.is_full() {
            Check::Tables.warning(
                "the flow table is full",
                flows.remedy(self.view.summary.as_ref().and_then(|it| it.memory_limit)),
            )
        } else {
            Check::Tables.ok("the flow table and conntrack's have room")
        })
    }
}
