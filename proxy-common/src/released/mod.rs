//! The released names of what has since been renamed or dropped. Nothing of ours uses them.

mod reservation;

pub use self::reservation::*;
pub use crate::fingerprint::{FILTER_BUCKETS as LEG_BUCKETS, entries_in as legs_in};
use crate::{Address, Flow, Hop, Path, Role, ServiceId, Tuple};

pub const STAND_IN_MAC: [u8; 6] = [0x02, 0xeb, 0x9f, 0xeb, 0x9f, 0x01];

stored! {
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
    pub fn has_leg(&self, role: Role) -> bool {
        self.has_entry(role)
    }

    pub fn leg_key(&self, key: &Tuple<A>, role: Role) -> Tuple<A> {
        self.entry_key(key, role)
    }

    pub fn leg_target(&self, key: &Tuple<A>, role: Role) -> Tuple<A> {
        self.entry_target(key, role)
    }
}
