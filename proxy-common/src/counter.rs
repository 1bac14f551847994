//! What the datapath counts.

stored_enum! {
    /// Index of the per-CPU array `counters`. A new one goes at the end.
    pub enum Counter {
        TcIngress,
        TcEgress,
        Xdp,
        Socket,
        FlowsOpened,
        FlowsEvicted,
        LoopbackFallbacks,
        NoEndpoints,
        NotAnEntryNode,
        NoLocalEndpoints,
        SourceNotAllowed,
        FlowTableFull,
        PortsExhausted,
        NoRoute,
        TooBig,
        HopLimit,
        IcmpRedirect,
        RewriteFailed,
        PortClosed,
        FastPathPackets,
        Retries,
        Ejections,
        TunnelPackets,
        TunnelRefused,
        TunnelFallbacks,
        TunnelNotReady,
        OutOfMemory,
        LeftForFullTable,
        LeftForMemory,
        /// Samples for which the fast path's cache had no room.
        FastPathFullV4,
        FastPathFullV6,
        BackendsFull,
        Waiting,
        LeftForClash,
    }
}

stored! {
    /// Each CPU's value of `service_totals`.
    #[derive(Default)]
    pub struct ServiceTotals {
        pub connections: u64,
        pub failures: u64,
        pub retries: u64,
        pub packets: u64,
        pub bytes: u64,
    }

    /// Value of `backend_totals`, by a [`crate::BackendKey`] in which an IPv4 address is filled up with zeros.
    pub struct BackendTotals {
        pub connections: u64,
        pub failures: u64,
        pub connect_microseconds: u64,
        /// How many handshakes took up to each of [`connect_bound`], and more than the one before.
        pub connects: [u64; CONNECT_BUCKETS],
    }
}

/// The most backends that `--service-metrics=backends` counts for.
pub const COUNTED_BACKENDS: u32 = 2000;
pub const CONNECT_BUCKETS: usize = 10;

/// In microseconds, from 64 up to about 4 seconds. The last bucket has no bound.
#[inline(always)]
pub const fn connect_bound(bucket: usize) -> u32 {
    64 << (2 * bucket)
}

/// Room in `counters`, with some to spare so that a new counter is no new layout.
pub const MAX_COUNTERS: usize = 64;

impl Counter {
    /// Packets translated, or for `Socket` connections, with the hook's label.
    pub const HOOKS: [(Self, &str); 4] = [
        (Self::TcIngress, "tc_ingress"),
        (Self::TcEgress, "tc_egress"),
        (Self::Xdp, "xdp"),
        (Self::Socket, "socket"),
    ];

    /// Packets dropped or refused, with the reason's label.
    pub const DROPS: [(Self, &str); 17] = [
        (Self::NoEndpoints, "no_endpoints"),
        (Self::NotAnEntryNode, "not_an_entry_node"),
        (Self::NoLocalEndpoints, "no_local_endpoints"),
        (Self::SourceNotAllowed, "source_not_allowed"),
        (Self::FlowTableFull, "flow_table_full"),
        (Self::PortsExhausted, "ports_exhausted"),
        (Self::NoRoute, "no_route"),
        (Self::TooBig, "too_big"),
        (Self::HopLimit, "hop_limit"),
        (Self::IcmpRedirect, "icmp_redirect"),
        (Self::RewriteFailed, "rewrite_failed"),
        (Self::PortClosed, "port_closed"),
        (Self::TunnelRefused, "tunnel_refused"),
        (Self::TunnelNotReady, "tunnel_not_ready"),
        (Self::OutOfMemory, "out_of_memory"),
        (Self::BackendsFull, "backends_full"),
        (Self::Waiting, "waiting"),
    ];

    /// Packets that netfilter has translated though no rule has moved their frontend, with the reason's label.
    pub const FALLBACKS: [(Self, &str); 3] = [
        (Self::LeftForFullTable, "flow_table_full"),
        (Self::LeftForMemory, "out_of_memory"),
        (Self::LeftForClash, "possible_clash"),
    ];
}
