//! Running a subcommand in one agent's pod.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use hyper::Request;
use hyper::header::{HeaderValue, SEC_WEBSOCKET_PROTOCOL};
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use kube::client::Body;
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

/// The name of the container, and of the program in it.
const AGENT: &str = "proxy-agent";
const PIN_PATH: &str = "--pin-path";
/// More than a full flow table prints.
const MOST_BYTES: u64 = 1 << 30;

pub struct Agent {
    pub node: String,
    /// Why nothing can be run in it.
    pub obstacle: Option<String>,
    namespace: String,
    pod: String,
    /// The flag, if it has been given one.
    pin_path: Option<String>,
}

impl Agent {
    /// `None` for a pod that is on no node, or is no agent's.
    pub fn of(pod: Pod) -> Option<Self> {
        let (spec, status, name) = (
            pod.spec?,
            pod.status.unwrap_or_default(),
            pod.metadata.name?,
        );
        let container = spec.containers.into_iter().find(|it| it.name == AGENT)?;
        let words = [container.command, container.args]
            .map(Option::unwrap_or_default)
            .concat()
            .join(" ");
        let pin_path = words
            .rsplit_once(PIN_PATH)
            .and_then(|(_, rest)| rest.get(1..)?.split(' ').next());
        let mut states = status
            .container_statuses
            .into_iter()
            .flatten()
            .filter(|it| it.name == AGENT);
        let state = states.find_map(|it| it.state?.waiting?.reason);
        let state = state.or(status.phase.filter(|it| it != "Running"));
        Some(Self {
            node: spec.node_name?,
            obstacle: state.map(|state| format!("its pod {name} is not running: {state}")),
            namespace: pod.metadata.namespace?,
            pod: name,
            pin_path: pin_path.map(|path| format!("{PIN_PATH}={path}")),
        })
    }

    /// What it prints as JSON, even if it then fails, as `status` does on an unhealthy node. It must have
    /// started within `limit`.
    pub async fn run<T: DeserializeOwned>(
        &self,
        client: &Client,
        words: &[String],
        limit: Duration,
    ) -> Result<T> {
        if let Some(obstacle) = &self.obstacle {
            bail!("{obstacle}");
        }
        let (subcommand, arguments) = words.split_first().context("no subcommand is named")?;
        let command = [AGENT, subcommand, "--output=json"]
            .into_iter()
            .chain(self.pin_path.as_deref());
        let command = Vec::from_iter(command.chain(arguments.iter().map(String::as_str)));
        let streams = AttachParams::default()
            .container(AGENT)
            .max_stdout_buf_size(64 << 10);
        let pods = Api::<Pod>::namespaced(client.clone(), &self.namespace);
        let started = timeout(limit, pods.exec(&self.pod, command, &streams)).await;
        let mut process = started.map_err(|_| silence(limit))?.map_err(plainly)?;
        let status = process.take_status().context("the stream has no status")?;
        let (output, errors) = tokio::try_join!(read(process.stdout()), read(process.stderr()))?;
        let unreadable = match serde_json::from_slice(&output) {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        let errors = String::from_utf8_lossy(&errors);
        match (
            errors.lines().find_map(|it| it.strip_prefix("error: ")),
            status.await,
        ) {
            (Some(error), _) if error.starts_with("unexpected argument") => {
                bail!("its agent is older than this plugin: {error}")
            }
            (Some(error), _) => bail!("{error}"),
            (None, Some(status)) if status.status.as_deref() != Some("Success") => {
                bail!("{}", status.message.unwrap_or_default())
            }
            (None, Some(_)) => Err(unreadable).context("its answer cannot be read"),
            (None, None) => bail!("the stream has ended before the command"),
        }
    }
}

/// The API server passes this version of the streams' protocol straight on to the kubelet. It would translate
/// the next, which adds only a way to close standard input.
pub fn offer_v4(mut request: Request<Body>) -> Request<Body> {
    if let Some(offer) = request.headers_mut().get_mut(SEC_WEBSOCKET_PROTOCOL) {
        *offer = HeaderValue::from_static("v4.channel.k8s.io");
    }
    request
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream
        .context("a stream is missing")?
        .take(MOST_BYTES)
        .read_to_end(&mut bytes)
        .await?;
    Ok(bytes)
}

pub fn silence(limit: Duration) -> anyhow::Error {
    anyhow!("no answer in {limit:?}")
}

/// The API server's own words, where kube would print its whole answer.
pub fn plainly(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message.trim()),
        error => anyhow!("{}", anyhow::Error::from(error).root_cause()),
    }
}
