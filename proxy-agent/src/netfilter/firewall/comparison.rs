//! What one base chain makes of one kind of packet after DNAT in netfilter, and after DNAT in TC.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use proxy_common::{Family, Protocol};

use super::bits::{Match, hash};
use super::outcome::{Residue, Sight, outcome};
use super::passage::Passage;
use super::table::{Hook, Table};
use super::view::Peer;

/// Of outcomes, for one comparison.
const MOST_REMEMBERED: usize = 4096;

pub struct Comparison {
    table: Arc<Table>,
    passage: Passage,
    fingerprint: u64,
    /// After netfilter's DNAT too, the chain can tell one backend from another.
    reads_backend: bool,
    /// By a hash of the watched rules' results, of which there are few however many Services.
    outcomes: HashMap<u64, Option<u64>>,
    /// By those hashes for both translators.
    culprits: HashMap<(u64, u64), Arc<str>>,
}

impl Comparison {
    /// `None` if the rules that can tell do the same either way, as a jump to an empty chain does.
    pub fn new(table: Arc<Table>, passage: Passage) -> Option<Self> {
        let [netfilter, _] = passage.in_general();
        let other_backend =
            passage.after_netfilter(Peer::any("frontend"), Peer::any("another backend"));
        let tc =
            Some(passage.after_tc(Peer::any("backend"))).filter(|_| !passage.base.is_for_dnat());
        let mut comparison = Self {
            table,
            passage,
            fingerprint: 0,
            reads_backend: false,
            outcomes: HashMap::new(),
            culprits: HashMap::new(),
        };
        let outcomes = [Some(netfilter), tc].map(|sight| comparison.outcome(sight));
        comparison.reads_backend =
            comparison.results(Some(netfilter)) != comparison.results(Some(other_backend));
        let Passage {
            chain,
            base,
            family,
            protocol,
            stage,
            watched,
            ..
        } = &comparison.passage;
        let place = (&comparison.table.place, chain, base.hook as u8);
        comparison.fingerprint = hash((place, family, protocol, stage, watched, outcomes));
        (!agree(outcomes[0], outcomes[1])).then_some(comparison)
    }

    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub fn is_about(&self, family: Family, protocol: Protocol) -> bool {
        (self.passage.family, self.passage.protocol) == (family, protocol)
    }

    /// `is_local` says whether the backend has an address of the node's.
    pub fn is_on_the_way(&self, is_local: bool) -> bool {
        match self.passage.base.hook {
            _ if self.passage.base.is_bridge => true,
            Hook::Input | Hook::Output => is_local,
            Hook::Forward => !is_local,
            _ => true,
        }
    }

    /// Leaves one of each kind that the chain tells apart.
    pub fn distinct(&self, mut backends: Vec<Peer>) -> Vec<Peer> {
        if !self.reads_backend {
            let mut seen = HashSet::new();
            backends.retain(|&backend| seen.insert(self.results(self.after_tc(backend))));
        }
        backends
    }

    /// The table, chain and number of a rule by which the two translators differ for some backend.
    pub fn differing_rule(&mut self, frontend: Peer, backends: &[Peer]) -> Option<Arc<str>> {
        backends.iter().find_map(|&backend| {
            let netfilter = self.passage.after_netfilter(frontend, backend);
            let tc = self.after_tc(backend);
            let key = (self.results(Some(netfilter)), self.results(tc));
            if agree(
                self.remembered(key.0, Some(netfilter)),
                self.remembered(key.1, tc),
            ) {
                return None;
            }
            if !self.culprits.contains_key(&key) {
                self.culprits.insert(key, self.culprit(netfilter, tc)?);
            }
            self.culprits.get(&key).cloned()
        })
    }

    fn after_tc(&self, backend: Peer) -> Option<Sight> {
        (!self.passage.base.is_for_dnat()).then(|| self.passage.after_tc(backend))
    }

    /// A hash of what the watched rules make of a packet, which decides the outcome.
    fn results(&self, sight: Option<Sight>) -> u64 {
        let Some(sight) = sight else { return 0 };
        let mut hasher = DefaultHasher::new();
        for (chain, watched) in &self.passage.watched {
            let rules = self.table.rules(chain);
            for rule in watched.iter().filter_map(|&index| rules.get(index)) {
                for step in &rule.steps {
                    let residue = sight.residue(step, &self.table.sets);
                    residue.hash(&mut hasher);
                    if residue == Residue::Test(Match::No) {
                        break;
                    }
                }
            }
        }
        hasher.finish()
    }

    fn remembered(&mut self, results: u64, sight: Option<Sight>) -> Option<u64> {
        if let Some(&outcome) = self.outcomes.get(&results) {
            return outcome;
        }
        if self.outcomes.len().max(self.culprits.len()) >= MOST_REMEMBERED {
            self.outcomes.clear();
            self.culprits.clear();
        }
        let outcome = self.outcome(sight);
        self.outcomes.insert(results, outcome);
        outcome
    }

    /// With no sight, the packet skips the chain.
    fn outcome(&self, sight: Option<Sight>) -> Option<u64> {
        self.mixed_outcome(sight.is_some() && self.passage.base.drops, |_, _| sight)
    }

    fn mixed_outcome(
        &self,
        drops: bool,
        sight: impl Fn(&str, usize) -> Option<Sight>,
    ) -> Option<u64> {
        let Passage { chain, watched, .. } = &self.passage;
        let [_, unwatched] = self.passage.in_general();
        outcome(&self.table, chain, drops, |chain, index| {
            match watched
                .get(chain)
                .is_some_and(|rules| rules.contains(&index))
            {
                true => sight(chain, index),
                false => Some(unwatched),
            }
        })
    }

    /// Shows the first few watched rules the packet after netfilter's DNAT, and the others the one
    /// after TC's. The rule with which that changes the outcome is one that matters.
    fn culprit(&self, netfilter: Sight, tc: Option<Sight>) -> Option<Arc<str>> {
        let rules = Vec::from_iter(self.passage.watched());
        let after_tc = self.outcome(tc);
        let harmless = rules.partition_point(|&last| {
            let sight = |chain: &str, index| {
                if (chain, index) <= last {
                    Some(netfilter)
                } else {
                    tc
                }
            };
            agree(self.mixed_outcome(self.passage.base.drops, sight), after_tc)
        });
        let &(chain, index) = rules.get(harmless).or(rules.last())?;
        Some(self.table.place_of_rule(chain, index))
    }
}

/// What cannot be told counts as a difference.
fn agree(one: Option<u64>, other: Option<u64>) -> bool {
    one.is_some() && one == other
}
