//! The XDP program, which forwards what only passes through the node. Whatever is unusual it
//! leaves, unchanged, to TC.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::helpers;
use proxy_common::{Counter, Hop, Leg, Path, Role, Side, V4, V6};

use crate::maps::{DEVICES, Lookup};
use crate::open::{Opening, open};
use crate::packet::{Context, ETHERNET_LEN, Fragment, Frame, Headers, Ip, Packet};
use crate::route::{Reach, Route, device_mtu};
use crate::stages::Stages;
use crate::{flow, report};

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
    if !A::read(frame, &mut headers) {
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
        Some(leg) if leg.path == Path::Express => A::send(&packet, leg) as u32,
        _ => XDP_PASS,
    }
}

#[inline(always)]
pub fn read<A: Ip>(frame: Frame, headers: &mut Headers<A>) -> bool {
    headers.read(frame).is_some() && headers.ip.fragment == Fragment::Whole
}

#[inline(always)]
pub fn send<A: Ip>(packet: &Packet<Frame, A>, leg: &Leg<A>) -> u32 {
    if packet.ip.hop_limit <= 1 || packet.checksum_looks_unfinished() {
        return XDP_PASS;
    }
    let Some(hop) = next_hop(packet, leg) else {
        return XDP_PASS;
    };
    if packet
        .rewrite(&leg.to, 1)
        .and_then(|()| packet.context.set_macs(&hop.macs))
        .is_none()
    {
        report::count(Counter::RewriteFailed);
        return XDP_DROP;
    }
    report::count(Counter::Xdp);
    if hop.device == packet.context.device() {
        XDP_TX
    } else {
        // SAFETY: the helper only records where the packet is to go.
        unsafe { helpers::bpf_redirect(hop.device, 0) as u32 }
    }
}

/// Its own frame, so that a route and a rewrite are never on the stack together.
#[inline(never)]
fn next_hop<A: Ip>(packet: &Packet<Frame, A>, leg: &Leg<A>) -> Option<Hop> {
    let (frame, len) = (packet.context, packet.ip.len());
    let hop = if leg.role == Role::FromClient {
        let mut route = Route::of(&leg.to, frame.device(), len);
        (route.look_up(frame) == Reach::Ready).then(|| Hop {
            device: route.device,
            macs: route.macs(),
        })?
    } else {
        (len <= device_mtu(frame, leg.client.device)?).then_some(leg.client)?
    };
    (hop.device == frame.device() || DEVICES.find(&hop.device)?.has_xdp).then_some(hop)
}
