//! Telling a quiet watch from one whose server is dead, within a minute.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use hyper::{Request, Version};
use kube::Client;
use kube::client::Body;
use tokio::sync::Mutex;
use tokio::time::Instant;

/// How long a connection may be silent before the server is asked for a sign of life.
pub const PING_AFTER: Duration = Duration::from_secs(20);
pub const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// Shared by all watches, so that a node asks once for all of them.
#[derive(Clone)]
pub struct Liveness {
    client: Client,
    answered: Arc<Mutex<Option<Instant>>>,
}

impl Liveness {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            answered: Arc::default(),
        }
    }

    /// For a watch that is open but silent: a time at which its server was surely there.
    pub async fn confirm(&self, protocol: Version) -> Result<SystemTime> {
        let age = match protocol {
            // An unanswered ping would have closed the connection, and the watch with it.
            Version::HTTP_2 => PING_AFTER + PING_TIMEOUT,
            _ => within(PING_TIMEOUT, self.ask()).await??.elapsed(),
        };
        Ok(SystemTime::now() - age)
    }

    /// HTTP/1.1 has no ping. Any answer will do, even a refusal, but for a gateway's own.
    async fn ask(&self) -> Result<Instant> {
        let mut answered = self.answered.lock().await;
        if let Some(recent) = answered.filter(|at| at.elapsed() < PING_AFTER) {
            return Ok(recent);
        }
        let path = format!("/version?timeout={}s", PING_TIMEOUT.as_secs());
        let request = Request::get(path).body(Body::empty())?;
        match self.client.send(request).await?.status().as_u16() {
            code @ 502..=504 => Err(anyhow!("status {code} for /version")),
            _ => Ok(*answered.insert(Instant::now())),
        }
    }
}

pub async fn within<T>(limit: Duration, answer: impl Future<Output = T>) -> Result<T> {
    let answer = tokio::time::timeout(limit, answer).await;
    answer.map_err(|_| anyhow!("the API server has not answered in {limit:?}"))
}
