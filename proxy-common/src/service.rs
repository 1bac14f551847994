//! The tables that the agent writes: frontend to Service port, to set, to backend.

use crate::tunnel::Forwarding;
use crate::{Address, Family, Protocol};

/// Numbers one port of one Service in one family. Never zero, and not reused.
pub type ServiceId = u32;

/// Set in each [`Service::session_group`], and in no port's id.
pub const SESSION_GROUP: ServiceId = 1 << 31;

stored_enum! {
    /// Ordered by strength of claim: a ClusterIP beats the rest.
    pub enum FrontendKind {
        ClusterIp,
        NodePort,
        ExternalIp,
        LoadBalancer,
    }

    pub enum SetKind {
        Cluster,
        Local,
        /// For `local-max-connections`, the cluster set without this node's backends. Otherwise, for
        /// failover, the backends that hints leave out of it.
        Overflow,
        /// The backends of `backup`, while the port has ready ones of its own.
        Backup,
    }

    pub enum Scheduler {
        Random,
        RoundRobin,
        WeightedRoundRobin,
        LeastConnections,
        WeightedLeastConnections,
        ShortestExpectedDelay,
        NeverQueue,
        SourceHash,
        Maglev,
        SourcePortHash,
        PortMaglev,
        Latency,
    }
}

stored! {
    /// Key of `frontends_v*`.
    pub struct FrontendKey<A> {
        /// Unspecified for a NodePort, which answers on every address marked for it.
        pub address: A,
        pub port: u16,
        pub protocol: Protocol,
        /// See [`crate::port_range`].
        pub is_range: bool,
    }

    pub struct Frontend {
        pub service: ServiceId,
        pub kind: FrontendKind,
        /// The traffic policy that governs this frontend, internal or external, is `Local`.
        pub local_policy: bool,
        /// Only clients in `source_ranges_v*` are let in.
        pub restricted: bool,
        /// This node is no entry node: new connections from outside are refused.
        pub closed: bool,
        /// A rule of the node must see this address, so TC only picks, and netfilter translates.
        pub by_netfilter: bool,
        /// A rule reads the packet's priority, so no program tags it, and netfilter draws the backend too.
        pub untagged: bool,
        pub _pad: [u8; 2],
        /// The first and the last port of a range. Otherwise zeros.
        pub range: [u16; 2],
    }

    /// Value of `services`, by [`ServiceId`]. Writing it switches all its sets and options at once.
    pub struct Service {
        pub cluster: Set,
        pub local: Set,
        pub overflow: Set,
        /// Zero for no session affinity.
        pub affinity_seconds: u32,
        /// Zero for no limit.
        pub local_max_connections: u32,
        pub scheduler: Scheduler,
        /// The local set stands in for the cluster set.
        pub prefer_local: bool,
        /// Its backends are other Services',  weighted by their shares.
        pub is_split: bool,
        pub _pad: u8,
        pub options: ServiceOptions,
        pub backup: Set,
        pub limits: ServiceLimits,
        /// The ports of a Service that has a range keep a client on one pod, and have this in place of their
        /// ids in `affinity_v*`. Otherwise zero.
        pub session_group: ServiceId,
    }

    #[derive(Default)]
    pub struct ServiceLimits {
        /// For each backend. Zero for no limit, as in `max_age`.
        pub max_connections: u32,
        /// In [`crate::ticks`].
        pub max_age: u32,
        /// With no backend, a SYN is dropped and not refused.
        pub waits_when_empty: bool,
        pub _pad: [u8; 3],
    }

    /// What the annotations for failover and forwarding ask of a port.
    #[derive(Default)]
    pub struct ServiceOptions {
        /// In [`crate::ticks`], as is `drain_timeout`. Zero for none.
        pub slow_start: u32,
        pub drain_timeout: u32,
        pub drains: bool,
        pub no_failover: bool,
        pub forwarding: Forwarding,
        pub _pad: u8,
    }

    /// Where a set's backends are: slots `0..count` of its generation.
    #[derive(Default)]
    pub struct Set {
        pub count: u32,
        /// Under `wrr`, the sum of the weights, over their greatest common divisor. Otherwise zero.
        pub total_weight: u32,
        /// Under `wrr`, [`crate::stride`] of `total_weight`. Otherwise zero.
        pub stride: u32,
        /// An ordered table is rewritten under another generation, and then switched to.
        pub generation: u8,
        /// Under `wrr`, the slots' `cumulative_weight`s are a Fenwick tree. Earlier releases wrote running sums.
        pub is_tree: bool,
        /// Under `latency`, the highest weight. Otherwise zero.
        pub heaviest: u16,
    }

    /// Key of `slots_v*`, and of `maglev`, where `index` numbers the chunks.
    pub struct SlotKey {
        pub service: ServiceId,
        pub index: u32,
        pub set: SetKind,
        pub generation: u8,
        pub _pad: [u8; 2],
    }

    pub struct Slot<A> {
        pub address: A,
        /// Zero for a range: the port that the client has asked for.
        pub port: u16,
        /// Never zero: such a backend has no slot.
        pub weight: u16,
        /// Under `wrr`, the weights of this slot and of some before it: see [`Set::is_tree`]. Otherwise zero.
        pub cumulative_weight: u32,
    }

    /// Key of `members_v*`; of `connections_v*`, whose `u64` the datapath keeps; and of `draining_v*`,
    /// whose `u32` says when the connections to a backend that has left are to be reset.
    pub struct BackendKey<A> {
        pub service: ServiceId,
        pub address: A,
        pub port: u16,
        pub _pad: [u8; 2],
    }

    /// A serving endpoint of a port that is UDP, or has affinity, slow start, a drain timeout or the
    /// tunnel. A UDP flow stays while this entry exists; affinity holds while the backend is in the
    /// set that the client may use.
    pub struct Member<A> {
        pub in_cluster: bool,
        pub in_local: bool,
        pub in_overflow: bool,
        /// The port may use the tunnel, and `node` is known.
        pub has_node: bool,
        /// When its slow start began, in [`crate::ticks`]. Zero if it had its full share at once.
        pub joined: u32,
        /// The address of the node that it runs on. Unspecified for this node.
        pub node: A,
    }

    /// Key of `source_ranges_v*`, after the trie's prefix length, which counts `service` too.
    pub struct SourceRangeKey<A> {
        pub service: ServiceId,
        pub address: A,
    }

    /// Value of `names`, by [`ServiceId`]. The datapath never reads it; a restarted agent and the
    /// subcommands do.
    pub struct ServiceName {
        /// `namespace/name:port`, filled with zeros.
        pub text: [u8; 194],
        pub protocol: Protocol,
        pub family: Family,
    }

    /// Key of `cursors`, whose `u64` the datapath advances under `rr` and `wrr`.
    pub struct CursorKey {
        pub service: ServiceId,
        pub set: SetKind,
        pub _pad: [u8; 3],
    }

    /// Key of `affinity_v*`.
    pub struct AffinityKey<A> {
        pub service: ServiceId,
        pub client: A,
    }

    pub struct Affinity<A> {
        pub address: A,
        pub port: u16,
        /// No request of the session has got past the node's firewall yet.
        pub is_tentative: bool,
        pub _pad: u8,
        /// In [`crate::ticks`].
        pub last_used: u32,
    }

    /// Key of `waiting`, whose `u32` says when that connection last sent a SYN.
    pub struct WaitingKey {
        pub service: ServiceId,
        /// The [`crate::hash_of`] its tuple.
        pub connection: u32,
    }
}

impl<A> FrontendKey<A> {
    #[inline(always)]
    pub fn new(address: A, port: u16, protocol: Protocol) -> Self {
        Self {
            address,
            port,
            protocol,
            is_range: false,
        }
    }
}

impl<A: Address> FrontendKey<A> {
    pub fn of_range(address: A, [first, last]: [u16; 2], protocol: Protocol) -> Self {
        Self {
            is_range: true,
            ..Self::new(address, crate::port_range::key_of(first, last), protocol)
        }
    }

    /// The keys that a connection may meet beside its own: those of ranges.
    pub fn of_ranges_near(self) -> impl Iterator<Item = Self> {
        (0..crate::port_range::TRIES).map(move |zeros| Self {
            port: crate::port_range::key_near(self.port, zeros),
            is_range: true,
            ..self
        })
    }
}

impl Frontend {
    #[inline(always)]
    pub fn has_in_range(&self, port: u16) -> bool {
        self.range[0] <= port && port <= self.range[1]
    }
}

impl SlotKey {
    #[inline(always)]
    pub fn new(service: ServiceId, set: SetKind, generation: u8, index: u32) -> Self {
        Self {
            service,
            index,
            set,
            generation,
            _pad: [0; 2],
        }
    }
}

impl<A> BackendKey<A> {
    #[inline(always)]
    pub fn new(service: ServiceId, address: A, port: u16) -> Self {
        Self {
            service,
            address,
            port,
            _pad: [0; 2],
        }
    }
}

impl SetKind {
    pub const ALL: [Self; 4] = [Self::Cluster, Self::Local, Self::Overflow, Self::Backup];

    #[inline(always)]
    fn pick<T>(self, [cluster, local, overflow, backup]: [T; 4]) -> T {
        // Otherwise the compiler makes the byte an offset, whose range the verifier does not know.
        match core::hint::black_box(self as u8) {
            0 => cluster,
            1 => local,
            2 => overflow,
            _ => backup,
        }
    }
}

impl Service {
    #[inline(always)]
    pub fn set(&self, kind: SetKind) -> &Set {
        kind.pick([&self.cluster, &self.local, &self.overflow, &self.backup])
    }

    /// What stands for the port `id` in `affinity_v*`.
    #[inline(always)]
    pub fn session_id(&self, id: ServiceId) -> ServiceId {
        match self.session_group {
            0 => id,
            group => group,
        }
    }

    /// Whether flows are counted in `connections_v*`. Other Services do not pay for it.
    #[inline(always)]
    pub fn counts_connections(&self) -> bool {
        self.goes_by_load() || self.limits.max_connections != 0
    }

    #[inline(always)]
    pub fn goes_by_load(&self) -> bool {
        self.scheduler.is_least_loaded()
            || self.scheduler == Scheduler::Latency
            || self.local_max_connections != 0
    }
}

impl<A> Affinity<A> {
    /// Whether the session still lasts, under a timeout of so many seconds.
    #[inline(always)]
    pub fn holds(&self, timeout: u32, now: u32) -> bool {
        /// As long as a request may wait for its next hop's address.
        const TENTATIVE: u32 = 3;
        let timeout = if self.is_tentative {
            timeout.min(TENTATIVE)
        } else {
            timeout
        };
        now.saturating_sub(self.last_used) <= crate::seconds_to_ticks(timeout)
    }
}

impl ServiceOptions {
    /// Whether it matters when a backend comes or goes: under slow start, or a drain timeout.
    #[inline(always)]
    pub fn is_timed(&self) -> bool {
        self.slow_start != 0 || self.drains
    }
}

impl<A: Address> Member<A> {
    /// In no set, on no known node, and past its slow start.
    pub const IDLE: Self = Self {
        in_cluster: false,
        in_local: false,
        in_overflow: false,
        has_node: false,
        joined: 0,
        node: A::UNSPECIFIED,
    };

    #[inline(always)]
    pub fn node(&self) -> Option<&A> {
        self.has_node.then_some(&self.node)
    }

    #[inline(always)]
    pub fn is_in(&self, set: SetKind) -> bool {
        set.pick([self.in_cluster, self.in_local, self.in_overflow, false])
    }
}
