//! What the datapath remembers of fragmented datagrams.

use crate::Side;

/// Fragments that can wait for their datagram's first at one time.
pub const HELD_FRAGMENTS_LEN: u32 = 256;
/// The largest that can wait: a jumbo frame's.
pub const HELD_FRAGMENT_BYTES: usize = 9216;

stored! {
    /// Key of `datagrams_v*`.
    pub struct DatagramKey<A> {
        pub source: A,
        pub destination: A,
        pub id: u32,
        pub next_header: u8,
        pub side: Side,
        pub _pad: [u8; 2],
    }

    #[derive(Default)]
    pub struct Datagram {
        pub seen: u32,
        /// One more than the index of the latest fragment that waits; zero if none does.
        pub held: u32,
        pub source_port: u16,
        pub destination_port: u16,
        /// Zero until the first fragment has brought it, and the ports.
        pub protocol: u8,
        pub _pad: [u8; 3],
    }

    /// Value of the ring `held_fragments`: a copy of a fragment that came before the first.
    pub struct HeldFragment {
        pub id: u32,
        /// The one held before it, as in [`Datagram::held`].
        pub previous: u32,
        pub len: u32,
        pub bytes: [u8; HELD_FRAGMENT_BYTES],
    }
}
