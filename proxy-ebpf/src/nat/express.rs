//! Forwarding in XDP, from one uplink to another.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::helpers;
use proxy_common::{Counter, Hop, NatEntry, Protocol, Role};

use crate::fib::{FibLookup, Reach, device_mtu, replies_follow_routes};
use crate::maps::{DEVICES, Lookup};
use crate::packet::{Bytes, Context, Frame, Ip, Packet};
use crate::{kernel, report};

#[inline(always)]
pub fn can_forward<A: Ip>(packet: &Packet<Frame, A>) -> bool {
    packet.ip.hop_limit > 1
        && packet.tuple.protocol != Protocol::Sctp
        && !packet.checksum_looks_unfinished()
}

#[inline(always)]
pub fn forward<A: Ip>(packet: &Packet<Frame, A>, entry: &mut NatEntry<A>) -> u32 {
    let frame = packet.context;
    let is_routed = packet.ip.len() <= entry.fits.into()
        && kernel::jiffies().wrapping_sub(entry.routed) < kernel::PACE.load().route;
    if !(is_routed || route(frame, packet.ip.len(), entry)) {
        return XDP_PASS;
    }
    if !packet.write_in_place(frame, &entry.to, 1) || frame.write(0, &entry.next_hop.macs).is_none()
    {
        report::count(Counter::RewriteFailed);
        return XDP_DROP;
    }
    report::count(Counter::Xdp);
    if entry.next_hop.device == frame.device() {
        XDP_TX
    } else {
        // SAFETY: the helper only records where the packet is to go.
        unsafe { helpers::bpf_redirect(entry.next_hop.device, 0) as u32 }
    }
}

/// Finds whether XDP can send a packet of `len` bytes, and notes the way in its entry for those that follow.
#[inline(never)]
fn route<A: Ip>(frame: Frame, len: u32, entry: &mut NatEntry<A>) -> bool {
    entry.fits = 0;
    let mut route = FibLookup::of(&entry.to, frame.device(), len);
    let reach = route.look_up(frame);
    // A reply follows the routes too, unless they lead out of another device than the client's.
    if entry.role == Role::FromClient
        || replies_follow_routes()
        || (reach.has_device() && route.device == entry.next_hop.device)
    {
        if reach != Reach::Ready {
            return false;
        }
        entry.next_hop = Hop {
            device: route.device,
            macs: route.macs(),
        };
    } else if device_mtu(frame, entry.next_hop.device).is_none_or(|mtu| len > mtu) {
        return false;
    }
    let device = entry.next_hop.device;
    let can_send =
        device == frame.device() || DEVICES.find(&device).is_some_and(|device| device.has_xdp);
    if can_send {
        (entry.fits, entry.routed) = (len as u16, kernel::jiffies());
    }
    can_send
}
