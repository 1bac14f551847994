//! The released names of what has since been renamed or dropped, and format 1's layouts.

mod reservation;

pub use self::reservation::*;
pub use crate::fingerprint::{FILTER_BUCKETS as LEG_BUCKETS, entries_in as legs_in};
use crate::{Address, BackendKey, Hop, Path, Role, ServiceId, State, Tuple, bpf_timer, flow_table};

pub const NEWEST_FLOWS: u32 = 16384;
pub const STAND_IN_MAC: [u8; 6] = [0x02, 0xeb, 0x9f, 0xeb, 0x9f, 0x01];

stored! {
    /// Format 1's value of `flows_v*`. [`flow_table::Flow`] explains the fields.
    pub struct Flow<A> {
        pub timer: bpf_timer,
        pub inside: Tuple<A>,
        pub outside: Tuple<A>,
        pub client: Hop,
        pub service: ServiceId,
        pub state: State,
        pub last_seen: u32,
        pub initial_sequence: u32,
        pub opened: u32,
        pub due: u32,
        pub path: Path,
        pub same_bridge: bool,
        pub _pad: [u8; 6],
    }

    /// [`crate::NatEntry`] as format 1 had it. The two are of one size, and agree up to `flow`.
    pub struct Leg<A> {
        pub to: Tuple<A>,
        pub next_hop: Hop,
        pub service: ServiceId,
        pub reported: u32,
        pub sequence: u32,
        pub routed: u32,
        pub fits: u16,
        pub role: Role,
        pub path: Path,
        pub has_sequence: bool,
        pub same_bridge: bool,
        pub checked: u16,
        pub flow: Tuple<A>,
        pub onward: Tuple<A>,
    }

    pub struct Relay<A> {
        pub from: Tuple<A>,
        pub to: Tuple<A>,
    }
}

impl Role {
    pub fn is_request(self) -> bool {
        self.is_original()
    }
}

impl<A: Address> Flow<A> {
    pub fn upgraded(&self) -> flow_table::Flow<A> {
        flow_table::Flow {
            peer: [0; 4],
            inside: self.inside,
            outside: self.outside,
            client: self.client,
            service: self.service,
            state: self.state,
            last_seen: self.last_seen,
            initial_sequence: self.initial_sequence,
            opened: self.opened,
            slot: 0,
            path: self.path,
            same_bridge: self.same_bridge,
            _pad: self._pad,
            // SAFETY: it holds only numbers and booleans.
            attempts: unsafe { core::mem::zeroed() },
        }
    }

    pub fn has_source_nat(&self) -> bool {
        self.upgraded().has_source_nat()
    }

    pub fn backend(&self) -> BackendKey<A> {
        self.upgraded().backend()
    }

    pub fn has_leg(&self, role: Role) -> bool {
        self.upgraded().has_entry(role)
    }

    pub fn leg_key(&self, key: &Tuple<A>, role: Role) -> Tuple<A> {
        self.upgraded().entry_key(key, role)
    }

    pub fn leg_target(&self, key: &Tuple<A>, role: Role) -> Tuple<A> {
        self.upgraded().entry_target(key, role)
    }
}
