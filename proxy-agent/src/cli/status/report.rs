//! What `status` finds.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use crate::agent::query;
use crate::bpf::features::has_tcx;
use crate::bpf::state::{Counters, read_counters};
use crate::by_netfilter::ByRule;
use crate::cli::ejections::Ejection;
use crate::cli::filter::Names;
use crate::cli::output::or_empty;
use crate::cli::view::{Agent, View, seconds_since};
use crate::events::OpenProblem;
use crate::failover::ejections::Ejections;
use crate::inspect::faults;
use crate::inspect::hooks::Hooks;
use crate::inspect::tables::{self, Fill};
use crate::options::Limits;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub healthy: bool,
    /// Why it is not.
    pub faults: Vec<String>,
    /// Of the agent that has last run, or else of this program.
    pub version: String,
    pub agent: &'static str,
    pub mode: Option<String>,
    pub hooks: Attached,
    pub api_server: ApiServer,
    pub tables: Vec<Fill>,
    /// How far back a drop counts as recent. `None` if all do.
    pub recent_seconds: Option<u64>,
    pub drops: Vec<Dropped>,
    pub ejected: Vec<Ejected>,
    /// Only a running agent knows them.
    pub problems: Vec<OpenProblem>,
    /// The frontends that netfilter translates. The same holds for them.
    pub by_netfilter: Vec<ByRule>,
    pub off_fast_path: Vec<OffFastPath>,
}

/// Traffic that stays on the stack, since a rule or a setting needs its every packet.
#[derive(Serialize)]
pub struct OffFastPath {
    pub traffic: String,
    pub rule: String,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Attached {
    /// `tcx` or `clsact`.
    pub attachment: &'static str,
    pub tc: Vec<String>,
    pub xdp: Vec<String>,
    pub socket: Vec<String>,
    /// The veths that have no programs on purpose, and whose pods netfilter serves.
    pub netfilter: Vec<String>,
    pub missing: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiServer {
    pub last_contact: Option<Timestamp>,
    pub seconds_ago: Option<u64>,
    pub stale: bool,
    #[serde(skip)]
    pub description: String,
}

#[derive(Serialize)]
pub struct Dropped {
    pub reason: &'static str,
    pub recent: u64,
    pub total: u64,
}

#[derive(Serialize)]
pub struct Ejected {
    pub service: String,
    pub backend: SocketAddr,
    #[serde(flatten)]
    pub ejection: Ejection,
}

impl Report {
    /// What cannot be read is a fault.
    pub fn read(pin_path: &Path, view: &View) -> Self {
        let (summary, staleness) = (view.summary.as_ref(), view.staleness());
        let mut report = Self {
            version: summary
                .map_or(env!("CARGO_PKG_VERSION"), |it| &it.version)
                .into(),
            agent: match view.agent {
                Agent::Running(_) | Agent::Earlier => "running",
                Agent::Silent(_) => "not answering",
                Agent::Down => "down",
            },
            mode: summary.map(|summary| summary.mode.clone()),
            api_server: ApiServer {
                last_contact: view.last_contact(),
                seconds_ago: view.last_contact().map(seconds_since),
                stale: staleness.is_some(),
                description: view.describe_contact(),
            },
            faults: Vec::from_iter(staleness.map(|stale| stale.cause)),
            problems: view.live().map_or(Vec::new(), |live| live.problems.clone()),
            by_netfilter: view
                .live()
                .map_or(Vec::new(), |live| live.by_netfilter.clone()),
            ..Self::default()
        };
        if view.live().is_some() {
            let excluded = query::fast_path::ask(pin_path)
                .unwrap_or_default()
                .into_iter();
            report.off_fast_path.extend(excluded.map(|it| OffFastPath {
                traffic: it.to_string(),
                rule: it.by,
            }));
        }
        if let Err(error) = report.add_datapath(pin_path, view) {
            report.faults.push(format!("{error:#}"));
        }
        report
            .faults
            .extend(faults::of_problems(&report.problems).map(|(_, text)| text));
        report.healthy = report.faults.is_empty();
        report
    }

    fn add_datapath(&mut self, pin_path: &Path, view: &View) -> Result<()> {
        let names = Names::open(pin_path)?;
        let hooks = Hooks::read(pin_path)?;
        self.add_hooks(&hooks);
        let counters = read_counters(pin_path)?;
        self.add_drops(&counters, view);
        let summary = view.summary.as_ref();
        let limits = summary.map(|it| Limits {
            services: it.max_services,
            endpoints: it.max_endpoints,
            flows: it.max_flows,
        });
        self.tables = tables::read(pin_path, limits, summary.and_then(|it| it.memory_limit))?;
        let found = faults::of_datapath(pin_path, &hooks, &self.tables);
        self.faults.extend(found.into_iter().map(|(_, text)| text));
        for (id, backend, ejected) in Ejections::read(pin_path)?.of_ports() {
            let ejection = Ejection::from(ejected);
            let service = or_empty(names.get(id)?);
            self.ejected.push(Ejected {
                service,
                backend,
                ejection,
            });
        }
        self.ejected
            .sort_by_key(|it| (it.service.clone(), it.backend));

        Ok(())
    }

    fn add_hooks(&mut self, hooks: &Hooks) {
        let found = &mut self.hooks;
        found.attachment = if has_tcx() { "tcx" } else { "clsact" };
        for (&device, lacking) in &hooks.lacking {
            let list = match lacking.is_empty() {
                true => &mut found.tc,
                false if hooks.is_skipped(device) => &mut found.netfilter,
                false => &mut found.missing,
            };
            list.push(hooks.name(device));
        }
        for (name, _) in hooks
            .links()
            .into_iter()
            .filter(|(_, is_attached)| *is_attached)
        {
            match name.split('_').collect::<Vec<_>>()[..] {
                ["xdp", _, device] => found.xdp.extend(device.parse().map(|it| hooks.name(it))),
                ["socket", hook] => found.socket.push(hook.into()),
                _ => {}
            }
        }
    }

    fn add_drops(&mut self, counters: &Counters, view: &View) {
        let earlier = view.summary.as_ref().map(|summary| &summary.earlier_drops);
        self.recent_seconds = earlier.map(|earlier| seconds_since(earlier.at));
        for (index, (reason, total)) in counters.drops().enumerate() {
            let before = earlier.and_then(|earlier| earlier.totals.get(index));
            let recent = total.saturating_sub(before.copied().unwrap_or(0));
            if total != 0 {
                self.drops.push(Dropped {
                    reason,
                    recent,
                    total,
                });
            }
        }
        self.drops.sort_by_key(|it| std::cmp::Reverse(it.recent));
    }
}
