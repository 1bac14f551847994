//! The running proxy: wires the source, the model, the datapath and the servers together.

mod driver;
mod engine;
pub mod memory;
mod metrics;
pub(crate) mod query;
mod service_maps;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use futures::future::BoxFuture;
use prometheus_client::registry::Registry;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinSet, spawn_blocking};

use self::driver::Driver;
use self::engine::Engine;
use self::query::status::{Api, Status};
use crate::bpf::pins::has_links;
use crate::config::{Config, Source};
use crate::datapath::follow::follow;
use crate::datapath::growth::SharedDatapath;
use crate::datapath::{Datapath, budget};
use crate::events::{Outbox, Reporter};
use crate::health::Health;
use crate::programmer::Programmer;
use crate::reconcile::Reconciler;
use crate::source::api::{self, Freshness, learnt};
use crate::source::files::Files;
use crate::source::{self, Sink};
use crate::takeover::Takeover;
use crate::takeover::lease::Lease;
use crate::tunnel::{self, Tunnel};
use crate::{by_netfilter, fast_path, http, netfilter, rules};

/// How long attaching waits for the Node. After that, what is pinned stands in for it.
const NODE_WAIT: Duration = Duration::from_secs(2);

/// Runs until it fails or is dropped. Either way, the programs stay attached and go on serving.
pub async fn run(config: &Config) -> Result<Infallible> {
    let mut config = config.clone();
    budget::fit(&mut config.datapath)?;
    let config = &config;
    let pin_path = &config.datapath.pin_path;
    let (sink, updates) = source::channel();
    let wants_nodes = sink.wants_nodes.clone();
    let api_servers = sink.api_servers.subscribe();
    let mut registry = Registry::default();
    let (source, outbox, api) =
        open_source(config, sink.with_gates(config.gates), &mut registry).await?;
    let takeover = Takeover::check(config)?;
    // The lists come in while the kernel verifies the programs.
    let mut source = JoinSet::from_iter([source]);
    let options = config.datapath.clone();
    let datapath = spawn_blocking(move || Datapath::open(&options)).await??;
    let datapath = SharedDatapath::new(datapath);
    let lease = Lease::take(pin_path)?;
    tokio::spawn(learnt::remember(
        api_servers,
        pin_path.clone(),
        config.state_path.clone(),
    ));

    let programmer = Programmer::open(datapath.clone(), &mut registry)?;
    let repairs = programmer.drift_repairs();

    let health = Health::new(config.sync_period);
    let reporter = Reporter::new(outbox, &mut registry);
    let tunnel = Tunnel::open(
        datapath.clone(),
        &config.datapath,
        &config.node_name,
        health.clone(),
        wants_nodes,
        Reconciler::new(config.sync_period, repairs.clone()),
    );
    crate::metrics::register_services(&mut registry, pin_path, config.datapath.service_metrics)?;
    let engine = Engine::new(
        config,
        programmer,
        tunnel,
        reporter,
        health.clone(),
        &mut registry,
    );
    let mut network = engine.network();
    let (tell_rules_ahead, rules_ahead) = watch::channel(Vec::new());
    let mut nat = engine.nat.writer(config, network.clone(), rules_ahead);
    let status = Arc::new(Status {
        config: config.clone(),
        health: health.clone(),
        problems: engine.reporter.open.clone(),
        by_netfilter: engine.judge.tally.clone(),
        api,
    });
    let asked = status.clone();
    crate::metrics::register_faults(&mut registry, &config.datapath, move || asked.faults());
    let (readings, firewall) = mpsc::channel(1);
    let (querier, queries) = mpsc::channel(1);
    let (tell_ready, datapath_ready) = oneshot::channel();
    let (lender, jobs) = mpsc::channel(2);
    let driver = Driver {
        lender: lender.clone(),
        jobs,
        engine,
        updates,
        queries,
        firewall,
        pin_path: pin_path.clone(),
        memory_limit: config.datapath.memory_limit,
        node_name: config.node_name.clone(),
        reconciler: Reconciler::new(config.sync_period, repairs.clone()),
    };
    let driver = spawn_driver(driver, datapath_ready)?;

    let ((counter, commits), (tell_per_packet, per_packet)) =
        (watch::channel(0), watch::channel(None));
    let exclusions = query::fast_path::serve(&config.datapath, per_packet.clone());
    let counting = netfilter::changes::count(counter.clone())?;
    let devices = async {
        let _ = tokio::time::timeout(NODE_WAIT, network.changed()).await;
        let known = network.borrow_and_update().clone();
        let (shared, options) = (datapath.clone(), config.datapath.clone());
        let nat = spawn_blocking(move || {
            tunnel::renew_rules(&options)?;
            let attached = shared.lock().attach(known.as_ref(), || nat.prepare());
            attached.map(|()| nat)
        })
        .await??;
        let period = config.sync_period;
        _ = tell_ready.send(());
        let described = datapath.lock().described.subscribe();
        tokio::select! {
            result = follow(datapath, network, period, repairs.clone()) => result,
            result = rules::follow(&config.datapath, &health, counter, Reconciler::new(period, repairs.clone())) => result,
            result = nat.follow(repairs) => result,
            result = fast_path::follow(&config.datapath, commits.clone(), per_packet, described) => result,
        }
    };
    tokio::select! {
        // A failure among the first two also ends the driver, with less to say.
        biased;
        result = devices => result,
        Some(result) = source.join_next() => result.context("the source has crashed")?,
        result = http::serve(config, health.clone(), registry, move || service_maps::spot_check(&lender)) => result,
        result = takeover.finish(health.clone()) => result,
        result = lease.keep() => result,
        result = by_netfilter::follow(config.datapath.clone(), config.sync_period, commits.clone(), readings, tell_per_packet, tell_rules_ahead) => result,
        result = counting => result,
        never = query::serve(pin_path, querier) => Ok(never),
        never = status.serve() => Ok(never),
        never = exclusions => Ok(never),
        result = driver => {
            result.context("the update loop has crashed")??;
            bail!("the source has ended")
        }
    }
}

type Watches = BoxFuture<'static, Result<Infallible>>;

async fn open_source(
    config: &Config,
    sink: Sink,
    registry: &mut Registry,
) -> Result<(Watches, Option<Outbox>, Option<Api>)> {
    let node_name = config.node_name.clone();
    Ok(match &config.source {
        Source::Files(path) => (
            Files::open(path, &node_name)?.follow(sink).boxed(),
            None,
            None,
        ),
        Source::Api { kubeconfig, master } => {
            let metrics = api::Metrics::register(registry);
            let (kubeconfig, master) = (kubeconfig.as_deref(), master.as_deref());
            sink.api_servers.send_replace(learnt::recall(
                &config.datapath.pin_path,
                config.state_path.as_deref(),
            ));
            let learnt = sink.api_servers.subscribe();
            let client = api::learning_client(kubeconfig, master, metrics.clone(), learnt).await?;
            let outbox = Outbox::spawn(client.clone(), &node_name);
            let api = (client.clone(), metrics.clone());
            let first_list = if has_links(&config.datapath.pin_path) {
                Freshness::Latest
            } else {
                Freshness::Cached
            };
            let watches =
                async move { Ok(api::follow(client, &node_name, first_list, sink, metrics).await) };
            (watches.boxed(), Some(outbox), Some(api))
        }
    })
}

/// On a thread of its own, so that a long sync delays no watch, health check or signal.
fn spawn_driver(
    driver: Driver,
    datapath_ready: oneshot::Receiver<()>,
) -> Result<oneshot::Receiver<Result<()>>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let (tell_result, result) = oneshot::channel();
    std::thread::Builder::new()
        .name("update".to_owned())
        .spawn(move || tell_result.send(runtime.block_on(driver.run(datapath_ready))))
        .context("cannot start a thread")?;
    Ok(result)
}
