//! Which set a new connection draws from, and the arithmetic of the schedulers.

use crate::{Address, Frontend, FrontendKind, Scheduler, Service, SetKind};

stored_enum! {
    /// Who opens a connection, as far as this node can tell.
    pub enum Client {
        /// One of this node's own addresses.
        Node,
        Pod,
        /// Neither this node nor a known pod.
        Outside,
    }

    /// The rule that decided a new connection's way.
    pub enum Rule {
        ClusterPolicy,
        InternalPolicyLocal,
        ExternalPolicyLocal,
        /// Under `externalTrafficPolicy: Local`, a client inside the cluster may use any backend.
        InsideClient,
        PreferLocal,
        NotAnEntryNode,
        NoEndpoints,
        NoLocalEndpoints,
        /// There is no endpoint, and the Service has its clients wait for one.
        Waiting,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// `source_nat` applies to every set but [`SetKind::Local`] under `prefer-local`.
    Serve {
        set: SetKind,
        source_nat: bool,
    },
    Refuse,
    Drop,
}

/// How this node masquerades ClusterIP traffic in one family.
#[derive(Clone, Copy, Debug)]
pub struct Masquerade {
    pub all: bool,
    /// Pods can be told from other clients, so that [`Client::Outside`] is known not to be one.
    pub detects_pods: bool,
}

/// The table "Which backends" of `docs/architecture.md`.
#[inline(always)]
pub fn decide(
    frontend: &Frontend,
    service: &Service,
    client: Client,
    masquerade: Masquerade,
) -> (Outcome, Rule) {
    let internal = frontend.kind == FrontendKind::ClusterIp;
    if frontend.closed && client == Client::Outside {
        return (Outcome::Refuse, Rule::NotAnEntryNode);
    }
    if service.cluster.count == 0 && service.local.count == 0 {
        return match service.limits.waits_when_empty {
            true => (Outcome::Drop, Rule::Waiting),
            false => (Outcome::Refuse, Rule::NoEndpoints),
        };
    }
    let source_nat = if internal {
        masquerade.all || (masquerade.detects_pods && client != Client::Pod)
    } else {
        !frontend.local_policy || client == Client::Node
    };
    let (set, rule) = match (frontend.local_policy, internal, client) {
        (true, true, _) => (SetKind::Local, Rule::InternalPolicyLocal),
        (true, false, Client::Outside) => (SetKind::Local, Rule::ExternalPolicyLocal),
        _ if service.prefer_local => (SetKind::Local, Rule::PreferLocal),
        (true, false, _) => (SetKind::Cluster, Rule::InsideClient),
        (false, ..) => (SetKind::Cluster, Rule::ClusterPolicy),
    };
    match (service.set(set).count, set) {
        (0, SetKind::Local) => (Outcome::Drop, Rule::NoLocalEndpoints),
        (0, _) => (Outcome::Refuse, Rule::NoEndpoints),
        _ => (Outcome::Serve { set, source_nat }, rule),
    }
}

impl Scheduler {
    pub const ALL: [Self; 12] = [
        Self::Random,
        Self::RoundRobin,
        Self::WeightedRoundRobin,
        Self::LeastConnections,
        Self::WeightedLeastConnections,
        Self::ShortestExpectedDelay,
        Self::NeverQueue,
        Self::SourceHash,
        Self::Maglev,
        Self::SourcePortHash,
        Self::PortMaglev,
        Self::Latency,
    ];

    /// The name in flags and annotations, which is IPVS's if that has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::RoundRobin => "rr",
            Self::WeightedRoundRobin => "wrr",
            Self::LeastConnections => "lc",
            Self::WeightedLeastConnections => "wlc",
            Self::ShortestExpectedDelay => "sed",
            Self::NeverQueue => "nq",
            Self::SourceHash => "sh",
            Self::Maglev => "mh",
            Self::SourcePortHash => "sh-port",
            Self::PortMaglev => "mh-port",
            Self::Latency => "latency",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|scheduler| scheduler.name() == name)
    }

    /// Whether all nodes pick the same backend for a client.
    #[inline(always)]
    pub fn is_hashing(self) -> bool {
        matches!(self, Self::SourceHash | Self::Maglev) || self.hashes_port()
    }

    /// Whether the client's port is hashed with its address.
    #[inline(always)]
    pub fn hashes_port(self) -> bool {
        matches!(self, Self::SourcePortHash | Self::PortMaglev)
    }

    #[inline(always)]
    pub fn is_maglev(self) -> bool {
        matches!(self, Self::Maglev | Self::PortMaglev)
    }

    pub fn is_weighted(self) -> bool {
        !matches!(
            self,
            Self::Random
                | Self::RoundRobin
                | Self::LeastConnections
                | Self::SourceHash
                | Self::SourcePortHash
        )
    }

    /// Whether the slots' order can matter, so that a change may have to rewrite the set, sorted.
    pub fn is_ordered(self) -> bool {
        self == Self::WeightedRoundRobin || self.is_hashing()
    }

    #[inline(always)]
    pub fn is_least_loaded(self) -> bool {
        matches!(
            self,
            Self::LeastConnections
                | Self::WeightedLeastConnections
                | Self::ShortestExpectedDelay
                | Self::NeverQueue
        )
    }

    /// What a least-loaded scheduler minimises, in fixed point.
    #[inline(always)]
    pub fn cost(self, connections: u32, weight: u16) -> u64 {
        let (connections, weight) = (u64::from(connections), u64::from(weight).max(1));
        match self {
            Self::WeightedLeastConnections => (connections << 24) / weight,
            Self::NeverQueue if connections == 0 => 0,
            Self::ShortestExpectedDelay | Self::NeverQueue => ((connections + 1) << 24) / weight,
            _ => connections,
        }
    }
}

/// The least-loaded pick is exact up to this many backends, and samples as many above.
pub const LEAST_LOADED_SAMPLE: u32 = 128;

/// Under `mh`, a set of up to this many slots is sorted. A larger one is edited in place, so nodes agree only on
/// its table.
pub const MOST_SORTED_SLOTS: u32 = 256;

/// Entries in a Maglev table. It is prime, and fixed, since a new size would move every client.
pub const MAGLEV_SIZE: u32 = 16381;
/// Entries in one value of `maglev`, which then fills a 1 KiB allocation of the kernel's.
pub const MAGLEV_CHUNK: u32 = 480;

stored! {
    /// Slot indexes. A set with one backend has no table.
    pub struct MaglevChunk {
        pub slots: [u16; MAGLEV_CHUNK as usize],
    }
}

/// The hash of `sh` and `mh`. It has no seed, so that all nodes and all releases agree.
#[inline(always)]
pub fn hash_address<A: Address>(address: &A) -> u32 {
    let mut hash = 0x9e37_79b9_7f4a_7c15_u64;
    for index in 0..A::WORDS {
        hash = mix(hash ^ u64::from(u32::from_be(address.word(index))));
    }
    (hash >> 32) as u32
}

/// A bijection in which each input bit affects every output bit (the SplitMix64 finaliser).
#[inline(always)]
pub fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// The step by which `wrr` walks `0..total_weight`. Being coprime to the total, it visits each
/// position once per round; being near its golden section, it interleaves the backends.
pub fn stride(total_weight: u32) -> u32 {
    let coprime = |&step: &u32| {
        let (mut a, mut b) = (total_weight, step);
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a == 1
    };
    let golden = (u64::from(total_weight) * 382 / 1000) as u32;
    (golden.max(1)..total_weight).find(coprime).unwrap_or(1)
}
