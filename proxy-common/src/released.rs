//! The released names of what has since been renamed or dropped. Nothing of ours uses them.

pub use crate::fingerprint::{FILTER_BUCKETS as LEG_BUCKETS, entries_in as legs_in};
pub use crate::flow::NatEntry as Leg;
pub use crate::node::DUMMY_GATEWAY_MAC as STAND_IN_MAC;
use crate::{Address, Flow, Role, Tuple};

stored! {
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
