//! The `nat` rules that have the priority of kube-proxy's DNAT, and come ahead of it: those above its jump in iptables,
//! and those of younger tables, since the kernel runs the youngest chain of a priority first.

use libc::NF_IP_PRI_NAT_DST;
use netlink_packet_netfilter::nftables::InetHookNumber::{self, LocalOut, PreRouting};
use proxy_common::Family;

use super::rule::{Rule, Step, Verdict};
use super::table::{Base, Firewall, Hook, Table};

/// A hook at which one of those does something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RulesAhead {
    pub family: Family,
    pub hook: InetHookNumber,
}

impl Firewall {
    /// Takes a base chain's jump to `services` for the DNAT, so that what is left of the chain comes ahead of that.
    /// So do the tables that were made after that chain's and after the first start, which `is_new` tells.
    pub fn with_dnat_at(mut self, services: &str, is_new: impl Fn(&Table) -> bool) -> Self {
        let leads_there =
            |step: &Step| matches!(step, Step::Verdict(to) if to.chain() == Some(services));
        let mut latest_with_jump = None;
        for table in &mut self.tables {
            for chain in table.chains.values_mut() {
                if let Some(base) = chain.base.as_mut().filter(|base| base.is_for_dnat())
                    && let Some(place) =
                        (chain.rules.iter()).position(|rule| rule.steps.iter().any(leads_there))
                {
                    base.move_ahead();
                    chain.rules.truncate(place + 1);
                    chain.rules[place].steps = vec![Step::Verdict(Verdict::Divert)];
                    latest_with_jump = latest_with_jump.max(table.handle);
                }
            }
        }
        let is_younger = |table: &&mut Table| {
            is_new(table) && (table.handle.is_none() || table.handle > latest_with_jump)
        };
        let chains = self
            .tables
            .iter_mut()
            .filter(is_younger)
            .flat_map(|it| it.chains.values_mut());
        (chains.filter_map(|chain| chain.base.as_mut()))
            .filter(|base| base.is_for_dnat() && base.priority == NF_IP_PRI_NAT_DST)
            .for_each(Base::move_ahead);
        self
    }

    /// After [`Self::with_dnat_at`]. Without the jump nothing could tell that a packet has got past them.
    pub fn rules_ahead(&self) -> Vec<RulesAhead> {
        let mut found = Vec::new();
        for family in Family::ALL {
            for (hook, number) in [(Hook::Prerouting, PreRouting), (Hook::Output, LocalOut)] {
                let tables = self.tables.iter().filter(|table| table.sees(family));
                let rules = Vec::from_iter(tables.flat_map(|table| {
                    let bases = table
                        .bases()
                        .filter(|(_, base)| base.is_just_ahead && base.hook == hook);
                    let chains = bases.flat_map(|(name, _)| table.reached_from(name));
                    chains.flat_map(|chain| table.rules(chain))
                }));
                if rules.iter().any(|rule| rule.is_dnat())
                    && rules.iter().any(|rule| !rule.is_dnat() && acts(rule))
                {
                    found.push(RulesAhead {
                        family,
                        hook: number,
                    });
                }
            }
        }
        found
    }
}

impl Base {
    fn move_ahead(&mut self) {
        (self.priority, self.is_just_ahead) = (NF_IP_PRI_NAT_DST - 1, true);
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
