//! The verdicts of health checks, and their bodies in kube-proxy's JSON.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::{Health, State};
use crate::model::ObjectName;

/// Go's zero time, which kube-proxy shows before its first sync.
const NEVER: &str = "0001-01-01T00:00:00Z";

pub struct Answer<Body> {
    pub passes: bool,
    pub body: Body,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyBody {
    last_updated: String,
    current_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_eligible: Option<bool>,
    healthy: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<&'static str, FamilyBody>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyBody {
    last_updated: String,
    healthy: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceBody {
    service: NameBody,
    local_endpoints: usize,
    service_proxy_healthy: bool,
    /// For the header that weighted balancers read.
    #[serde(skip)]
    pub weight: usize,
}

#[derive(Serialize)]
struct NameBody {
    namespace: String,
    name: String,
}

impl Health {
    /// `/livez` passes while the first lists are awaited: a restart would not bring them sooner.
    pub fn livez(&self) -> Answer<ProxyBody> {
        let state = self.state();
        proxy_answer(&state, self.keeps_up(&state), None)
    }

    /// `/healthz` passes when balancers should send traffic to this node.
    pub fn healthz(&self) -> Answer<ProxyBody> {
        let state = self.state();
        proxy_answer(&state, self.serves(&state), Some(state.node_eligible))
    }

    /// Passes when this node takes the Service's traffic from outside.
    pub fn service(&self, name: &ObjectName) -> Option<Answer<ServiceBody>> {
        let state = self.state();
        let service = state.services.get(name)?;
        let healthy = self.serves(&state);
        let lacks_backends = service.external_policy_local && service.local_endpoints == 0;
        Some(Answer {
            passes: healthy && service.open && !lacks_backends,
            body: ServiceBody {
                service: NameBody {
                    namespace: name.namespace().into(),
                    name: name.name().into(),
                },
                local_endpoints: service.local_endpoints,
                service_proxy_healthy: healthy,
                weight: if !service.open {
                    0
                } else {
                    service.local_endpoints
                },
            },
        })
    }

    /// Whether the first sync is done.
    pub fn is_synced(&self) -> bool {
        self.state().last_applied.is_some()
    }

    fn keeps_up(&self, state: &State) -> bool {
        let late = |since: tokio::time::Instant| since.elapsed() >= self.0.patience;
        state.last_applied.is_none() || !state.oldest_queued.is_some_and(late)
    }

    fn serves(&self, state: &State) -> bool {
        state.last_applied.is_some() && self.keeps_up(state)
    }
}

fn proxy_answer(state: &State, healthy: bool, node_eligible: Option<bool>) -> Answer<ProxyBody> {
    let passes = healthy && node_eligible != Some(false);
    let now = Timestamp::now().to_string();
    let last_applied = state.last_applied.map(|time| time.to_string());
    // One loop programs both families.
    let status = last_applied.iter().flat_map(|time| {
        let last_updated = time.clone();
        let family = FamilyBody {
            last_updated,
            healthy,
        };
        [("IPv4", family.clone()), ("IPv6", family)]
    });
    let body = ProxyBody {
        status: status.collect(),
        // kube-proxy shows a recent time whenever it passes, and some checks rely on that.
        last_updated: if passes {
            now.clone()
        } else {
            last_applied.unwrap_or_else(|| NEVER.into())
        },
        current_time: now,
        node_eligible,
        healthy,
    };
    Answer { passes, body }
}
