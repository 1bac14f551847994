//! Whether a new flow keeps its client's address, by going through the tunnel.

use proxy_common::metadata::tc_index;
use proxy_common::tunnel::Forwarding;
use proxy_common::{BackendKey, Counter, Frontend, FrontendKey, Protocol, State};

use super::draft;
use super::draft::Draft;
use crate::global::global_fn;
use crate::maps::{DEVICES, Lookup, SERVICES};
use crate::packet::{Context, Ip, Kind, Packet, Signal, Skb};
use crate::service::{Pick, listed_or_range, may_be_frontend};
use crate::spill::copy;
use crate::{constants, maps, report, tunnel};

/// Whether it may belong to a connection that has begun on another entry node.
#[inline(always)]
pub fn may_have_moved<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    let tuple = &packet.tuple;
    let is_segment = tuple.protocol == Protocol::Tcp
        && packet.kind == Kind::Transport
        && matches!(packet.signal, Signal::None | Signal::Fin | Signal::Reset);
    constants::has_tunnel()
        && (is_segment || packet.kind == Kind::IcmpError)
        && may_be_frontend(&tuple.destination, tuple.destination_port)
        && is_shared_frontend(tuple)
}

/// Whether it is for a frontend that other nodes have too.
#[inline(never)]
fn is_shared_frontend<A: Ip>(tuple: &proxy_common::Tuple<A>) -> bool {
    listed_or_range(&mut FrontendKey::new(
        tuple.destination,
        tuple.destination_port,
        tuple.protocol,
    ))
    .is_some()
}

/// Whether every entry node takes a connection to the same backend, and no reply passes any.
#[inline(never)]
pub fn survives_a_move(frontend: &Frontend) -> bool {
    SERVICES.find(&frontend.service).is_some_and(|service| {
        service.options.forwarding == Forwarding::Direct && service.scheduler.is_hashing()
    })
}

/// Unspecified for this node.
#[inline(never)]
fn node_of<A: Ip>(pick: &Pick<A>) -> Option<&'static A> {
    let key = BackendKey::new(pick.id, pick.backend.address, pick.backend.port);
    A::members().find(&key)?.node()
}

impl<A: Ip> Draft<A> {
    /// The entry node has chosen, and the tunnel's ingress has checked that choice.
    #[inline(never)]
    pub fn take_arrival(&mut self) -> bool {
        maps::arrival::<A>().is_some_and(|arrival| {
            copy(&mut self.choice.pick.backend, &arrival.backend);
            copy(&mut self.flow.peer, &arrival.entry_node);
            self.flow.state.bits |= arrival.state;
            true
        })
    }

    /// Returns whether the flow is to wait for the tunnel.
    #[inline(always)]
    fn choose_tunnel(&mut self, packet: &Packet<Skb, A>) -> bool {
        let (skb, flow) = (packet.context, &mut self.flow);
        let (client, backend) = (&flow.inside.source, &flow.inside.destination);
        let is_pods = DEVICES
            .find(&skb.device())
            .is_some_and(|device| device.is_pod_veth);
        // A backend's node would take a packet from its own address for a forgery.
        let is_inside = is_pods || A::nodes().holds(client) || client.is(backend);
        if is_inside || packet.tuple.protocol == Protocol::Sctp {
            return false;
        }
        let direct = if self.forwarding == Forwarding::Direct {
            State::DIRECT
        } else {
            0
        };
        match node_of(&self.choice.pick) {
            Some(node) if node.is(&A::UNSPECIFIED) => {
                flow.state.bits |= State::SKIPS_TUNNEL | direct
            }
            Some(node) if tunnel::answers(node) && skb.tc_index() != tc_index::REFUSED => {
                // A firewall would take a connection that has moved here for a stray segment.
                let admitted = if packet.may_open() {
                    0
                } else {
                    State::ADMITTED
                };
                flow.state.bits |= State::TUNNELLED | direct | admitted;
                copy(&mut flow.peer, node);
                // No reply passes here.
                if direct != 0 {
                    flow.state.bits &= !State::TIMED;
                }
            }
            Some(node) if !tunnel::answers(node) && tunnel::is_awaited(node) => {
                self.choice.failure = Counter::TunnelNotReady;
                return true;
            }
            _ => {
                if packet.may_open() {
                    report::count(Counter::TunnelFallbacks);
                }
                return false;
            }
        }
        self.choice.snat = false;
        false
    }
}

/// For a draft that has its backend. It is looked up anew, as in [`super::backend::choose`].
#[inline(always)]
pub fn choose<A: Ip>(context: Skb) -> bool {
    global_fn!(choose_tunnel, A, fn(context: Skb) -> bool {
        // SAFETY: the caller has filled it, and does not touch it until this returns.
        let room = unsafe { draft::room::<A>() };
        room.is_some_and(|(headers, draft)| draft.choose_tunnel(&Packet { context, headers }))
    })
}
