//! The XDP program, which forwards what only passes through the node. Whatever is unusual it
//! leaves, unchanged, to TC.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::helpers;
use proxy_common::{Counter, Hop, Leg, Path, Protocol, Role, Side, V4, V6};

use crate::maps::{DEVICES, Lookup};
use crate::open::{Opening, open};
use crate::packet::{Bytes, Context, ETHERNET_LEN, Frame, Headers, Ip, Packet};
use crate::route::{Reach, Route, device_mtu};
use crate::stages::Stages;
use crate::{flow, kernel, report};

#[inline(always)]
pub fn run(frame: Frame) -> u32 {
    match frame.read(ETHERNET_LEN - 2).map(u16::from_be) {
        Some(V4::ETHER_TYPE) => serve::<V4>(frame),
        Some(V6::ETHER_TYPE) => serve::<V6>(frame),
        _ => XDP_PASS,
    }
}

#[inline(always)]
fn serve<A: Stages<Frame>>(frame: Frame) -> u32 {
    let mut headers = Headers::<A>::unread(Side::Ingress, ETHERNET_LEN);
    if headers.read(frame).is_none() {
        return XDP_PASS;
    }
    let packet = Packet {
        context: frame,
        headers: &headers,
    };
    let mut leg = flow::find(&packet);
    if leg.is_none() && open(&packet) == Opening::Opened {
        leg = flow::find(&packet);
    }
    match leg {
        Some(leg) if leg.path == Path::Express => forward(&packet, leg),
        _ => XDP_PASS,
    }
}

#[inline(always)]
fn forward<A: Ip>(packet: &Packet<Frame, A>, leg: &mut Leg<A>) -> u32 {
    let frame = packet.context;
    let needs_tc = packet.ip.hop_limit <= 1
        || packet.tuple.protocol == Protocol::Sctp
        || packet.checksum_looks_unfinished();
    let is_routed = packet.ip.len() <= leg.fits.into()
        && kernel::jiffies().wrapping_sub(leg.routed) < kernel::PACE.load().route;
    if needs_tc || !(is_routed || route(frame, packet.ip.len(), leg)) {
        return XDP_PASS;
    }
    if !packet.write_in_place(frame, &leg.to, 1) || frame.write(0, &leg.next_hop.macs).is_none() {
        report::count(Counter::RewriteFailed);
        return XDP_DROP;
    }
    report::count(Counter::Xdp);
    if leg.next_hop.device == frame.device() {
        XDP_TX
    } else {
        // SAFETY: the helper only records where the packet is to go.
        unsafe { helpers::bpf_redirect(leg.next_hop.device, 0) as u32 }
    }
}

/// Finds whether XDP can send a packet of `len` bytes, and notes the way in its leg for those that follow.
#[inline(never)]
fn route<A: Ip>(frame: Frame, len: u32, leg: &mut Leg<A>) -> bool {
    leg.fits = 0;
    let mut route = Route::of(&leg.to, frame.device(), len);
    let reach = route.look_up(frame);
    // A reply follows the routes too, unless they lead out of another device than the client's.
    if leg.role == Role::FromClient || (reach.has_device() && route.device == leg.next_hop.device) {
        if reach != Reach::Ready {
            return false;
        }
        leg.next_hop = Hop {
            device: route.device,
            macs: route.macs(),
        };
    } else if device_mtu(frame, leg.next_hop.device).is_none_or(|mtu| len > mtu) {
        return false;
    }
    let device = leg.next_hop.device;
    let can_send =
        device == frame.device() || DEVICES.find(&device).is_some_and(|device| device.has_xdp);
    if can_send {
        (leg.fits, leg.routed) = (len as u16, kernel::jiffies());
    }
    can_send
}
