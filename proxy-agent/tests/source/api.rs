//! What a real API server cannot be made to send, from a scripted one.

use std::collections::VecDeque;
use std::convert::Infallible;

use futures::future::{self, FutureExt};
use hyper::{Request, Response};
use kube::client::Body;
use proxy_agent::source::{self, Update};
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;

use crate::{NODE, next, service};

/// Answers the requests for Services from `script`. Other lists are empty, and watches silent.
fn follow(script: impl IntoIterator<Item = String>) -> Receiver<Update> {
    let mut script = VecDeque::from_iter(script);
    let server = tower::service_fn(move |request: Request<Body>| {
        let is_watch = request.uri().query().unwrap().contains("watch=true");
        let body = match request.uri().path() {
            "/api/v1/services" => script.pop_front(),
            _ => (!is_watch).then(|| page([], "")),
        };
        match body.map(|text| Response::new(Body::from(text.into_bytes()))) {
            Some(response) => future::ok::<_, Infallible>(response).left_future(),
            None => future::pending().right_future(),
        }
    });
    let (sink, updates) = source::channel();
    tokio::spawn(source::api::follow(
        kube::Client::new(server, "default"),
        NODE,
        sink,
    ));
    updates
}

fn page(items: impl IntoIterator<Item = Value>, next: &str) -> String {
    let items = Vec::from_iter(items);
    json!({"metadata": {"resourceVersion": "1", "continue": next}, "items": items}).to_string()
}

fn event(kind: &str, object: Value) -> String {
    format!("{{\"type\": \"{kind}\", \"object\": {object}}}\n")
}

#[tokio::test(start_paused = true)]
async fn an_undecodable_object_blocks_no_other_and_keeps_its_last_version() {
    let mut updates = follow([
        page([service("bad", 70_000), service("web", 80)], ""),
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
async fn a_lost_watch_lists_again_and_deletes_only_after_the_last_page() {
    let status = |code| {
        event(
            "ERROR",
            json!({"kind": "Status", "status": "Failure", "code": code}),
        )
    };
    for loss in [status(410), status(504), "not JSON\n".to_owned()] {
        let mut updates = follow([
            page([service("a", 80), service("b", 80), service("c", 80)], ""),
            loss,
            page([service("a", 81)], "more"),
            "a page that fails".to_owned(),
            page([service("a", 82)], "more"),
            page([service("c", 82)], ""),
        ]);
        assert_eq!(next(&mut updates).await, "a:80, b:80, c:80");
        assert_eq!(next(&mut updates).await, "listed");
        assert_eq!(next(&mut updates).await, "a:82, c:82, no b");
    }
}
