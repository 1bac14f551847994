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
    /// `/livez` passes from the first sync on, while changes are applied in time.
    pub fn livez(&self) -> Answer<ProxyBody> {
        let state = self.state();
        proxy_answer(&state, self.serves(&state), None)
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

    fn serves(&self, state: &State) -> bool {
        let late = |since: tokio::time::Instant| since.elapsed() >= self.0.patience;
        state.last_applied.is_some() && !state.oldest_queued.is_some_and(late)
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::{json, to_value};
    use tokio::time::advance;

    use super::*;
    use crate::health::ServiceHealth;

    const PERIOD: Duration = Duration::from_secs(30);

    fn passes(health: &Health) -> [bool; 2] {
        [health.livez().passes, health.healthz().passes]
    }

    #[tokio::test(start_paused = true)]
    async fn a_change_may_wait_two_sync_periods() {
        let health = Health::new(PERIOD);
        assert_eq!(passes(&health), [false; 2]);
        health.applied();
        advance(PERIOD * 10).await;
        for _ in 0..2 {
            health.queued();
            assert_eq!(passes(&health), [true; 2]);
            advance(PERIOD).await;
        }
        assert_eq!(passes(&health), [false; 2]);
        health.applied();
        assert_eq!(passes(&health), [true; 2]);
    }

    #[test]
    fn only_healthz_minds_the_nodes_eligibility() {
        let health = Health::new(PERIOD);
        health.applied();
        health.set_node_eligible(false);
        assert_eq!(passes(&health), [true, false]);
        let body = to_value(health.healthz().body).unwrap();
        assert_eq!(
            [
                &body["healthy"],
                &body["nodeEligible"],
                &body["status"]["IPv6"]["healthy"]
            ],
            [true, false, true]
        );
        assert_eq!(
            to_value(health.livez().body).unwrap().get("nodeEligible"),
            None
        );
    }

    #[test]
    fn a_service_passes_where_its_outside_traffic_is_taken() {
        let (health, name) = (Health::new(PERIOD), ObjectName::new("shop", "web"));
        health.applied();
        let cases = [
            (0, false, true, (true, 0)),
            (0, true, true, (false, 0)),
            (2, true, true, (true, 2)),
            (2, false, false, (false, 0)),
        ];
        for (local_endpoints, external_policy_local, open, expected) in cases {
            let service = ServiceHealth {
                local_endpoints,
                external_policy_local,
                open,
                health_check_node_port: None,
            };
            health.set_service(&name, Some(service));
            let answer = health.service(&name).unwrap();
            assert_eq!((answer.passes, answer.body.weight), expected);
            let body = json!({"service": {"namespace": "shop", "name": "web"}, "localEndpoints": local_endpoints, "serviceProxyHealthy": true});
            assert_eq!(to_value(answer.body).unwrap(), body);
        }
        health.set_service(&name, None);
        assert!(health.service(&name).is_none());
    }
}
