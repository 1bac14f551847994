//! A chain of ours in one of iptables' tables, under either back end.

use std::{fmt, io};

use netlink_packet_netfilter::NetfilterProtoFamily::{self, IPv4, IPv6};
use netlink_packet_netfilter::nftables::{InetHookNumber, NfTablesMessage, RuleAttribute, Verdict};
use proxy_common::Family;
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE};

use super::expression::{expression, extension, verdict};
use super::inserted::Inserted;
use super::legacy::{Entry, Table};
use super::nftables::{Base, StoredChain, StoredRule, commit};
use super::xt::{Rule, Target};
use super::{legacy, nftables};

/// How the chains of policy engines start. Their jumps stay ahead of ours, as they keep ahead of
/// kube-proxy's, or our accept would open what they close.
const POLICY_CHAINS: [&str; 6] = [
    "cali-",
    "KUBE-ROUTER-",
    "KUBE-NWPLCY-",
    "WEAVE-NPC",
    "ANTREA-",
    "AZURE-NPM",
];

/// The one table whose built-in chains we make, as kube-proxy does. They see only a connection's first packet.
const NAT: &str = "nat";
/// In a takeover, our jump in that table takes the place of the one to this.
pub const KUBE_SERVICES: &str = "KUBE-SERVICES";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backend {
    pub family: Family,
    pub is_legacy: bool,
}

#[derive(Clone, Copy)]
pub struct Chain {
    pub table: &'static str,
    pub name: &'static str,
    /// The built-in chains that jump to it.
    pub from: &'static [InetHookNumber],
}

impl Backend {
    /// Those that the node has tables in; if it has none, iptables-nft.
    pub fn in_use(family: Family) -> io::Result<Vec<Self>> {
        let has_legacy = !legacy::existing_tables(family)?.is_empty();
        let mut has_nft = !has_legacy;
        for table in ["filter", "nat", "mangle"] {
            has_nft = has_nft || nftables::has_table(nft_family(family), table)?;
        }
        let backends = [(true, has_legacy), (false, has_nft)]
            .into_iter()
            .filter(|&(_, is_used)| is_used);
        Ok(backends
            .map(|(is_legacy, _)| Self { family, is_legacy })
            .collect())
    }

    /// Whether the built-in chains that are to jump to it exist, or may be made.
    pub fn has_place_for(self, chain: &Chain) -> io::Result<bool> {
        match chain.parents().next() {
            Some(_) if chain.table == NAT => Ok(true),
            Some(_) if self.is_legacy => self.has_legacy_table(chain.table),
            Some(parent) => nftables::has_chain(nft_family(self.family), chain.table, parent),
            None => Ok(true),
        }
    }

    /// Whether the built-in chain is there for nothing but our jump. A legacy one cannot be removed.
    pub fn is_alone(self, chain: &Chain) -> io::Result<bool> {
        let (Some(parent), false) = (chain.parents().next(), self.is_legacy) else {
            return Ok(false);
        };
        let family = nft_family(self.family);
        let is_ours = |rule: &StoredRule| rule.verdict().is_some_and(|(_, to)| to == chain.name);
        let drops = |it: &StoredChain| it.table == chain.table && it.name == parent && it.drops;
        Ok(nftables::rules(family, chain.table, parent)?
            .iter()
            .all(is_ours)
            && !nftables::chains(family)?.iter().any(drops))
    }

    fn has_legacy_table(self, table: &str) -> io::Result<bool> {
        Ok(legacy::existing_tables(self.family)?
            .iter()
            .any(|name| name == table))
    }

    /// Returns whether anything had to change.
    pub fn ensure(
        self,
        chain: &Chain,
        rules: &[Rule],
        inserted: &mut Inserted,
    ) -> io::Result<bool> {
        if self.is_legacy {
            self.change_legacy(chain.table, |table| chain.add_to(self.family, rules, table))
        } else {
            chain.add_to_nft(nft_family(self.family), rules, inserted)
        }
    }

    /// A chain that someone else jumps to stays.
    pub fn remove(self, chain: &Chain) -> io::Result<()> {
        if !self.is_legacy {
            return chain.remove_from_nft(nft_family(self.family));
        }
        if self.has_legacy_table(chain.table)? {
            self.change_legacy(chain.table, |table| chain.remove_from(table))?;
        }
        Ok(())
    }

    /// Takes the lock only once it is clear that there is something to change.
    fn change_legacy(self, name: &str, change: impl Fn(&mut Table) -> bool) -> io::Result<bool> {
        if !change(&mut Table::read(self.family, name)?) {
            return Ok(false);
        }
        let _lock = legacy::lock()?;
        let mut table = Table::read(self.family, name)?;
        change(&mut table);
        table.replace().map(|()| true)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = if self.is_legacy { "legacy" } else { "nft" };
        write!(f, "{}tables-{backend}", legacy::prefix(self.family))
    }
}

impl Chain {
    fn parents(&self) -> impl Iterator<Item = &'static str> {
        self.from.iter().copied().map(built_in)
    }

    fn has_parent(&self, name: &str) -> bool {
        self.parents().any(|parent| parent == name)
    }

    fn jump(&self) -> Rule {
        Rule {
            matches: Vec::new(),
            target: Target::Jump(self.name),
            comment: "ebpf-proxy".into(),
        }
    }

    /// Where among these jumps ours goes, unless it is there.
    fn place_among(&self, jumps: &[String]) -> Option<usize> {
        let is_policy = |to: &String| POLICY_CHAINS.iter().any(|start| to.starts_with(start));
        let place = match self.table {
            NAT => jumps.iter().position(|to| to == KUBE_SERVICES).unwrap_or(0),
            _ => jumps.iter().rposition(is_policy).map_or(0, |last| last + 1),
        };
        jumps.iter().all(|to| to != self.name).then_some(place)
    }

    fn add_to(&self, family: Family, rules: &[Rule], table: &mut Table) -> bool {
        let mut changed = false;
        if table.chains.iter().all(|chain| chain.name != self.name) {
            table.chains.push(legacy::Chain::new(family, self.name));
        }
        for chain in &mut table.chains {
            let comments = rules.iter().map(|rule| rule.comment.clone());
            if chain.name == self.name && !chain.rules.iter().map(Entry::comment).eq(comments) {
                chain.rules = rules.iter().map(|rule| Entry::new(family, rule)).collect();
                changed = true;
            } else if self.has_parent(&chain.name) {
                let jumps: Vec<_> = chain
                    .rules
                    .iter()
                    .map(|rule| rule.jump.clone().unwrap_or_default())
                    .collect();
                if let Some(place) = self.place_among(&jumps) {
                    chain.rules.insert(place, Entry::new(family, &self.jump()));
                    changed = true;
                }
            }
        }
        changed
    }

    fn remove_from(&self, table: &mut Table) -> bool {
        let leads_here = |rule: &Entry| rule.jump.as_deref() == Some(self.name);
        let existed = table.chains.iter().any(|chain| chain.name == self.name);
        for chain in table
            .chains
            .iter_mut()
            .filter(|chain| self.has_parent(&chain.name))
        {
            chain.rules.retain(|rule| !leads_here(rule));
        }
        if !table
            .chains
            .iter()
            .flat_map(|chain| &chain.rules)
            .any(leads_here)
        {
            table.chains.retain(|chain| chain.name != self.name);
        }
        existed
    }

    fn add_to_nft(
        &self,
        family: NetfilterProtoFamily,
        rules: &[Rule],
        inserted: &mut Inserted,
    ) -> io::Result<bool> {
        let rules: Vec<_> = rules.iter().map(in_nft).collect();
        let mut changed = nftables::ensure_chain(family, self.table, self.name, None, &rules)?;
        for &hook in self.from {
            changed |= self.add_jump_to_nft(family, hook, inserted)?;
        }
        Ok(changed)
    }

    fn add_jump_to_nft(
        &self,
        family: NetfilterProtoFamily,
        hook: InetHookNumber,
        inserted: &mut Inserted,
    ) -> io::Result<bool> {
        let parent = built_in(hook);
        let others = nftables::rules(family, self.table, parent)?;
        let jumps: Vec<_> = others
            .iter()
            .map(|rule| rule.verdict().unwrap_or_default().1)
            .collect();
        let Some(place) = self.place_among(&jumps) else {
            return Ok(false);
        };
        let ahead = others
            .iter()
            .take_while(|rule| inserted.contains(family.into(), self.table, rule.handle()));
        let place = place.max(ahead.count());
        let mut jump = in_nft(&self.jump()).message(self.table, parent);
        let after = place.checked_sub(1).map(|before| others[before].handle());
        jump.attributes.extend(after.map(RuleAttribute::Position));
        let mut messages = vec![NfTablesMessage::NewRule(jump)];
        if self.table == NAT && !nftables::has_chain(family, NAT, parent)? {
            let base = Base::nat(hook, libc::NF_IP_PRI_NAT_DST);
            messages.insert(
                0,
                NfTablesMessage::NewChain(nftables::chain(NAT, parent, Some(base))),
            );
        }
        commit(
            family,
            messages,
            NLM_F_CREATE | after.map_or(0, |_| NLM_F_APPEND),
        )
        .map(|()| true)
    }

    /// To iptables-nft, an empty table or accepting chain is the same as none, so those go too.
    fn remove_from_nft(&self, family: NetfilterProtoFamily) -> io::Result<()> {
        let mut chains = nftables::chains(family)?;
        chains.retain(|chain| chain.table == self.table);
        if chains.iter().all(|chain| chain.name != self.name) {
            return Ok(());
        }
        let delete = |name| NfTablesMessage::DeleteChain(nftables::chain(self.table, name, None));
        let (mut jumps, mut deletions) = (Vec::new(), vec![delete(self.name)]);
        for parent in chains.iter().filter(|chain| self.has_parent(&chain.name)) {
            let rules = nftables::rules(family, self.table, &parent.name)?;
            let ours = rules
                .iter()
                .filter(|rule| rule.verdict().is_some_and(|(_, to)| to == self.name));
            let handles = ours.map(|rule| Some(RuleAttribute::Handle(rule.handle())));
            let earlier = jumps.len();
            jumps.extend(handles.map(|handle| {
                NfTablesMessage::DeleteRule(nftables::rule(self.table, &parent.name, handle))
            }));
            if jumps.len() - earlier == rules.len() && !parent.drops {
                deletions.push(delete(&parent.name));
            }
        }
        let is_last = deletions.len() == chains.len();
        match commit(family, [jumps, deletions].concat(), 0) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(()),
            Ok(()) if is_last => nftables::delete_table(family, self.table),
            result => result,
        }
    }
}

fn built_in(hook: InetHookNumber) -> &'static str {
    legacy::HOOKS[u32::from(hook) as usize]
}

fn nft_family(family: Family) -> NetfilterProtoFamily {
    match family {
        Family::V4 => IPv4,
        Family::V6 => IPv6,
    }
}

fn in_nft(rule: &Rule) -> nftables::Rule {
    let mut expressions: Vec<_> = rule
        .matches
        .iter()
        .map(|found| extension("match", found))
        .collect();
    expressions.push(expression("counter", &[]));
    expressions.push(match &rule.target {
        Target::Accept => verdict(Verdict::Other(libc::NF_ACCEPT as u32), None),
        Target::Drop => verdict(Verdict::Other(libc::NF_DROP as u32), None),
        Target::Return => verdict(Verdict::Return, None),
        Target::Jump(chain) => verdict(Verdict::Jump, Some(chain)),
        Target::Extension(target) => extension("target", target),
    });
    nftables::Rule {
        expressions,
        comment: rule.comment.clone(),
    }
}
