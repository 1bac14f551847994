//! More nodes than the usual three, so that several proxies can be compared side by side.

use anyhow::{Result, ensure};

use crate::{Lab, Node, Proxy, eventually, network};

impl Lab {
    /// Adds the node `number`, from 4 to 15, with no proxy. Its pods and those of the first three
    /// nodes reach each other.
    pub fn add_node(&self, number: u8, proxy: Proxy) -> Result<Node> {
        ensure!((4..=15).contains(&number), "there is no node {number}");
        let source = match self.api() {
            Ok(api) => format!("--kubeconfig={}", api.kubeconfig().display()),
            Err(_) => format!("--from-files={}", self.manifests()?.display()),
        };
        let node = Node::new(&self.router, number, source.into(), (proxy, Vec::new()))?;
        for other in &self.nodes {
            network::route_to_pods(other, number)?;
        }
        for family in self.families() {
            let request = self.nodes[0].pods[0].direct(family.udp()).impatient();
            for pod in &node.pods {
                eventually(|| pod.answer(request))?;
            }
        }
        self.apply(&node.object())?;
        Ok(node)
    }
}
