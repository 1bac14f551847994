//! The XDP program, which forwards what only passes through the node. Whatever is unusual it
//! leaves, unchanged, to TC.

use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;
use proxy_common::{Path, Side, V4, V6};

use super::stages::Stages;
use crate::flow::Opening;
use crate::nat::express;
use crate::packet::{Bytes, ETHERNET_LEN, Frame, Headers, Ip, Packet};

#[xdp(frags)]
fn xdp_uplink(context: XdpContext) -> u32 {
    let frame = Frame::new(&context);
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
    let mut entry = A::find(&packet);
    if entry.is_none() && A::open(&packet) == Opening::Opened {
        entry = A::find(&packet);
    }
    match entry {
        Some(entry) if entry.path == Path::Express => express::forward(&packet, entry),
        _ => XDP_PASS,
    }
}
