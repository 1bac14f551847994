//! How a base chain sees one kind of packet after either DNAT, and which of its rules can tell.

use std::collections::{BTreeMap, BTreeSet};

use libc::NF_IP_PRI_CONNTRACK;
use proxy_common::{Family, Protocol};

use super::outcome::Sight;
use super::rule::{Condition, Lookup, Rule, Step};
use super::table::{Base, Hook, Table};
use super::view::{Peer, Stage, View, records_dnat};

/// Rules that only test the backend can show that a difference does not matter for it. If there
/// are more than this, as with network policies, they are not run for each endpoint.
const MOST_BACKEND_RULES: usize = 64;

/// A rule, with its chain and its index there.
type Numbered<'a> = (&'a str, usize, &'a Rule);

/// One kind of packet in one base chain.
pub struct Passage {
    pub chain: String,
    pub base: Base,
    pub family: Family,
    pub protocol: Protocol,
    pub stage: Stage,
    /// The rules whose result can depend on the frontend or the backend, by chain and index.
    pub watched: BTreeMap<String, BTreeSet<usize>>,
    /// Those whose key shows who translates.
    pub lookups: Vec<Lookup>,
}

impl Passage {
    /// Those of a base chain in which some rule can tell who translates.
    pub fn all_telling(table: &Table, chain: &str, base: &Base) -> Vec<Self> {
        let numbered = |chain| {
            table
                .rules(chain)
                .iter()
                .enumerate()
                .map(move |(index, rule)| (chain, index, rule))
        };
        let rules = Vec::from_iter(table.reached_from(chain).into_iter().flat_map(numbered));
        // Most chains see the same headers either way, and the largest are among them.
        let sees_frontend = base.is_ahead_of_dnat() || base.is_behind_dnat();
        let asks_conntrack = |step: &Step| matches!(step, Step::Helper) || step.reads(records_dnat);
        let mut suspects = rules.clone();
        suspects.retain(|(_, _, rule)| sees_frontend || rule.steps.iter().any(asks_conntrack));

        let mut passages = Vec::new();
        for family in Family::ALL.into_iter().filter(|&it| table.sees(it)) {
            for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
                for stage in [Stage::First, Stage::Later, Stage::Reply] {
                    let mut passage = Self {
                        chain: chain.into(),
                        base: base.clone(),
                        family,
                        protocol,
                        stage,
                        watched: BTreeMap::new(),
                        lookups: Vec::new(),
                    };
                    if passage.happens() && passage.watch_telling(table, &suspects) {
                        passage.watch_backend_rules(table, &rules);
                        passages.push(passage);
                    }
                }
            }
        }
        passages
    }

    fn happens(&self) -> bool {
        match (self.base.hook, self.stage) {
            _ if self.base.is_bridge => true,
            // Netfilter always translates the node's own requests.
            (Hook::Input, Stage::Reply) | (Hook::Output, Stage::First | Stage::Later) => false,
            (_, Stage::Later | Stage::Reply) => !self.base.is_nat,
            (_, Stage::First) => !self.base.is_for_dnat() || self.base.is_ahead_of_dnat(),
        }
    }

    pub fn after_tc(&self, backend: Peer) -> Sight {
        let is_ahead_of_nat = self.base.is_ahead_of_dnat();
        let is_before_conntrack = is_ahead_of_nat
            && !self.base.is_nat
            && (self.base.hook == Hook::Ingress || self.base.priority < NF_IP_PRI_CONNTRACK);
        let view = View {
            is_tracked: !is_before_conntrack,
            ..View::new(
                self.family,
                self.protocol,
                self.stage,
                Peer::any("client"),
                backend,
            )
        };
        Sight {
            view,
            is_ahead_of_nat,
        }
    }

    pub fn after_netfilter(&self, frontend: Peer, backend: Peer) -> Sight {
        let mut sight = self.after_tc(backend);
        (sight.view.original_server, sight.view.has_dnat) = (frontend, true);
        let shows_frontend = match self.stage {
            Stage::First | Stage::Later => self.base.is_ahead_of_dnat(),
            Stage::Reply => self.base.is_behind_dnat(),
        };
        if shows_frontend {
            sight.view.server = frontend;
        }
        sight
    }

    /// For any frontend and backend: after netfilter's DNAT, and after TC's.
    pub fn in_general(&self) -> [Sight; 2] {
        let (frontend, backend) = (Peer::any("frontend"), Peer::any("backend"));
        [
            self.after_netfilter(frontend, backend),
            self.after_tc(backend),
        ]
    }

    /// Returns whether any of these rules can tell who translates.
    fn watch_telling(&mut self, table: &Table, rules: &[Numbered]) -> bool {
        let [netfilter, tc] = self.in_general();
        let tells = |step| tc.residue(step, &table.sets) != netfilter.residue(step, &table.sets);
        for &(chain, index, rule) in rules {
            let telling = Vec::from_iter(rule.steps.iter().filter(|step| tells(step)));
            if (self.base.is_for_dnat() && !rule.is_dnat()) || !telling.is_empty() {
                self.watch(chain, index);
                let lookups = telling.into_iter().filter_map(Step::lookup);
                self.lookups
                    .extend(lookups.filter(|it| !it.is_dynamic).cloned());
            }
        }
        !self.watched.is_empty()
    }

    fn watch_backend_rules(&mut self, table: &Table, rules: &[Numbered]) {
        let [one, other] =
            ["backend", "another backend"].map(|name| self.after_tc(Peer::any(name)));
        let tests_backend = |&&(_, _, rule): &&Numbered| {
            let varies =
                |step: &&Step| one.residue(step, &table.sets) != other.residue(step, &table.sets);
            let mut steps = rule.steps.iter().filter(varies).peekable();
            steps.peek().is_some() && steps.all(|step| is_decided(step, table))
        };
        let found = Vec::from_iter(
            rules
                .iter()
                .filter(tests_backend)
                .take(MOST_BACKEND_RULES + 1),
        );
        if found.len() <= MOST_BACKEND_RULES {
            found
                .into_iter()
                .for_each(|&(chain, index, _)| self.watch(chain, index));
        }
    }

    fn watch(&mut self, chain: &str, index: usize) {
        self.watched.entry(chain.into()).or_default().insert(index);
    }

    pub fn watched(&self) -> impl Iterator<Item = (&str, usize)> {
        let chains = self.watched.iter();
        chains.flat_map(|(chain, rules)| rules.iter().map(move |&index| (chain.as_str(), index)))
    }
}

/// Whether a backend's address and port answer it. If not, each backend leaves another question open.
fn is_decided(step: &Step, table: &Table) -> bool {
    match (step, step.lookup()) {
        (_, Some(lookup)) => table.sets.contains_key(&lookup.set),
        (Step::Test(test), _) => !matches!(test.condition, Condition::Other(_)),
        _ => false,
    }
}
