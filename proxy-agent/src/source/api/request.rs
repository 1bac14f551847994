//! A request whose refusal keeps its `Retry-After`, which kube's own calls drop.

use std::io;
use std::time::Duration;

use anyhow::Result;
use futures::{AsyncBufRead, TryStreamExt};
use http_body_util::{BodyExt, Limited};
use hyper::header::RETRY_AFTER;
use hyper::{HeaderMap, Request, Response};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use kube::Client;
use kube::client::Body;
use kube::core::Status;

/// A mistaken header must not leave a node stale for good.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(10 * 60);
/// A balancer's error page may be of any length.
const REFUSAL_BYTES: usize = 64 << 10;
const QUOTED_CHARACTERS: usize = 512;

/// An HTTP error, or an `ERROR` event of a watch.
#[derive(Debug, thiserror::Error)]
#[error("status {code}: {message}")]
pub struct Refusal {
    pub code: u16,
    message: String,
    pub retry_after: Duration,
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        let seconds = status.details.map_or(0, |more| more.retry_after_seconds);
        let message = status.message.trim().chars().take(QUOTED_CHARACTERS);
        Self {
            code: status.code,
            message: message
                .map(|c| if c.is_control() { ' ' } else { c })
                .collect(),
            retry_after: Duration::from_secs(seconds.into()).min(LONGEST_RETRY_AFTER),
        }
    }
}

pub async fn send(
    client: &Client,
    request: Request<Vec<u8>>,
) -> Result<Response<impl AsyncBufRead + use<>>> {
    let response = client.send(request.map(Body::from)).await?;
    if response.status().is_success() {
        let read = |body: Body| body.into_data_stream().map_err(io::Error::other);
        return Ok(response.map(|body| read(body).into_async_read()));
    }
    let (head, body) = response.into_parts();
    let body = Limited::new(body, REFUSAL_BYTES).collect().await;
    let body = body.map(|body| body.to_bytes()).unwrap_or_default();
    let status = serde_json::from_slice(&body)
        .unwrap_or_else(|_| Status::failure(&String::from_utf8_lossy(&body), ""));
    let mut refusal = Refusal::from(status.with_code(head.status.as_u16()));
    refusal.retry_after = retry_after(&head.headers).unwrap_or(refusal.retry_after);
    Err(refusal.into())
}

/// The header holds seconds, or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let pause = text.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(text).ok()?;
        date.duration_since(Timestamp::now()).try_into().ok()
    })?;
    Some(pause.min(LONGEST_RETRY_AFTER))
}
