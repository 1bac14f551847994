//! One list-and-watch that never gives up.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures::StreamExt;
use futures::stream::BoxStream;
use kube::Api;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::core::Request;

use super::watched::{Kind, Watched};
use super::{Context, Freshness, list};
use crate::events::{Report, Subject};
use crate::model::{ObjectName, Reason};
use crate::source::Update;
use crate::source::wire::Convert;

/// The server ends each watch after this long.
const WATCH_SECONDS: u32 = 40;
/// A watch that stays silent for longer is dead, even if a balancer still answers keep-alives.
const LONGEST_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);
/// Twice what the API server allows itself.
const LIST_TIMEOUT: Duration = Duration::from_secs(120);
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

enum Progress<K> {
    Unlisted(Freshness),
    /// Every change up to this version has been seen.
    Paused(String),
    Watching(
        String,
        BoxStream<'static, kube::Result<WatchEvent<Watched<K>>>>,
    ),
}

pub struct Watch<K: Kind> {
    context: Context,
    api: Api<Watched<K>>,
    selection: WatchParams,
    progress: Progress<K>,
    known: HashSet<ObjectName>,
    /// The objects whose latest version could not be used.
    rejected: HashSet<ObjectName>,
    pause: Duration,
    failed: Option<Instant>,
    /// When the latest event came in.
    pub arrived: Instant,
}

/// An object in the model's form, or why it has none.
struct Converted<K: Kind> {
    name: ObjectName,
    model: Result<Option<Arc<K::Model>>, Box<Report>>,
}

impl<K: Kind> Watch<K> {
    pub fn new(context: Context, api: Api<Watched<K>>, selection: WatchParams) -> Self {
        Self {
            progress: Progress::Unlisted(context.first_list),
            context,
            api,
            selection: selection.timeout(WATCH_SECONDS),
            known: HashSet::new(),
            rejected: HashSet::new(),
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
            match self.step().await {
                Ok(None) => {}
                Ok(Some(seen)) => return seen,
                Err(error) => return self.fail(&error),
            }
        }
    }

    async fn step(&mut self) -> Result<Option<Seen<K>>> {
        let (version, events) = match &mut self.progress {
            &mut Progress::Unlisted(freshness) => return self.list(freshness).await.map(Some),
            Progress::Paused(version) => {
                let events = self.api.watch(&self.selection, version);
                let events = within(LONGEST_SILENCE, events).await??.boxed();
                self.progress = Progress::Watching(mem::take(version), events);
                return Ok(None);
            }
            Progress::Watching(version, events) => (version, events),
        };
        let started = tokio::time::Instant::now();
        let event = within(LONGEST_SILENCE, events.next()).await?.transpose()?;
        self.arrived = Instant::now();
        let (object, exists) = match event {
            Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => (object, true),
            Some(WatchEvent::Deleted(object)) => (object, false),
            Some(WatchEvent::Error(status)) => return Err(kube::Error::Api(status).into()),
            Some(WatchEvent::Bookmark(bookmark)) => {
                (*version, self.pause) = (bookmark.metadata.resource_version, FIRST_PAUSE);
                return Ok(None);
            }
            None => {
                self.progress = Progress::Paused(mem::take(version));
                // A server that ends every watch at once must not be asked in a tight loop.
                tokio::time::sleep_until(started + FIRST_PAUSE).await;
                return Ok(None);
            }
        };
        if let Some(newer) = &object.identity.resource_version {
            version.clone_from(newer);
        }
        self.pause = FIRST_PAUSE;
        let state = if exists {
            let converted = Converted::new(object, &self.context.node_name);
            self.known.insert(converted.name.clone());
            self.accept(converted).await
        } else {
            let name = name_of(&object);
            self.known.remove(&name);
            self.acquit(&name).await;
            Some((name, None))
        };
        Ok(state.map(Seen::One))
    }

    async fn list(&mut self, freshness: Freshness) -> Result<Seen<K>> {
        let mut parameters = ListParams {
            label_selector: self.selection.label_selector.clone(),
            field_selector: self.selection.field_selector.clone(),
            ..ListParams::default()
        };
        if freshness == Freshness::Cached {
            parameters = parameters.match_any();
        }
        let request = Request::new(self.api.resource_url()).list(&parameters)?;
        let (client, node_name) = (&self.context.client, &self.context.node_name);
        let mut objects = Vec::new();
        let read = async {
            let body = client.request_stream(request).await?;
            list::read(body, |object| {
                objects.push(Converted::new(object, node_name))
            })
            .await
        };
        self.progress = Progress::Paused(within(LIST_TIMEOUT, read).await??);
        self.arrived = Instant::now();

        let names = objects.iter().map(|object| object.name.clone()).collect();
        let mut states = Vec::with_capacity(objects.len());
        for object in objects {
            states.extend(self.accept(object).await);
        }
        for name in mem::replace(&mut self.known, names) {
            if !self.known.contains(&name) {
                self.acquit(&name).await;
                states.push((name, None));
            }
        }
        Ok(Seen::List(states))
    }

    /// `None` for an object that cannot be used, whose last good version then stays in force.
    async fn accept(&mut self, Converted { name, model }: Converted<K>) -> Option<State<K>> {
        match model {
            Ok(model) => {
                self.acquit(&name).await;
                Some((name, model))
            }
            Err(report) => {
                self.rejected.insert(name);
                self.context.sink.send(Update::Report(*report)).await;
                None
            }
        }
    }

    async fn acquit(&mut self, name: &ObjectName) {
        if self.rejected.remove(name) {
            let report = Report::new(Subject::Unusable(K::KIND, name.clone()), "", vec![]);
            self.context.sink.send(Update::Report(report)).await;
        }
    }

    fn fail(&mut self, error: &anyhow::Error) -> Seen<K> {
        let (code, has_gap) = match error.downcast_ref() {
            // Asking for the same version again would never work after etcd was restored.
            Some(kube::Error::Api(status)) => (status.code, !matches!(status.code, 429 | 503)),
            Some(kube::Error::SerdeError(_)) => (0, true),
            _ => (0, false),
        };
        match &mut self.progress {
            Progress::Unlisted(_) | Progress::Paused(_) if !has_gap => {}
            Progress::Watching(version, _) if !has_gap => {
                self.progress = Progress::Paused(mem::take(version));
            }
            _ => self.progress = Progress::Unlisted(Freshness::Latest),
        }
        if code == 410 {
            tracing::info!("the watch of {}s has expired; listing again", K::KIND);
            // The server is back after an outage, so the pause that has built up is over.
            self.pause = self.pause.min(FIRST_PAUSE * 4);
        } else {
            // kube's errors repeat their sources at every level.
            let cause = error.root_cause();
            tracing::warn!("cannot watch {}s, trying again: {cause}", K::KIND);
        }
        self.failed = Some(Instant::now());
        Seen::Failure {
            forbidden: code == 403,
        }
    }
}

impl<K: Kind> Converted<K> {
    fn new(mut object: Watched<K>, node_name: &str) -> Self {
        let (name, uid) = (name_of(&object), object.identity.uid.take());
        let model = object.convert(node_name).map_err(|cause| {
            let subject = Subject::Unusable(K::KIND, name.clone());
            let problem = Reason::InvalidObject.because(format!("ignoring this version: {cause}"));
            Report::new(subject, &uid.unwrap_or_default(), vec![problem]).into()
        });
        Self {
            model: model.map(|model| model.map(Arc::new)),
            name,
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

async fn within<T>(limit: Duration, answer: impl Future<Output = T>) -> Result<T> {
    let answer = tokio::time::timeout(limit, answer).await;
    answer.map_err(|_| anyhow!("the API server has not answered in {limit:?}"))
}
