//! Whether it matters to the firewall that a frontend's DNAT is done in TC.
//!
//! Netfilter's DNAT shows a request's frontend to the chains ahead of it, and a reply's to those
//! behind it. It also leaves the frontend and a status bit in conntrack. After DNAT in TC, there
//! is only the backend. The digest keeps the few base chains that can tell these two apart.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use proxy_common::{Family, Protocol};

use super::bits::hash;
use super::bridged::Bridged;
use super::comparison::Comparison;
use super::passage::Passage;
use super::read::{Ipsets, read_sets};
use super::rule::{Field, Step};
use super::table::{Firewall, Table};
use super::view::Peer;

#[derive(Default)]
pub struct Digest {
    comparisons: Vec<Comparison>,
    local: LocalAddresses,
    /// A rule that would see our tag, and so tells every frontend.
    priority_reader: Option<Arc<str>>,
    pub bridged: Arc<Bridged>,
}

/// The addresses that are the node's own.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct LocalAddresses {
    addresses: BTreeSet<IpAddr>,
    /// Local as a whole, by a route.
    ranges: BTreeSet<IpNet>,
}

impl LocalAddresses {
    pub fn new(all: impl IntoIterator<Item = IpNet>) -> Self {
        let mut local = Self::default();
        // Neither a frontend nor an endpoint is at these, and each new pod brings another.
        let is_link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        for range in all {
            if !range.addr().is_loopback() && !is_link_local(range.addr()) {
                local.addresses.insert(range.addr());
                local
                    .ranges
                    .extend((range.prefix_len() < range.max_prefix_len()).then_some(range));
            }
        }
        local
    }

    fn contains(&self, ip: IpAddr) -> bool {
        self.addresses.contains(&ip) || self.ranges.iter().any(|range| range.contains(&ip))
    }

    /// Where clients reach a frontend.
    fn peers(&self, frontend: SocketAddr) -> Vec<Peer> {
        if !frontend.ip().is_unspecified() {
            return vec![Peer::at(frontend, self.contains(frontend.ip()))];
        }
        let own = self
            .addresses
            .iter()
            .filter(|ip| ip.is_ipv4() == frontend.is_ipv4());
        own.map(|&ip| Peer::at((ip, frontend.port()).into(), true))
            .collect()
    }
}

impl Digest {
    /// Reads the sets in which those chains look for a frontend, and returns the ipsets among them.
    pub fn of(firewall: Firewall, local: LocalAddresses) -> io::Result<(Self, Ipsets)> {
        let (mut comparisons, mut ipsets) = (Vec::new(), Ipsets::default());
        let priority_reader = firewall.tables.iter().find_map(priority_reader);
        let bridged = Arc::new(Bridged::of(&firewall)?);
        for mut table in firewall.tables {
            let bases = table.bases();
            let passages = Vec::from_iter(
                bases.flat_map(|(name, base)| Passage::all_telling(&table, name, base)),
            );
            // The digest lasts, and a table's other chains may be many.
            let starts = BTreeSet::from_iter(passages.iter().map(|it| it.chain.as_str()));
            let reached = starts
                .into_iter()
                .flat_map(|start| table.reached_from(start));
            let needed = BTreeSet::from_iter(reached.map(String::from));
            table.chains.retain(|name, _| needed.contains(name));
            let lookups = Vec::from_iter(passages.iter().flat_map(|it| it.lookups.clone()));
            read_sets(&mut table, lookups, &mut ipsets)?;
            let table = Arc::new(table);
            comparisons.extend(
                passages
                    .into_iter()
                    .filter_map(|it| Comparison::new(table.clone(), it)),
            );
        }
        let local = if comparisons.is_empty() {
            LocalAddresses::default()
        } else {
            local
        };
        Ok((
            Self {
                comparisons,
                local,
                priority_reader,
                bridged,
            },
            ipsets,
        ))
    }

    /// Two digests with the same fingerprint judge alike.
    pub fn fingerprint(&self) -> u64 {
        let comparisons = self.comparisons.iter().map(Comparison::fingerprint);
        hash((
            Vec::from_iter(comparisons),
            &self.local,
            &self.priority_reader,
            (!self.bridged.is_empty()).then_some(&self.bridged),
        ))
    }

    /// No rule can tell.
    pub fn is_empty(&self) -> bool {
        self.comparisons.is_empty() && !self.reads_priority() && self.bridged.is_empty()
    }

    pub fn reads_priority(&self) -> bool {
        self.priority_reader.is_some()
    }

    /// Whether any rule can tell, for frontends of this kind.
    pub fn is_about(&self, family: Family, protocol: Protocol) -> bool {
        self.reads_priority()
            || !self.bridged.is_empty()
            || self
                .comparisons
                .iter()
                .any(|it| it.is_about(family, protocol))
    }

    /// For each frontend of one port, a rule that would judge it differently after DNAT in TC.
    /// A NodePort has the unspecified address.
    pub fn judge(
        &mut self,
        protocol: Protocol,
        frontends: &[SocketAddr],
        backends: &[SocketAddr],
    ) -> Vec<Option<Arc<str>>> {
        let on_a_bridge = || {
            backends
                .iter()
                .find_map(|&it| self.bridged.judge(protocol, it))
        };
        let mut rules = vec![self.priority_reader.clone().or_else(on_a_bridge); frontends.len()];
        let Some(family) = frontends.first().map(|it| Family::of(it.ip())) else {
            return rules;
        };
        let local = &self.local;
        for comparison in self
            .comparisons
            .iter_mut()
            .filter(|it| it.is_about(family, protocol))
        {
            // A rule that closes a port must keep a client from being refused, too.
            let nowhere = backends
                .is_empty()
                .then(|| SocketAddr::new(unspecified(family), 0));
            let backends = backends
                .iter()
                .copied()
                .chain(nowhere)
                .filter_map(|backend| {
                    let is_local = local.contains(backend.ip());
                    comparison
                        .is_on_the_way(is_local)
                        .then(|| Peer::at(backend, is_local))
                });
            let backends = comparison.distinct(backends.collect());
            for (&frontend, rule) in frontends
                .iter()
                .zip(&mut rules)
                .filter(|(_, rule)| rule.is_none())
            {
                let mut peers = local.peers(frontend).into_iter();
                *rule = peers.find_map(|frontend| comparison.differing_rule(frontend, &backends));
            }
        }
        rules
    }
}

/// One that acts by it. A rule that only counts or logs may see what it likes.
fn priority_reader(table: &Table) -> Option<Arc<str>> {
    let reads = |step: &Step| step.reads(|field, _| field == Field::Meta(libc::NFT_META_PRIORITY));
    table.chains.iter().find_map(|(name, chain)| {
        let mut rules = chain.rules.iter().map(|rule| &rule.steps);
        let index = rules
            .position(|steps| steps.iter().any(reads) && steps.iter().any(Step::has_effect))?;
        Some(table.place_of_rule(name, index))
    })
}

fn unspecified(family: Family) -> IpAddr {
    match family {
        Family::V4 => [0_u8; 4].into(),
        Family::V6 => [0_u8; 16].into(),
    }
}
