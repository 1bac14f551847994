//! Who picks a connection's backend and who translates it, going by what is attached.

use anyhow::Result;
use proxy_common::tunnel::Forwarding;
use proxy_common::{Client, Protocol, Side};

use super::arrival::Arrival;
use super::node::Node;
use crate::cli::explain::explanation::{Explanation, Stage, Verdict};
use crate::cli::fast_path::BY_NETFILTER;

impl Node<'_> {
    /// Returns where the client comes in, unless it is the node or unknown. `device` is the one that it is
    /// said to be behind.
    pub fn locate(&self, story: &mut Explanation, device: Option<u32>) -> Result<Option<Arrival>> {
        if story.decision != Verdict::Served {
            return Ok(None);
        }
        if story.kind_of_client == Client::Node {
            let is_hooked = story.transport == Protocol::Tcp && self.hooks.picks_for_sockets();
            story.assign(if is_hooked {
                Stage::Socket
            } else {
                Stage::Netfilter
            });
            return Ok(None);
        }
        let arrival = self.arrival(story.from, device)?;
        if let Some(Arrival { edges, .. }) = &arrival {
            let is_missed = |&device: &u32| self.hooks.lacks(device).contains(&Side::Ingress);
            story.assign(if edges.iter().all(is_missed) {
                Stage::Netfilter
            } else {
                Stage::Tc
            });
        }
        Ok(arrival)
    }
}

impl Explanation {
    fn assign(&mut self, picker: Stage) {
        // The frontend may have settled that.
        let picker = self.picked_by.unwrap_or(picker);
        let is_in_tc = picker == Stage::Tc && self.by_netfilter.is_none();
        self.picked_by = Some(picker);
        self.translated_by = Some(if is_in_tc {
            Stage::Tc
        } else {
            Stage::Netfilter
        });
        if picker != Stage::Netfilter {
            return;
        }
        // What was foretold is the programs' doing.
        (self.forwarding, self.fast_path) = (Some(Forwarding::Nat.name()), Some(false));
        self.slow_because.get_or_insert(BY_NETFILTER);
        if !std::mem::take(&mut self.tunnels).is_empty() {
            self.source_nat = Some(true);
        }
        if self.backends.len() > 1 {
            self.backend = None;
            let note =
                "no program sees this client in time, so netfilter draws one of these backends";
            self.notes.push(note.into());
        }
    }
}
