//! What the datapath counts.

stored_enum! {
    /// Index of the per-CPU array `counters`. Later counters have indexes from its end.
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
    }
}

/// Room in `counters`, with some to spare so that a new counter is no new layout.
pub const COUNTER_SLOTS: usize = 64;

/// The slot of `counters` that holds no count, but until when an agent is known to run, or zero if none
/// has said. It has no map of its own, since a program may use only 64.
pub const LEASE: u32 = COUNTER_SLOTS as u32 - 7;

/// The `SO_PRIORITY` by which the programs tell a stalled agent's listeners from kube-proxy's. It is the
/// highest that takes no capability.
pub const LISTENER_PRIORITY: u32 = 6;

impl Counter {
    /// Packets translated, or for `Socket` connections, with the hook's label.
    pub const HOOKS: [(Self, &str); 4] = [
        (Self::TcIngress, "tc_ingress"),
        (Self::TcEgress, "tc_egress"),
        (Self::Xdp, "xdp"),
        (Self::Socket, "socket"),
    ];

    /// Packets dropped or refused, with the reason's label.
    pub const DROPS: [(Self, &str); 12] = [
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
    ];
}
