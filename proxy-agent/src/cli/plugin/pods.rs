//! The pod that each address belongs to.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use kube::Client;
use kube::api::{ListParams, ObjectList, Request};
use serde::{Deserialize, Serialize};

use super::exec::plainly;

const PAGE: u32 = 2000;

#[derive(Default)]
pub struct Pods(HashMap<IpAddr, String>);

/// A connection's node, and the pods at its ends, as `NAMESPACE/NAME`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Ends {
    pub node: String,
    client_pod: Option<String>,
    backend_pod: Option<String>,
}

/// Only what is needed of one, since a cluster may have very many.
#[derive(Clone, Deserialize)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Deserialize)]
struct Metadata {
    namespace: String,
    name: String,
}

#[derive(Clone, Deserialize)]
struct Spec {
    #[serde(default, rename = "hostNetwork")]
    has_nodes_address: bool,
}

#[derive(Clone, Deserialize)]
struct Status {
    #[serde(default, rename = "podIPs")]
    addresses: Vec<Address>,
}

#[derive(Clone, Deserialize)]
struct Address {
    ip: String,
}

impl Pods {
    /// Names are a convenience, so without the right to list pods there are none.
    pub async fn read(client: &Client) -> Self {
        let mut pods = Self::default();
        if let Err(error) = pods.add_all(client).await {
            eprintln!("warning: pods are not named: {error:#}");
        }
        pods
    }

    pub fn waiting() -> String {
        "listing the pods, for their names".into()
    }

    async fn add_all(&mut self, client: &Client) -> Result<()> {
        // One that has ended keeps its address in its status, while another pod has that.
        let mut wanted = ListParams::default()
            .fields("status.phase!=Succeeded,status.phase!=Failed")
            .limit(PAGE);
        loop {
            let request = Request::new("/api/v1/pods").list(&wanted)?;
            let page: ObjectList<Pod> = client.request(request).await.map_err(plainly)?;
            for pod in page
                .items
                .into_iter()
                .filter(|it| !it.spec.has_nodes_address)
            {
                let name = format!("{}/{}", pod.metadata.namespace, pod.metadata.name);
                let addresses = pod
                    .status
                    .addresses
                    .iter()
                    .filter_map(|it| it.ip.parse().ok());
                self.0
                    .extend(addresses.map(|address: IpAddr| (address, name.clone())));
            }
            wanted.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if wanted.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    pub fn ends(&self, node: &str, client: IpAddr, backend: SocketAddr) -> Ends {
        Ends {
            node: node.into(),
            client_pod: self.0.get(&client).cloned(),
            backend_pod: self.0.get(&backend.ip()).cloned(),
        }
    }
}

impl Ends {
    pub fn client(&self, address: IpAddr) -> String {
        self.client_pod.clone().unwrap_or(address.to_string())
    }

    pub fn client_with_port(&self, address: SocketAddr) -> String {
        with_port(self.client_pod.as_ref(), address)
    }

    pub fn backend(&self, address: SocketAddr) -> String {
        with_port(self.backend_pod.as_ref(), address)
    }
}

fn with_port(pod: Option<&String>, address: SocketAddr) -> String {
    pod.map_or(address.to_string(), |pod| {
        format!("{pod}:{}", address.port())
    })
}
