//! The backend's end of a connection that another node has translated.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use proxy_common::{Client, Protocol};

use super::attempt::Attempt;
use super::node::Node;
use super::routing::{RESTORE_ROUTE, no_way_back};
use crate::bpf::state::classify;
use crate::cli::explain::finding::{Check, Finding};
use crate::host::lookup::Question;
use crate::netfilter::firewall::Dnat;

pub struct Inbound {
    /// As this node sees it.
    pub client: IpAddr,
    pub device: Option<u32>,
    pub backend: SocketAddr,
    pub protocol: Protocol,
}

impl Node<'_> {
    pub fn examine_inbound(&mut self, inbound: &Inbound, probes: bool) -> Result<Vec<Finding>> {
        let &Inbound {
            client,
            backend,
            protocol,
            ..
        } = inbound;
        let Some(arrival) = self.arrival(client, inbound.device)? else {
            return Ok(vec![no_way_back(client)]);
        };
        let mut attempt = Attempt {
            client,
            arrival: Some(&arrival),
            backend,
            protocol,
            mark: 0,
            dnat: Dnat::Tc,
            injection: None,
            may_hang: protocol == Protocol::Tcp,
        };
        attempt.injection = self.injection(&attempt);
        self.probe(probes.then_some(&attempt).into_iter())?;
        let mut found = self.follow(&attempt);
        self.discount_own_probe(&attempt, &mut found, None);
        // Where pods have addresses of the nodes' own network, that is as it should be.
        if classify(self.pin_path, client)? == Client::Pod
            && Question::to(client).meets_only_the_default_route()
        {
            let detail = format!("no route back to the client {client} but the default one");
            found.push(Check::Route.warning(detail, RESTORE_ROUTE));
        }
        if Question::to(backend.ip()).meets_only_the_default_route() {
            let detail = format!(
                "no route to the backend {} but the default one, though it is on this node",
                backend.ip()
            );
            found.push(Check::Route.warning(detail, RESTORE_ROUTE));
        }
        found.sort_by_key(|it| (it.check, it.result));
        Ok(found)
    }
}
