//! What makes a node unhealthy. `status` prints each, and each is a metric with an alert.

use std::path::Path;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use proxy_common::{Family, Settings};

use super::hooks::Hooks;
use super::tables::Fill;
use crate::bpf::table::Table;
use crate::events::OpenProblem;
use crate::host::tunables;
use crate::model::Reason;
use crate::takeover::handback;
use crate::text::some_of;

/// A quiet watch is confirmed within a minute.
const LONGEST_SILENCE: SignedDuration = SignedDuration::from_secs(90);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NotSynced,
    ApiServerLost,
    ChangesWaiting,
    ProgramsMissing,
    NftablesTableMissing,
    ForwardingOff,
    KubeProxyRules,
    Draining,
    TableFull,
    ConntrackFull,
    OutOfMemory,
    WriteFailed,
    Unreadable,
}

/// A fault, and its description.
pub type Found = (Fault, String);

impl Fault {
    /// Each with its label in the metric.
    pub const ALL: [(Self, &str); 13] = [
        (Self::NotSynced, "not_synced"),
        (Self::ApiServerLost, "api_server_lost"),
        (Self::ChangesWaiting, "changes_waiting"),
        (Self::ProgramsMissing, "programs_missing"),
        (Self::NftablesTableMissing, "nftables_table_missing"),
        (Self::ForwardingOff, "forwarding_off"),
        (Self::KubeProxyRules, "kube_proxy_rules"),
        (Self::Draining, "draining"),
        (Self::TableFull, "table_full"),
        (Self::ConntrackFull, "conntrack_full"),
        (Self::OutOfMemory, "out_of_memory"),
        (Self::WriteFailed, "write_failed"),
        (Self::Unreadable, "unreadable"),
    ];
}

/// Why the maps of a running agent are behind its source, if they are.
pub fn of_agent(is_synced: bool, last_contact: Option<Timestamp>, keeps_up: bool) -> Option<Found> {
    let is_long_ago = |at| Timestamp::now().duration_since(at) > LONGEST_SILENCE;
    let (fault, why) = if !is_synced {
        (Fault::NotSynced, "the agent's first sync is not done")
    } else if last_contact.is_some_and(is_long_ago) {
        (Fault::ApiServerLost, "the watches do not work")
    } else if !keeps_up {
        (Fault::ChangesWaiting, "changes wait to be written")
    } else {
        return None;
    };
    Some((fault, why.into()))
}

/// Other problems are those of one object, which every node has alike.
pub fn of_problems(problems: &[OpenProblem]) -> impl Iterator<Item = Found> {
    let faults = [
        (Reason::TableFull, Fault::TableFull),
        (Reason::OutOfMemory, Fault::OutOfMemory),
        (Reason::WriteFailed, Fault::WriteFailed),
    ];
    faults.into_iter().filter_map(|(reason, fault)| {
        let reason = reason.name();
        let problem = problems.iter().find(|it| it.reason == reason)?;
        Some((fault, problem.to_string()))
    })
}

/// What the kernel shows, with or without an agent.
pub fn of_datapath(pin_path: &Path, hooks: &Hooks, tables: &[Fill]) -> Vec<Found> {
    let mut found = Vec::new();
    let missing = Vec::from_iter(hooks.missing().map(|device| hooks.name(device)));
    if !missing.is_empty() {
        let text = format!("programs are missing on {}", some_of(&missing));
        found.push((Fault::ProgramsMissing, text));
    }
    found.extend(
        Family::ALL
            .into_iter()
            .filter_map(|family| forwarding(family, hooks, tables)),
    );
    found.extend(tables.iter().filter_map(|Fill { map, remedy, .. }| {
        let text = format!("the map {map} is full: {}", remedy.as_ref()?);
        Some((Fault::TableFull, text))
    }));
    let checks = [
        (
            Ok(!hooks.has_pipeline),
            Fault::ProgramsMissing,
            "the map pipeline holds no program",
        ),
        (
            handback::has_rules(),
            Fault::KubeProxyRules,
            "kube-proxy has rules here too: stop it and restart the agent, which removes them; or stop the agent, and `cleanup --drain=10m` hands the node back",
        ),
        (
            is_draining(pin_path),
            Fault::Draining,
            "the node is draining, and takes no new connection",
        ),
        (
            Ok(!hooks.has_table),
            Fault::NftablesTableMissing,
            "our nftables table is missing, so nothing gets SNAT, and the node reaches no Service",
        ),
        (
            Ok(tunables::conntrack_is_full()),
            Fault::ConntrackFull,
            "conntrack's table is full: raise --conntrack-max-per-core",
        ),
    ];
    for (is_so, fault, text) in checks {
        match is_so {
            Ok(is_so) => found.extend(is_so.then(|| (fault, text.into()))),
            Err(error) => found.push(unreadable(&error)),
        }
    }
    found
}

pub fn unreadable(error: &anyhow::Error) -> Found {
    (Fault::Unreadable, format!("{error:#}"))
}

fn forwarding(family: Family, hooks: &Hooks, tables: &[Fill]) -> Option<Found> {
    let version = family as u8;
    // A node may well have an address in a family that its cluster does not use.
    let frontends = format!("frontends_v{version}");
    tables
        .iter()
        .find(|it| it.map == frontends && it.entries != 0)?;
    let uplink = (hooks.inventory.interfaces.values())
        .filter(|it| it.is_uplink() && it.source(family).is_some())
        .find(|it| !tunables::forwards(family, &it.name))?;
    let text = format!("IPv{version} forwarding is off on {}", uplink.name);
    Some((Fault::ForwardingOff, text))
}

fn is_draining(pin_path: &Path) -> Result<bool> {
    let settings = Table::<u32, Settings>::open(pin_path, "settings")?.get(&0)?;
    Ok(settings.is_some_and(|it| it.draining))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_is_behind_for_the_first_reason_that_holds() {
        let ago = |seconds| Some(Timestamp::now() - SignedDuration::from_secs(seconds));
        for (is_synced, last_contact, keeps_up, fault) in [
            (false, None, false, Some(Fault::NotSynced)),
            (true, ago(600), false, Some(Fault::ApiServerLost)),
            (true, ago(0), false, Some(Fault::ChangesWaiting)),
            (true, ago(0), true, None),
            (true, None, true, None),
        ] {
            assert_eq!(
                of_agent(is_synced, last_contact, keeps_up).map(|it| it.0),
                fault
            );
        }
    }
}
