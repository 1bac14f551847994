//! `proxy-agent cleanup cluster`, which uninstalls. Each step may be repeated, so a run that was cut
//! short is finished by the next.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::Selector;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::daemon_sets::{self, AGENT, CLEANUP};
use super::{Progress, say};
use crate::cli::runtime::block_on;
use crate::config::{Flags, Source, parse};
use crate::source::api;

const KUBE_PROXY: &str = "kube-proxy";
/// The Job that runs this, and its rights.
const UNINSTALL: &str = "ebpf-proxy-uninstall";
const POD_ACCESS: &str = "ebpf-proxy-pods";

/// On the agent's DaemonSet, for a Job whose flags cannot be changed.
const FORCE: &str = "ebpf-proxy/force-uninstall";

/// With no proxy to take over, no node is cleaned until the agent's DaemonSet has stayed away this long.
const HOLD: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const SCHEDULING_TIMEOUT: Duration = Duration::from_secs(180);
const NODES_NAMED: usize = 10;

#[derive(Args)]
#[command(mut_args = |flag| {
    let is_used = ["config", "kubeconfig", "master", "namespace", "drain", "force", "keep_rbac"].contains(&flag.get_id().as_str());
    flag.hide(!is_used)
})]
pub struct Cluster {
    /// Where the DaemonSet ebpf-proxy is
    #[arg(long, short, default_value = "kube-system")]
    namespace: String,
    /// How long each node waits for its open connections to end
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse::duration)]
    drain: Duration,
    /// Uninstall even if there is no kube-proxy to hand the nodes back to
    #[arg(long)]
    force: bool,
    /// For the chart, whose hooks only Helm may start.
    #[arg(long, value_name = "NAME")]
    unless_config_map: Option<String>,
    /// Leave the service accounts and roles, for Helm to delete
    #[arg(long)]
    keep_rbac: bool,
    /// The proxy's own, so that the API server is found in the same way.
    #[command(flatten)]
    flags: Flags,
}

impl Cluster {
    pub fn run(self) -> Result<()> {
        let (startup, _) = self.flags.resolve()?;
        let Source::Api { kubeconfig, master } = startup.config.source else {
            bail!("--from-files has no cluster: run `proxy-agent cleanup` on the node");
        };
        block_on(async {
            let client = api::client(
                kubeconfig.as_deref(),
                master.as_deref(),
                api::Metrics::default(),
            )
            .await?;
            self.ensure_wanted(&client).await?;
            if !self.keep_rbac {
                self.ensure_namespace(&client).await?;
            }
            self.clean_nodes(&client).await?;
            if !self.keep_rbac {
                self.delete_rbac(&client).await?;
            }
            Ok(())
        })
    }

    async fn ensure_wanted(&self, client: &Client) -> Result<()> {
        let (namespace, Some(name)) = (&self.namespace, &self.unless_config_map) else {
            return Ok(());
        };
        let found = get(
            &Api::<ConfigMap>::namespaced(client.clone(), namespace),
            name,
        )
        .await?;
        ensure!(
            found.is_none(),
            "nothing was removed: the ConfigMap {namespace}/{name} shows that the chart's hooks were applied \
             like its other objects. Render it with --no-hooks, delete the Job {UNINSTALL}, and only then \
             that ConfigMap"
        );
        Ok(())
    }

    /// The roles are in no namespace, and agents that run in another would lose them.
    async fn ensure_namespace(&self, client: &Client) -> Result<()> {
        let binding = get(&Api::<ClusterRoleBinding>::all(client.clone()), AGENT).await?;
        let subjects = binding.and_then(|it| it.subjects).unwrap_or_default();
        let namespaces = Vec::from_iter(subjects.into_iter().filter_map(|it| it.namespace));
        match namespaces.first() {
            Some(other) if !namespaces.contains(&self.namespace) => bail!(
                "nothing was removed: ebpf-proxy is installed in {other}, and not in {}. Give --namespace={other}",
                self.namespace
            ),
            _ => Ok(()),
        }
    }

    async fn clean_nodes(&self, client: &Client) -> Result<()> {
        let namespace = &self.namespace;
        let ours = Api::<DaemonSet>::namespaced(client.clone(), namespace);
        if let Some(agent) = get(&ours, AGENT).await? {
            let is_forced = self.force
                || agent
                    .annotations()
                    .get(FORCE)
                    .is_some_and(|it| it == "true");
            let obstacle = bring_back_kube_proxy(client, &agent).await?;
            if let Some(obstacle) = obstacle.filter(|_| !is_forced) {
                bail!(
                    "nothing was removed: {obstacle}, so Services would stop. Let kube-proxy run on the agent's nodes, \
                     or force the uninstall with --force or with \
                     `kubectl -n {namespace} annotate daemonset {AGENT} {FORCE}=true`"
                );
            }
            let cleanup = daemon_sets::cleanup(&agent, self.drain, obstacle.is_none())?;
            // The pods of an earlier one may have finished before this agent came.
            delete(&ours, CLEANUP).await?;
            let created = ours.create(&PostParams::default(), &cleanup).await;
            created.with_context(|| format!("cannot create the DaemonSet {CLEANUP}"))?;
            delete(&ours, AGENT).await?;
        } else if get(&ours, CLEANUP).await?.is_none() {
            say(&format!(
                "there is no DaemonSet {namespace}/{AGENT}, so no node was cleaned. If it was deleted by hand, \
                 install it again and then uninstall"
            ));
            return Ok(());
        }
        if !await_cleanup(client, &ours).await {
            delete(&ours, CLEANUP).await?;
            bail!(
                "the uninstall has stopped, since something has applied the DaemonSet {AGENT} again. Each node \
                 is served by an agent or by kube-proxy. Suspend whatever applies it, such as Argo CD or \
                 Flux, and uninstall again"
            );
        }
        say("every node is clean");
        restart_kube_proxy(client).await?;
        delete(&ours, CLEANUP).await
    }

    async fn delete_rbac(&self, client: &Client) -> Result<()> {
        let roles = Api::<ClusterRole>::all(client.clone());
        let bindings = Api::<ClusterRoleBinding>::all(client.clone());
        let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &self.namespace);
        for name in [AGENT, POD_ACCESS] {
            delete(&bindings, name).await?;
            delete(&roles, name).await?;
        }
        delete(&accounts, AGENT).await?;

        // The Job has no rights after it has deleted the first of its own objects. So that one is
        // made the owner of the others, and the garbage collector takes them.
        let Some(role) = get(&roles, UNINSTALL).await? else {
            return Ok(());
        };
        let owned = Patch::Merge(json!({"metadata": {"ownerReferences": [role.owner_ref(&())]}}));
        let jobs = Api::<Job>::namespaced(client.clone(), &self.namespace);
        let params = PatchParams::default();
        unless_gone(bindings.patch(UNINSTALL, &params, &owned).await)
            .and(unless_gone(
                accounts.patch(UNINSTALL, &params, &owned).await,
            ))
            .and(unless_gone(jobs.patch(UNINSTALL, &params, &owned).await))
            .with_context(|| format!("cannot set the owner of the objects named {UNINSTALL}"))?;
        delete(&roles, UNINSTALL).await
    }
}

/// Returns whether every node is clean. It gives up if the agent's DaemonSet comes back.
async fn await_cleanup(client: &Client, ours: &Api<DaemonSet>) -> bool {
    let started = Instant::now();
    wait_until(async || {
        let agent = get(ours, AGENT).await?;
        if agent.is_some_and(|it| it.metadata.deletion_timestamp.is_none()) {
            return Ok(false);
        }
        let mut cleanup = ours.get(CLEANUP).await?;
        if let Some(patch) = daemon_sets::release(&cleanup) {
            ensure!(
                started.elapsed() >= HOLD,
                "something may yet apply {AGENT} again"
            );
            cleanup = ours
                .patch(CLEANUP, &PatchParams::default(), &Patch::Merge(patch))
                .await?;
        }
        let Some(progress) = daemon_sets::unfinished(&cleanup) else {
            return Ok(true);
        };
        let busy = nodes_of(client, &cleanup, |pod| !is_ready(pod)).await?;
        bail!("{progress}; still at work: {}", some_of(busy.iter()))
    })
    .await
}

/// Returns why the nodes cannot be handed back, if so. It does not wait for the pods to run: the agents must
/// go first, or kube-proxy finds the ports of its health checks taken.
async fn bring_back_kube_proxy(client: &Client, agent: &DaemonSet) -> Result<Option<&'static str>> {
    let api = Api::<DaemonSet>::namespaced(client.clone(), "kube-system");
    let Some(kube_proxy) = get(&api, KUBE_PROXY).await? else {
        return Ok(Some(
            "there is no DaemonSet kube-system/kube-proxy to hand the nodes back to",
        ));
    };
    if let Some(patch) = daemon_sets::without_our_labels(&kube_proxy) {
        let params = PatchParams::default();
        let patched = api.patch(KUBE_PROXY, &params, &Patch::Merge(patch)).await;
        patched.context("cannot change which nodes the DaemonSet kube-proxy runs on")?;
        say("kube-proxy's DaemonSet no longer selects nodes by our labels");
    }
    let obstacle = wait_until(async || {
        // A node selector that nothing matches is the usual way to turn it off.
        if daemon_sets::has_no_node(&api.get(KUBE_PROXY).await?) && !daemon_sets::has_no_node(agent)
        {
            return Ok(Some("the DaemonSet kube-system/kube-proxy selects no node"));
        }
        let ours = nodes_of(client, agent, |_| true).await?;
        let theirs = nodes_of(client, &kube_proxy, |_| true).await?;
        ensure!(
            ours.is_subset(&theirs),
            "kube-proxy has no pod on {}",
            some_of(ours.difference(&theirs))
        );
        Ok(None)
    });
    Ok(timeout(SCHEDULING_TIMEOUT, obstacle)
        .await
        .unwrap_or(Some("kube-proxy does not come back to every node")))
}

/// It has started while `nf_conntrack_tcp_be_liberal` was on, and so left out its rule that drops invalid
/// packets. Its rules serve on during a restart.
async fn restart_kube_proxy(client: &Client) -> Result<()> {
    let api = Api::<DaemonSet>::namespaced(client.clone(), "kube-system");
    let annotations = json!({"kubectl.kubernetes.io/restartedAt": Timestamp::now().to_string()});
    let patch = json!({"spec": {"template": {"metadata": {"annotations": annotations}}}});
    let params = PatchParams::default();
    let patched = unless_gone(api.patch(KUBE_PROXY, &params, &Patch::Merge(patch)).await);
    if patched.context("cannot restart the DaemonSet kube-proxy")? {
        say("kube-proxy is restarting, to find the sysctls as they were");
    }
    Ok(())
}

/// The nodes that have a wanted pod of this DaemonSet.
async fn nodes_of(
    client: &Client,
    daemon_set: &DaemonSet,
    is_wanted: impl Fn(&Pod) -> bool,
) -> Result<BTreeSet<String>> {
    let spec = daemon_set.spec.as_ref().context("it has no spec")?;
    let selection = ListParams::default()
        .labels_from(&Selector::try_from(spec.selector.clone())?)
        .match_any();
    let api = Api::<Pod>::namespaced(client.clone(), &daemon_set.namespace().unwrap_or_default());
    let pods = api.list(&selection).await?.into_iter().filter(is_wanted);
    Ok(pods.filter_map(|pod| pod.spec?.node_name).collect())
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn some_of<'a>(nodes: impl Iterator<Item = &'a String>) -> String {
    let mut names: Vec<_> = nodes.map(String::as_str).collect();
    if names.len() > NODES_NAMED {
        names.splice(NODES_NAMED.., ["and more"]);
    }
    names.join(", ")
}

/// A failed request is one more reason to wait.
async fn wait_until<T>(check: impl AsyncFn() -> Result<T>) -> T {
    let mut progress = Progress::default();
    loop {
        match timeout(REQUEST_TIMEOUT, check()).await {
            Ok(Ok(outcome)) => return outcome,
            Ok(Err(reason)) => progress.say(format!("waiting: {}", reason.root_cause())),
            Err(_) => progress.say("waiting: the API server does not answer".into()),
        }
        sleep(POLL_PERIOD).await;
    }
}

trait Object: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> Object for K {}

async fn get<K: Object>(api: &Api<K>, name: &str) -> Result<Option<K>> {
    let found = api.get_opt(name).await;
    found.with_context(|| format!("cannot read the {} {name}", K::kind(&())))
}

async fn delete<K: Object>(api: &Api<K>, name: &str) -> Result<()> {
    let kind = K::kind(&());
    let deleted = unless_gone(api.delete(name, &DeleteParams::background()).await);
    if deleted.with_context(|| format!("cannot delete the {kind} {name}"))? {
        say(&format!("deleted the {kind} {name}"));
    }
    Ok(())
}

/// Whether the object was there.
fn unless_gone<T>(result: kube::Result<T>) -> kube::Result<bool> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
        result => result.map(|_| true),
    }
}
