//! TCP segments for a frontend, with no flow: their address has moved here from another node, say.
//!
//! Conntrack may know the connection, from kube-proxy's time or from before the address was a
//! Service's. So we only mark such a segment, and our rule answers it with a reset if conntrack
//! takes it for new. For an address of the node's own, the stack does that by itself.

use proxy_common::{FrontendKey, Protocol};

use crate::maps::{DEVICES, Lookup, SETTINGS};
use crate::packet::{Context, Ip, Kind, Packet, Signal, Skb};
use crate::service::is_frontend_port;

/// Whether it may belong to a connection that has begun on another entry node.
#[inline(always)]
pub fn may_have_moved<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    let tuple = &packet.tuple;
    let is_segment = tuple.protocol == Protocol::Tcp
        && packet.kind == Kind::Transport
        && matches!(packet.signal, Signal::None | Signal::Fin | Signal::Reset);
    (is_segment || packet.kind == Kind::IcmpError)
        && !packet.is_routed()
        && is_frontend_port(tuple.destination_port)
        && A::frontends().holds(&FrontendKey::new(
            tuple.destination,
            tuple.destination_port,
            tuple.protocol,
        ))
}

/// For a packet that [`may_have_moved`], and that we cannot take to its backend.
#[inline(always)]
pub fn is_stray<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    packet.kind == Kind::Transport && packet.signal != Signal::Reset
}

/// Whether a SYN in this packet's place would have opened a flow.
#[inline(never)]
pub fn is_served_here<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    SETTINGS.find(&0).is_some_and(|settings| !settings.draining)
        && DEVICES
            .find(&packet.context.device())
            .is_some_and(|device| packet.is_for(device))
}
