//! The model's result: what the datapath should do for each Service port.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use proxy_common::tunnel::Forwarding;
use proxy_common::{Family, FrontendKind, Protocol, Scheduler, ServiceId, SetKind};

use super::{Failover, Limits};

/// An object's `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName(Arc<str>);

impl ObjectName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn namespace(&self) -> &str {
        self.parts().0
    }

    pub fn name(&self) -> &str {
        self.parts().1
    }

    /// The object of this name in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        Self::new(self.namespace(), name)
    }

    fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or(("", &self.0))
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Tells one [`ServicePort`] from the others of its Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortName {
    /// Empty for a Service's only port. At most 63 bytes, like a namespace and a name.
    pub name: Box<str>,
    pub protocol: Protocol,
    pub family: Family,
}

/// One port of one Service in one family. Every address in it is of that family.
///
/// Each list is sorted and holds no address twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub name: PortName,
    /// Only those that this port has won: no two ports hold the same frontend.
    pub frontends: Vec<Frontend>,
    /// Who may use the `restricted` frontends.
    pub source_ranges: Vec<IpNet>,
    pub cluster: Vec<Backend>,
    /// Empty unless a frontend has a local policy, or `prefer_local` holds.
    pub local: Vec<Backend>,
    /// If `prefer_local` holds and `local_max_connections` is set, `cluster` less this node's. Otherwise,
    /// the endpoints that hints leave out, for failover.
    pub overflow: Vec<Backend>,
    /// The ready backends of its backup, while it has ready ones itself.
    pub backup: Vec<Backend>,
    /// Every endpoint that still serves, in a set or not. UDP flows stay on these.
    pub serving: Vec<SocketAddr>,
    pub scheduler: Scheduler,
    /// The Service prefers local backends, and this node has ready ones.
    pub prefer_local: bool,
    /// Zero for no limit.
    pub local_max_connections: u32,
    /// Zero for no session affinity.
    pub affinity_seconds: u32,
    pub failover: Failover,
    pub limits: Limits,
    /// As the fields of these names in [`proxy_common::Service`].
    pub is_split: bool,
    pub session_group: ServiceId,
    /// `Nat` if no frontend could use the tunnel.
    pub forwarding: Forwarding,
    /// Where the endpoints run, for those that the tunnel can reach. Empty under `Nat`.
    pub locations: Vec<(SocketAddr, Location)>,
}

/// The node that an endpoint runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Here,
    Node(IpAddr),
    /// Another node, while the cluster's are not listed. What the maps say of it stays.
    Unlisted,
}

impl ServicePort {
    /// In the order of [`SetKind::ALL`].
    pub fn sets(&self) -> [&[Backend]; SetKind::ALL.len()] {
        [&self.cluster, &self.local, &self.overflow, &self.backup]
    }

    pub fn location(&self, endpoint: SocketAddr) -> Option<Location> {
        let found = self
            .locations
            .binary_search_by_key(&endpoint, |&(at, _)| at);
        found.ok().map(|index| self.locations[index].1)
    }
}

/// An address at which a port answers. [`proxy_common::Frontend`] explains the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    /// The unspecified address, for a NodePort.
    pub address: SocketAddr,
    /// For a range, whose first port is in `address`.
    pub last_port: Option<u16>,
    pub kind: FrontendKind,
    pub local_policy: bool,
    pub restricted: bool,
    pub closed: bool,
    /// The model leaves these two false, as it knows nothing of the firewall.
    pub by_netfilter: bool,
    pub untagged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Backend {
    pub address: SocketAddr,
    /// From 1 to 1000, or to 10,000 in a split. It is 1 unless the scheduler is weighted.
    pub weight: u16,
}

impl Frontend {
    /// As `frontends_v*` holds it. `None` if it is of another family.
    pub fn entry<A: proxy_common::Address>(
        &self,
        protocol: Protocol,
        service: ServiceId,
    ) -> Option<(proxy_common::FrontendKey<A>, proxy_common::Frontend)> {
        let (address, port) = (A::from_ip(self.address.ip())?, self.address.port());
        let range = self.last_port.map(|last| [port, last]);
        let key = match range {
            Some(range) => proxy_common::FrontendKey::of_range(address, range, protocol),
            None => proxy_common::FrontendKey::new(address, port, protocol),
        };
        let value = proxy_common::Frontend {
            service,
            kind: self.kind,
            local_policy: self.local_policy,
            restricted: self.restricted,
            closed: self.closed,
            by_netfilter: self.by_netfilter,
            untagged: self.untagged,
            _pad: [0; 2],
            range: range.unwrap_or_default(),
        };
        Some((key, value))
    }

    pub fn ports(&self) -> std::ops::RangeInclusive<u16> {
        self.address.port()..=self.last_port.unwrap_or(self.address.port())
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.address)?;
        self.last_port.map_or(Ok(()), |last| write!(f, "-{last}"))
    }
}
