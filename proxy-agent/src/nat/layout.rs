//! Sets and chains that are written together, in one commit.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use netlink_packet_netfilter::nftables::NfTablesMessage::{
    DeleteChain, DeleteRule, NewChain, NewRule, NewTable,
};
use rtnetlink::packet_core::{Emitable, NLM_F_APPEND, NLM_F_CREATE};

use crate::netfilter::expression::Steps;
use crate::netfilter::nftables::{self, Base, Rule, Set, StoredRule};
use crate::rules::TABLE;

#[derive(Default)]
pub struct Layout {
    pub sets: Vec<Set>,
    chains: Vec<Chain>,
    /// Chains that other settings would have.
    pub unwanted: Vec<String>,
}

pub struct Chain {
    name: String,
    base: Option<Base>,
    rules: Vec<Rule>,
}

impl Layout {
    /// Adds the chain, unless it is there.
    pub fn chain(&mut self, name: &str) -> &mut Chain {
        let found = self.chains.iter().position(|chain| chain.name == name);
        let index = found.unwrap_or_else(|| {
            self.chains.push(Chain {
                name: name.into(),
                base: None,
                rules: Vec::new(),
            });
            self.chains.len() - 1
        });
        &mut self.chains[index]
    }

    pub fn base_chain(&mut self, name: &str, base: Base) -> &mut Chain {
        let chain = self.chain(name);
        chain.base = Some(base);
        chain
    }

    pub fn is_in_kernel(&self) -> io::Result<bool> {
        for chain in &self.chains {
            let found = nftables::rules(Inet, TABLE, &chain.name)?;
            let comments = chain.rules.iter().map(|rule| rule.comment.as_str());
            if !found.iter().map(StoredRule::comment).eq(comments) {
                return Ok(false);
            }
        }
        Ok(self.leftovers()?.is_empty())
    }

    fn leftovers(&self) -> io::Result<Vec<&str>> {
        let mut found = Vec::new();
        for name in self.unwanted.iter().map(String::as_str) {
            found.extend(nftables::has_chain(Inet, TABLE, name)?.then_some(name));
        }
        Ok(found)
    }

    /// Replaces the rules, and keeps the sets' elements.
    pub fn write(&self) -> io::Result<()> {
        let mut messages = vec![NewTable(nftables::table(TABLE))];
        messages.extend(self.sets.iter().map(Set::creation));
        for Chain { name, base, .. } in &self.chains {
            messages.push(NewChain(nftables::chain(TABLE, name, *base)));
            messages.push(DeleteRule(nftables::rule(TABLE, name, None)));
        }
        for Chain { name, rules, .. } in &self.chains {
            messages.extend(rules.iter().map(|rule| NewRule(rule.message(TABLE, name))));
        }
        for name in self.leftovers()? {
            messages.push(DeleteRule(nftables::rule(TABLE, name, None)));
            messages.push(DeleteChain(nftables::chain(TABLE, name, None)));
        }
        nftables::commit(Inet, messages, NLM_F_CREATE | NLM_F_APPEND)
    }
}

impl Chain {
    /// The comment has a hash of the rule, so that one from other settings or another release is replaced.
    pub fn rule<const N: usize>(&mut self, what: &str, steps: [Steps; N]) -> &mut Self {
        let mut rule = Rule {
            expressions: steps.concat(),
            comment: String::new(),
        };
        let attributes = rule.message(TABLE, &self.name).attributes;
        let mut bytes = vec![0; attributes.as_slice().buffer_len()];
        attributes.as_slice().emit(&mut bytes);
        let mut hasher = DefaultHasher::new();
        bytes.hash(&mut hasher);
        rule.comment = format!("ebpf-proxy {:08x}: {what}", hasher.finish() as u32);
        self.rules.push(rule);
        self
    }
}
