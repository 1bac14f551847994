//! What tells a bridged packet from a routed one.
//!
//! `br_netfilter` bridges a request that it has translated to a backend on the client's own bridge. After DNAT in TC,
//! the node routes that request, and its replies.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use proxy_common::{Family, Protocol};

use super::bits::{Match, hash};
use super::evaluate::Evaluator;
use super::rule::{Condition, Field, Opaque, Rule, Step, Test, Verdict};
use super::table::{Firewall, Hook, Table};
use super::view::{Peer, Stage, View};
use crate::host::bridges::Bridge;
use crate::host::lookup;

#[derive(Default, Hash)]
pub struct Bridged {
    rules: Vec<Telling>,
    /// What lies behind each bridge, with its [`Bridge::separation`]. Empty if nothing can tell.
    ranges: Vec<(IpNet, Option<Arc<str>>)>,
}

/// A rule that acts on only one of the two, or a chain's policy that does.
#[derive(Hash)]
struct Telling {
    place: Arc<str>,
    families: Vec<Family>,
    tests: Vec<Test>,
}

impl Bridged {
    pub fn of(firewall: &Firewall) -> io::Result<Self> {
        let rules = Vec::from_iter(firewall.tables.iter().flat_map(telling_rules));
        Ok(Self {
            ranges: Self::ranges(&rules)?,
            rules,
        })
    }

    /// Whether the bridges and their routes are still as they were.
    pub fn is_current(&self) -> io::Result<bool> {
        Ok(Self::ranges(&self.rules)? == self.ranges)
    }

    fn ranges(rules: &[Telling]) -> io::Result<Vec<(IpNet, Option<Arc<str>>)>> {
        let mut bridges = Bridge::all()?;
        bridges.retain(|bridge| bridge.separation.is_some() || !rules.is_empty());
        if bridges.is_empty() {
            return Ok(Vec::new());
        }
        let behind_a_bridge = |(range, device)| {
            let bridge = bridges.iter().find(|bridge| bridge.has(range, device))?;
            Some((range, bridge.separation.as_deref().map(Arc::from)))
        };
        Ok(lookup::routed_ranges()?
            .into_iter()
            .filter_map(behind_a_bridge)
            .collect())
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// What could treat this backend's neighbours on its bridge otherwise after DNAT in TC.
    pub fn judge(&self, protocol: Protocol, backend: SocketAddr) -> Option<Arc<str>> {
        let ranges = (self.ranges.iter()).filter(|(range, _)| range.contains(&backend.ip()));
        let separation = ranges.map(|(_, separation)| separation).max()?;
        let (family, server) = (Family::of(backend.ip()), Peer::at(backend, false));
        let may_match = |rule: &&Telling| {
            rule.families.contains(&family)
                && [Stage::First, Stage::Later, Stage::Reply]
                    .into_iter()
                    .any(|stage| {
                        // A bridge's chains come ahead of conntrack, unless they ask for it.
                        let view = View::new(family, protocol, stage, Peer::any("client"), server);
                        let evaluator = Evaluator {
                            packet: &View {
                                is_tracked: false,
                                ..view
                            },
                            sets: &Default::default(),
                        };
                        rule.tests
                            .iter()
                            .all(|test| evaluator.test(test) != Match::No)
                    })
        };
        let rule = || {
            self.rules
                .iter()
                .find(may_match)
                .map(|rule| rule.place.clone())
        };
        separation.clone().or_else(rule)
    }
}

fn telling_rules(table: &Table) -> Vec<Telling> {
    let families = Vec::from_iter(Family::ALL.into_iter().filter(|&it| table.sees(it)));
    let mut found = Vec::new();
    let mut add = |place, steps: &[Step]| {
        let tests = steps.iter().filter_map(|step| match step {
            Step::Test(test) => Some(test.clone()),
            _ => None,
        });
        found.push(Telling {
            place,
            families: families.clone(),
            tests: tests.collect(),
        });
    };
    for (name, base) in table.bases().filter(|(_, base)| base.is_bridge) {
        // There only a reply differs, which we have turned towards the gateway.
        let is_first = base.hook == Hook::Prerouting;
        let tells = if is_first {
            reads_destination_mac
        } else {
            interferes
        };
        for chain in table.reached_from(name) {
            for (index, rule) in table
                .rules(chain)
                .iter()
                .enumerate()
                .filter(|(_, rule)| tells(rule))
            {
                add(table.place_of_rule(chain, index), &rule.steps);
            }
        }
        if base.drops && !is_first {
            add(table.place_of(name).into(), &[]);
        }
    }
    for (name, chain) in &table.chains {
        for (index, rule) in chain.rules.iter().enumerate() {
            if rule.steps.iter().any(asks_if_bridged) && rule.steps.iter().any(Step::has_effect) {
                // kube-router has the same rule next to it, for packets of any kind.
                let rest = hash(Vec::from_iter(
                    rule.steps.iter().filter(|step| !asks_if_bridged(step)),
                ));
                let mut beside = [index.wrapping_sub(1), index + 1]
                    .into_iter()
                    .filter_map(|it| chain.rules.get(it));
                if !beside.any(|other| hash(Vec::from_iter(&other.steps)) == rest) {
                    add(table.place_of_rule(name, index), &rule.steps);
                }
            }
        }
    }
    found
}

fn reads_destination_mac(rule: &Rule) -> bool {
    let is_it = |field, _| {
        matches!(
            field,
            Field::Payload {
                base: libc::NFT_PAYLOAD_LL_HEADER,
                offset: ..6,
                ..
            }
        )
    };
    rule.steps.iter().any(|step| step.reads(is_it)) && rule.steps.iter().any(Step::has_effect)
}

/// Whether it does more than let a packet pass.
fn interferes(rule: &Rule) -> bool {
    use Verdict::{Accept, Goto, Jump, Return};
    let passes = |step: &Step| matches!(step, Step::Verdict(Accept | Return | Jump(_) | Goto(_)));
    rule.steps
        .iter()
        .any(|step| step.has_effect() && !passes(step))
}

/// `--physdev-is-bridged`, or a test of the port that the packet leaves by.
fn asks_if_bridged(step: &Step) -> bool {
    /// Of `xt_physdev_info`.
    const OPTIONS: usize = 65;
    const OUT_BRIDGED_OR_IS_OUT: u8 = 0x16;
    let Step::Test(Test {
        condition: Condition::Other(Opaque { name, data, .. }),
        ..
    }) = step
    else {
        return false;
    };
    name == "physdev"
        && data
            .get(OPTIONS)
            .is_some_and(|options| options & OUT_BRIDGED_OR_IS_OUT != 0)
}
