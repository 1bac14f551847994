//! The XDP program, a short cut for flows that only pass through the node.
//!
//! It opens no flow and changes no flow's state: a NIC that strips VLAN tags does not tell XDP, and
//! only a packet that the kernel sends has it check a stale neighbour. Those packets, one in each
//! direction every few seconds, and whatever is unusual, it leaves unchanged to TC.

use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;
use proxy_common::{Path, Side, V4, V6};

use crate::flow;
use crate::maps::Lookup;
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
fn serve<A: Ip>(frame: Frame) -> u32 {
    let mut headers = Headers::<A>::unread(Side::Ingress, ETHERNET_LEN);
    if headers.read(frame).is_none() {
        return XDP_PASS;
    }
    let packet = Packet {
        context: frame,
        headers: &headers,
    };
    let Some(entry) = A::nat_entries().find(&packet.tuple) else {
        return XDP_PASS;
    };
    if entry.path == Path::Express
        && express::can_forward(&packet)
        && flow::track_in_entry(&packet, entry)
    {
        express::forward(&packet, entry)
    } else {
        XDP_PASS
    }
}
