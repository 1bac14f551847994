//! What a real API server cannot be made to send, from a scripted one.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::mpsc;
use std::time::Duration;

use futures::future::{self, FutureExt};
use hyper::{Request, Response};
use kube::client::Body;
use proxy_agent::model::{Change, NodeId};
use proxy_agent::source::api::{Freshness, Metrics};
use proxy_agent::source::{self, Update};
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;

use crate::{NODE, next, service};

fn follow(script: impl IntoIterator<Item = String>) -> Receiver<Update> {
    follow_recording("services", script).0
}

/// Answers the requests for `resource` from `script`, and returns their queries too. Other lists are
/// empty, and watches silent.
fn follow_recording(
    resource: &'static str,
    script: impl IntoIterator<Item = String>,
) -> (Receiver<Update>, mpsc::Receiver<String>) {
    let (record, queries) = mpsc::channel();
    let mut script = VecDeque::from_iter(script);
    let server = tower::service_fn(move |request: Request<Body>| {
        let query = request.uri().query().unwrap();
        let is_watch = query.contains("watch=true");
        let body = match request.uri().path() {
            path if path.ends_with(resource) => {
                _ = record.send(query.to_owned());
                script.pop_front()
            }
            _ => (!is_watch).then(|| list([])),
        };
        match body.map(|text| Response::new(Body::from(text.into_bytes()))) {
            Some(response) => future::ok::<_, Infallible>(response).left_future(),
            None => future::pending().right_future(),
        }
    });
    (follow_server(kube::Client::new(server, "default")), queries)
}

fn follow_server(client: kube::Client) -> Receiver<Update> {
    let (sink, updates) = source::channel();
    tokio::spawn(source::api::follow(
        client,
        NODE,
        Freshness::Cached,
        sink,
        Metrics::default(),
    ));
    updates
}

fn list(items: impl IntoIterator<Item = Value>) -> String {
    let items = Vec::from_iter(items);
    json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string()
}

fn status(code: u16) -> String {
    event(
        "ERROR",
        json!({"kind": "Status", "status": "Failure", "code": code}),
    )
}

fn event(kind: &str, object: Value) -> String {
    format!("{{\"type\": \"{kind}\", \"object\": {object}}}\n")
}

#[tokio::test(start_paused = true)]
async fn an_undecodable_object_blocks_no_other_and_keeps_its_last_version() {
    let mut updates = follow([
        list([service("bad", 70_000), service("web", 80)]),
        event("MODIFIED", service("web", 70_000)) + &event("MODIFIED", service("bad", 81)),
    ]);
    assert!(next(&mut updates).await.contains("default/bad"));
    assert_eq!(next(&mut updates).await, "web:80");
    let mut rest = Vec::new();
    for _ in 0..3 {
        rest.push(next(&mut updates).await);
    }
    rest.retain(|update| update != "listed");
    assert!(
        rest[0].contains("default/web") && rest[0].contains("70000"),
        "{rest:?}"
    );
    assert_eq!(rest[1], "bad:81");
}

#[tokio::test(start_paused = true)]
async fn a_lost_watch_lists_again_and_deletes_only_after_a_whole_list() {
    for loss in [status(410), status(504), "not JSON\n".to_owned()] {
        let mut updates = follow([
            list([service("a", 80), service("b", 80), service("c", 80)]),
            loss,
            list([service("a", 81)]).replace("}]", "}"),
            list([service("a", 82), service("c", 82)]),
        ]);
        assert_eq!(next(&mut updates).await, "a:80, b:80, c:80");
        assert_eq!(next(&mut updates).await, "listed");
        assert_eq!(next(&mut updates).await, "a:82, c:82, no b");
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_goes_on_from_its_last_version_and_a_relist_is_never_from_the_past() {
    let mut newer = service("a", 81);
    newer["metadata"]["resourceVersion"] = json!("5");
    let bookmark =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"resourceVersion": "9"}});
    let (mut updates, queries) = follow_recording(
        "services",
        [
            list([service("a", 80)]),
            event("MODIFIED", newer),
            event("BOOKMARK", bookmark),
            status(503),
            status(410),
            list([service("a", 82)]),
        ],
    );
    while next(&mut updates).await != "a:82" {}
    let version = |query: String| {
        let mut pairs = query.split('&');
        pairs.find_map(|pair| Some(pair.strip_prefix("resourceVersion=")?.to_owned()))
    };
    let versions: Vec<_> = queries.try_iter().take(6).map(version).collect();
    let expected = [Some("0"), Some("1"), Some("5"), Some("9"), Some("9"), None];
    assert_eq!(versions, expected.map(|version| version.map(String::from)));
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_keeps_its_own_node_while_later_versions_queue_up() {
    let slice = |hosts: Range<u8>| {
        let endpoint = |host| json!({"addresses": [format!("10.0.0.{host}")], "nodeName": format!("10.0.0.{host}")});
        json!({
            "metadata": {"namespace": "default", "name": "a", "labels": {"kubernetes.io/service-name": "web"}},
            "endpoints": Vec::from_iter(hosts.map(endpoint)),
        })
    };
    let churn = [2..5, 3..4, 1..6].map(|hosts| event("MODIFIED", slice(hosts)));
    let (mut updates, _) =
        follow_recording("endpointslices", [list([slice(1..4)]), churn.concat()]);
    // The agent's loop is behind, as during a long sync.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let mut endpoints = Vec::new();
    while let Ok(update) = updates.try_recv() {
        if let Update::Changes(changes, _) = update
            && let [Change::Slice(_, Some(slice))] = &changes[..]
        {
            endpoints.extend_from_slice(&slice.endpoints);
        }
    }
    assert_eq!(endpoints.len(), 3 + 3 + 1 + 5);
    for endpoint in endpoints {
        assert_eq!(
            endpoint.node,
            Some(NodeId::of(&endpoint.address.to_string()))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_may_not_read_pods_seldom_asks_for_its_nodes() {
    let (record, queries) = mpsc::channel();
    let server = tower::service_fn(move |request: Request<Body>| {
        if !request.uri().path().ends_with("pods") {
            return future::pending().right_future();
        }
        _ = record.send(request.uri().to_string());
        future::ready(Response::builder().status(403).body(Body::empty())).left_future()
    });
    let _updates = follow_server(kube::Client::new(server, "default"));
    tokio::time::sleep(Duration::from_secs(3599)).await;
    let queries = Vec::from_iter(queries.try_iter());
    assert!((2..=4).contains(&queries.len()), "{queries:?}");
    assert!(
        queries.iter().all(|it| it.contains("spec.nodeName%3Dhere")),
        "{queries:?}"
    );
}
