//! A request on the fast path gets the outer headers that its flow's last probe came out with.

use proxy_common::tunnel::{Message, SENT, Vni, backend_id, overhead};
use proxy_common::{NatEntry, Protocol, entry_flags};

use crate::packet::{ETHERNET_LEN, Encapsulate, Headers, Ip, write_ip_header};
use crate::report;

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
    entry: &NatEntry<A>,
) -> bool {
    let message = match entry.flags & entry_flags::DIRECT {
        0 => Message::Request,
        _ => Message::DirectRequest,
    };
    let vni = Vni::new(
        message,
        backend_id(&entry.to.destination, entry.to.destination_port),
    );
    let len = packet.ip.len() + overhead(A::FAMILY) - A::HEADER_LEN;
    let ports = u32::from(entry.seen_as_port) << 16 | u32::from(super::port());
    let [flags, vni] = vni.header(A::FAMILY);
    let write = || {
        bytes.write(
            ETHERNET_LEN + A::HEADER_LEN,
            &[ports.to_be(), (len << 16).to_be(), flags, vni],
        )?;
        write_ip_header(
            bytes,
            ETHERNET_LEN,
            &[entry.seen_as, *entry.peer()],
            Protocol::Udp as u8,
            len,
        )?;
        bytes.window().write(0, &entry.next_hop.macs)
    };
    report::count_at(SENT);
    write().is_some()
}
