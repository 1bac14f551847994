//! What a flow is made of: its tuples, its state and its timeouts.

use crate::{Address, Family, Protocol};

/// Time in the maps: `CLOCK_MONOTONIC` in units of 2^27 ns, about an eighth of a second, so that
/// 32 bits last 18 years.
#[inline(always)]
pub const fn ticks(nanoseconds: u64) -> u32 {
    (nanoseconds >> TICK_SHIFT) as u32
}

/// Rounded up, so that nothing expires early.
#[inline(always)]
pub const fn seconds_to_ticks(seconds: u32) -> u32 {
    ticks(seconds as u64 * 1_000_000_000).saturating_add(1)
}

pub const TICK_SHIFT: u32 = 27;

stored_enum! {
    pub enum Side {
        Ingress,
        Egress,
    }

    /// A flow's way through the node, fixed by its first packet.
    pub enum Path {
        /// Translated at the edges; the stack routes it, and netfilter sees client and backend.
        Stack,
        /// Caught on its way out. Only formats 1 and 2 have it, and the agent hands such flows to conntrack.
        Rerouted,
        /// From one uplink to another without the stack. Likewise, of format 1.
        Express,
        /// The node's own TCP, which a socket hook picks for. It appears in traces, and has no flow.
        Socket,
        /// TC picks and follows it, and netfilter translates it.
        Netfilter,
    }
}

stored! {
    /// A packet's addresses and ports. With `side`, it is the key of `legs_v*` and `flows_v*`.
    #[repr(align(8))]
    pub struct Tuple<A> {
        pub source: A,
        pub destination: A,
        pub source_port: u16,
        pub destination_port: u16,
        pub protocol: Protocol,
        pub side: Side,
        /// Zero, but in the key of a flow that another attempt of its connection has taken the place of. There it
        /// is one more than [`crate::flow_table::Flow::attempt`].
        pub attempt: u8,
        pub _pad: u8,
    }

    /// The way back to a client: its device, and the Ethernet addresses of a reply.
    #[derive(Default)]
    pub struct Hop {
        pub device: u32,
        pub macs: Macs,
    }

    #[derive(Default)]
    #[repr(align(4))]
    pub struct Macs {
        pub destination: [u8; 6],
        pub source: [u8; 6],
    }

    /// How long a flow's packets are only noted in their [`crate::flow_table::Direction`], in jiffies.
    pub struct Pace {
        /// [`Timeouts::report_interval`].
        pub report: u32,
        /// An eighth of a second.
        pub moment: u32,
    }

    /// The kernel's timer, which it knows by this name. It reads as zeros from outside.
    #[repr(align(8))]
    pub struct bpf_timer {
        pub opaque: [u64; 2],
    }

    /// What has been seen of a flow. Each CPU sets bits atomically.
    #[derive(Default)]
    pub struct State {
        pub bits: u32,
    }

    /// The input of the programs that the agent runs on one flow.
    pub struct FlowInput<A> {
        /// Room for the Ethernet header that the kernel takes a packet to start with.
        pub _header: [u8; 15],
        pub family: Family,
        pub key: Tuple<A>,
    }

    /// Idle times after which a flow ends, in seconds.
    pub struct Timeouts {
        pub established: u32,
        pub close_wait: u32,
        pub udp: u32,
        pub udp_stream: u32,
    }
}

impl<A: Address> Tuple<A> {
    /// A tuple whose source is not known yet.
    #[inline(always)]
    pub fn towards(destination: A, destination_port: u16, protocol: Protocol) -> Self {
        Self {
            source: A::UNSPECIFIED,
            destination,
            source_port: 0,
            destination_port,
            protocol,
            side: Side::Ingress,
            attempt: 0,
            _pad: 0,
        }
    }

    /// The tuple of a packet that answers this one.
    #[inline(always)]
    pub fn reply(&self, side: Side) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            side,
            ..*self
        }
    }

    #[inline(always)]
    pub fn on(&self, side: Side) -> Self {
        Self { side, ..*self }
    }

    /// Source and destination, as they lie in an IP header.
    #[inline(always)]
    pub fn addresses(&self) -> &[A; 2] {
        // SAFETY: the type is `repr(C)`, and starts with these two fields.
        unsafe { &*core::ptr::from_ref(self).cast() }
    }

    /// Whether addresses and ports are the same.
    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        self.source.is(&other.source)
            & self.destination.is(&other.destination)
            & (self.source_port == other.source_port)
            & (self.destination_port == other.destination_port)
    }
}

impl Macs {
    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        // SAFETY: the type is twelve bytes, aligned to four.
        let [[a, b, c], [x, y, z]] =
            [self, other].map(|it| unsafe { *core::ptr::from_ref(it).cast::<[u32; 3]>() });
        (a ^ x) | (b ^ y) | (c ^ z) == 0
    }
}

impl Hop {
    /// A device with no link header has none.
    #[inline(always)]
    pub fn has_macs(&self) -> bool {
        self.macs.destination.iter().fold(0, |any, byte| any | byte) != 0
    }
}

impl State {
    pub const REPLIED: u32 = 1;
    /// The client has spoken again after a reply, so it is no forged address.
    pub const CONFIRMED: u32 = 1 << 1;
    pub const CLIENT_FIN: u32 = 1 << 2;
    pub const BACKEND_FIN: u32 = 1 << 3;
    pub const RESET: u32 = 1 << 4;
    /// The flow is one of its backend's `connections`. Whoever clears the bit counts it off.
    pub const COUNTED: u32 = 1 << 5;
    /// Whoever sets the bit removes the flow.
    pub const ENDED: u32 = 1 << 6;
    /// Beside [`Self::RESET`]: who sent it.
    pub const RESET_BY_CLIENT: u32 = 1 << 7;
    /// That end has left a FIN or a retransmission unanswered.
    pub const AWAITS_CLIENT: u32 = 1 << 8;
    pub const AWAITS_BACKEND: u32 = 1 << 9;
    /// The client has sent a SYN with a new number, which the backend may take for a new connection.
    pub const NEW_SYN: u32 = 1 << 10;
    /// We ask netfilter for SNAT.
    pub const MASQUERADED: u32 = 1 << 11;

    /// Its backend has refused its SYN, so no answer is on its way.
    pub const REFUSED: u32 = 1 << 12;
    /// Only in format 2: `outside` is what netfilter's SNAT made of a request.
    pub const LEARNT: u32 = 1 << 13;
    /// Its requests go back into the bridge that they came from.
    pub const SAME_BRIDGE: u32 = 1 << 14;
    /// For the tools: the fast path has learnt from the last request that it could have.
    pub const CACHED: u32 = 1 << 15;
    /// Beside [`Self::FROM_TUNNEL`]: the entry node has heard of a reply.
    pub const TOLD: u32 = 1 << 16;
    /// Its backend has failed its handshake, and that has been counted.
    pub const FAILED: u32 = 1 << 17;
    /// Its next SYN or datagram is for another backend.
    pub const RETRY: u32 = 1 << 18;
    /// Its backend's drain timeout is up, so whatever either end still sends is reset.
    pub const DRAINED: u32 = 1 << 19;
    /// This is its entry node, and its requests go into the tunnel.
    pub const TUNNELLED: u32 = 1 << 20;
    /// This is its backend's node, and its requests come out of the tunnel.
    pub const FROM_TUNNEL: u32 = 1 << 21;
    /// Its replies go straight from the backend's node to the client.
    pub const DIRECT: u32 = 1 << 22;
    /// The entry node's firewall has let a request through, so the others need not take its stack.
    pub const ADMITTED: u32 = 1 << 23;
    /// The client has spoken again. That may come before word of the reply does.
    pub const ACKNOWLEDGED: u32 = 1 << 24;
    /// It would have been tunnelled, but its backend is on this node.
    pub const SKIPS_TUNNEL: u32 = 1 << 25;
    /// An answer is being timed, so the flow hears of every packet.
    pub const TIMED: u32 = 1 << 26;
    /// The client has sent data that is not answered yet.
    pub const ASKED: u32 = 1 << 27;
    /// Its client has session affinity, so silence moves it only once its backend is ejected.
    pub const HAS_SESSION: u32 = 1 << 28;
    /// Its SYN had data, which a backend that is silent may have acted on.
    pub const FAST_OPEN: u32 = 1 << 29;
    /// Its frontend is a range of ports.
    pub const IN_RANGE: u32 = 1 << 30;
    /// Beside [`Self::FAILED`]: nothing says that the client or its own node has caused that.
    pub const CREDIBLE: u32 = 1 << 31;

    pub const BOTH_FINS: u32 = Self::CLIENT_FIN | Self::BACKEND_FIN;
    pub const ENDING: u32 = Self::BOTH_FINS | Self::RESET;

    #[inline(always)]
    pub fn has(self, bits: u32) -> bool {
        self.bits & bits != 0
    }

    #[inline(always)]
    pub fn phase(self) -> Phase {
        if self.has(Self::RESET) {
            Phase::Reset
        } else if self.bits & Self::BOTH_FINS == Self::BOTH_FINS {
            Phase::Closed
        } else if !self.has(Self::CONFIRMED) {
            Phase::Opening
        } else if self.has(Self::BOTH_FINS) {
            Phase::HalfClosed
        } else {
            Phase::Established
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Opening,
    Established,
    HalfClosed,
    Closed,
    Reset,
}

impl Phase {
    /// Whether ending the flow would cut a connection.
    #[inline(always)]
    pub fn is_live(self) -> bool {
        matches!(self, Self::Established | Self::HalfClosed)
    }

    #[inline(always)]
    pub fn is_over(self) -> bool {
        matches!(self, Self::Closed | Self::Reset)
    }
}

impl Timeouts {
    /// kube-proxy's for TCP, and the kernel's for UDP.
    pub const DEFAULT: Self = Self {
        established: 86_400,
        close_wait: 3600,
        udp: 30,
        udp_stream: 120,
    };

    /// How many seconds a busy flow's `last_seen` may lag: little beside the shortest timeout.
    #[inline(always)]
    pub fn report_interval(&self) -> u32 {
        let shortest = self
            .established
            .min(self.close_wait)
            .min(self.udp)
            .min(self.udp_stream);
        (shortest / 8).clamp(1, 3)
    }

    /// [`Self::seconds`], or as little as conntrack allows an end that does not answer.
    #[inline(always)]
    pub fn idle_seconds(&self, protocol: Protocol, state: State) -> u32 {
        let awaits = |end, fin| match (state.has(end), state.has(fin)) {
            (false, _) => u32::MAX,
            (true, true) => 120,
            (true, false) => 300,
        };
        (self.seconds(protocol, state.phase()))
            .min(awaits(State::AWAITS_BACKEND, State::CLIENT_FIN))
            .min(awaits(State::AWAITS_CLIENT, State::BACKEND_FIN))
    }

    #[inline(always)]
    pub fn seconds(&self, protocol: Protocol, phase: Phase) -> u32 {
        match (protocol, phase) {
            (Protocol::Udp, Phase::Opening) => self.udp,
            (Protocol::Udp, _) => self.udp_stream,
            (_, Phase::Established) => self.established,
            (_, Phase::HalfClosed) => self.close_wait,
            // Longer than the gap between two SYNs, and as long as Linux stays in TIME-WAIT.
            (_, Phase::Opening | Phase::Closed) => 60,
            (_, Phase::Reset) => 10,
        }
    }
}
