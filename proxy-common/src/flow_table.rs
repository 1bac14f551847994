//! The flow table, which the datapath writes.
//!
//! `flows_v*` holds each flow by the tuple of its requests, and `legs_v*` leads there from that of its replies. A hash map
//! cannot be walked a piece at a time, so an array, the index, lists the flows again, for expiry and eviction.

use crate::tunnel::{self, Forwarding};
use crate::{
    Address, BackendKey, Hop, Path, Phase, Protocol, ServiceId, Side, State, Timeouts, Tuple, V4,
    V6, bpf_timer,
};

stored_enum! {
    /// What is lost if a flow gives way to a new one, from the least up.
    pub enum EvictionCost {
        Nothing,
        Handshake,
        Connection,
    }

    /// Whether a flow's requests get past the node's routes and firewall, which come after our ingress.
    pub enum Departure {
        /// No egress can tell: they are in the tunnel, or the flow is from an earlier release.
        Unknown,
        /// None has left yet. For a backend on the node none ever does, and its answer tells.
        Awaited,
        Seen,
        /// Earlier ones have left, but the client's reset has not.
        ResetAwaited,
    }
}

stored! {
    /// Value of `flows_v*`.
    pub struct Flow<A> {
        /// A request as the stack sees it: from the client to the backend.
        pub inside: Tuple<A>,
        pub origin: Origin<A>,
        pub requests: Direction,
        /// Zero for a flow that is no Service's, but had to move off a tuple that one holds.
        pub service: ServiceId,
        pub state: State,
        pub client: Hop,
        pub replies: Direction,
        pub last_seen: u32,
        /// Tells a retried SYN from a new connection on the same port. For UDP, any number that its attempts share.
        pub initial_sequence: u32,
        pub opened: u32,
        /// Its place in the index.
        pub position: u32,
        /// When what is being timed began, in microseconds that wrap.
        pub clock: u32,
        /// From its SYN or its first datagram to the answer, in microseconds. Zero until then.
        pub connect_time: u32,
        /// The backend's initial sequence number.
        pub backend_sequence: u32,
        /// The other end of the tunnel.
        pub peer: A,
        /// [`crate::failover::Syn::digest`] of its first SYN.
        pub syn_digest: u16,
        pub path: Path,
        pub departure: Departure,
        /// How many backends may be tried in all. Zero without failover.
        pub attempt_limit: u8,
        /// How many backends its connection had tried before this one.
        pub attempt: u8,
        /// How many it has tried beside this one. That is more if it has come back to this.
        pub other_attempts: u8,
        /// The [`Tuple::attempt`] of its key.
        pub place: u8,
    }

    /// What DNAT takes from a request.
    pub struct Origin<A> {
        pub frontend: A,
        pub frontend_port: u16,
        pub client_port: u16,
    }

    /// All that most packets change: how far a flow's requests have got, or its replies.
    #[derive(Default)]
    pub struct Direction {
        /// When one was last looked at in full, in jiffies. Zero has the next one looked at.
        pub reported: u32,
        /// TCP's next sequence number, or SCTP's tag. Resets and FINs are checked against it.
        pub sequence: u32,
        /// For UDP, when a request last found that its backend still serves, in jiffies. For TCP,
        /// the low half of the number that this direction last acknowledged.
        pub checked: u16,
        pub has_sequence: bool,
        /// `sequence` is from format 1, which noted where the last segment starts, and not where it ends.
        pub is_rough: bool,
    }

    /// Value of `legs_v*`: with a reply's tuple, it makes the key of its flow.
    pub struct Leg<A> {
        pub origin: Origin<A>,
        pub place: u8,
        pub _pad: [u8; 3],
    }

    /// Value of `flow_slots_v*`, the index.
    pub struct IndexEntry<A> {
        pub key: Tuple<A>,
        /// When the sweeper is to look at the flow. Zero if the place is free.
        pub due: u32,
        pub cost: EvictionCost,
        pub _pad: [u8; 3],
    }

    /// Each CPU's values of `flow_cursors_v*`: for packets, and for the agent. Only the first counts flows.
    pub struct FlowCursor {
        /// The flows that this CPU has opened, less those that it has ended.
        pub flows: u64,
        /// The place in the index that it has last taken.
        pub position: u32,
        /// What it would cost to take that place, during a search.
        pub cost: EvictionCost,
        pub is_free: bool,
        pub _pad: [u8; 2],
    }

    /// The only value of `sweeper_v*`.
    pub struct Sweeper {
        pub timer: bpf_timer,
        pub next_position: u32,
        pub _pad: u32,
    }
}

// With its key and the kernel's 56 bytes, each fits a slab's object of 192, 256, 96 and 128 bytes.
const _: () = assert!(size_of::<Flow<V4>>() <= 120 && size_of::<Flow<V6>>() <= 160);
const _: () = assert!(size_of::<Leg<V4>>() <= 24 && size_of::<Leg<V6>>() <= 32);

impl<A: Address> Origin<A> {
    #[inline(always)]
    pub fn of(request: &Tuple<A>) -> Self {
        Self {
            frontend: request.destination,
            frontend_port: request.destination_port,
            client_port: request.source_port,
        }
    }

    /// Undoes the DNAT of a request.
    #[inline(always)]
    fn restore(&self, inside: &Tuple<A>, place: u8) -> Tuple<A> {
        Tuple {
            destination: self.frontend,
            source_port: self.client_port,
            destination_port: self.frontend_port,
            attempt: place,
            ..*inside
        }
    }
}

impl Direction {
    /// For a SYN with this number.
    #[inline(always)]
    pub fn begin(&mut self, sequence: u32) {
        self.reach(sequence.wrapping_add(1));
    }

    #[inline(always)]
    pub fn reach(&mut self, next: u32) {
        (self.sequence, self.has_sequence, self.is_rough) = (next, true, false);
    }
}

impl<A: Address> Leg<A> {
    #[inline(always)]
    pub fn flow_key(&self, reply: &Tuple<A>) -> Tuple<A> {
        self.origin.restore(&reply.reply(Side::Ingress), self.place)
    }
}

impl<A: Address> Flow<A> {
    /// One that changes nothing, and of which nothing is known.
    pub fn of(key: Tuple<A>) -> Self {
        Self {
            inside: key,
            origin: Origin::of(&key),
            requests: Direction::default(),
            service: 0,
            state: State::default(),
            client: Hop::default(),
            replies: Direction::default(),
            last_seen: 0,
            initial_sequence: 0,
            opened: 0,
            position: 0,
            clock: 0,
            connect_time: 0,
            backend_sequence: 0,
            peer: A::UNSPECIFIED,
            syn_digest: 0,
            path: Path::Stack,
            departure: Departure::Unknown,
            attempt_limit: 0,
            attempt: 0,
            other_attempts: 0,
            place: 0,
        }
    }

    /// A request as it arrives.
    #[inline(always)]
    pub fn key(&self) -> Tuple<A> {
        self.origin.restore(&self.inside, self.place)
    }

    /// A reply as it leaves the stack, which is its key in `legs_v*`.
    #[inline(always)]
    pub fn reply_key(&self) -> Tuple<A> {
        match self.path {
            Path::Netfilter => self.answer(),
            _ => self.inside.reply(Side::Egress),
        }
    }

    /// A reply as the client gets it.
    #[inline(always)]
    pub fn answer(&self) -> Tuple<A> {
        self.origin.restore(&self.inside, 0).reply(Side::Egress)
    }

    #[inline(always)]
    pub fn leg(&self) -> Leg<A> {
        Leg {
            origin: self.origin,
            place: self.place,
            _pad: [0; 3],
        }
    }

    /// A packet's own direction, and the other.
    #[inline(always)]
    pub fn directions(&mut self, is_request: bool) -> (&mut Direction, &mut Direction) {
        match is_request {
            true => (&mut self.requests, &mut self.replies),
            false => (&mut self.replies, &mut self.requests),
        }
    }

    /// For all that we know, the node has dropped each of its requests. It is then only a record of that.
    #[inline(always)]
    pub fn has_never_left(&self) -> bool {
        self.departure == Departure::Awaited && !self.state.has(State::REPLIED)
    }

    /// After how many idle seconds it ends. A reset that the node has dropped, or that could not be checked, counts
    /// only as a FIN would.
    #[inline(always)]
    pub fn idle_seconds(&self, timeouts: &Timeouts) -> u32 {
        let mut state = self.state;
        let is_in_doubt = match state.has(State::RESET_BY_CLIENT) {
            true => self.departure == Departure::ResetAwaited || self.requests.is_rough,
            false => self.replies.is_rough && state.has(State::RESET) && !state.has(State::DRAINED),
        };
        if is_in_doubt {
            state.bits = state.bits & !State::RESET | State::CLIENT_FIN;
        }
        timeouts.idle_seconds(self.inside.protocol, state)
    }

    #[inline(always)]
    pub fn eviction_cost(&self) -> EvictionCost {
        match self.state.phase() {
            Phase::Closed | Phase::Reset => EvictionCost::Nothing,
            Phase::Opening if self.has_never_left() => EvictionCost::Nothing,
            Phase::Opening => EvictionCost::Handshake,
            Phase::Established | Phase::HalfClosed => EvictionCost::Connection,
        }
    }

    #[inline(always)]
    pub fn forwarding(&self) -> Forwarding {
        if self.state.has(State::DIRECT) {
            Forwarding::Direct
        } else if self
            .state
            .has(State::TUNNELLED | State::FROM_TUNNEL | State::SKIPS_TUNNEL)
        {
            Forwarding::Tunnel
        } else {
            Forwarding::Nat
        }
    }

    #[inline(always)]
    pub fn backend_id(&self) -> u32 {
        tunnel::backend_id(&self.inside.destination, self.slot_port())
    }

    /// As its slot has it.
    #[inline(always)]
    pub fn backend(&self) -> BackendKey<A> {
        BackendKey::new(self.service, self.inside.destination, self.slot_port())
    }

    #[inline(always)]
    pub fn slot_port(&self) -> u16 {
        self.inside.destination_port * u16::from(!self.state.has(State::IN_RANGE))
    }

    /// Whether any backend can answer any of its datagrams, and each is to be answered.
    #[inline(always)]
    pub fn is_dns(&self) -> bool {
        const DNS: u16 = 53;
        self.inside.protocol == Protocol::Udp
            && (self.origin.frontend_port == DNS || self.inside.destination_port == DNS)
    }
}
