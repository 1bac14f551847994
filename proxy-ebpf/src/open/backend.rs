//! Whether a Service takes a new flow, and with which backend.

use proxy_common::*;

use super::draft::Draft;
use super::{clash, draft};
use crate::choice::Verdict;
use crate::failover::syn;
use crate::flow::sender;
use crate::global::global_fn;
use crate::kernel::{OWN_NETNS, Socket};
use crate::maps::{Lookup, SETTINGS};
use crate::packet::{Context, Headers, Ip, Packet, Skb};
use crate::spill::copy;
use crate::{constants, kernel, maps};

impl<A: Ip> Draft<A> {
    #[inline(always)]
    fn choose_backend(&mut self, packet: &Packet<Skb, A>, settings: &Settings) -> Verdict {
        let (tuple, frontend) = (&packet.tuple, self.frontend);
        if frontend.untagged
            || clash::is_expected_reply(tuple)
            || (frontend.kind == FrontendKind::ClusterIp && has_local_listener(packet))
        {
            return Verdict::NotOurs;
        }
        if !self.choice.begin(&frontend) {
            return Verdict::NotOurs;
        }
        self.flow.service = frontend.service;
        if constants::has_tunnel() && packet.context.attachment().is_from_tunnel {
            return if self.take_arrival() {
                Verdict::Serve
            } else {
                Verdict::NotOurs
            };
        }
        let is_pod = self.device.leads_to_pods || is_in_pod_ranges(&tuple.source);
        let client = if is_pod { Client::Pod } else { Client::Outside };
        if frontend.by_netfilter {
            self.flow.path = Path::Netfilter;
        } else if client == Client::Outside
            && frontend.kind != FrontendKind::ClusterIp
            && !frontend.local_policy
        {
            self.forwarding = self.choice.pick.service.options.forwarding;
        }
        self.choice.choose(tuple, &frontend, client, settings)
    }

    #[inline(always)]
    fn settle_backend(&mut self, packet: &Headers<A>) -> bool {
        let flow = &mut self.flow;
        // Failover and affinity are the entry node's.
        if !flow.state.has(State::FROM_TUNNEL) {
            if !self.choice.settle(&self.tried, packet.tuple.protocol) {
                return false;
            }
            flow.attempt_limit = self.choice.attempt_limit();
            let service = &self.choice.pick.service;
            let is_timed =
                service.scheduler == Scheduler::Latency && packet.tuple.protocol != Protocol::Sctp;
            let has_data =
                packet.tuple.protocol == Protocol::Tcp && packet.data_end() != packet.sequence;
            flow.state.bits |= (State::TIMED * u32::from(is_timed))
                | (State::HAS_SESSION
                    * u32::from(service.affinity_seconds | service.session_group != 0))
                | (State::FAST_OPEN * u32::from(has_data));
        }
        self.counted = self.choice.pick.service.counts_connections();
        copy(
            &mut flow.inside.destination,
            &self.choice.pick.backend.address,
        );
        match self.choice.pick.backend.port {
            0 => flow.state.bits |= State::IN_RANGE,
            port => flow.inside.destination_port = port,
        }
        true
    }

    #[inline(always)]
    pub fn keep_syn(&mut self, packet: &Packet<Skb, A>) {
        let flow = &mut self.flow;
        // Conntrack stays with the backend that it has begun with.
        if flow.path == Path::Netfilter {
            flow.attempt_limit = flow.attempt_limit.min(1);
        }
        if flow.attempt_limit > 1
            && packet.tuple.protocol == Protocol::Tcp
            && !syn::keep(packet, flow)
        {
            flow.attempt_limit = 1;
        }
    }
}

/// For a draft that has its frontend. It is looked up anew, since the verifier takes keys from it only
/// as a map's value.
#[inline(always)]
pub fn choose<A: Ip>(context: Skb) -> Verdict {
    global_fn!(choose_for_flow, A, fn(context: Skb) -> Verdict {
        // SAFETY: the caller has filled it, and does not touch it until this returns.
        match (unsafe { draft::room::<A>() }, SETTINGS.find(&0)) {
            (Some((headers, draft)), Some(settings)) if !settings.draining => {
                draft.choose_backend(&Packet { context, headers }, settings)
            }
            _ => Verdict::NotOurs,
        }
    })
}

/// Settles on the draft's pick, or on a better one. Fails if all backends are full.
#[inline(always)]
pub fn settle<A: Ip>() -> bool {
    global_fn!(settle, A, fn() -> bool {
        // SAFETY: the caller has filled it, and does not touch it until this returns.
        let room = unsafe { draft::room::<A>() };
        room.is_some_and(|(headers, draft)| draft.settle_backend(headers))
    })
}

#[inline(always)]
pub fn is_borrowed<A: Ip>(&Packet { context, headers }: &Packet<Skb, A>) -> bool {
    global_fn!(is_borrowed, A, fn(context: Skb, headers: &Headers<A>) -> bool {
        sender::is_borrowed(&Packet { context, headers })
    })
}

/// A ClusterIP that is bound on this node, as by NodeLocal DNSCache, is left to its listener.
#[inline(always)]
fn has_local_listener<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    A::addresses().holds(&packet.tuple.destination)
        && kernel::find_socket(packet.context.raw(), &packet.tuple, OWN_NETNS) != Socket::None
}

#[inline(never)]
fn is_in_pod_ranges<A: Ip>(address: &A) -> bool {
    maps::covers(A::pod_ranges(), *address)
}
