//! The cache's entries, and what ends them.

use crate::{Address, Hop, Macs, ServiceId, Tuple};

pub const CELLS: u32 = 1 << 13;
/// How many places a key may be in.
pub const WAYS: usize = 8;

stored_enum! {
    /// What a hit must tell or ask, besides the cache.
    pub enum Owner {
        /// Nothing: the next sample is soon enough.
        None,
        /// Whether the backend of a UDP request still serves.
        Backend,
        /// The flow whose requests it takes, which follows TCP's sequence numbers and knows the tunnel.
        Request,
        /// The flow whose replies it takes.
        Reply,
    }
}

stored! {
    /// All that the stack may go by, unless a rule needs every packet.
    pub struct Key<A> {
        pub tuple: Tuple<A>,
        pub macs: Macs,
        pub device: u32,
        /// The IP header's first word, without the length and ECN.
        pub class: u32,
        pub mark: u32,
        pub priority: u32,
        pub hop_limit: u16,
        /// The rest is about a packet inside the tunnel's headers.
        pub is_in_tunnel: bool,
        pub _pad: u8,
    }

    /// Value of `fast_path_v*`, of which each CPU has a range to itself.
    pub struct Entry<A> {
        pub key: Key<A>,
        /// It holds while these are the [`Gate`]'s and its [`Cell`]'s.
        pub epoch: u32,
        pub generation: u32,
        /// In jiffies.
        pub expires: u32,
        pub cell: u16,
        /// The longest packet that is known to fit the route.
        pub fits: u16,

        /// What the packet becomes, or else its outer headers.
        pub to: Tuple<A>,
        pub next_hop: Hop,
        pub mark: u32,
        pub priority: u32,
        /// Zero for traffic that is no Service's.
        pub service: ServiceId,
        /// While `is_queued`: the end of the data that may still be in the backlog.
        pub queued_to: u32,
        /// For [`Owner::Backend`]: when it was last asked, in jiffies.
        pub checked: u16,
        pub owner: Owner,
        pub hooks: u8,
        /// How much the stack lowers the hop limit: by nothing on a bridge.
        pub hops: u8,
        pub encapsulates: bool,
        pub is_queued: bool,
        /// Its index in [`Cell::awaited`].
        pub direction: u8,
        /// For [`Owner::Backend`]: the port in its slot.
        pub slot_port: u16,
        pub _pad: [u8; 6],
    }

    /// Value of `fast_path_cells`: what a connection's entries share, on all CPUs. Other connections share it
    /// too, which costs them a sample now and then.
    pub struct Cell {
        pub generation: u32,
        /// For each direction, an [`Entry::queued_to`]. The other inverts it once it acknowledges that.
        pub awaited: [u32; 2],
        pub _pad: u32,
    }

    /// The only value of `fast_path_gate`, which the agent writes.
    #[derive(Default)]
    pub struct Gate {
        /// A new one empties the cache. Zero turns it off.
        pub epoch: u32,
        /// Nothing is learnt after this time in [`crate::ticks`], since only an agent hears of a new rule.
        pub until: u32,
        /// How many of `fast_path_rules` count.
        pub exclusions: u32,
    }

    /// Each CPU's value of `samples_v*`: the last packet that it has left to the stack.
    pub struct Sample<A> {
        /// Its key and epoch. The rest is filled in if the packet comes out.
        pub entry: Entry<A>,
        /// The address of its `sk_buff`.
        pub packet: u64,
        pub len: u32,
        pub sequence: u32,
        pub is_excluded: bool,
        pub _pad: [u8; 7],
    }
}

/// The same for both directions.
#[inline(always)]
pub fn cell_of<A: Address>(addresses: [&A; 2], ports: [u16; 2]) -> u32 {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    let last = |address: &A| address.word(A::WORDS - 1);
    let folded = last(addresses[0]) ^ last(addresses[1]) ^ u32::from(ports[0] ^ ports[1]);
    folded.wrapping_mul(GOLDEN_RATIO) >> (u32::BITS - CELLS.ilog2())
}

const _: () = assert!(size_of::<Entry<crate::V4>>() == 128, "two cache lines");
