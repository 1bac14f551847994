//! Tables and their chains.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use libc::{NF_IP_PRI_NAT_DST, NF_IP_PRI_NAT_SRC};
use proxy_common::Family;

use super::rule::{Rule, Step};
use super::set::Sets;

/// Jumps are followed no deeper. nftables allows 16, but chains that change while they are read
/// can seem to form a loop.
pub const DEEPEST: u32 = 64;

/// All that packets can meet: no dormant table, and no chain to which nothing leads.
pub struct Firewall {
    pub(super) tables: Vec<Table>,
}

pub struct Table {
    /// Its tool, family and name.
    pub place: String,
    pub name: String,
    /// In nftables, where a younger table has a higher one.
    pub handle: Option<u64>,
    /// One of `NFPROTO_*`.
    pub family: i32,
    pub chains: BTreeMap<String, Chain>,
    pub sets: Sets,
}

pub struct Chain {
    pub base: Option<Base>,
    pub rules: Vec<Rule>,
}

#[derive(Clone)]
pub struct Base {
    pub hook: Hook,
    pub priority: i32,
    /// For a device's hook.
    pub devices: Vec<String>,
    /// It sees only a connection's first packet.
    pub is_nat: bool,
    pub drops: bool,
    /// It has the priority of kube-proxy's DNAT, and still comes ahead of that.
    pub is_just_ahead: bool,
    pub is_bridge: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Ingress,
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    Egress,
}

impl Hook {
    /// By the kernel's number for it, in a table of this family.
    pub(super) fn numbered(family: i32, number: usize) -> Option<Self> {
        use Hook::*;
        let hooks: &[Self] = match family {
            libc::NFPROTO_NETDEV => &[Ingress, Egress],
            _ => &[Prerouting, Input, Forward, Output, Postrouting, Ingress],
        };
        hooks.get(number).copied()
    }
}

impl Base {
    /// It sees a request before netfilter's DNAT.
    pub fn is_ahead_of_dnat(&self) -> bool {
        match self.hook {
            Hook::Ingress => true,
            Hook::Prerouting | Hook::Input if self.is_bridge => true,
            Hook::Prerouting | Hook::Output if self.is_nat => self.priority < NF_IP_PRI_NAT_DST,
            Hook::Prerouting | Hook::Output => {
                !self.is_bridge && self.priority <= NF_IP_PRI_NAT_DST
            }
            _ => false,
        }
    }

    /// It sees a reply after netfilter has given it the frontend's address back.
    pub fn is_behind_dnat(&self) -> bool {
        match self.hook {
            Hook::Egress => true,
            Hook::Postrouting | Hook::Output if self.is_bridge => true,
            Hook::Postrouting => self.priority >= NF_IP_PRI_NAT_SRC,
            _ => false,
        }
    }

    /// A DNAT ends the walk through these, and one in TC does so before the first.
    pub fn is_for_dnat(&self) -> bool {
        self.is_nat && matches!(self.hook, Hook::Prerouting | Hook::Output)
    }
}

impl Firewall {
    /// The tables that filter on bridges, which [`Self::walk`] does not follow.
    pub fn bridge_tables(&self) -> impl Iterator<Item = &str> {
        let tables = self
            .tables
            .iter()
            .filter(|table| table.family == libc::NFPROTO_BRIDGE);
        tables.map(|table| &*table.place)
    }

    /// Leaves out the rules that `is_exempt` picks by their comment. The others keep their numbers.
    pub fn without_rules(mut self, is_exempt: impl Fn(&str) -> bool) -> Self {
        let chains = self.tables.iter_mut().flat_map(|it| it.chains.values_mut());
        for rule in chains.flat_map(|chain| &mut chain.rules) {
            if is_exempt(&rule.comment) {
                rule.steps.clear();
            }
        }
        self
    }
}

impl Table {
    pub fn sees(&self, family: Family) -> bool {
        match self.family {
            libc::NFPROTO_IPV4 => family == Family::V4,
            libc::NFPROTO_IPV6 => family == Family::V6,
            _ => true,
        }
    }

    pub fn bases(&self) -> impl Iterator<Item = (&str, &Base)> {
        let chains = self.chains.iter();
        chains.filter_map(|(name, chain)| Some((name.as_str(), chain.base.as_ref()?)))
    }

    /// Empty for a chain that has been left out.
    pub fn rules(&self, chain: &str) -> &[Rule] {
        self.chains.get(chain).map_or(&[], |chain| &chain.rules)
    }

    /// The chains that a rule jumps or goes to, by itself or by a verdict map.
    pub fn targets<'a>(&'a self, rule: &'a Rule) -> Vec<&'a str> {
        let mut targets = Vec::new();
        for step in &rule.steps {
            match step {
                Step::Verdict(verdict) => targets.extend(verdict.chain()),
                Step::VerdictMap(lookup) => {
                    let elements = self
                        .sets
                        .get(&lookup.set)
                        .into_iter()
                        .flat_map(|it| it.elements());
                    targets.extend(elements.filter_map(|it| it.verdict.as_ref()?.chain()));
                }
                _ => {}
            }
        }
        targets
    }

    /// A chain, and all that it leads to.
    pub fn reached_from<'a>(&'a self, start: &'a str) -> BTreeSet<&'a str> {
        let (mut pending, mut reached) = (vec![start], BTreeSet::new());
        while let Some(chain) = pending.pop() {
            if reached.insert(chain) {
                pending.extend(self.rules(chain).iter().flat_map(|rule| self.targets(rule)));
            }
        }
        reached
    }

    pub fn place_of_rule(&self, chain: &str, index: usize) -> Arc<str> {
        format!("{}, rule {}", self.place_of(chain), index + 1).into()
    }

    pub fn place_of(&self, chain: &str) -> String {
        format!("{}, chain {}", self.place, chain.escape_debug())
    }
}
