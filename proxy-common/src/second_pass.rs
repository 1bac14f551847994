//! What the programs and our netfilter rules tell each other about a second pass through the stack.

use crate::{Address, Family, V4, V6};

/// Stands for the node as a client, until netfilter masquerades it. It is routed to our device.
/// No host may take either: one is from a reserved link-local block, one from the discard prefix.
#[inline(always)]
pub fn node_address<A: Address>() -> A {
    const FOR_V4: V4 = V4 {
        octets: [169, 254, 255, 236],
    };
    const FOR_V6: V6 = V6 {
        octets: [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xeb, 0x9f],
    };
    A::from_words(match A::FAMILY {
        Family::V4 => FOR_V4.words(),
        Family::V6 => FOR_V6.words(),
    })
}

/// In `skb->priority`, since the firewall mark has no bit to spare: we have seen this packet for a
/// frontend, and leave it alone.
pub const LEFT_ALONE: u32 = 0x0eba_0000;

/// In `skb->priority`: this request is kube-proxy's if it wants it, and else gets the second pass.
pub const OFFERED: u32 = 0x0ebb_0000;
