//! The events of one watch request.

use std::io;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, future};
use hyper::Version;
use kube::Client;
use kube::api::{WatchEvent, WatchParams};
use kube::core::Request;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::liveness::{Liveness, PING_AFTER, within};
use super::request;

/// As in client-go. The spread keeps a cluster's nodes from asking all at once.
const WATCH_SECONDS: std::ops::Range<u32> = 5 * 60..10 * 60;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(45);

pub struct Events {
    lines: BoxStream<'static, io::Result<String>>,
    protocol: Version,
    opened: SystemTime,
    /// By when the server must have ended the watch.
    deadline: Instant,
}

pub enum Heard<T> {
    Event(WatchEvent<T>),
    /// Nothing had changed by this time.
    Silence(SystemTime),
    /// The server has ended the watch that it took at this time.
    End(SystemTime),
}

impl Events {
    pub async fn open(
        client: &Client,
        collection: &Request,
        selection: &WatchParams,
        version: &str,
    ) -> Result<Self> {
        let seconds = fastrand::u32(WATCH_SECONDS);
        let request = collection.watch(&selection.clone().timeout(seconds), version)?;
        let response = within(ANSWER_TIMEOUT, request::send(client, request)).await??;
        let (protocol, lines) = (response.version(), response.into_body().lines());
        let lines = lines.try_filter(|line| future::ready(!line.trim().is_empty()));
        Ok(Self {
            protocol,
            lines: lines.boxed(),
            opened: SystemTime::now(),
            deadline: Instant::now() + Duration::from_secs(seconds.into()),
        })
    }

    pub async fn next<T: DeserializeOwned>(&mut self, liveness: &Liveness) -> Result<Heard<T>> {
        let silence = async {
            tokio::time::sleep(PING_AFTER).await;
            ensure!(
                self.deadline.elapsed() < PING_AFTER,
                "the API server has not ended the watch on time"
            );
            liveness.confirm(self.protocol).await
        };
        let line = tokio::select! {
            biased;
            line = self.lines.next() => line.transpose().map_err(lost)?,
            alive = silence => return alive.map(Heard::Silence),
        };
        match line.map(|line| serde_json::from_str(&line)) {
            Some(Ok(event)) => Ok(Heard::Event(event)),
            Some(Err(error)) if !error.is_eof() => Err(error.into()),
            // An event that is cut short comes again in the next watch.
            _ => Ok(Heard::End(self.opened)),
        }
    }
}

/// hyper reports an unanswered ping as a broken pipe.
fn lost(error: io::Error) -> anyhow::Error {
    let error = anyhow::Error::new(error);
    anyhow!(
        "the server has gone or stopped answering: {}",
        error.root_cause()
    )
}
