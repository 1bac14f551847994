//! What is asked about, and the connections that this stands for.

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Result, ensure};
use proxy_common::{Client, Family, FrontendKind, Protocol};

use super::decision::Connection;
use crate::bpf::service_maps::PinnedMaps;
use crate::bpf::state::classify;
use crate::cli::output::some_of;
use crate::host::inventory::Inventory;
use crate::host::lookup;
use crate::host::lookup::Question;
use crate::host::netlink::Netlink;
use crate::model::address::parse_ip;
use crate::model::{Frontend, ObjectName, ServicePort};
use crate::plan::ports_of;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Address(SocketAddr),
    /// With a port's name or number.
    Service(ObjectName, Option<String>),
}

pub struct Asked<'a> {
    pub pin_path: &'a Path,
    pub from: Option<IpAddr>,
    pub protocol: Option<Protocol>,
}

impl Subject {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let service = |(namespace, rest): (&str, &str)| {
            let (name, port) = rest
                .split_once(':')
                .map_or((rest, None), |(name, port)| (name, Some(port)));
            let is_word = |part: &str| !part.is_empty() && !part.contains(['/', ':']);
            let is_valid = [namespace, name].into_iter().chain(port).all(is_word);
            is_valid
                .then(|| Self::Service(ObjectName::new(namespace, name), port.map(str::to_owned)))
        };
        let address = || {
            let (host, port) = text.rsplit_once(':')?;
            let bracketed = host
                .strip_prefix('[')
                .and_then(|host| host.strip_suffix(']'));
            let host = bracketed.or((!host.contains(':')).then_some(host))?;
            Some(Self::Address(SocketAddr::new(
                parse_ip(host)?,
                port.parse().ok()?,
            )))
        };
        (text.split_once('/').map_or_else(address, service))
            .ok_or("must be NAMESPACE/NAME[:PORT], or an address and a port, as in 10.96.0.1:443 or [fd00::1]:443")
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(formatter),
            Self::Service(name, None) => name.fmt(formatter),
            Self::Service(name, Some(port)) => write!(formatter, "{name}:{port}"),
        }
    }
}

impl<'a> Asked<'a> {
    /// One for each protocol.
    pub fn to_address(&self, destination: SocketAddr) -> Result<Vec<Connection<'a>>> {
        let source = self.from.map_or_else(|| own_source(destination.ip()), Ok)?;
        ensure!(
            source.is_ipv4() == destination.is_ipv4(),
            "--from={source} and {destination} are of different families"
        );
        let protocols = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter();
        let wanted = protocols.filter(|&protocol| self.wants(protocol));
        Ok(wanted
            .map(|protocol| self.connection(source, destination, protocol))
            .collect())
    }

    /// None if the maps lack the Service. With no client given, from the node and from one of its pods.
    pub fn to_service(
        &self,
        maps: &PinnedMaps,
        name: &ObjectName,
        wanted: Option<&str>,
    ) -> Result<Vec<Connection<'a>>> {
        let views = ports_of(maps, &|service| service == name)?.into_iter();
        let mut ports: Vec<_> = views.map(|view| view.port).collect();
        ports.sort_by(|a, b| a.name.cmp(&b.name));
        let (mut connections, mut pods) = (Vec::new(), None);
        for port in ports.iter().filter(|port| self.wants(port.name.protocol)) {
            let family = port.name.family;
            let clients = match self.from {
                Some(from) => Vec::from_iter((Family::of(from) == family).then_some(from)),
                None => {
                    let own = port
                        .frontends
                        .iter()
                        .find(|it| it.kind != FrontendKind::NodePort);
                    let own = own.and_then(|it| own_source(it.address.ip()).ok());
                    let pods = match &pods {
                        Some(pods) => pods,
                        None => pods.insert(self.pods()?),
                    };
                    own.into_iter().chain(some_pod(pods, port)).collect()
                }
            };
            for client in clients {
                for mut destination in frontends(port, wanted, classify(self.pin_path, client)?) {
                    if destination.ip().is_unspecified() {
                        destination.set_ip(own_source(client)?);
                    }
                    connections.push(self.connection(client, destination, port.name.protocol));
                }
            }
        }
        ensure!(
            ports.is_empty() || !connections.is_empty(),
            "{name} has no such port, protocol or family on this node; it has {}",
            some_of(&Vec::from_iter(ports.iter().map(describe)))
        );
        Ok(connections)
    }

    /// Those of this node.
    fn pods(&self) -> Result<Vec<IpAddr>> {
        let inventory = Inventory::read(&mut Netlink::route()?)?;
        let routed = lookup::on_link_ranges()?
            .into_iter()
            .filter(|(range, _)| range.prefix_len() == range.max_prefix_len());
        let routed = routed.map(|(range, device)| (range.addr(), device));
        let neighbours = lookup::neighbours()?
            .into_iter()
            .filter(|it| it.mac.is_some());
        let is_pod = |&(address, device): &(IpAddr, u32)| {
            let interface = inventory.interfaces.get(&device);
            interface.is_some_and(|it| it.is_pod_veth() || it.bridge.is_some())
                && classify(self.pin_path, address).is_ok_and(|kind| kind == Client::Pod)
        };
        let pods = routed
            .chain(neighbours.filter_map(|it| Some((it.address?, it.device))))
            .filter(is_pod);
        Ok(pods.map(|(address, _)| address).collect())
    }

    fn wants(&self, protocol: Protocol) -> bool {
        self.protocol.is_none_or(|wanted| wanted == protocol)
    }

    fn connection(
        &self,
        source: IpAddr,
        destination: SocketAddr,
        protocol: Protocol,
    ) -> Connection<'a> {
        Connection {
            pin_path: self.pin_path,
            source,
            destination,
            protocol,
        }
    }
}

/// One that is no backend, if there is such a pod, since a pod that reaches itself is a rare case.
fn some_pod(pods: &[IpAddr], port: &ServicePort) -> Option<IpAddr> {
    let backends = HashSet::<_>::from_iter(
        port.cluster
            .iter()
            .chain(&port.local)
            .map(|it| it.address.ip()),
    );
    let pods = pods
        .iter()
        .copied()
        .filter(|&it| Family::of(it) == port.name.family);
    pods.min_by_key(|it| (backends.contains(it), *it))
}

/// Those that such a client would use: from outside the external ones, and from inside the ClusterIP.
fn frontends(port: &ServicePort, wanted: Option<&str>, client: Client) -> Vec<SocketAddr> {
    let number = wanted.and_then(|text| text.parse().ok());
    let has_number = |it: &Frontend| {
        let first = it.address.port();
        number.is_some_and(|number| (first..=it.last_port.unwrap_or(first)).contains(&number))
    };
    let is_named = wanted.is_none_or(|name| *name == *port.name.name)
        || (port.frontends.iter()).any(|it| it.kind != FrontendKind::NodePort && has_number(it));
    let named = port
        .frontends
        .iter()
        .filter(|it| is_named || has_number(it));
    let (usual, others): (Vec<&Frontend>, _) =
        named.partition(|it| (it.kind == FrontendKind::ClusterIp) != (client == Client::Outside));
    let chosen = if usual.is_empty() { others } else { usual };
    let destination = |it: &Frontend| match it.last_port.and(number) {
        Some(number) => has_number(it).then(|| SocketAddr::new(it.address.ip(), number)),
        None => Some(it.address),
    };
    chosen.into_iter().filter_map(destination).collect()
}

fn describe(port: &ServicePort) -> String {
    let number = port
        .frontends
        .iter()
        .find(|it| it.kind != FrontendKind::NodePort);
    let number = number.map_or(0, |it| it.address.port());
    let name = &port.name;
    format!(
        "{} {number}/{} (IPv{})",
        name.name,
        name.protocol.name(),
        name.family as u8
    )
    .trim()
    .into()
}

/// With no route there, any address of the node will do: the checks then tell of the route.
fn own_source(towards: IpAddr) -> Result<IpAddr> {
    if let Some(source) = Question::to(towards).ask().ok().and_then(|way| way.source) {
        return Ok(source);
    }
    let inventory = Inventory::read(&mut Netlink::route()?)?;
    let source = inventory
        .interfaces
        .values()
        .find_map(|it| it.source(Family::of(towards)));
    source.ok_or_else(|| anyhow::anyhow!("this node has no route there; name a client with --from"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_needs_a_port_that_cannot_be_part_of_it() {
        assert_eq!(
            Subject::parse("[::ffff:10.0.0.1]:80"),
            Subject::parse("010.0.0.1:80")
        );
        assert_eq!(
            Subject::parse("[fd00::1]:80"),
            Ok(Subject::Address("[fd00::1]:80".parse().unwrap()))
        );
        for text in ["10.0.0.1", "fd00::1:80", "web:80", "10.0.0.1:70000"] {
            assert!(Subject::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_service_has_a_namespace_a_name_and_perhaps_a_port() {
        let service = |port: Option<&str>| {
            Ok(Subject::Service(
                ObjectName::new("shop", "web"),
                port.map(str::to_owned),
            ))
        };
        assert_eq!(Subject::parse("shop/web"), service(None));
        assert_eq!(Subject::parse("shop/web:http"), service(Some("http")));
        for text in [
            "shop/",
            "/web",
            "shop/web:",
            "shop/web/80",
            "shop/web:80:81",
        ] {
            assert!(Subject::parse(text).is_err(), "{text}");
        }
    }
}
