//! Probes: packets that take the stack, so that the fast path learns how they come out.
//!
//! Ingress leaves a note on its CPU and a number on the packet. Egress follows on the same CPU, unless
//! the packet has to wait for a neighbour. Then the number has moved on, and nothing is learnt.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::bpf_xfrm_state;
use aya_ebpf::{Global, helpers};
use proxy_common::fast_path::{HAS_HELPER, PEER, TC, TCP, XDP};
use proxy_common::flow_table::FlowEntry;
use proxy_common::{Hop, NatEntry, Protocol, Role, State};

use crate::fib::replies_follow_routes;
use crate::kernel::{self, PACE};
use crate::maps::{self, FAST_DEVICES, Lookup};
use crate::packet::{Bytes, Context, Ip, Packet, Signal, Skb, TcIndex};
use crate::spill::copy;
use crate::{flow, tunnel};

/// A kernel without IPsec lacks the helper.
#[unsafe(no_mangle)]
static HAS_XFRM: Global<u8> = Global::new(0);

#[inline(always)]
pub fn is_recent<A>(entry: &NatEntry<A>) -> bool {
    age(entry) < PACE.load().route
}

#[inline(always)]
fn age<A>(entry: &NatEntry<A>) -> u32 {
    kernel::jiffies().wrapping_sub(entry.probed)
}

/// A flow that is off the fast path tries only now and then, so a short one never pays for it.
#[inline(always)]
pub fn send_if_due<A: Ip>(packet: &Packet<Skb, A>, entry: &mut NatEntry<A>) {
    const TRIES_PER_PERIOD: u32 = 32;
    const PACKETS_BEFORE_THE_FIRST: u32 = 8;
    let (skb, pause) = (packet.context, PACE.load().route / TRIES_PER_PERIOD);
    if packet.signal != Signal::None {
        return;
    }
    if entry.fits == 0 && age(entry) < pause {
        if entry.arrives_on == 0 {
            entry.probed = entry
                .probed
                .wrapping_sub(pause.div_ceil(PACKETS_BEFORE_THE_FIRST));
        }
        return;
    }
    // Otherwise this one is only longer than the last, which still holds.
    if entry.fits == 0 || !is_recent(entry) {
        (entry.fits, entry.probed, entry.arrives_on) = (0, kernel::jiffies(), skb.device());
        // It reports to the flow too, so that no second packet has to leave the fast path for that.
        entry.reported = 0;
    }
    if let Some(probe) = maps::probe::<A>().filter(|_| packet.has_ethernet() && !was_encrypted(skb))
    {
        copy(&mut probe.key, &entry.flow);
        probe.device = skb.device();
        probe.number = (probe.number + 1) & TcIndex::PROBE_NUMBER;
        probe.is_reply = entry.role != Role::FromClient;
        skb.set_tc_index(TcIndex::PROBE | probe.number);
    }
}

/// If so, a packet like it must not get in unencrypted.
#[inline(always)]
fn was_encrypted(skb: Skb) -> bool {
    let mut state = MaybeUninit::<bpf_xfrm_state>::uninit();
    let size = size_of_val(&state) as u32;
    // SAFETY: the helper writes at most `size` bytes.
    HAS_XFRM.load() != 0
        && unsafe { helpers::bpf_skb_get_xfrm_state(skb.0, 0, state.as_mut_ptr(), size, 0) } == 0
}

/// For a probe on egress, before any rewrite there. An IPsec header, or that of another's tunnel,
/// makes it another packet.
#[inline(always)]
pub fn learn<A: Ip>(packet: &Packet<Skb, A>) -> Option<()> {
    let (skb, tuple) = (packet.context, &packet.tuple);
    let number = skb.tc_index() & TcIndex::PROBE_NUMBER;
    skb.set_tc_index(TcIndex::TRANSLATED);
    let probe = maps::probe::<A>().filter(|probe| probe.number == number)?;
    let FlowEntry { original, flow } = A::flows().find(&probe.key)?;
    let hooks = hooks_between(probe.device, skb.device(), flow.inside.protocol);
    let is_outer = tunnel::is_on() && flow.state.has(State::TUNNELLED);
    let is_steady = flow.inside.protocol == Protocol::Udp || flow.state.phase().is_live();
    if hooks == 0
        || skb.priority() == HAS_HELPER
        || !is_steady
        || tuple.protocol
            != if is_outer {
                Protocol::Udp
            } else {
                flow.inside.protocol
            }
        || !packet.in_place
        || !packet.has_ethernet()
        || flow.has_entry(Role::ToBackend)
    {
        return None;
    }
    let mut len = packet.wire_len().try_into().ok()?;
    let entry = if is_outer {
        let is_to_peer =
            tuple.destination.is(original.peer()) && tuple.destination_port == tunnel::port();
        len = A::nodes().find(original.peer()).filter(|_| is_to_peer)?.mtu;
        (original.seen_as, original.seen_as_port) = (tuple.source, tuple.source_port);
        original
    } else if probe.is_reply {
        let is_for_tunnel = flow.state.has(State::FROM_TUNNEL) && !flow.state.has(State::DIRECT);
        let entry = A::nat_entries()
            .find(&{ *tuple })
            .filter(|entry| entry.flow.is(&probe.key) && !is_for_tunnel)?;
        (replies_follow_routes() || entry.next_hop.device == skb.device()).then_some(())?;
        (entry.seen_as, entry.seen_as_port) = (entry.to.source, entry.to.source_port);
        entry
    } else {
        let entry = original;
        let is_to_backend = tuple.destination.is(&entry.to.destination)
            && tuple.destination_port == entry.to.destination_port;
        (is_to_backend && flow::learn_outside(&probe.key, flow, tuple)).then_some(())?;
        (entry.seen_as, entry.seen_as_port) = (tuple.source, tuple.source_port);
        entry
    };
    entry.next_hop = Hop {
        device: skb.device(),
        macs: skb.read(0)?,
    };
    (entry.arrives_on, entry.fast_hooks) = (probe.device, hooks);
    entry.fits = entry.fits.max(len);
    Some(())
}

#[inline(always)]
fn hooks_between(first: u32, last: u32, protocol: Protocol) -> u8 {
    let [first, last] = [first, last].map(|device| FAST_DEVICES.find(&device).copied());
    let (Some(first), Some(last)) = (first, last) else {
        return 0;
    };
    if protocol == Protocol::Tcp && first & TCP == 0 {
        return 0;
    }
    match first & last & (XDP | TC) {
        0 => 0,
        hooks => hooks | last & PEER,
    }
}
