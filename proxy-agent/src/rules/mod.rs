//! The netfilter rules that TC's translation needs: the same few, whatever the Services.

mod accepts;
pub mod invalid;
mod released;
pub mod services;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{Stream, stream};
use netlink_packet_netfilter::NetfilterProtoFamily::{self, Inet};
use netlink_packet_netfilter::nftables::InetHookNumber::{self, PostRouting, PreRouting};
use proxy_common::metadata::tag;
use tokio::sync::watch;

use self::accepts::Surroundings;
pub use self::accepts::has_forward_chain;
pub use self::released::remove_second_pass;
use crate::health::{Health, HealthCheckPorts};
use crate::host::kernel::families;
use crate::netfilter::expression::*;
use crate::netfilter::inserted::Inserted;
use crate::netfilter::iptables::Backend;
use crate::netfilter::nftables::{Base, Rule};
use crate::netfilter::{changes, nftables};
use crate::options::Options;
use crate::reconcile::{Cause, Outcome, Reconciler, Resource, changes_of};

pub const TABLE: &str = "ebpf-proxy";

/// The lowest priority that the kernel allows a `nat` chain.
pub const FIRST_NAT: i32 = libc::NF_IP_PRI_CONNTRACK + 1;
/// Ahead of iptables' `nat`, as kube-proxy's rule is ahead of the CNI's.
pub const BEFORE_SNAT: Base = Base::nat(PostRouting, libc::NF_IP_PRI_NAT_SRC - 1);

const POLL_PERIOD: Duration = Duration::from_millis(400);

struct Rules {
    options: Options,
    health: Health,
    ports: watch::Receiver<HealthCheckPorts>,
    inserted: Inserted,
    commits: watch::Sender<u64>,
}

/// Before the programs tag a packet. The accepts matter only on some nodes, so their failures are left
/// to [`follow`].
pub fn prepare(options: &Options) -> Result<()> {
    own_chains(options.masquerade_mark)
        .context("NAT needs nf_tables, with its NAT and masquerade modules")?;
    services::note_start_without_legacy(&options.pin_path)
        .context("cannot note which tables iptables-legacy has")?;
    let _ = Surroundings::read()
        .and_then(|found| accepts::ensure(options, &found, None, &mut Inserted::default()));
    Ok(())
}

/// Keeps the rules as they should be. Its writes and those of [`prepare`] count among the `commits`, since where
/// our jumps stand decides what others' rules mean.
pub async fn follow(
    options: &Options,
    health: &Health,
    commits: watch::Sender<u64>,
    reconciler: Reconciler,
) -> Result<Infallible> {
    commits.send_modify(|count| *count += 1);
    let ports = health.health_check_ports();
    let first_sync = stream::once(async {
        health.synced().await;
        Ok(())
    });
    let changes = stream::select(
        stream::select(changes::subscribe()?, unannounced_changes()),
        stream::select(changes_of(ports.clone()), first_sync),
    );
    let rules = Rules {
        options: options.clone(),
        health: health.clone(),
        ports,
        inserted: Inserted::listen().context("cannot follow the node's firewall")?,
        commits,
    };
    reconciler.start(rules)?.wake_on(changes).await
}

fn unannounced_changes() -> impl Stream<Item = Result<()>> {
    stream::unfold(None, |last| async move {
        loop {
            tokio::time::sleep(POLL_PERIOD).await;
            let now = Surroundings::read().ok();
            if now != last {
                return Some((Ok(()), now));
            }
        }
    })
}

impl Resource for Rules {
    const NAME: &str = "the netfilter rules";
    /// A policy engine may commit all the time.
    const REST: u32 = 20;
    type Desired = (Surroundings, Option<Vec<u16>>, Vec<(Backend, &'static str)>);

    /// A rule that fails holds up no other.
    fn reconcile(&mut self, _: Cause) -> Result<Outcome<Self::Desired>> {
        let own = own_chains(self.options.masquerade_mark);
        let surroundings = Surroundings::read()?;
        // Until the first sync, the ports of an earlier run stay open.
        let ports = (self.health.is_synced())
            .then(|| Vec::from_iter(self.ports.borrow().services.keys().copied()));
        let (chains, writes) = self.inserted.during(|inserted| {
            accepts::ensure(&self.options, &surroundings, ports.as_deref(), inserted)
        })?;
        if writes != 0 {
            self.commits.send_modify(|count| *count += 1);
        }
        Ok(Outcome::InSync {
            desired: (surroundings, ports, chains),
            writes: writes + own?,
        })
    }
}

/// Returns the number of writes.
fn own_chains(mark: u32) -> Result<u64> {
    let rule = |what, steps: &[Steps]| Rule {
        expressions: steps.concat(),
        comment: comment(what, mark),
    };
    let [marked, unmarked] = [true, false].map(|on| Steps::from(set_mark(mark, on)));
    let snat = rule(
        "masquerade",
        &[has_mark(mark), unmarked, vec![masquerade()]],
    );
    let wants_snat = has_tag(
        tag::KIND | tag::MASQUERADE,
        tag::TRANSLATED | tag::MASQUERADE,
    );
    let mut translated = vec![rule("TC asks for SNAT", &[wants_snat, marked])];
    // DNAT to the address that the packet has, after which no other `nat` rule sees it here.
    translated.extend(families().map(|family| {
        let keep = vec![destination_address(family), dnat(family, false)];
        let is_translated = has_tag(tag::KIND, tag::TRANSLATED);
        rule(
            "TC has done the DNAT",
            &[is_translated, is_family(family), keep],
        )
    }));
    let first = Base::nat(PreRouting, FIRST_NAT);
    Ok(
        u64::from(own_chain(Inet, "postrouting", BEFORE_SNAT, &[snat])?)
            + u64::from(own_chain(Inet, "translated", first, &translated)?),
    )
}

pub fn remove_all() -> Result<()> {
    accepts::remove_all()?;
    nftables::delete_table(Inet, TABLE)
        .with_context(|| format!("cannot delete nftables table inet {TABLE}"))
}

/// With the mark in it, a rule for another `--iptables-masquerade-bit` is told from ours.
pub fn comment(what: &str, mark: u32) -> String {
    format!("ebpf-proxy {mark:#x}: {what}")
}

pub fn before_filter(hook: InetHookNumber, by: i32) -> Base {
    Base::filter(hook, libc::NF_IP_PRI_FILTER - by)
}

pub fn own_chain(
    family: NetfilterProtoFamily,
    name: &str,
    base: Base,
    rules: &[Rule],
) -> Result<bool> {
    let written = nftables::ensure_chain(family, TABLE, name, Some(base), rules);
    written.with_context(|| format!("cannot write the chain {name} in nftables table {TABLE}"))
}
