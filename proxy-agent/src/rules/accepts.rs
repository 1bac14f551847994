//! Our chains in iptables' tables. An accept counts only in the chain whose policy would drop, so ours go
//! where kube-proxy has its own, on the nodes that have such a chain.

use std::io;

use anyhow::{Context, Result};
use netlink_packet_netfilter::nftables::InetHookNumber::{Forward, LocalIn};
use nix::net::if_::if_nametoindex;
use proxy_common::{Family, Protocol};

use super::invalid;
use super::services::{self, SERVICES};
use crate::host::interfaces::TUNNEL_DEVICE;
use crate::host::kernel::families;
use crate::netfilter::inserted::Inserted;
use crate::netfilter::iptables::{Backend, Chain};
use crate::netfilter::legacy;
use crate::netfilter::xt::{self, Extension, Rule, Target};
use crate::options::Options;

pub const FORWARD: Chain = Chain {
    table: "filter",
    name: "EBPF-PROXY-FORWARD",
    from: &[Forward],
};
pub const INPUT: Chain = Chain {
    table: "filter",
    name: "EBPF-PROXY-INPUT",
    from: &[LocalIn],
};
/// The portmap plugin may be set to jump here.
const MARK_MASQ: Chain = Chain {
    table: "nat",
    name: "KUBE-MARK-MASQ",
    from: &[],
};

/// What the chains depend on that changes with no word from nf_tables.
#[derive(Clone, PartialEq, Eq)]
pub struct Surroundings {
    legacy_tables: Vec<Vec<String>>,
    is_liberal: bool,
    has_tunnel: bool,
}

impl Surroundings {
    pub fn read() -> Result<Self> {
        let legacy_tables = families().map(legacy::existing_tables);
        Ok(Self {
            legacy_tables: legacy_tables.collect::<Result<_, _>>()?,
            is_liberal: invalid::is_conntrack_liberal(),
            has_tunnel: if_nametoindex(TUNNEL_DEVICE).is_ok(),
        })
    }
}

/// With no `health_ports`, `INPUT` is left as it is. Returns the chains that the node has a place for, and
/// the number of writes.
pub fn ensure(
    options: &Options,
    surroundings: &Surroundings,
    health_ports: Option<&[u16]>,
    inserted: &mut Inserted,
) -> Result<(Vec<(Backend, &'static str)>, u64)> {
    let mark = options.masquerade_mark;
    let accept = |what: &str, found| Rule::new(what, Some(found), Target::Accept);
    let mut forward = Vec::new();
    if invalid::are_to_be_dropped(options) {
        let is_invalid = Some(Extension::in_state(xt::INVALID));
        forward.push(Rule::new(
            "NAT would pass over it",
            is_invalid,
            Target::Drop,
        ));
    }
    let is_known = Extension::in_state(xt::ESTABLISHED | xt::RELATED);
    forward.extend([
        accept("already admitted", is_known),
        accept(&format!("marked {mark:#x}"), Extension::has_mark(mark)),
    ]);
    let set_mark = Target::Extension(Extension::set_mark(mark));
    let mark_masq = vec![Rule::new(&format!("mark {mark:#x}"), None, set_mark)];
    let mut chains = vec![(FORWARD, forward), (MARK_MASQ, mark_masq)];
    if let Some(ports) = health_ports {
        let admit = |what, protocol, port| {
            accept(
                &format!("{what} {port}"),
                Extension::to_port(protocol, port),
            )
        };
        let health_check = |&port| admit("healthCheckNodePort", Protocol::Tcp, port);
        let tunnel = (surroundings.has_tunnel)
            .then(|| admit("the tunnel's port", Protocol::Udp, options.tunnel_port));
        chains.push((
            INPUT,
            ports.iter().map(health_check).chain(tunnel).collect(),
        ));
    }

    let (mut kept, mut results) = (Vec::new(), Vec::new());
    for backend in backends()? {
        let services = (services::backend(backend.family)? == backend)
            .then(|| (SERVICES, services::rules(mark)));
        if services.is_none() {
            backend.remove(&SERVICES)?;
        }
        for (chain, rules) in chains.iter().chain(&services) {
            let Chain { name, table, .. } = *chain;
            if backend.has_place_for(chain)? {
                kept.push((backend, name));
                results.push(backend.ensure(chain, rules, inserted).with_context(|| {
                    format!("cannot write the chain {name} in {backend} table {table}")
                }));
            }
        }
    }
    let writes = results.into_iter().map(|changed| changed.map(u64::from));
    Ok((kept, writes.sum::<Result<_>>()?))
}

pub fn remove_all() -> Result<()> {
    for backend in backends()? {
        for chain in [FORWARD, INPUT, SERVICES, MARK_MASQ] {
            let removed = backend.remove(&chain);
            removed.with_context(|| {
                format!("cannot remove the chain {} from {backend}", chain.name)
            })?;
        }
    }
    Ok(())
}

/// Whether [`FORWARD`] has a place in either back end.
pub fn has_forward_chain(family: Family) -> io::Result<bool> {
    for backend in Backend::in_use(family)? {
        if backend.has_place_for(&FORWARD)? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn backends() -> Result<Vec<Backend>> {
    let mut backends = Vec::new();
    for family in families() {
        backends.extend(Backend::in_use(family)?);
    }
    Ok(backends)
}
