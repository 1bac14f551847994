//! Conntrack keeps a UDP flow as it began for as long as it is used: on a backend that has left or is ejected, or with
//! no DNAT if its frontend came later.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use netlink_packet_netfilter::conntrack::Status;
use proxy_common::{Address, FrontendKey, Protocol, V4, V6};

use crate::host::interfaces;
use crate::netfilter::conntrack::{self, Direction};
use crate::plan::nat::Mirror;

/// Deletes the entries of such flows, whose next datagram is then translated afresh.
pub fn sweep(v4: &mut Mirror<V4>, v6: &mut Mirror<V6>) -> io::Result<()> {
    if v4.unswept.is_empty() && v6.unswept.is_empty() {
        return Ok(());
    }
    let addresses = interfaces::addresses()?.into_iter();
    let own = addresses.map(|(_, address)| address).collect();
    conntrack::delete(Status::Confirmed, |entry| {
        let flow = entry.request().zip(entry.reply());
        flow.is_some_and(|flow| is_stale(v4, &own, flow) || is_stale(v6, &own, flow))
    })?;
    (v4.unswept, v6.unswept) = Default::default();
    Ok(())
}

fn is_stale<A: Address>(
    mirror: &Mirror<A>,
    own_addresses: &HashSet<IpAddr>,
    (request, reply): (Direction, Direction),
) -> bool {
    let asked = request.destination;
    let (Some(address), Protocol::Udp) = (A::from_ip(asked.ip()), request.protocol) else {
        return false;
    };
    let has_dnat = reply.source != asked;
    let at = |address| FrontendKey::new(address, asked.port(), Protocol::Udp);
    let mut frontend = at(address);
    let is_known = mirror.port_at(&frontend).is_some() || mirror.unswept.contains(&frontend);
    // An address may be local by a route alone, so DNAT is also taken for a sign of a NodePort.
    if !is_known {
        let is_own = own_addresses.contains(&asked.ip());
        let range = mirror.range_at(frontend).filter(|_| !is_own);
        frontend = range
            .or((has_dnat || is_own).then(|| at(A::UNSPECIFIED)))
            .unwrap_or(frontend);
    }
    mirror.unswept.contains(&frontend)
        && mirror
            .keeps(&frontend, reply.source)
            .map_or(has_dnat, |keeps| !keeps)
}
