//! The whole lab: how it is chosen and built, and how its objects are changed.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::sandbox::Sandbox;
use crate::store::Store;
use crate::{
    Addresses, ApiServer, Channel, Cni, Family, Host, Node, Port, Proxy, SERVER_PORT, Service,
    Source, Stack, eventually, merge, network, node,
};

#[derive(Clone, Debug, Default)]
pub struct Builder {
    cni: Cni,
    stack: Stack,
    source: Source,
    proxy: Proxy,
    flags: Vec<String>,
    proxies: usize,
}

impl Builder {
    pub fn cni(self, cni: Cni) -> Self {
        Self { cni, ..self }
    }

    pub fn stack(self, stack: Stack) -> Self {
        Self { stack, ..self }
    }

    /// A lab for kube-proxy has an API server whatever this says.
    pub fn source(self, source: Source) -> Self {
        Self { source, ..self }
    }

    pub fn proxy(self, proxy: Proxy) -> Self {
        Self { proxy, ..self }
    }

    /// Adds a flag, written as `--name=value`, for every node's proxy.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Adds a flag for the agent alone, unless that flag is set already.
    pub fn agent_default(mut self, flag: &str) -> Self {
        if let Proxy::Agent(_) = self.proxy {
            self.flags = node::overlay(vec![flag.to_owned()], &self.flags);
        }
        self
    }

    /// Starts the proxy on the first `count` nodes only, or with 0 on none.
    pub fn proxies(self, count: usize) -> Self {
        Self {
            proxies: count,
            ..self
        }
    }

    /// Builds the lab and waits for its proxies. Its files and mounts are visible to the calling
    /// thread, and to the threads and processes that it starts afterwards.
    pub fn start(self) -> Result<Lab> {
        let sandbox = Arc::new(Sandbox::new(self.cni, self.stack)?);
        self.build(&sandbox).inspect_err(|_| print_logs(&sandbox))
    }

    /// Runs `test` in a new lab, and prints the ends of the logs if it fails.
    pub fn run(self, test: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
        let lab = self.start()?;
        test(&lab).inspect_err(|_| print_logs(&lab.router.sandbox))
    }

    fn build(self, sandbox: &Arc<Sandbox>) -> Result<Lab> {
        let router = Arc::new(network::router(sandbox)?);
        let store = if self.source == Source::Api || matches!(self.proxy, Proxy::KubeProxy(_)) {
            Store::Api(Box::new(ApiServer::launch(&router)?))
        } else {
            let directory = sandbox.directory.join("manifests");
            fs::create_dir(&directory)?;
            Store::Files(directory)
        };
        let [first, second, third] = thread::scope(|scope| {
            let node = |number| {
                Node::new(
                    &router,
                    number,
                    store.flag(),
                    (self.proxy.clone(), self.flags.clone()),
                )
            };
            network::NODES
                .map(|number| scope.spawn(move || node(number)))
                .map(|thread| thread.join().expect("building a node does not panic"))
        });
        let lab = Lab {
            nodes: [first?, second?, third?],
            outside: network::outside(&router)?,
            router,
            store,
            marker: Service::cluster_ip(),
            settles: AtomicU16::new(0),
        };
        lab.await_network()?;
        if let Store::Api(api) = &lab.store {
            api.await_ready()?;
        }
        lab.nodes
            .iter()
            .try_for_each(|node| lab.apply(&node.object()))?;
        let with_proxy = &lab.nodes[..self.proxies];
        with_proxy
            .iter()
            .try_for_each(|node| node.start_proxy(&[]))?;
        with_proxy.iter().try_for_each(Node::await_proxy)?;
        lab.settle()?;
        Ok(lab)
    }
}

pub struct Lab {
    pub nodes: [Node; 3],
    /// A client on the nodes' network that is no part of the cluster.
    pub outside: Host,
    /// The switch and default gateway, where the API server runs.
    pub router: Arc<Host>,
    store: Store,
    marker: Service,
    settles: AtomicU16,
}

impl Lab {
    /// By default: routed veths, both families, and on all three nodes the agent, reading files.
    pub fn builder() -> Builder {
        Builder::default().proxies(3)
    }

    pub fn cni(&self) -> Cni {
        self.router.sandbox.cni
    }

    pub fn stack(&self) -> Stack {
        self.router.sandbox.stack
    }

    pub fn families(&self) -> impl Iterator<Item = Family> + Clone + use<> {
        self.stack().families().iter().copied()
    }

    /// TCP and UDP in each family.
    pub fn channels(&self) -> impl Iterator<Item = Channel> + Clone + use<> {
        self.families()
            .flat_map(|family| [family.tcp(), family.udp()])
    }

    /// Scratch space that goes with the lab.
    pub fn directory(&self) -> &Path {
        &self.router.sandbox.directory
    }

    pub fn api(&self) -> Result<&ApiServer> {
        match &self.store {
            Store::Api(api) => Ok(api),
            Store::Files(_) => bail!("this lab has no API server"),
        }
    }

    /// The directory that the agents watch.
    pub fn manifests(&self) -> Result<&Path> {
        match &self.store {
            Store::Files(directory) => Ok(directory),
            Store::Api(_) => bail!("this lab's proxies watch an API server"),
        }
    }

    /// A host with no devices, for the caller to wire up. On a node, it shares that node's cgroup.
    pub fn add_host(&self, name: &str, ip: Addresses, on: Option<&Node>) -> Result<Host> {
        Host::new(
            &self.router.sandbox,
            name,
            ip,
            on.and_then(|node| node.node),
        )
    }

    /// Creates or replaces any object, and does not wait for the proxies.
    pub fn apply(&self, object: &Value) -> Result<()> {
        self.store.apply(object)
    }

    /// Deletes any object, and does not wait for the proxies.
    pub fn remove(&self, object: &Value) -> Result<()> {
        self.store.delete(object)
    }

    /// Stores [`Node::object`] with a merge patch laid over it, which undoes any earlier patch.
    pub fn set_node(&self, node: &Node, patch: Value) -> Result<()> {
        let mut object = node.object();
        merge(&mut object, &patch);
        self.apply(&object)
    }

    /// Writes a Service and its slices, and does not wait for the proxies.
    pub fn write(&self, service: &Service) -> Result<()> {
        service
            .objects(self.stack())
            .iter()
            .try_for_each(|object| self.apply(object))
    }

    /// Writes a Service and its slices, and waits until they are in effect.
    pub fn create(&self, service: Service) -> Result<Service> {
        self.write(&service)?;
        self.settle()?;
        Ok(service)
    }

    /// Changes a Service, and waits until that is in effect.
    pub fn update(
        &self,
        service: &mut Service,
        change: impl FnOnce(Service) -> Service,
    ) -> Result<()> {
        *service = self.create(change(service.clone()))?;
        Ok(())
    }

    /// Deletes a Service and its slices, and waits until that is in effect.
    pub fn delete(&self, service: &Service) -> Result<()> {
        service
            .objects(self.stack())
            .iter()
            .try_for_each(|object| self.remove(object))?;
        self.settle()
    }

    /// Waits until every running proxy has applied the Services and slices written so far.
    pub fn settle(&self) -> Result<()> {
        // A proxy may apply the first marker ahead of earlier changes in the same batch.
        self.pass_marker()?;
        self.pass_marker()
    }

    /// Renames a marker Service's port, which takes a change in the watches of both kinds, and waits
    /// for the new port to answer each node's first pod, and the node itself, which netfilter serves.
    fn pass_marker(&self) -> Result<()> {
        let mut running = self.nodes.iter().filter(|node| node.has_proxy()).peekable();
        if running.peek().is_none() {
            return Ok(());
        }
        let port = 1 + self.settles.fetch_add(1, Ordering::Relaxed);
        let ports = vec![Port::new(
            &format!("settle-{port}"),
            "UDP",
            port,
            SERVER_PORT,
        )];
        let marker = self
            .marker
            .clone()
            .ports(ports)
            .backends(&[&self.nodes[2].pods[1]]);
        self.write(&marker)?;
        for node in running {
            for family in self.families() {
                let request = marker.on_cluster_ip(family.udp()).impatient();
                for client in [&node.pods[0], node] {
                    node.while_proxy_runs(|| client.answer(request).map(drop))
                        .with_context(|| format!("a new Service is not served to {client}"))?;
                }
            }
        }
        Ok(())
    }

    /// A new link takes up to a second to pass packets.
    fn await_network(&self) -> Result<()> {
        for node in &self.nodes {
            for family in self.families() {
                for pod in &node.pods {
                    for server in [&self.outside, &self.nodes[2].pods[1]] {
                        eventually(|| pod.answer(server.direct(family.udp()).impatient()))?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            print_logs(&self.router.sandbox);
        }
    }
}

/// Prints the last `LAB_LOG_LINES` lines of each log.
fn print_logs(sandbox: &Sandbox) {
    let count = env::var("LAB_LOG_LINES")
        .ok()
        .and_then(|count| count.parse().ok())
        .unwrap_or(15);
    for entry in fs::read_dir(sandbox.logs()).into_iter().flatten().flatten() {
        let log = fs::read(entry.path()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        eprintln!("--- {}", entry.file_name().display());
        for line in log.lines().skip(log.lines().count().saturating_sub(count)) {
            eprintln!("{line}");
        }
    }
}
