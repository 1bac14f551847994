//! What a connection keeps, to try another backend.

use crate::mix;

/// How many backends one connection tries.
pub const MAX_ATTEMPTS: u8 = 3;

/// A refusal comes within a round trip, so only so many of the latest SYNs are kept.
pub const KEPT_SYNS: u32 = 8192;

stored! {
    /// Value of `syns`, by its flow's position: what it takes to send a client's SYN again, beside its tuple.
    pub struct Syn {
        /// Also tells whose it is.
        pub sequence: u32,
        /// The TCP header from its fourth word on, filled up with zeros.
        pub tcp: [u32; 12],
        /// The IP header's first word, which has the traffic class.
        pub ip: u32,
        pub hop_limit: u32,
        pub mark: u32,
    }
}

impl Syn {
    /// The same for two SYNs whose checksums are equally right, and which get equally far. `sum` is what a receiver
    /// would check. Without the `salt`, a client could make up for one change by another.
    #[inline(always)]
    pub fn digest(&self, sum: u16, salt: u32) -> u16 {
        mix(u64::from(salt) << 32 | u64::from(self.hop_limit << 16 | u32::from(sum))) as u16
    }
}
