//! A watch of Pods for each Service that needs them, by its selector and in its namespace; and one of this
//! node's Pods, for the weights that no Service reads.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::api::WatchParams;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::Context;
use super::watch::{Seen, State, Watch};
use crate::model::{Change, Labels, ObjectName, Pod, Service, WeightedPods};
use crate::source::wire;

const FORBIDDEN: &str =
    "the agent may not list and watch Pods; apply the RBAC in manifests/pod-access";

/// An API server that is starting refuses everyone for a moment, which must not drop known weights.
const EXCUSED_REFUSALS: u32 = 4;

/// Most clusters do not let the agent read Pods, so it seldom asks again.
const SECONDS_AFTER_REFUSAL: Range<u64> = 15 * 60..30 * 60;

/// Held by a watch until it has listed or failed once. Its receiver ends when none is left.
pub type Pending = mpsc::Sender<()>;

pub struct PodWatches {
    context: Context,
    running: HashMap<ObjectName, Running>,
}

struct Running {
    selector: Labels,
    task: JoinHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl PodWatches {
    pub fn new(context: Context) -> Self {
        Self {
            context,
            running: HashMap::new(),
        }
    }

    /// Starts, replaces or stops the Service's watch. Returns the change that a stop makes.
    pub async fn follow(
        &mut self,
        name: &ObjectName,
        service: Option<&Service>,
        pending: Option<&Pending>,
    ) -> Option<Change> {
        let wanted = service.and_then(|service| service.steering.pod_selector.as_ref());
        if wanted == self.running.get(name).map(|running| &running.selector) {
            return None;
        }
        if let Some(mut old) = self.running.remove(name) {
            // Once it has ended, nothing of its can arrive after what comes next.
            old.task.abort();
            let _ = (&mut old.task).await;
        }
        let Some(selector) = wanted.cloned() else {
            return Some(Change::Pods(name.clone(), None));
        };
        let pairs: Vec<_> = selector
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        let selection = WatchParams::default().labels(&pairs.join(","));
        let watch = Watch::new(self.context.clone(), Some(name.namespace()), selection);
        let task = tokio::spawn(watch_pods(
            self.context.clone(),
            name.clone(),
            watch,
            pending.cloned(),
        ));
        self.running
            .insert(name.clone(), Running { selector, task });
        None
    }
}

async fn watch_pods(
    context: Context,
    service: ObjectName,
    mut watch: Watch<wire::Pod>,
    mut pending: Option<Pending>,
) {
    let mut pods = BTreeMap::new();
    let mut excuses = 0;
    loop {
        let states = match watch.next().await {
            Seen::List(states) => {
                excuses = EXCUSED_REFUSALS;
                Ok(states)
            }
            // Most of a Pod's updates are to its status, and mean nothing here.
            Seen::One((name, pod)) if pods.get(&name) == pod.as_ref() => continue,
            Seen::One(state) => Ok(vec![state]),
            Seen::Failure { forbidden: true } if excuses > 0 => {
                excuses -= 1;
                continue;
            }
            Seen::Failure { forbidden: true } => Err(FORBIDDEN.to_owned()),
            Seen::Failure { forbidden: false } => continue,
        };
        let all = states.map(|states| {
            update(&mut pods, states);
            pods.values().map(Arc::clone).collect()
        });
        let change = Change::Pods(service.clone(), Some(all));
        context.sink.changes(vec![change], Instant::now()).await;
        drop(pending.take());
    }
}

/// The API server finds a node's Pods by an index, as for its kubelet, and sends each change to one agent.
pub async fn watch_own_pods(context: &Context) -> Infallible {
    let selection = WatchParams::default().fields(&format!("spec.nodeName={}", context.node_name));
    let mut watch = context.watch_all::<wire::Pod>(selection).quietly();
    let (mut pods, mut sent, mut excuses) = (BTreeMap::new(), WeightedPods::default(), 0);
    loop {
        match watch.next().await {
            Seen::List(states) => {
                excuses = EXCUSED_REFUSALS;
                update(&mut pods, states);
            }
            Seen::One(state) => update(&mut pods, [state]),
            Seen::Failure { forbidden: true } if excuses > 0 => excuses -= 1,
            Seen::Failure { forbidden: true } => {
                pods.clear();
                watch.pause(Duration::from_secs(fastrand::u64(SECONDS_AFTER_REFUSAL)));
            }
            Seen::Failure { forbidden: false } => {}
        }
        let weighted = WeightedPods::among(&pods);
        if weighted != sent {
            sent = weighted.clone();
            let change = Change::WeightedPods(weighted);
            context.sink.changes(vec![change], Instant::now()).await;
        }
    }
}

fn update(
    pods: &mut BTreeMap<ObjectName, Arc<Pod>>,
    states: impl IntoIterator<Item = State<wire::Pod>>,
) {
    for (name, pod) in states {
        match pod {
            Some(pod) => pods.insert(name, pod),
            None => pods.remove(&name),
        };
    }
}
