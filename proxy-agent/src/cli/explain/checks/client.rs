//! Which device a client's packets come in by. The route to it is only the last guess, since `rp_filter`
//! strikes just where the two differ.

use std::net::IpAddr;

use anyhow::Result;

use super::arrival::Arrival;
use super::node::Node;
use crate::host::lookup;
use crate::host::lookup::Question;

impl Node<'_> {
    /// `None` if nothing on this node knows of the client.
    pub(super) fn arrival(&self, client: IpAddr, given: Option<u32>) -> Result<Option<Arrival>> {
        let way_back = Question::to(client).ask().ok();
        let routed = way_back.map(|way| way.device);
        let entries = self
            .neighbours
            .iter()
            .filter(|it| it.address == Some(client) && it.mac.is_some());
        let neighbour = entries.max_by_key(|it| Some(it.device) == routed);
        let ranges = lookup::on_link_ranges()?
            .into_iter()
            .filter(|(range, _)| range.prefix_len() != 0 && range.contains(&client));
        let on_link =
            ranges.max_by_key(|&(range, device)| (range.prefix_len(), Some(device) == routed));
        let signs = [
            given,
            self.history.hop_of(client).map(|it| it.device),
            neighbour.map(|it| it.device),
        ];
        let guesses = signs
            .into_iter()
            .chain([on_link.map(|(_, device)| device), routed]);
        let interfaces = &self.hooks.inventory.interfaces;
        let known = |device| {
            Some((
                device,
                interfaces.get(&device).filter(|it| !it.is_old_veth())?,
            ))
        };
        let Some((found, interface)) = guesses.flatten().find_map(known) else {
            return Ok(None);
        };
        let mut edges = vec![found];
        if interface.bridge == Some(found) {
            let ports = interfaces
                .iter()
                .filter(|&(&port, it)| port != found && it.bridge == Some(found));
            edges = ports.map(|(&port, _)| port).collect();
            let entries = lookup::bridge_entries()?;
            let mac = neighbour.and_then(|it| it.mac.as_ref());
            let mut learnt = entries
                .iter()
                .filter(|it| mac.is_some() && it.mac.as_ref() == mac);
            if let Some(entry) = learnt.find(|it| edges.contains(&it.device)) {
                edges = vec![entry.device];
            }
        }
        Ok(Some(Arrival {
            device: interface.bridge.unwrap_or(found),
            edges,
            way_back,
            is_guessed: !signs.contains(&Some(found))
                && !interface.is_pod_veth()
                && interface.bridge.is_none(),
        }))
    }
}
