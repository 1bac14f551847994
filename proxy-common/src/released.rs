//! The flows of pin formats 1 and 2. [`flow_table`] explains the fields.

use crate::flow_table::{self, Direction, Origin};
use crate::{Address, Hop, Path, ServiceId, State, Tuple, bpf_timer};

stored! {
    /// How the values of `legs_v*` start in both.
    pub struct NatEntry<A> {
        pub _to: Tuple<A>,
        pub _unread: [u32; 6],
        /// In format 1, where the last segment starts, and not where it ends.
        pub sequence: u32,
        pub _also_unread: [u8; 8],
        pub has_sequence: bool,
        pub _same_bridge: u8,
        pub checked: u16,
        pub flow: Tuple<A>,
    }

    /// What a flow has in both.
    pub struct Flow<A> {
        pub inside: Tuple<A>,
        /// A request as it leaves the node.
        pub outside: Tuple<A>,
        pub client: Hop,
        pub service: ServiceId,
        pub state: State,
        pub last_seen: u32,
        pub initial_sequence: u32,
        pub opened: u32,
        pub _position: u32,
        pub path: Path,
        pub same_bridge: bool,
        pub _pad: [u8; 6],
    }

    /// Format 1's value of `flows_v*`. The entry of its requests is in `legs_v*`.
    pub struct Format1<A> {
        pub _timer: bpf_timer,
        pub flow: Flow<A>,
    }

    /// Format 2's.
    pub struct Format2<A> {
        pub original: NatEntry<A>,
        pub _addresses: [A; 2],
        pub _fast_path: u64,
        pub flow: Flow<A>,
        pub _failed_addresses: [A; 2],
        pub _failed_ports: [u32; 2],
        pub attempt_limit: u32,
        pub _syn: [u32; 15],
        pub peer: [u32; 4],
    }
}

impl<A> NatEntry<A> {
    #[inline(always)]
    pub fn upgrade(&self, new: &mut Direction) {
        (new.sequence, new.checked, new.has_sequence) =
            (self.sequence, self.checked, self.has_sequence);
    }
}

impl<A: Address> Flow<A> {
    /// What it lacks is left as it is in `new`. It is written in place, which spares a program's stack.
    #[inline(always)]
    pub fn upgrade(&self, key: &Tuple<A>, new: &mut flow_table::Flow<A>) {
        /// They meant something else.
        const REUSED: u32 = State::REFUSED | State::SAME_BRIDGE | State::CACHED | State::TOLD;
        new.inside = self.inside.on(key.side);
        (new.origin, new.client) = (Origin::of(key), self.client);
        new.state.bits =
            self.state.bits & !REUSED | (State::SAME_BRIDGE * u32::from(self.same_bridge));
        (new.service, new.initial_sequence) = (self.service, self.initial_sequence);
        (new.opened, new.last_seen, new.path) = (self.opened, self.last_seen, self.path);
    }
}

impl<A: Address> Format2<A> {
    /// As [`Flow::upgrade`]. A handshake that is under way goes to another backend only with its next SYN.
    #[inline(always)]
    pub fn upgrade(&self, key: &Tuple<A>, new: &mut flow_table::Flow<A>) {
        self.flow.upgrade(key, new);
        self.original.upgrade(&mut new.requests);
        new.peer = A::from_words(self.peer);
        new.attempt_limit = self.attempt_limit.min(u8::MAX.into()) as u8;
    }
}
