//! One list-and-watch that never gives up.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::Api;
use kube::runtime::watcher::{self, Event};

use super::watched::{Kind, Watched};
use crate::events::{Report, Subject};
use crate::model::{ObjectName, Reason};
use crate::source::wire::Convert;
use crate::source::{Sink, Update};

/// Each page is in memory three times while it is decoded, and a slice may have 1,000 endpoints.
const PAGE_SIZE: u32 = 250;
/// The server ends each watch after this long. One that stays silent for longer is dead, even if
/// a balancer in between still answers keep-alives.
const WATCH_SECONDS: u32 = 40;
/// Twice what the API server allows itself.
const PAGE_TIMEOUT: Duration = Duration::from_secs(120);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// An object's new state; `None` if it is gone, or not ours.
pub type State<K> = (ObjectName, Option<Arc<<K as Convert>::Model>>);

pub enum Seen<K: Kind> {
    /// A whole list, with the deletions that were missed before it.
    List(Vec<State<K>>),
    One(State<K>),
    /// The watch goes on after a pause.
    Failure {
        forbidden: bool,
    },
}

pub struct Watch<K: Kind> {
    api: Api<Watched<K>>,
    config: watcher::Config,
    events: BoxStream<'static, watcher::Result<Event<Watched<K>>>>,
    node_name: Arc<str>,
    sink: Sink,
    known: HashSet<ObjectName>,
    /// The objects whose latest version could not be used.
    rejected: HashSet<ObjectName>,
    listing: Option<Listing<K>>,
    pause: Duration,
    failed: Option<Instant>,
    /// When the latest event came in.
    pub arrived: Instant,
}

struct Listing<K: Kind> {
    states: Vec<State<K>>,
    names: HashSet<ObjectName>,
}

impl<K: Kind> Watch<K> {
    pub fn new(
        api: Api<Watched<K>>,
        config: watcher::Config,
        node_name: Arc<str>,
        sink: Sink,
    ) -> Self {
        let config = config.page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
        Self {
            events: watcher::watcher(api.clone(), config.clone()).boxed(),
            api,
            config,
            node_name,
            sink,
            known: HashSet::new(),
            rejected: HashSet::new(),
            listing: None,
            pause: FIRST_PAUSE,
            failed: None,
            arrived: Instant::now(),
        }
    }

    pub async fn next(&mut self) -> Seen<K> {
        if let Some(failed) = self.failed.take() {
            // The jitter keeps a cluster's nodes from all coming back at once.
            let pause = self.pause.mul_f64(0.5 + fastrand::f64() / 2.0);
            tokio::time::sleep_until((failed + pause).into()).await;
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
        loop {
            let started = Instant::now();
            let event = match self.listing {
                Some(_) => tokio::time::timeout(PAGE_TIMEOUT, self.events.next())
                    .await
                    .ok()
                    .flatten(),
                None => self.events.next().await,
            };
            self.arrived = Instant::now();
            if self.listing.is_none() && self.arrived - started > LONGEST_PAUSE * 2 {
                self.pause = FIRST_PAUSE;
            }
            let seen = match event {
                Some(Ok(event)) => self.handle(event).await,
                Some(Err(error)) => Some(self.fail(Some(error))),
                None => Some(self.fail(None)),
            };
            if let Some(seen) = seen {
                return seen;
            }
        }
    }

    async fn handle(&mut self, event: Event<Watched<K>>) -> Option<Seen<K>> {
        match event {
            Event::Init => {
                self.listing = Some(Listing {
                    states: Vec::new(),
                    names: HashSet::new(),
                });
                None
            }
            Event::InitApply(object) => {
                let name = name_of(&object);
                let state = self.convert(&name, object).await;
                let listing = self.listing.as_mut()?;
                listing.names.insert(name);
                listing.states.extend(state);
                None
            }
            Event::InitDone => {
                let Listing { mut states, names } = self.listing.take()?;
                for name in mem::replace(&mut self.known, names) {
                    if !self.known.contains(&name) {
                        self.acquit(&name).await;
                        states.push((name, None));
                    }
                }
                Some(Seen::List(states))
            }
            Event::Apply(object) => {
                self.pause = FIRST_PAUSE;
                let name = name_of(&object);
                self.known.insert(name.clone());
                self.convert(&name, object).await.map(Seen::One)
            }
            Event::Delete(object) => {
                let name = name_of(&object);
                self.known.remove(&name);
                self.acquit(&name).await;
                Some(Seen::One((name, None)))
            }
        }
    }

    /// `None` for an object that cannot be used, whose last good version then stays in force.
    async fn convert(&mut self, name: &ObjectName, object: Watched<K>) -> Option<State<K>> {
        let uid = object.identity.uid.clone().unwrap_or_default();
        match object.convert(&self.node_name) {
            Ok(model) => {
                self.acquit(name).await;
                Some((name.clone(), model.map(Arc::new)))
            }
            Err(cause) => {
                let subject = Subject::Unusable(K::KIND, name.clone());
                let problem =
                    Reason::InvalidObject.because(format!("ignoring this version: {cause}"));
                self.rejected.insert(name.clone());
                self.sink
                    .send(Update::Report(Report::new(subject, &uid, vec![problem])))
                    .await;
                None
            }
        }
    }

    async fn acquit(&mut self, name: &ObjectName) {
        if self.rejected.remove(name) {
            let subject = Subject::Unusable(K::KIND, name.clone());
            self.sink
                .send(Update::Report(Report::new(subject, "", vec![])))
                .await;
        }
    }

    /// `None` stands for a list that took too long.
    fn fail(&mut self, error: Option<watcher::Error>) -> Seen<K> {
        use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};

        let (code, relist) = match &error {
            Some(InitialListFailed(kube::Error::Api(status))) => (status.code, false),
            // The watcher would ask for the same version for ever, also one that a restored
            // etcd does not have.
            Some(WatchStartFailed(kube::Error::Api(status)) | WatchError(status)) => {
                (status.code, !matches!(status.code, 429 | 503))
            }
            // An event was lost.
            Some(WatchFailed(kube::Error::SerdeError(_))) | None => (0, true),
            Some(_) => (0, false),
        };
        if relist {
            self.events = watcher::watcher(self.api.clone(), self.config.clone()).boxed();
        }
        let cause = error
            .as_ref()
            .map_or("the list timed out".to_owned(), |error| root_cause(error));
        match code {
            410 => tracing::info!("the watch of {}s has expired; listing again", K::KIND),
            _ => tracing::warn!("cannot watch {}s, trying again: {cause}", K::KIND),
        }
        if code == 410 {
            // The server is back after an outage, so the pause that has built up is over.
            self.pause = self.pause.min(FIRST_PAUSE * 4);
        }
        (self.listing, self.failed) = (None, Some(Instant::now()));
        Seen::Failure {
            forbidden: code == 403,
        }
    }
}

fn name_of<K>(object: &Watched<K>) -> ObjectName {
    let [namespace, name] = [&object.identity.namespace, &object.identity.name];
    ObjectName::new(
        namespace.as_deref().unwrap_or_default(),
        name.as_deref().unwrap_or_default(),
    )
}

/// kube's errors repeat their sources at every level.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
