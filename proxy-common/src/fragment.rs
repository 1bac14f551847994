//! What the datapath remembers of fragmented datagrams.

use crate::Side;

/// The size of the ring in which fragments wait for their datagram's first: 4 MiB, as in the kernel.
pub const RING_BLOCKS: u32 = (4 << 20) / BLOCK_BYTES;
pub const BLOCK_BYTES: u32 = size_of::<HeldFragment>() as u32;
/// The kernel lets no program make a packet much longer, so a larger fragment is held in pieces.
pub const HELD_FRAGMENT_BYTES: usize = 16_000;
/// The payload of such a piece, in whole units of eight bytes.
pub const PIECE_BYTES: u32 = 12_000;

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
        /// One more than the position of the latest fragment that waits; zero if none does.
        pub held: u32,
        pub source_port: u16,
        pub destination_port: u16,
        /// Zero until the first fragment has brought it, and the ports.
        pub protocol: u8,
 pub _pad: u8,
 /// The lowest offset of those that wait.
 pub lowest: u16,
    }

    /// A copy of a fragment that came before the first, or its header and a piece of its payload. Its bytes fill the blocks after this one.
    pub struct HeldFragment {
        pub id: u32,
        /// The one held before it, as in [`Datagram::held`].
        pub previous: u32,
        pub len: u16,
        pub header_len: u16,
        /// In bytes, with the lowest bit set if more follow.
 pub offset: u16,
 /// [`Datagram::lowest`], once this one was held.
 pub lowest: u16,
    }

    /// The only value of `early_fragments`.
    pub struct FragmentRing {
        /// How many blocks have ever been taken, which is the position of the next.
        pub taken: u64,
        /// A fragment that starts near the ring's end goes on past it.
        pub blocks: [HeldFragment; RING_BLOCKS as usize + HELD_FRAGMENT_BYTES / BLOCK_BYTES as usize],
    }
}
