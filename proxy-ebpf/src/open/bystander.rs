//! Traffic that is for no Service, but that could be mistaken for a flow's.

use proxy_common::{Path, Protocol, Role, Side, Tuple, seconds_to_ticks};

use crate::maps::{Lookup, SETTINGS};
use crate::packet::{Context, Ip, Packet};
use crate::{flow, kernel};

/// Whether a new connection uses the very tuple that one of our flows was translated to. Its
/// replies would then be translated too, so it gets a flow of its own, with another port.
#[inline(never)]
pub fn collides<C: Context, A: Ip>(packet: &Packet<C, A>) -> bool {
    let (routed, reply) = (packet.is_routed(), reply_key(packet));
    let collides = flow::find_rare_leg(&reply).is_some_and(|leg| {
        let takes_its_replies = if routed {
            // On a bridge's flow this is the flow's own request.
            leg.role == Role::FromBackend && !leg.same_bridge
        } else {
            leg.role == Role::ToClient
                && leg.path == Path::Stack
                && leg.next_hop.device == packet.context.device()
        };
        takes_its_replies && !end_if_over(&leg.flow)
    });
    if routed && !collides {
        expect(&reply);
    }
    collides
}

/// False if [`collides`] would certainly neither find nor remember anything. It makes no call.
#[inline(always)]
pub fn may_collide<C: Context, A: Ip>(packet: &Packet<C, A>) -> bool {
    let reply = reply_key(packet);
    flow::may_have_leg(&reply) || (packet.is_routed() && has_risky_port(&reply))
}

/// What a reply to this packet would be looked up by, on this device.
#[inline(always)]
fn reply_key<C: Context, A: Ip>(packet: &Packet<C, A>) -> Tuple<A> {
    let side = if packet.is_routed() {
        Side::Ingress
    } else {
        Side::Egress
    };
    packet.tuple.reply(side)
}

#[inline(always)]
fn end_if_over<A: Ip>(key: &Tuple<A>) -> bool {
    // A copy, since the leg that holds it is about to go.
    let key = *key;
    A::flows()
        .find(&key)
        .is_some_and(|flow| flow.state.phase().is_over() && flow::end(&key, flow))
}

/// Remembers a reply that we could take for ours: one to a frontend's port, or to a port that
/// source NAT may choose. A CNI's masquerade sends from both.
#[inline(always)]
fn expect<A: Ip>(reply: &Tuple<A>) {
    let at_risk = has_risky_port(reply)
        && match reply.protocol {
            Protocol::Udp => {
                super::frontend_at(&reply.destination, reply.destination_port, Protocol::Udp)
                    .is_some()
            }
            _ => A::addresses().holds(&reply.destination),
        };
    if at_risk {
        let now = kernel::now();
        match A::expected().find(reply) {
            Some(asked) => *asked = now,
            None => drop(A::expected().insert(reply, now, 0)),
        }
    }
}

#[inline(always)]
fn has_risky_port<A>(reply: &Tuple<A>) -> bool {
    let port = reply.destination_port;
    match reply.protocol {
        Protocol::Udp => super::is_frontend_port(port),
        _ => SETTINGS
            .find(&0)
            .is_some_and(|settings| !super::ports::is_ephemeral(port, settings)),
    }
}

/// Whether UDP to a frontend's port answers something that went out from that port.
#[inline(always)]
pub fn is_expected_reply<A: Ip>(tuple: &Tuple<A>) -> bool {
    if tuple.protocol != Protocol::Udp {
        return false;
    }
    let (Some(asked), Some(settings)) = (A::expected().find(tuple), SETTINGS.find(&0)) else {
        return false;
    };
    let now = kernel::now();
    let fresh = now.saturating_sub(*asked) <= seconds_to_ticks(settings.timeouts.udp_stream);
    if fresh {
        *asked = now;
    }
    fresh
}
