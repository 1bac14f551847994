//! Requests on the fast path skip the tunnel's device. On the entry node they get the outer headers that
//! their last sample came out with. On the backend's node they lose them, if they come from their flow's
//! entry node.

use proxy_common::fast_path::Entry;
use proxy_common::fast_path::device::TC;
use proxy_common::flow_table::Flow;
use proxy_common::tunnel::{Message, Vni, overhead};
use proxy_common::{Counter, Protocol, Side, State};

use super::key::Arrival;
use super::{forward, sample};
use crate::maps::Lookup;
use crate::nat::DROP;
use crate::nat::rewrite::ports;
use crate::packet::{
    Bytes, ETHERNET_LEN, Encapsulate, Headers, InPlace, Ip, Packet, Skb, write_ip_header,
};
use crate::{constants, report};

#[inline(always)]
pub fn is_outer<A: Ip>(packet: &Headers<A>) -> bool {
    constants::has_tunnel()
        && packet.tuple.protocol == Protocol::Udp
        && packet.tuple.destination_port == constants::tunnel_port()
}

#[inline(always)]
pub fn encapsulates<A>(entry: &Entry<A>) -> bool {
    constants::has_tunnel() && entry.encapsulates
}

/// `None` for a packet that is to take the stack. What GRO has joined is left to the device.
#[inline(always)]
pub fn take_out<A: Ip>(outer: &Packet<Skb, A>, epoch: u32) -> Option<i32> {
    let (skb, len) = (outer.context, overhead(A::FAMILY));

    (outer.ip.transport == ETHERNET_LEN + A::HEADER_LEN && skb.gso_size() == 0).then_some(())?;
    let mut inner = Headers::<A>::unread(Side::Ingress, ETHERNET_LEN + len);
    inner
        .read(InPlace(skb))
        .filter(|()| inner.ip.end == outer.ip.end)?;
    is_of_its_flow(outer, &inner).then_some(())?;
    let arrival = Arrival::new(skb, &inner, true)?;
    let Some((entry, _)) = super::hit(arrival, inner.ip.len(), epoch) else {
        sample::take(arrival, epoch);
        return None;
    };
    (entry.hooks & TC != 0 && skb.remove_outer::<A>().is_some()).then_some(())?;
    let ip = &mut inner.ip;
    (ip.start, ip.transport, ip.end) = (ETHERNET_LEN, ip.transport - len, ip.end - len);
    let packet = &Packet {
        context: skb,
        headers: &inner,
    };
    Some(match forward::rewrite_in_tc(packet, entry) {
        true => forward::send_on(packet, entry),
        false => DROP,
    })
}

#[inline(always)]
fn is_of_its_flow<A: Ip>(outer: &Packet<Skb, A>, inner: &Headers<A>) -> bool {
    let header = InPlace(outer.context).read::<[u32; 2]>(inner.ip.start - 8);
    let (Some([flags, vni]), Some(flow)) = (header, A::flows().find(&inner.tuple)) else {
        return false;
    };
    let expected = request_vni(flow).header(A::FAMILY);
    flow.state.has(State::FROM_TUNNEL)
        && flow.peer.is(&outer.tuple.source)
        && (flags, vni) == (expected[0], expected[1])
}

#[inline(always)]
fn request_vni<A: Ip>(flow: &Flow<A>) -> Vni {
    let message = if flow.state.has(State::DIRECT) {
        Message::DirectRequest
    } else {
        Message::Request
    };
    Vni::new(message, flow.backend_id())
}

/// Whether GRO has left room for them, in what IP's length can say.
#[inline(always)]
pub fn has_room<A: Ip>(packet: &Headers<A>) -> bool {
    packet.ip.len() + overhead(A::FAMILY) <= u16::MAX.into()
}

/// For a packet that has had [`Encapsulate::make_room`]. The client's packet has its own checksum, so the
/// outer one has none.
#[inline(never)]
pub fn write_headers<A: Ip, B: Encapsulate>(
    packet: &Headers<A>,
    bytes: B,
    entry: &Entry<A>,
    flow: &Flow<A>,
) -> bool {
    let vni = request_vni(flow);
    let len = packet.ip.len() + overhead(A::FAMILY) - A::HEADER_LEN;
    let [flags, vni] = vni.header(A::FAMILY);
    let write = || {
        let udp = [ports(&entry.to), (len << 16).to_be(), flags, vni];
        bytes.write(ETHERNET_LEN + A::HEADER_LEN, &udp)?;
        write_ip_header(
            bytes,
            ETHERNET_LEN,
            entry.to.addresses(),
            Protocol::Udp as u8,
            len,
        )?;
        bytes.window().write(0, &entry.next_hop.macs)
    };
    report::count(Counter::TunnelPackets);
    write().is_some()
}
