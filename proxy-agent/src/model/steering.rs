//! The `ebpf-proxy/` annotations. A bad one is a [`Problem`], and leaves its default in force.

use std::fmt::Display;
use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use proxy_common::Scheduler;
use proxy_common::tunnel::Forwarding;

use super::{Labels, Policies, Problem, Reason, Selector};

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
    pub failover: Failover,
    pub forwarding: Option<Forwarding>,
    /// Boxed, since few Services have any.
    pub policies: Option<Box<Policies>>,
    /// The Service's selector, kept only if an annotation needs its Pods.
    pub pod_selector: Option<Labels>,
}

impl Steering {
    pub(crate) fn shared(self) -> Arc<Self> {
        static DEFAULT: LazyLock<Arc<Steering>> = LazyLock::new(Arc::default);
        if self == **DEFAULT {
            DEFAULT.clone()
        } else {
            self.into()
        }
    }

    pub fn policies(&self) -> &Policies {
        self.policies.as_deref().unwrap_or(Policies::NONE)
    }
}

/// What the flags choose for Services with no annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Defaults {
    pub scheduler: Scheduler,
    pub prefer_local: bool,
    /// If it is off, no annotation turns it on.
    pub failover: bool,
    pub forwarding: Forwarding,
    /// Listing a balancer's address as an external IP lifts its source ranges, as in kube-proxy's iptables mode alone.
    pub external_ips_are_open: bool,
}

/// Those of an agent with no flags.
impl Default for Defaults {
    fn default() -> Self {
        Self {
            scheduler: Scheduler::Random,
            prefer_local: false,
            failover: true,
            forwarding: Forwarding::Nat,
            external_ips_are_open: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Failover {
    pub is_off: bool,
    /// Zero for none.
    pub slow_start: Duration,
    pub drain_timeout: Option<Duration>,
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

/// The weight of an EndpointSlice or a Pod, which `holder` names.
pub(crate) fn read_weight(
    annotations: &Labels,
    holder: impl Display,
) -> Result<Option<u16>, Problem> {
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
