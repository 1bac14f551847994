//! What the socket hooks keep.

use crate::{Address, BackendKey, Family, ServiceId};

stored! {
    /// Value of `sockets`, for each TCP socket of the node that a backend was picked for.
    pub struct PickedSocket {
        /// As [`Address::words`] gives it.
        pub address: [u32; 4],
        pub service: ServiceId,
        /// The application's `SO_PRIORITY`, which has its place back after the handshake.
        pub priority: u32,
        /// As the fields of these names in [`crate::flow_table::Flow`].
        pub opened: u32,
        pub clock: u32,
        pub port: u16,
        pub family: Family,
        /// It is one of its backend's `connections`.
        pub is_counted: bool,
        /// How its handshake ends counts in its backend's health.
        pub is_watched: bool,
        pub has_timed_out: bool,
        pub has_session: bool,
        /// Its SYN has passed the node's firewall.
        pub has_left: bool,
        /// As [`crate::State::TIMED`] and [`crate::State::ASKED`].
        pub is_timed: bool,
        pub has_asked: bool,
        /// Another program hears of each segment that it sends, as we do while it is timed.
        pub is_followed_by_others: bool,
        /// It has given up its place among those, since its SYN has not left, and takes one if it connects after all.
        pub is_counted_later: bool,
    }
}

impl PickedSocket {
    #[inline(always)]
    pub fn backend<A: Address>(&self) -> BackendKey<A> {
        BackendKey::new(self.service, A::from_words(self.address), self.port)
    }
}
