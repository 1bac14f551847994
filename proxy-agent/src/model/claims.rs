//! Who holds a frontend that several Services ask for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use proxy_common::{Family, FrontendKind, Protocol};

use super::{ObjectName, Port, Service};

/// The claims on each frontend, the winner's first.
#[derive(Default)]
pub struct Claims(HashMap<(SocketAddr, Protocol), Vec<Claim>>);

/// Ordered by strength. Names break a tie, so that all nodes agree.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    not_cluster_ip: bool,
    created: i64,
    service: ObjectName,
}

impl Claims {
    /// Tells `affected` of every Service that may win or lose by this.
    pub fn add(
        &mut self,
        name: &ObjectName,
        service: &Service,
        affected: &mut impl Extend<ObjectName>,
    ) {
        for (frontend, kind) in wanted_by(service) {
            let claim = Claim {
                not_cluster_ip: kind != FrontendKind::ClusterIp,
                created: service.created,
                service: name.clone(),
            };
            let claims = self
                .0
                .entry(frontend)
                .or_insert_with(|| Vec::with_capacity(1));
            affected.extend(claims.iter().map(|other| other.service.clone()));
            claims.insert(claims.partition_point(|other| *other < claim), claim);
        }
    }

    pub fn remove(
        &mut self,
        name: &ObjectName,
        service: &Service,
        affected: &mut impl Extend<ObjectName>,
    ) {
        for (frontend, _) in wanted_by(service) {
            if let Entry::Occupied(mut claims) = self.0.entry(frontend) {
                claims.get_mut().retain(|claim| claim.service != *name);
                affected.extend(claims.get().iter().map(|other| other.service.clone()));
                if claims.get().is_empty() {
                    claims.remove();
                }
            }
        }
    }

    pub fn holder(&self, address: SocketAddr, protocol: Protocol) -> Option<&ObjectName> {
        Some(&self.0.get(&(address, protocol))?.first()?.service)
    }
}

fn wanted_by(service: &Service) -> impl Iterator<Item = ((SocketAddr, Protocol), FrontendKind)> {
    service.ports.iter().flat_map(move |port| {
        let families = service.cluster_ips.iter().copied().map(Family::of);
        families
            .flat_map(move |family| wanted(service, port, family))
            .map(|(address, kind)| ((address, port.protocol), kind))
    })
}

/// The frontends that one port asks for in one family. If an address is there twice, the first
/// counts, so that listing a balancer's address as an external IP does not lift its source ranges.
pub fn wanted(
    service: &Service,
    port: &Port,
    family: Family,
) -> impl Iterator<Item = (SocketAddr, FrontendKind)> {
    let any: IpAddr = match family {
        Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
        Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
    };
    let lists = [
        (&service.cluster_ips, FrontendKind::ClusterIp),
        (&service.balancer_ips, FrontendKind::LoadBalancer),
        (&service.external_ips, FrontendKind::ExternalIp),
    ];
    lists
        .into_iter()
        .flat_map(move |(ips, kind)| ips.iter().map(move |&ip| (ip, port.number, kind)))
        .chain(
            port.node_port
                .map(|number| (any, number, FrontendKind::NodePort)),
        )
        .filter(move |&(ip, ..)| Family::of(ip) == family)
        .map(|(ip, number, kind)| (SocketAddr::new(ip, number), kind))
}
