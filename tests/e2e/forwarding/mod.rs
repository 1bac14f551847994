//! `tunnel` and `direct`: the client's address under the Cluster policy.

mod failover;
mod lifetime;
mod mixed;
mod mtu;
mod nodes;
mod paths;
mod trust;

use crate::support::*;

pub const MODES: [&str; 2] = ["tunnel", "direct"];
const TUNNEL_PORT: u16 = 4790;
const REFUSED: &str = "ebpf_proxy_drops_total{reason=\"tunnel_refused\"}";

/// The first node is the entry node, and the second has the backends.
fn two() -> Builder {
    Lab::builder().proxies(2)
}

pub fn balancer(mode: &str, backends: &[&Host]) -> Service {
    Service::load_balancer()
        .backends(backends)
        .annotate("forwarding", mode)
}

/// Returns once the backend's node answers the entry node, in both families.
pub fn create(lab: &Lab, service: Service) -> Result<Service> {
    let service = lab.create(service)?;
    for family in lab.families() {
        eventually(|| sees_client(lab, service.on_balancer(family.tcp())).map(drop))?;
    }
    Ok(service)
}

pub fn sees_client(lab: &Lab, request: Request) -> Result<Answer> {
    let answer = lab.outside.answer(request)?;
    ensure_eq!(
        answer.client.ip(),
        lab.outside.ip[Family::of(request.to.ip())],
        "to {request}"
    );
    Ok(answer)
}

fn sees_a_node(lab: &Lab, request: Request) -> Result<()> {
    let seen = lab.outside.answer(request)?.client.ip();
    ensure!(
        seen != lab.outside.ip[Family::of(request.to.ip())],
        "no SNAT to {request}"
    );
    Ok(())
}

fn from_outside<'a>(lab: &'a Lab, service: &Service) -> Vec<Path<'a>> {
    let path = |channel| (&lab.outside, service.on_balancer(channel));
    lab.channels().map(path).collect()
}

/// What a node has of the flow that this connection is.
fn flow_of(node: &Node, held: &Held) -> Result<Value> {
    let flows: Vec<Value> = serde_json::from_str(&node.cli(&["flows", "--output=json"])?)?;
    let client = held.own_address()?;
    let is_it = |flow: &Value| {
        flow["client"] == client.to_string()
            && flow["frontend"] == held.connection.request.to.to_string()
    };
    flows
        .into_iter()
        .find(is_it)
        .with_context(|| format!("{node} has no flow from {client}", node = node.host))
}
