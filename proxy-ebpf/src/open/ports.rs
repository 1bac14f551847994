//! Two flows can become one tuple after DNAT, and then the second gets another source port.

use core::ffi::c_void;
use core::ops::ControlFlow::{self, Break, Continue};

use proxy_common::tunnel::Forwarding;
use proxy_common::{Counter, NO_NAMESPACE, Path, Protocol, Side, State, Tuple, seconds_to_ticks};

use super::draft::Draft;
use super::{clash, datagrams};
use crate::flow::table::Admission;
use crate::flow::{inherit, legs, table};
use crate::kernel::Socket;
use crate::maps::Lookup;
use crate::packet::{Context, Ip, Packet, Skb};
use crate::{constants, kernel, report};

/// With 1 port in 200 free, this many random tries fail once in 30,000 times.
const TRIES: u32 = 2048;
/// From this try on, a port will do that only the Bloom filters doubt, since a flood has them doubt all.
const WARY_TRIES: u32 = 16;
/// From this try on, a flow that is over or has stalled gives up its port.
const POLITE_TRIES: u32 = 32;
/// From this try on, any flow that is not a live connection gives up its port.
const DESPERATE_TRIES: u32 = 128;

impl<A: Ip> Draft<A> {
    /// Leaves the flow to netfilter if only conntrack can tell whether its client's port is free. Where netfilter could
    /// not serve it as well, [`Self::claim_port`] takes another port.
    #[inline(never)]
    pub fn defer_to_conntrack(&mut self) {
        let flow = &self.flow;
        // With `br_netfilter` off, a reply from the same bridge skips conntrack.
        let may_defer = flow.inside.protocol == Protocol::Udp
            && flow.path == Path::Stack
            && self.forwarding == Forwarding::Nat
            && !flow.state.has(State::FROM_TUNNEL)
            && self.device.bridge == 0
            && self.tried.count == 0;
        if !may_defer {
            return;
        }
        self.set_port(flow.inside.source_port);
        if self.may_be_in_conntrack() {
            self.flow.path = Path::Netfilter;
            report::count(Counter::LeftForClash);
        }
    }

    #[inline(always)]
    fn may_be_in_conntrack(&self) -> bool {
        let reply = &self.search.reply;
        reply.protocol == Protocol::Udp && datagrams::may_have_displaced(reply)
    }

    /// Adds the flow's leg.
    #[inline(always)]
    pub fn claim_port(&mut self, packet: &Packet<Skb, A>) -> bool {
        if self.flow.path == Path::Netfilter {
            let admission = legs::add(&self.flow);
            self.choice.failure = admission.shortage();
            return admission == Admission::Added;
        }
        self.search.result = Admission::Taken;
        kernel::repeat(TRIES, |attempt| self.try_port(packet, attempt));
        self.choice.failure = match self.search.result {
            Admission::Taken => Counter::PortsExhausted,
            other => other.shortage(),
        };
        self.search.result == Admission::Added
    }

    #[inline(always)]
    fn try_port(&mut self, packet: &Packet<Skb, A>, attempt: u32) -> ControlFlow<()> {
        let own_port = attempt == 0;
        let port = if own_port {
            packet.tuple.source_port
        } else {
            random_port(packet.tuple.source_port, attempt)
        };
        self.set_port(port);
        if self.is_used_by_others(packet) || (attempt < WARY_TRIES && self.may_be_in_conntrack()) {
            return Continue(());
        }
        if attempt >= POLITE_TRIES {
            reclaim(&self.search.reply, attempt);
        }
        self.search.result = legs::add(&self.flow);
        if self.search.result == Admission::Taken {
            Continue(())
        } else {
            Break(())
        }
    }

    /// Its own frame keeps a tuple off the deepest stack.
    #[inline(never)]
    fn set_port(&mut self, port: u16) {
        self.flow.inside.source_port = port;
        self.search.reply = self.flow.inside.reply(Side::Egress);
    }

    /// Whether something other than another flow's leg stands in the way of this tuple.
    #[inline(always)]
    fn is_used_by_others(&self, packet: &Packet<Skb, A>) -> bool {
        let (reply, context) = (&self.search.reply, packet.context.raw());
        let is_own_reply =
            reply.source_port == reply.destination_port && reply.source.is(&reply.destination);
        if is_own_reply || inherit::is_reserved(reply) || is_in_ipvs(reply) {
            return true;
        }

        // The pod may have a connection of its own to the backend, or be a flow's backend itself.
        let netns = self.device.peer_namespace;
        legs::has_translated(reply)
            || clash::is_a_connections(reply)
            || (netns != NO_NAMESPACE
                && matches!(
                    kernel::find_socket(context, reply, netns.into()),
                    Socket::Connected | Socket::TimeWait
                ))
            || self.backend_has_connection(context)
    }

    /// A client on another machine may have a connection of its own to the backend. A connected UDP
    /// socket is no sign of one: it may be waiting for this client's expired flow.
    #[inline(always)]
    fn backend_has_connection(&self, context: *mut c_void) -> bool {
        let (request, netns) = (&self.flow.inside, self.backend_netns);
        request.protocol == Protocol::Tcp
            && netns != NO_NAMESPACE.into()
            && kernel::find_socket(context, request, netns) == Socket::Connected
    }
}

#[inline(always)]
fn is_in_ipvs<A: Ip>(reply: &Tuple<A>) -> bool {
    constants::has_ipvs()
        && A::ipvs_tuples()
            .find(reply)
            .is_some_and(|until| *until > kernel::now())
}

/// A privileged port stays one, as with netfilter: NFS servers insist on it.
#[inline(always)]
fn random_port(original: u16, attempt: u32) -> u16 {
    let (first, count) = if original < 1024 && attempt < POLITE_TRIES {
        (600, 424)
    } else {
        (1024, 64512)
    };
    (first + kernel::random() % count) as u16
}

/// Ends the flow that holds a tuple, if no connection is lost by that.
#[inline(always)]
fn reclaim<A: Ip>(reply: &Tuple<A>, attempt: u32) -> bool {
    let Some(flow) = legs::flow_of(reply) else {
        return false;
    };
    let phase = flow.state.phase();
    let stalled = kernel::now().saturating_sub(flow.last_seen) > seconds_to_ticks(5);
    let ended = !phase.is_live()
        && (phase.is_over() || stalled || attempt >= DESPERATE_TRIES)
        && table::end(flow);
    if ended {
        report::count(Counter::FlowsEvicted);
    }
    ended
}
