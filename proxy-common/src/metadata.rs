//! All that a packet carries from one stage to the next, beside its bytes.
//!
//! | Field | Written by | Read by | Gone by |
//! |---|---|---|---|
//! | [`tag`], in `skb->priority` | A TC program or a socket hook | Our chains in netfilter | Our TC egress |
//! | [`tc_index`] | A TC program | The next one that sees the packet | The next node's TC ingress |
//! | [`mark`] | A TC program, as it redirects a packet to an ingress | Our program there | That program |
//! | The mark's `--iptables-masquerade-bit` | Our `nat` chains, as by kube-proxy | Our chains | `POSTROUTING` |

/// What a program tells our chains about a request, in `skb->priority`, which a pod cannot set across its veth.
pub mod tag {
    use crate::Address;
    use crate::tunnel::hash_with_port;

    /// The bits that say whether a priority is a tag, and of which kind.
    pub const KIND: u32 = 0xff00_0000;
    /// In all kinds but [`PICKED`], the priority that the packet came with.
    pub const OWN_PRIORITY: u32 = 0xffff;

    /// TC has done this packet's DNAT.
    pub const TRANSLATED: u32 = 0xea00_0000;
    /// Beside [`TRANSLATED`]: netfilter is to masquerade the connection.
    pub const MASQUERADE: u32 = 1 << 16;
    /// Beside [`TRANSLATED`]: once it has passed the firewall, it goes into the tunnel.
    pub const FOR_TUNNEL: u32 = 1 << 17;

    /// A program has picked the backend, and netfilter is to do the DNAT.
    pub const PICKED: u32 = 0xeb00_0000;
    /// Beside [`PICKED`]: the backend is the client, which no rule can tell ahead of its DNAT.
    pub const HAIRPIN: u32 = 1 << 23;
    /// [`PICKED`] with no backend: all are at their `max-connections`, and netfilter is to refuse.
    pub const FULL: u32 = PICKED;

    /// No agent runs and a kube-proxy does, so that one has the first say.
    pub const OFFERED: u32 = 0xec00_0000;

    /// Once the device's other TC programs have let it pass, our `netdev` chain brings it back to us.
    pub const BOUNCE: u32 = 0xed00_0000;

    /// Not a program's: the agent's own datagram, by which the chains know that it runs.
    pub const LEASE: u32 = 0xee00_0000;

    #[inline(always)]
    pub const fn is_one(priority: u32) -> bool {
        matches!(priority & KIND, TRANSLATED..=BOUNCE)
    }

    /// [`PICKED`], with a hash that tells the backend from the others of its frontend.
    #[inline(always)]
    pub fn picked<A: Address>(address: &A, port: u16) -> u32 {
        PICKED | (hash_with_port(address, port) >> 9).max(1)
    }

    /// [`picked`] for a packet that comes from `client`.
    #[inline(always)]
    pub fn picked_for<A: Address>(client: &A, address: &A, port: u16) -> u32 {
        picked(address, port) | if client.is(address) { HAIRPIN } else { 0 }
    }
}

/// Values of `skb->tc_index`. It crosses a veth, so on ingress it counts only beside a [`mark`].
pub mod tc_index {
    pub const NONE: u32 = 0;
    /// Translated, and on its way out: no further egress hook may take it for new.
    pub const SENT: u32 = 0xeaf1;

    /// On its way to the tunnel's device, with its other end and its VNI set.
    pub const KEYED: u32 = 0xeaf6;
    /// A clone of a reply, which is to become word of it for the entry node.
    pub const NOTICE: u32 = 0xeaf7;
    /// A request that its backend's node has sent back. It is not for the tunnel again.
    pub const REFUSED: u32 = 0xeaf8;
    /// Clones of a fragment that is too big for the tunnel, which are to become its two parts.
    pub const FIRST_PART: u32 = 0xeaf9;
    pub const SECOND_PART: u32 = 0xeafa;
    /// The fast path may learn from it, if it turns out to be a flow's reply or all traffic is cached.
    pub const NOTED: u32 = 0x8000;
    /// Likewise, and it seems to be a flow's request.
    pub const SAMPLE: u32 = 0xa000;
    /// Beside those two: the CPU that has noted it.
    pub const CPU: u32 = 0x1fff;
    /// A request whose flow is to hear whether it leaves the node.
    pub const DEPARTING: u32 = 0xc000;
    /// Beside that: its index in `departures`.
    pub const DEPARTURE: u32 = 0x1fff;
    /// A clone that is to become the held fragment whose position is in `cb[0]`.
    pub const REPLAY: u32 = 0xeb00;
    /// One that is to overlap the originals of that fragment and of those held before it.
    pub const OVERLAP: u32 = 0xeb01;
}

/// Values of `skb->mark` between a redirect to an ingress and our program there, which puts the packet's own
/// back. A veth clears the mark, so these prove that the packet is from us.
pub mod mark {
    pub const INJECTED: u32 = 0xeb9f_0001;
    /// The device's other TC programs have seen it, and are skipped.
    pub const BOUNCED: u32 = 0xeb9f_0002;
}
