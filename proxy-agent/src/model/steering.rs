//! The `ebpf-proxy/` annotations. A bad one is a [`Problem`], and leaves its default in force.

use std::fmt::Display;
use std::num::NonZeroU32;

use proxy_common::Scheduler;

use super::{Labels, Problem, Reason, Selector, schedulers};

const PREFIX: &str = "ebpf-proxy/";
const MAX_WEIGHT: u16 = 1000;
/// How much of a bad value a message quotes.
const QUOTED_CHARACTERS: usize = 256;

/// What a Service's annotations ask for. `None` leaves the choice to the agent's flags.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Steering {
    pub scheduler: Option<Scheduler>,
    pub prefer_local: Option<bool>,
    pub local_max_connections: Option<NonZeroU32>,
    pub entry_nodes: EntryNodes,
    /// The Service's selector, kept only if an annotation needs its Pods.
    pub pod_selector: Option<Labels>,
}

/// Which nodes take a Service's traffic from outside.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum EntryNodes {
    #[default]
    All,
    WithBackends,
    Selector(Selector),
    Schedulable,
}

impl Steering {
    pub fn read(annotations: &Labels, selector: Labels, problems: &mut Vec<Problem>) -> Self {
        let mut steering = Self::default();
        for (key, value) in annotations {
            if let Some(name) = key.strip_prefix(PREFIX)
                && let Err(cause) = steering.set(name, value.trim(), annotations, &selector)
            {
                problems.push(ignored(key, value, cause));
            }
        }
        let needs_pods = steering.entry_nodes == EntryNodes::Schedulable
            || steering.scheduler.is_some_and(Scheduler::is_weighted);
        steering.pod_selector = (needs_pods && !selector.is_empty()).then_some(selector);
        steering
    }

    fn set(&mut self, name: &str, value: &str, all: &Labels, pods: &Labels) -> Result<(), String> {
        let other = |name| {
            all.get(&format!("{PREFIX}{name}"))
                .map(|value| value.trim().to_ascii_lowercase())
        };
        let choice = value.to_ascii_lowercase();
        match name {
            "scheduler" => {
                let chosen = schedulers().into_iter().find(|(name, _)| *name == choice);
                let names = || Vec::from_iter(schedulers().into_iter().map(|(name, _)| name));
                let (_, (scheduler, _)) =
                    chosen.ok_or_else(|| format!("use one of {}", names().join(", ")))?;
                self.scheduler = Some(scheduler);
            }
            "prefer-local" => {
                self.prefer_local = Some(choice.parse().or(Err("use true or false"))?);
            }
            "local-max-connections" => {
                let limit = value
                    .parse()
                    .or(Err("use a whole number from 1 to 4294967295"))?;
                self.local_max_connections = Some(limit);
            }
            "entry-nodes" => match choice.as_str() {
                "all" => {}
                "with-backends" => self.entry_nodes = EntryNodes::WithBackends,
                "schedulable" if pods.is_empty() => Err("the Service selects no Pods")?,
                "schedulable" => self.entry_nodes = EntryNodes::Schedulable,
                "selector" if other("entry-node-selector").is_some() => {}
                "selector" => Err("it needs ebpf-proxy/entry-node-selector")?,
                _ => Err("use one of all, with-backends, selector, schedulable")?,
            },
            "entry-node-selector" if other("entry-nodes").as_deref() == Some("selector") => {
                self.entry_nodes = EntryNodes::Selector(value.parse()?);
            }
            "entry-node-selector" => Err("it needs ebpf-proxy/entry-nodes: selector")?,
            // They are read into a `MoreSteering`.
            "failover" | "slow-start" | "drain-timeout" | "forwarding" => {}
            "weight" => Err("it belongs on an EndpointSlice or a Pod")?,
            _ => Err("there is no such annotation")?,
        }
        Ok(())
    }
}

/// The weight of an EndpointSlice or a Pod, which `holder` names.
pub fn read_weight(annotations: &Labels, holder: impl Display) -> Result<Option<u16>, Problem> {
    const KEY: &str = "ebpf-proxy/weight";
    let Some(value) = annotations.get(KEY) else {
        return Ok(None);
    };
    match value.trim().parse() {
        Ok(weight @ 0..=MAX_WEIGHT) => Ok(Some(weight)),
        _ => Err(ignored(
            format_args!("{KEY} of {holder}"),
            value,
            format_args!("use a whole number from 0 to {MAX_WEIGHT}"),
        )),
    }
}

pub(crate) fn ignored(annotation: impl Display, value: &str, cause: impl Display) -> Problem {
    let value: String = value.chars().take(QUOTED_CHARACTERS).collect();
    Reason::InvalidAnnotation.because(format!("ignoring {annotation} {value:?}: {cause}"))
}
