//! The rules of iptables' `nat` that stand ahead of the jump to the Services.

use libc::NF_IP_PRI_NAT_DST;
use netlink_packet_netfilter::nftables::InetHookNumber::{self, LocalOut, PreRouting};
use proxy_common::Family;

use super::rule::{Rule, Step, Verdict};
use super::table::{Firewall, Hook};

/// A built-in chain in which one of those does something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RulesAhead {
    pub family: Family,
    pub hook: InetHookNumber,
}

impl Firewall {
    /// Takes a base chain's jump to `services` for the DNAT, so that what is left of the chain comes ahead of that.
    pub fn with_dnat_at(mut self, services: &str) -> Self {
        let leads_there =
            |step: &Step| matches!(step, Step::Verdict(to) if to.chain() == Some(services));
        for chain in self.tables.iter_mut().flat_map(|it| it.chains.values_mut()) {
            if let Some(base) = chain.base.as_mut().filter(|base| base.is_for_dnat())
                && let Some(place) =
                    (chain.rules.iter()).position(|rule| rule.steps.iter().any(leads_there))
            {
                base.priority = NF_IP_PRI_NAT_DST - 1;
                chain.rules.truncate(place + 1);
                chain.rules[place].steps = vec![Step::Verdict(Verdict::Divert)];
            }
        }
        self
    }

    /// After [`Self::with_dnat_at`].
    pub fn rules_ahead(&self) -> Vec<RulesAhead> {
        let mut found = Vec::new();
        for table in &self.tables {
            for (name, base) in table.bases() {
                if !table.rules(name).last().is_some_and(Rule::is_dnat) {
                    continue;
                }
                let chains = table.reached_from(name).into_iter();
                let mut rules = chains.flat_map(|chain| table.rules(chain));
                if rules.any(|rule| !rule.is_dnat() && acts(rule)) {
                    let family = if table.sees(Family::V4) {
                        Family::V4
                    } else {
                        Family::V6
                    };
                    found.push(RulesAhead {
                        family,
                        hook: if base.hook == Hook::Output {
                            LocalOut
                        } else {
                            PreRouting
                        },
                    });
                }
            }
        }
        found
    }
}

impl Rule {
    /// Whether it stands for the DNAT, whoever does that. No tool writes such a rule.
    pub(super) fn is_dnat(&self) -> bool {
        matches!(self.steps[..], [Step::Verdict(Verdict::Divert)])
    }
}

/// Whether it does more than count, log or lead to other rules.
fn acts(rule: &Rule) -> bool {
    let is_jump = |step: &Step| matches!(step, Step::Verdict(Verdict::Jump(_)));
    rule.steps
        .iter()
        .any(|step| step.has_effect() && !is_jump(step))
}
