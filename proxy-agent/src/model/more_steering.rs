//! The rest of what a Service's annotations ask for. [`super::Steering`] is released with public fields,
//! and can take no more.

use std::time::Duration;

use proxy_common::Scheduler;
use proxy_common::tunnel::Forwarding;

use super::Service;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MoreSteering {
    pub failover: Failover,
    /// `None` leaves the choice to the agent's flag.
    pub forwarding: Option<Forwarding>,
    /// The scheduler is `sh-port` or `mh-port`.
    pub hashes_port: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Failover {
    pub is_off: bool,
    /// Zero for none.
    pub slow_start: Duration,
    pub drain_timeout: Option<Duration>,
}

impl MoreSteering {
    /// With the flags in place of the annotations that `service` lacks, and no mode that it has no use for.
    pub fn in_force(self, flags: Self, service: &Service) -> Self {
        let is_external = service.ports.iter().any(|port| port.node_port.is_some())
            || !service.external_ips.is_empty()
            || !service.balancer_ips.is_empty();
        let may_forward = is_external && !service.external_policy_local;
        Self {
            forwarding: (self.forwarding.or(flags.forwarding))
                .filter(|&mode| may_forward && mode != Forwarding::Nat),
            hashes_port: match service.steering.scheduler {
                Some(_) => self.hashes_port,
                None => flags.hashes_port,
            },
            ..self
        }
    }
}

/// Each scheduler's name, and whether it hashes the client's port too.
pub fn schedulers() -> Vec<(&'static str, (Scheduler, bool))> {
    let plain = Scheduler::ALL.map(|scheduler| (scheduler.name(), (scheduler, false)));
    let with_port = [
        ("sh-port", (Scheduler::SourceHash, true)),
        ("mh-port", (Scheduler::Maglev, true)),
    ];
    [&plain[..], &with_port].concat()
}

pub fn scheduler_name(scheduler: Scheduler, hashes_port: bool) -> &'static str {
    let found = schedulers()
        .into_iter()
        .find(|&(_, it)| it == (scheduler, hashes_port));
    found.map_or(scheduler.name(), |(name, _)| name)
}
