//! One list-and-watch that never gives up.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use kube::Resource;
use kube::api::{ListParams, VersionMatch, WatchEvent, WatchParams};
use kube::core::Request;

use super::events::{Events, Heard};
use super::liveness::{PING_TIMEOUT, within};
use super::metrics::Contact;
use super::request::{self, Refusal};
use super::watched::{Kind, Watched};
use super::{Context, Freshness, list};
use crate::events::{Report, Subject};
use crate::model::{ObjectName, Reason};
use crate::source::Update;
use crate::source::wire::Convert;

/// Twice what the API server allows itself.
const LIST_TIMEOUT: Duration = Duration::from_secs(120);
const SHORTEST_WATCH: Duration = Duration::from_millis(250);
/// The jitter adds up to as much again, which keeps a cluster's nodes from all coming back at once.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_secs(5))
    .with_jitter()
    .without_max_times();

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

enum Progress {
    Unlisted(Freshness),
    /// Every change up to this version has been seen.
    Paused(String),
    Watching(String, Events),
}

pub struct Watch<K: Kind> {
    context: Context,
    collection: Request,
    selection: WatchParams,
    progress: Progress,
    known: HashSet<ObjectName>,
    /// The objects whose latest version could not be used.
    rejected: HashSet<ObjectName>,
    pauses: ExponentialBackoff,
    retry_at: Option<tokio::time::Instant>,
    /// The open watch may be with a server that has never had our version, and it has not spoken yet.
    is_in_doubt: bool,
    is_quiet: bool,
    contact: Arc<Contact>,
    /// When the latest event came in.
    pub arrived: Instant,
    kind: PhantomData<K>,
}

/// An object in the model's form, or why it has none.
struct Converted<K: Kind> {
    name: ObjectName,
    model: Result<Option<Arc<K::Model>>, Box<Report>>,
}

impl<K: Kind> Watch<K> {
    pub fn new(context: Context, namespace: Option<&str>, selection: WatchParams) -> Self {
        Self {
            progress: Progress::Unlisted(context.first_list),
            contact: context.metrics.contact(K::Api::plural(&()).into_owned()),
            context,
            collection: Request::new(K::Api::url_path(&(), namespace)),
            selection,
            known: HashSet::new(),
            rejected: HashSet::new(),
            pauses: BACKOFF.build(),
            retry_at: None,
            is_in_doubt: false,
            is_quiet: false,
            arrived: Instant::now(),
            kind: PhantomData,
        }
    }

    /// For a watch that the agent can do without: its failures are in no warning and no metric of contact.
    pub fn quietly(self) -> Self {
        Self {
            is_quiet: true,
            contact: Arc::default(),
            ..self
        }
    }

    /// Puts off the next request.
    pub fn pause(&mut self, length: Duration) {
        self.retry_at = Some(tokio::time::Instant::now() + length);
    }

    pub async fn next(&mut self) -> Seen<K> {
        if let Some(retry_at) = self.retry_at.take() {
            tokio::time::sleep_until(retry_at).await;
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
                let client = &self.context.client;
                let events =
                    Events::open(client, &self.collection, &self.selection, version).await?;
                self.progress = Progress::Watching(mem::take(version), events);
                return Ok(None);
            }
            Progress::Watching(version, events) => (version, events),
        };
        let started = tokio::time::Instant::now();
        let heard = events.next::<Watched<K>>(&self.context.liveness).await?;
        self.arrived = Instant::now();
        if mem::take(&mut self.is_in_doubt) && matches!(heard, Heard::Silence(_)) {
            require_version(&self.context, &self.collection, &self.selection, version).await?;
        }
        let (object, exists) = match heard {
            Heard::Event(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                (object, true)
            }
            Heard::Event(WatchEvent::Deleted(object)) => (object, false),
            Heard::Event(WatchEvent::Error(status)) => return Err(Refusal::from(*status).into()),
            Heard::Event(WatchEvent::Bookmark(bookmark)) => {
                *version = bookmark.metadata.resource_version;
                self.succeed(SystemTime::now());
                return Ok(None);
            }
            Heard::Silence(alive) => {
                self.succeed(alive);
                return Ok(None);
            }
            Heard::End(opened) => {
                self.progress = Progress::Paused(mem::take(version));
                self.contact.record(opened);
                self.is_in_doubt = true;
                // A server that ends every watch at once must not be asked in a tight loop.
                tokio::time::sleep_until(started + SHORTEST_WATCH).await;
                return Ok(None);
            }
        };
        if let Some(newer) = &object.identity.resource_version {
            version.clone_from(newer);
        }
        self.succeed(SystemTime::now());
        let state = if exists {
            let converted = Converted::new(object, &self.context.node_name);
            self.known.insert(converted.name.clone());
            self.accept(converted).await
        } else {
            let name = name_of(&object);
            self.known.remove(&name);
            self.clear_rejection(&name).await;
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
        let request = self.collection.list(&parameters)?;
        let (client, node_name) = (&self.context.client, &self.context.node_name);
        let mut objects = Vec::new();
        let read = async {
            let body = request::send(client, request).await?.into_body();
            list::read(body, |object| {
                objects.push(Converted::new(object, node_name))
            })
            .await
        };
        self.progress = Progress::Paused(within(LIST_TIMEOUT, read).await??);
        self.is_in_doubt = false;
        self.arrived = Instant::now();
        self.contact.record(SystemTime::now());

        let names = objects.iter().map(|object| object.name.clone()).collect();
        let mut states = Vec::with_capacity(objects.len());
        for object in objects {
            states.extend(self.accept(object).await);
        }
        for name in mem::replace(&mut self.known, names) {
            if !self.known.contains(&name) {
                self.clear_rejection(&name).await;
                states.push((name, None));
            }
        }
        Ok(Seen::List(states))
    }

    /// `None` for an object that cannot be used, whose last good version then stays in force.
    async fn accept(&mut self, Converted { name, model }: Converted<K>) -> Option<State<K>> {
        match model {
            Ok(model) => {
                self.clear_rejection(&name).await;
                Some((name, model))
            }
            Err(report) => {
                self.rejected.insert(name);
                self.context.sink.send(Update::Report(*report)).await;
                None
            }
        }
    }

    async fn clear_rejection(&mut self, name: &ObjectName) {
        if self.rejected.remove(name) {
            let report = Report::new(Subject::Unusable(K::KIND, name.clone()), "", vec![]);
            self.context.sink.send(Update::Report(report)).await;
        }
    }

    fn succeed(&mut self, at: SystemTime) {
        self.contact.record(at);
        self.pauses = BACKOFF.build();
    }

    fn fail(&mut self, error: &anyhow::Error) -> Seen<K> {
        let refusal = error.downcast_ref::<Refusal>();
        let code = refusal.map(|refusal| refusal.code);
        let has_gap = match code {
            // Asking for the same version again would never work after etcd was restored.
            Some(code) => !matches!(code, 401 | 429 | 502 | 503),
            // No server answers, as while etcd is restored. Afterwards the same version may mean other objects.
            None if matches!(self.progress, Progress::Paused(_)) => true,
            None => error.is::<serde_json::Error>(),
        };
        self.is_in_doubt = true;
        match &mut self.progress {
            Progress::Unlisted(_) | Progress::Paused(_) if !has_gap => {}
            Progress::Watching(version, _) if !has_gap => {
                self.progress = Progress::Paused(mem::take(version));
            }
            _ => self.progress = Progress::Unlisted(Freshness::Latest),
        }
        if code == Some(410) {
            tracing::info!("the watch of {}s has expired; listing again", K::KIND);
            // The server is back after an outage, so the pause that has built up is over.
            self.pauses = BACKOFF.with_min_delay(Duration::from_millis(500)).build();
        } else if self.is_quiet {
            tracing::debug!("cannot watch {}s: {}", K::KIND, error.root_cause());
        } else {
            // kube's errors repeat their sources at every level.
            let cause = error.root_cause();
            tracing::warn!("cannot watch {}s, trying again: {cause}", K::KIND);
        }
        let asked = refusal.map_or(Duration::ZERO, |refusal| refusal.retry_after);
        let pause = asked + self.pauses.next().unwrap_or_default();
        self.pause(pause);
        Seen::Failure {
            forbidden: code == Some(403),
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

/// Fails if the server is behind `version`, as after etcd was restored. It keeps a watch from the future open
/// and silent, but refuses such a list. This one is empty, and comes from its cache.
async fn require_version(
    context: &Context,
    collection: &Request,
    selection: &WatchParams,
    version: &str,
) -> Result<()> {
    let fields = selection.field_selector.as_deref();
    let parameters = ListParams::default()
        .fields(fields.unwrap_or("metadata.name=-"))
        .at(version)
        .matching(VersionMatch::NotOlderThan);
    let answer = request::send(&context.client, collection.list(&parameters)?);
    within(PING_TIMEOUT, answer).await?.map(drop)
}

fn name_of<K>(object: &Watched<K>) -> ObjectName {
    let [namespace, name] = [&object.identity.namespace, &object.identity.name];
    ObjectName::new(
        namespace.as_deref().unwrap_or_default(),
        name.as_deref().unwrap_or_default(),
    )
}
