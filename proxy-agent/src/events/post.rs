//! Sends Events to the API server, slowly and off the update path.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::mpsc;

use super::Subject;
use crate::model::Problem;

const COMPONENT: &str = "ebpf-proxy";
/// Past this many waiting Events, a problem has only its log line and its metric.
const BACKLOG: usize = 256;
const SPACING: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 12;
const MESSAGE_BYTES: usize = 1024;

pub struct Outbox {
    queue: mpsc::Sender<Box<Event>>,
    node_name: String,
}

impl Outbox {
    pub fn spawn(client: Client, node_name: &str) -> Self {
        let (queue, mut waiting) = mpsc::channel::<Box<Event>>(BACKLOG);
        tokio::spawn(async move {
            while let Some(event) = waiting.recv().await {
                if let Err(error) = deliver(&client, &event).await {
                    tracing::warn!("cannot post an Event: {error}");
                }
                tokio::time::sleep(SPACING).await;
            }
        });
        Self {
            queue,
            node_name: node_name.to_owned(),
        }
    }

    pub(super) fn post(&self, subject: &Subject, uid: &str, problem: &Problem) {
        if let Ok(place) = self.queue.try_reserve()
            && let Some(event) = event(subject, uid, problem, &self.node_name)
        {
            place.send(Box::new(event));
        }
    }
}

async fn deliver(client: &Client, event: &Event) -> anyhow::Result<()> {
    let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
    let (api, params) = (
        Api::namespaced(client.clone(), namespace),
        PostParams::default(),
    );
    for _ in 0..ATTEMPTS {
        match tokio::time::timeout(RETRY * 2, api.create(&params, event)).await {
            Ok(Ok(_)) => return Ok(()),
            // Another node was first.
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => return Ok(()),
            Ok(Err(kube::Error::Api(status))) if status.code < 429 => anyhow::bail!(status.message),
            _ => tokio::time::sleep(RETRY).await,
        }
    }
    anyhow::bail!("the API server did not take it in {ATTEMPTS} attempts")
}

/// The name depends on the cause alone, so every node makes the same Event and one is stored.
fn event(subject: &Subject, uid: &str, problem: &Problem, node_name: &str) -> Option<Event> {
    let (kind, namespace, name) = match subject {
        Subject::Service(name) => ("Service", name.namespace(), name.name()),
        Subject::Unusable(kind, name) => (*kind, name.namespace(), name.name()),
        Subject::Node(name) => ("Node", "", name.as_str()),
        Subject::File(_) => return None,
    };
    let api_version = if kind == "EndpointSlice" {
        "discovery.k8s.io/v1"
    } else {
        "v1"
    };
    let reason = problem.reason.name();
    let cause = fingerprint(&[kind, name, uid, &problem.message]);
    let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['-', '.']);
    let namespace = Some(namespace.to_owned()).filter(|text| !text.is_empty());
    let message = &problem.message[..problem.message.floor_char_boundary(MESSAGE_BYTES)];
    let now = Some(Time(Timestamp::now()));
    Some(Event {
        metadata: ObjectMeta {
            name: Some(format!("{stem}.{}.{cause:016x}", reason.to_lowercase())),
            namespace: namespace.clone().or(Some("default".to_owned())),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some(api_version.to_owned()),
            kind: Some(kind.to_owned()),
            namespace,
            name: Some(name.to_owned()),
            // Events about a Node carry its name here, as the kubelet's do.
            uid: Some(if kind == "Node" { name } else { uid }.to_owned()),
            ..ObjectReference::default()
        },
        type_: Some("Warning".to_owned()),
        reason: Some(reason),
        message: Some(message.to_owned()),
        source: Some(EventSource {
            component: Some(COMPONENT.to_owned()),
            host: Some(node_name.to_owned()),
        }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    })
}

/// The same in every process and release, which the standard library's hashers do not promise.
fn fingerprint(parts: &[&str]) -> u64 {
    let bytes = parts.iter().flat_map(|part| part.bytes().chain([0xff]));
    bytes.fold(0, |hash, byte| proxy_common::mix(hash ^ u64::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ObjectName, Reason};

    #[test]
    fn an_event_is_named_after_its_cause_and_not_its_node() {
        let subject = Subject::Service(ObjectName::new("shop", "web"));
        let name = |uid, message, node| {
            let problem = Reason::InvalidAnnotation.because(message);
            event(&subject, uid, &problem, node).unwrap().metadata.name
        };
        assert_eq!(name("1", "bad", "node1"), name("1", "bad", "node2"));
        assert_ne!(name("1", "bad", "node1"), name("1", "worse", "node1"));
        assert_ne!(name("1", "bad", "node1"), name("2", "bad", "node1"));
    }
}
