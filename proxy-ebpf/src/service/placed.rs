//! The node's UDP sockets that a socket hook has sent to a backend.
//!
//! A connected one stays there when the backend leaves. So TC looks at what the node sends to such
//! ports, and serves that socket's datagrams as if they were for its frontend.

use core::ptr;

use aya_ebpf::helpers;
use proxy_common::{BackendKey, Frontend, Protocol, Redirection, ServiceId, Side};

use super::frontend::frontend_at;
use crate::kernel::{self, OWN_NETNS};
use crate::maps::{Lookup, PLACED_PORTS, REDIRECTIONS};
use crate::packet::{Context, Ip, Packet, Skb, Target};

/// Fails if there is no room, and then the socket must not be placed.
#[inline(never)]
pub fn note<A: Ip>(service: ServiceId, backend: &Target) -> bool {
    let key = BackendKey::new(service, backend.address_in::<A>(), backend.port);
    if A::placed().holds(&key) {
        return true;
    }
    let (word, bit) = port_bit(backend.port);
    word.map(|word| kernel::set_bits(word, bit)).is_some() && A::placed().insert(key, 1, 0).is_ok()
}

#[inline(always)]
fn port_bit(port: u16) -> (Option<&'static mut u32>, u32) {
    (PLACED_PORTS.find(&(port / 32).into()), 1 << (port % 32))
}

#[inline(always)]
pub fn still_serves<A: Ip>(redirection: &Redirection) -> bool {
    frontend_of::<A>(redirection).is_some_and(|frontend| is_member::<A>(frontend, redirection))
}

#[inline(never)]
fn frontend_of<A: Ip>(redirection: &Redirection) -> Option<&'static Frontend> {
    let asked = Target {
        address: redirection.asked,
        port: redirection.asked_port,
    };
    frontend_at(&asked.address_in::<A>(), asked.port, Protocol::Udp)
}

#[inline(never)]
fn is_member<A: Ip>(frontend: &Frontend, redirection: &Redirection) -> bool {
    let given = Target {
        address: redirection.given,
        port: redirection.given_port,
    };
    A::members().holds(&BackendKey::new(
        frontend.service,
        given.address_in(),
        given.port,
    ))
}

/// False if the packet is certainly from no such socket. It makes no call.
#[inline(always)]
pub fn may_be_from_one<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    packet.tuple.protocol == Protocol::Udp && packet.is_routed() && {
        let (word, bit) = port_bit(packet.tuple.destination_port);
        word.is_some_and(|word| *word & bit != 0)
    }
}

/// Whether the packet's socket was placed on a backend which has left.
#[inline(never)]
pub fn has_lost_backend<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    let sent_to = Target::new(packet.tuple.destination, packet.tuple.destination_port);
    redirection_of(packet)
        .is_some_and(|it| sent_to.is(&it.given, it.given_port) && !still_serves::<A>(it))
}

/// The one that the packet's socket asked for, unless that has gone too.
#[inline(always)]
pub fn frontend_asked_for<A: Ip>(packet: &Packet<Skb, A>) -> Option<&'static Frontend> {
    frontend_of::<A>(redirection_of(packet)?)
}

/// On loopback a packet has lost its socket, so that is looked up.
#[inline(never)]
fn redirection_of<A: Ip>(packet: &Packet<Skb, A>) -> Option<&'static Redirection> {
    let reply = packet.tuple.reply(Side::Ingress);
    kernel::with_socket::<A, _, false>(packet.context.raw(), &reply, OWN_NETNS, |socket| {
        let map = ptr::from_ref(&REDIRECTIONS).cast_mut().cast();
        // SAFETY: the socket is held, and the map's values stay allocated while the program runs.
        unsafe {
            helpers::bpf_sk_storage_get(map, socket.cast(), ptr::null_mut(), 0)
                .cast::<Redirection>()
                .as_ref()
        }
    })?
}
