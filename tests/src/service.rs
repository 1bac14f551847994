//! Services and their EndpointSlices, as the control plane would leave them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::address::{BALANCER_IPS, CLUSTER_IPS, EXTERNAL_IPS};
use crate::{Addresses, Channel, Family, Host, Request, SERVER_PORT, Stack, merge, node};

pub const SERVICE_PORT: u16 = 80;

#[derive(Clone, Debug)]
pub struct Port {
    pub name: String,
    pub protocol: &'static str,
    pub port: u16,
    pub target: u16,
}

impl Port {
    pub fn new(name: &str, protocol: &'static str, port: u16, target: u16) -> Self {
        Self {
            name: name.to_owned(),
            protocol,
            port,
            target,
        }
    }

    pub fn tcp_and_udp(port: u16, target: u16) -> Vec<Self> {
        vec![
            Self::new("tcp", "TCP", port, target),
            Self::new("udp", "UDP", port, target),
        ]
    }
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    ip: Addresses,
    fields: Value,
}

impl Endpoint {
    /// A ready endpoint on no node.
    pub fn at(ip: Addresses) -> Self {
        Self {
            ip,
            fields: json!({"conditions": {"ready": true}}),
        }
    }

    /// A ready endpoint for a pod, or for a node's host network.
    pub fn of(host: &Host) -> Self {
        Self::at(host.ip)
            .with(json!({"nodeName": host.node.map(node::name), "zone": host.node.map(node::zone)}))
    }

    /// Lays a merge patch over the entry.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.fields, &patch);
        self
    }

    pub fn terminating(self) -> Self {
        self.with(json!({"conditions": {"ready": false, "serving": true, "terminating": true}}))
    }
}

/// A description, which [`crate::Lab::create`] and [`crate::Lab::update`] put into effect. Each new
/// one has a name and addresses of its own, and by default [`SERVICE_PORT`] on TCP and UDP.
#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    pub cluster_ip: Addresses,
    pub balancer_ip: Addresses,
    pub external_ip: Addresses,
    /// The first port's. Each further port number has the next.
    pub node_port: u16,
    pub ports: Vec<Port>,
    kind: &'static str,
    families: Option<Vec<Family>>,
    has_external_ip: bool,
    patch: Value,
    slices: BTreeMap<String, (Vec<Endpoint>, Value)>,
}

impl Service {
    pub fn cluster_ip() -> Self {
        Self::new("ClusterIP")
    }

    pub fn node_port() -> Self {
        Self::new("NodePort")
    }

    /// With its addresses already in its status.
    pub fn load_balancer() -> Self {
        Self::new("LoadBalancer")
    }

    fn new(kind: &'static str) -> Self {
        static SERVICES: AtomicU32 = AtomicU32::new(0);
        static WITH_NODE_PORTS: AtomicU32 = AtomicU32::new(0);
        let serial = SERVICES.fetch_add(1, Ordering::Relaxed);
        let number = 256 + serial % 65_000;
        let block =
            WITH_NODE_PORTS.fetch_add((kind != "ClusterIP").into(), Ordering::Relaxed) % 690;
        Self {
            name: format!("service-{serial}"),
            cluster_ip: CLUSTER_IPS.host(number),
            balancer_ip: BALANCER_IPS.host(number),
            external_ip: EXTERNAL_IPS.host(number),
            node_port: 30_000 + 4 * block as u16,
            ports: Port::tcp_and_udp(SERVICE_PORT, SERVER_PORT),
            kind,
            families: None,
            has_external_ip: false,
            patch: json!({}),
            slices: BTreeMap::new(),
        }
    }

    /// Up to three port numbers, if it has node ports.
    pub fn ports(self, ports: Vec<Port>) -> Self {
        Self { ports, ..self }
    }

    /// In place of all the lab's families.
    pub fn families(self, families: &[Family]) -> Self {
        Self {
            families: Some(families.to_vec()),
            ..self
        }
    }

    pub fn with_external_ip(self) -> Self {
        Self {
            has_external_ip: true,
            ..self
        }
    }

    /// Lays a merge patch over the Service object.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.patch, &patch);
        self
    }

    pub fn spec(self, patch: Value) -> Self {
        self.with(json!({"spec": patch}))
    }

    /// Sets the annotation `ebpf-proxy/NAME`.
    pub fn annotate(self, name: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {format!("ebpf-proxy/{name}"): value}}}))
    }

    /// Replaces the endpoints of the slice `main` with ready ones.
    pub fn backends(self, backends: &[&Host]) -> Self {
        self.endpoints(backends.iter().map(|backend| Endpoint::of(backend)))
    }

    /// Replaces the endpoints of the slice `main`.
    pub fn endpoints(self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        self.slice("main", endpoints, json!({}))
    }

    /// Adds or replaces a slice in each family, with a merge patch laid over the object.
    pub fn slice(
        mut self,
        name: &str,
        endpoints: impl IntoIterator<Item = Endpoint>,
        patch: Value,
    ) -> Self {
        self.slices
            .insert(name.to_owned(), (endpoints.into_iter().collect(), patch));
        self
    }

    /// Where it has one: as a balancer with `externalTrafficPolicy: Local`.
    pub fn health_check_node_port(&self) -> u16 {
        self.node_port + 3
    }

    pub fn on_cluster_ip(&self, channel: Channel) -> Request {
        self.on(self.cluster_ip, channel)
    }

    pub fn on_balancer(&self, channel: Channel) -> Request {
        self.on(self.balancer_ip, channel)
    }

    pub fn on_external_ip(&self, channel: Channel) -> Request {
        self.on(self.external_ip, channel)
    }

    pub fn on_node(&self, node: &Host, channel: Channel) -> Request {
        self.on_node_address(node.ip, channel)
    }

    pub fn on_node_address(&self, ip: Addresses, channel: Channel) -> Request {
        Request::new((ip[channel.family], self.node_port), channel.transport)
    }

    fn on(&self, ip: Addresses, channel: Channel) -> Request {
        Request::new((ip[channel.family], self.ports[0].port), channel.transport)
    }

    /// The Service, then its EndpointSlices.
    pub fn objects(&self, stack: Stack) -> Vec<Value> {
        let families = self.families.as_deref().unwrap_or(stack.families());
        let slices = self.slices.keys().flat_map(|name| {
            families
                .iter()
                .map(|&family| self.slice_object(name, family))
        });
        [self.service_object(families)]
            .into_iter()
            .chain(slices)
            .collect()
    }

    fn service_object(&self, families: &[Family]) -> Value {
        let each = |ip: Addresses| {
            families
                .iter()
                .map(move |&family| ip[family])
                .collect::<Vec<_>>()
        };
        let spec = &self.patch["spec"];
        let has_node_ports =
            self.kind != "ClusterIP" && spec["allocateLoadBalancerNodePorts"] != false;
        let mut numbers: Vec<_> = self.ports.iter().map(|port| port.port).collect();
        numbers.dedup();
        let ports = self.ports.iter().map(|port| {
            let mut entry = json!({"name": port.name, "protocol": port.protocol, "port": port.port, "targetPort": port.target});
            if has_node_ports {
                let offset = numbers.iter().take_while(|&&number| number != port.port).count();
                entry["nodePort"] = json!(usize::from(self.node_port) + offset);
            }
            entry
        });
        let mut object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"namespace": "default", "name": self.name},
            "spec": {
                "type": self.kind,
                "ipFamilyPolicy": if families.len() == 2 { "RequireDualStack" } else { "SingleStack" },
                "ipFamilies": families.iter().map(|family| family.name()).collect::<Vec<_>>(),
                "clusterIP": self.cluster_ip[families[0]],
                "clusterIPs": each(self.cluster_ip),
                "ports": ports.collect::<Vec<_>>(),
            },
        });
        if self.has_external_ip {
            object["spec"]["externalIPs"] = json!(each(self.external_ip));
        }
        if self.kind == "LoadBalancer" {
            let ingress: Vec<_> = each(self.balancer_ip)
                .iter()
                .map(|ip| json!({"ip": ip}))
                .collect();
            object["status"] = json!({"loadBalancer": {"ingress": ingress}});
            if spec["externalTrafficPolicy"] == "Local" {
                object["spec"]["healthCheckNodePort"] = json!(self.health_check_node_port());
            }
        }
        merge(&mut object, &self.patch);
        object
    }

    fn slice_object(&self, name: &str, family: Family) -> Value {
        let (endpoints, patch) = &self.slices[name];
        let endpoints = endpoints.iter().map(|endpoint| {
            endpoint
                .clone()
                .with(json!({"addresses": [endpoint.ip[family]]}))
                .fields
        });
        let ports = self
            .ports
            .iter()
            .map(|port| json!({"name": port.name, "protocol": port.protocol, "port": port.target}));
        let mut object = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": "default",
                "name": format!("{}-{name}-{}", self.name, family.name().to_lowercase()),
                "labels": {"kubernetes.io/service-name": self.name},
            },
            "addressType": family.name(),
            "ports": ports.collect::<Vec<_>>(),
            "endpoints": endpoints.collect::<Vec<_>>(),
        });
        merge(&mut object, patch);
        object
    }
}
