use std::collections::HashSet;
use std::net::IpAddr;
use std::str::FromStr;

use proxy_common::Family;
use serde::Deserialize;

use super::{
    Cidr, Convert, Metadata, Object, PROXY_NAME_LABEL, PortNumber, Protocol, labels, port_number,
    unicast,
};
use crate::document::{Scalar, optional_choice, or_default};
use crate::model::{self, Labels, Problem, Reason, Steering};

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

pub type Service = Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    #[serde(default, deserialize_with = "optional_choice")]
    r#type: Option<Type>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<Scalar<ClusterIp>>,
    #[serde(rename = "clusterIPs", deserialize_with = "or_default")]
    cluster_ips: Vec<Scalar<ClusterIp>>,
    #[serde(rename = "externalIPs", deserialize_with = "or_default")]
    external_ips: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    load_balancer_source_ranges: Vec<Scalar<Cidr>>,
    #[serde(deserialize_with = "or_default")]
    ports: Vec<Port>,
    #[serde(deserialize_with = "labels")]
    selector: Labels,
    #[serde(default, deserialize_with = "optional_choice")]
    internal_traffic_policy: Option<Policy>,
    #[serde(default, deserialize_with = "optional_choice")]
    external_traffic_policy: Option<Policy>,
    health_check_node_port: Option<Scalar<PortNumber>>,
    #[serde(default, deserialize_with = "optional_choice")]
    session_affinity: Option<Affinity>,
    session_affinity_config: Option<AffinityConfig>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
enum Type {
    #[serde(rename = "ClusterIP", alias = "")]
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

#[derive(Clone, Copy, PartialEq)]
enum ClusterIp {
    Unset,
    Headless,
    Address(IpAddr),
}

#[derive(Deserialize, PartialEq)]
enum Policy {
    #[serde(alias = "")]
    Cluster,
    Local,
}

#[derive(Deserialize, PartialEq)]
enum Affinity {
    #[serde(alias = "")]
    None,
    #[serde(rename = "ClientIP")]
    ClientIp,
}

#[derive(Deserialize)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIpConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<Scalar<std::num::NonZeroU32>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    name: Option<String>,
    #[serde(default, deserialize_with = "optional_choice")]
    protocol: Option<Protocol>,
    port: Option<Scalar<PortNumber>>,
    node_port: Option<Scalar<PortNumber>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    load_balancer: Option<Balancer>,
}

#[derive(Deserialize)]
struct Balancer {
    ingress: Option<Vec<Ingress>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ingress {
    ip: Option<String>,
    ip_mode: Option<String>,
}

impl FromStr for ClusterIp {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "" => Ok(Self::Unset),
            _ if text.eq_ignore_ascii_case("None") => Ok(Self::Headless),
            _ => unicast(text)
                .map(Self::Address)
                .ok_or("a cluster IP is a unicast address, or None"),
        }
    }
}

impl Convert for Service {
    type Model = model::Service;

    const KIND: &str = "Service";

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn convert(self, _: &str) -> Result<Option<Self::Model>, String> {
        let (metadata, spec) = (self.metadata, self.spec);
        if spec.r#type == Some(Type::ExternalName) || metadata.labels.contains_key(PROXY_NAME_LABEL)
        {
            return Ok(None);
        }
        let Some(cluster_ips) = spec.cluster_ips()? else {
            return Ok(None);
        };
        check_name("name", metadata.name())?;
        check_name("namespace", metadata.namespace())?;
        let mut problems = Vec::new();
        let external_policy_local = spec.external_traffic_policy == Some(Policy::Local);
        let is_checked = external_policy_local && spec.r#type == Some(Type::LoadBalancer);
        let service = model::Service {
            uid: metadata.uid.unwrap_or_default().into(),
            created: metadata
                .creation_timestamp
                .map_or(i64::MAX, |at| at.0.as_second()),
            cluster_ips,
            affinity_seconds: spec.affinity_seconds(),
            external_ips: addresses("external IP", spec.external_ips, &mut problems),
            balancer_ips: addresses("balancer IP", self.status.virtual_ips(), &mut problems),
            source_ranges: spec
                .load_balancer_source_ranges
                .iter()
                .map(|range| range.0.0)
                .collect(),
            ports: ports(spec.ports)?,
            internal_policy_local: spec.internal_traffic_policy == Some(Policy::Local),
            external_policy_local,
            health_check_node_port: port_number(spec.health_check_node_port).filter(|_| is_checked),
            steering: Steering::read(&metadata.annotations, spec.selector, &mut problems).shared(),
            problems: problems.into(),
        };
        Ok(Some(service))
    }
}

impl Spec {
    /// `None` for a headless Service.
    fn cluster_ips(&self) -> Result<Option<Box<[IpAddr]>>, &'static str> {
        use ClusterIp::{Address, Headless, Unset};

        let single = self.cluster_ip.filter(|ip| ip.0 != Unset);
        let all = match (single.as_slice(), self.cluster_ips.as_slice()) {
            ([single], [first, ..]) if single != first => {
                return Err("spec.clusterIP is not the first of spec.clusterIPs");
            }
            (all, []) | (_, all) => all,
        };
        match *all {
            [] | [Scalar(Unset)] => Err("it has no spec.clusterIP"),
            [Scalar(Headless), ..] => Ok(None),
            [Scalar(Address(only))] => Ok(Some([only].into())),
            [Scalar(Address(a)), Scalar(Address(b))] if Family::of(a) != Family::of(b) => {
                Ok(Some([a, b].into()))
            }
            _ => Err("spec.clusterIPs must have one address, or one in each family"),
        }
    }

    fn affinity_seconds(&self) -> u32 {
        let timeout = || {
            self.session_affinity_config
                .as_ref()?
                .client_ip
                .as_ref()?
                .timeout_seconds
        };
        match self.session_affinity {
            Some(Affinity::ClientIp) => timeout().map_or(DEFAULT_AFFINITY_SECONDS, |t| t.0.get()),
            _ => 0,
        }
    }
}

impl Status {
    /// Traffic to an address with `ipMode: Proxy` must pass through the balancer itself.
    fn virtual_ips(self) -> Vec<String> {
        let ingress = self.load_balancer.and_then(|balancer| balancer.ingress);
        let ingress = ingress.into_iter().flatten();
        let is_virtual = |mode: &str| mode.is_empty() || mode.eq_ignore_ascii_case("VIP");
        ingress
            .filter(|entry| entry.ip_mode.as_deref().is_none_or(is_virtual))
            .filter_map(|entry| entry.ip.filter(|ip| !ip.is_empty()))
            .collect()
    }
}

fn addresses(what: &str, texts: Vec<String>, problems: &mut Vec<Problem>) -> Box<[IpAddr]> {
    let parse = |text: String| {
        unicast(&text).or_else(|| {
            let message = format!("ignoring {what} {text:?}: not a unicast address");
            problems.push(Reason::InvalidAddress.because(message));
            None
        })
    };
    texts.into_iter().filter_map(parse).collect()
}

fn ports(written: Vec<Port>) -> Result<Box<[model::Port]>, String> {
    let (mut names, mut numbers, mut node_ports) = (HashSet::new(), HashSet::new(), HashSet::new());
    let mut ports = Vec::with_capacity(written.len());
    for port in written {
        let port = model::Port {
            name: port.name.unwrap_or_default().into(),
            protocol: port.protocol.unwrap_or_default().into(),
            number: port_number(port.port).ok_or("an entry of spec.ports has no port")?,
            node_port: port_number(port.node_port),
        };
        check_name("port name", &port.name)?;
        let protocol = port.protocol;
        if !names.insert((port.name.clone(), protocol)) {
            return Err(format!("two ports are named {:?}", port.name));
        }
        if !numbers.insert((port.number, protocol))
            || port
                .node_port
                .is_some_and(|number| !node_ports.insert((number, protocol)))
        {
            return Err(format!(
                "port {:?} repeats the port or nodePort of another",
                port.name
            ));
        }
        ports.push(port);
    }
    Ok(ports.into())
}

/// The API server is stricter. This is what the `names` map needs.
fn check_name(what: &str, name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if name.len() > 63 || !name.chars().all(allowed) {
        return Err(format!(
            "the {what} {name:?} is not up to 63 letters, digits and hyphens"
        ));
    }
    Ok(())
}
