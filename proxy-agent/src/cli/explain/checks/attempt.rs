//! A connection on its way to one backend.

use std::net::{IpAddr, SocketAddr};

use proxy_common::Protocol;

use super::arrival::Arrival;
use crate::cli::explain::probe::Injection;
use crate::netfilter::firewall::Dnat;

pub struct Attempt<'a> {
    pub client: IpAddr,
    /// `None` if the client is the node.
    pub arrival: Option<&'a Arrival>,
    pub backend: SocketAddr,
    pub protocol: Protocol,
    pub mark: u32,
    pub dnat: Dnat,
    /// The probe from the client's address, if one would fare as its own packets do.
    pub injection: Option<Injection>,
    /// It is TCP, and the client's last connection to this backend, if it has one, has had no answer.
    pub may_hang: bool,
}

impl Attempt<'_> {
    /// Whether the backend takes it for one of the node's own.
    pub fn seems_the_nodes(&self) -> bool {
        self.arrival.is_none() || self.mark != 0
    }
}
