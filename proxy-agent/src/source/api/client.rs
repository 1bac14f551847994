//! The connection to the API server.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

/// Reads the credentials, as kube-proxy chooses them. Nothing is sent yet.
pub async fn client(kubeconfig: Option<&Path>, master: Option<&str>) -> Result<Client> {
    let master = master.map(server_url).transpose()?;
    let mut config = match (kubeconfig, Config::incluster(), &master) {
        (Some(path), ..) => from_file(path)
            .await
            .with_context(|| format!("cannot use the kubeconfig {}", path.display()))?,
        (None, Ok(config), Some(_)) => config,
        (None, Ok(config), None) => {
            tracing::warn!(
                "using the in-cluster address {}; if that is a ClusterIP, nothing serves it on a new node: \
                 give the API server's real address with --master or --kubeconfig",
                config.cluster_url
            );
            config
        }
        (None, Err(_), Some(master)) => Config::new(master.clone()),
        (None, Err(error), None) => Err(error)
            .context("no API server to ask: give --kubeconfig or --from-files, or run in a pod")?,
    };
    if let Some(master) = master {
        config.cluster_url = master;
    }
    tracing::info!("watching the API server at {}", config.cluster_url);
    build(config).context("cannot set up the API client")
}

fn server_url(text: &str) -> Result<hyper::Uri> {
    let scheme = if text.contains("://") { "" } else { "https://" };
    let url = format!("{scheme}{text}").parse();
    url.with_context(|| format!("--master: {text:?} is not a URL"))
}

async fn from_file(path: &Path) -> Result<Config> {
    let file = Kubeconfig::read_from(path)?;
    Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
}

/// kube's own connector has no keep-alive, so a watch would outlast a dead server for minutes.
fn build(config: Config) -> Result<Client> {
    if config.proxy_url.is_some() {
        return Ok(Client::try_from(config)?);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    tcp.set_keepalive(Some(Duration::from_secs(10)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(2)));
    tcp.set_keepalive_retries(Some(4));
    tcp.set_tcp_user_timeout(Some(Duration::from_secs(18)));
    let http = legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        // A retry must not be handed a connection that died along with the last one.
        .pool_idle_timeout(Duration::from_secs(2))
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}
