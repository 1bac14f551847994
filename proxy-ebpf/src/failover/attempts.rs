//! A flow's part in failover: noting that its backend has failed or answered.

use proxy_common::failover::{Cause, Evidence, Failure, MAX_ATTEMPTS, Scope};
use proxy_common::flow_table::Flow;
use proxy_common::{BackendKey, Counter, Protocol, State};

use super::earlier::Attempts;
use super::health::{self, Symptom};
use crate::flow::{cell, sender};
use crate::global::global_fn;
use crate::maps::Lookup;
use crate::packet::{Headers, Ip, Packet, Skb};
use crate::{kernel, report};

/// A SYN that comes again sooner than this, about 0.6 s, was not resent for want of an answer.
const SILENCE_TICKS: u32 = 5;

/// The key of its backend's health. In a range each port has its own, since most may be closed.
#[inline(always)]
pub fn endpoint<A: Ip>(flow: &Flow<A>) -> BackendKey<A> {
    BackendKey::new(
        flow.service,
        flow.inside.destination,
        flow.inside.destination_port,
    )
}

/// What a failure speaks of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blame {
    Port,
    /// It may be that the whole address is gone.
    Address,
}

/// Counts a failure. Returns whether the flow's next SYN or datagram goes to another backend.
#[inline(always)]
pub fn fail<A: Ip>(flow: &mut Flow<A>, cause: Cause, blame: Blame, is_credible: bool) -> bool {
    let is_udp = flow.inside.protocol == Protocol::Udp;
    if is_credible && !flow.state.has(State::FAILED) {
        kernel::set_bits(&mut flow.state.bits, State::CREDIBLE);
    }
    let evidence = Evidence {
        failures: 1,
        is_confirmed: is_udp && is_credible,
        is_no_policy: is_udp && is_credible && blame == Blame::Port,
        ..Evidence::default()
    };
    let symptom = &mut Symptom {
        evidence,
        cause,
        is_udp,
        is_of_address: blame == Blame::Address,
    };
    global_fn!(fail, A, fn(flow: &mut Flow<A>, symptom: &mut Symptom) -> bool {
        let is_silence = symptom.cause == Cause::Silence;
        let holds_on = is_silence && flow.state.has(State::HAS_SESSION);
        symptom.evidence.is_paced = holds_on;
        let is_first = kernel::set_bits(&mut flow.state.bits, State::FAILED) & State::FAILED == 0;
        let is_news = is_first || holds_on || symptom.is_udp;
        let mut failure = Failure { cause: symptom.cause, ..Failure::NONE };
        if is_news {
            count(flow, symptom, &mut failure);
        }
        let is_ejected = failure.ejected_for != Scope::Nobody;
        failure.is_retried = !symptom.is_udp
            && flow.other_attempts + 1 < flow.attempt_limit
            && !(is_silence && flow.state.has(State::FAST_OPEN))
            && (is_ejected || !holds_on);
        if is_news {
            trace(flow, &failure);
        }
        if failure.is_retried || (symptom.is_udp && is_ejected && flow.attempt_limit > 1) {
            kernel::set_bits(&mut flow.state.bits, State::RETRY);
            flow.requests.reported = 0;
            cell::raise(flow);
        }
        flow.state.has(State::RETRY)
    })
}

/// Its own frame keeps a key off the deepest stack, as does [`count`]'s.
#[inline(never)]
fn trace<A: Ip>(flow: &Flow<A>, failure: &Failure) -> bool {
    report::failed(&flow.key(), &flow.inside, flow.service, *failure);
    true
}

#[inline(never)]
fn count<A: Ip>(flow: &Flow<A>, symptom: &mut Symptom, failure: &mut Failure) -> bool {
    let endpoint = &mut endpoint(flow);
    report::count_failure(flow.service, &flow.inside.destination, flow.slot_port());
    symptom.evidence.is_no_policy |=
        flow.state.has(State::CREDIBLE) && health::take_served(endpoint, &flow.inside.source);
    health::note_failure(endpoint, &flow.inside.source, symptom, failure);
    true
}

/// For a SYN of a flow that has had no answer: whether its backend has been silent.
#[inline(always)]
pub fn is_resent<A: Ip>(packet: &Packet<Skb, A>, flow: &Flow<A>) -> bool {
    flow.attempt_limit != 0
        && kernel::now() >= flow.last_seen + SILENCE_TICKS
        && !sender::is_borrowed(packet)
}

/// A SYN has been accepted, or a datagram answered.
#[inline(always)]
pub fn note_answer<A: Ip>(flow: &mut Flow<A>) -> bool {
    global_fn!(note_answer, A, fn(flow: &mut Flow<A>) -> bool {
        if flow.connect_time == 0 && flow.clock != 0 {
            flow.connect_time = kernel::elapsed(flow.clock);
            if flow.inside.protocol == Protocol::Tcp {
                flow.clock = flow.clock.wrapping_add(flow.connect_time);
            }
            if !flow.state.has(State::FROM_TUNNEL) {
                report::backend_totals(flow.service, &flow.inside.destination, flow.slot_port())
                    .map(|totals| report::count_handshake(totals, flow.connect_time));
            }
        }
        flow.attempt_limit != 0 && {
            let endpoint = &mut endpoint(flow);
            health::note_success(endpoint);
            flow.attempt_limit > 1 && health::note_served(endpoint, &flow.inside.source)
        }
    })
}

/// For a request that has just made a flow live. If the handshake is done, the backends before were to blame.
#[inline(always)]
pub fn confirm<A: Ip>(packet: &Headers<A>, flow: &Flow<A>) -> bool {
    global_fn!(confirm, A, fn(packet: &Headers<A>, flow: &Flow<A>) -> bool {
        // Only a client that has got the answer knows its number.
        let is_done = flow.state.has(State::DIRECT)
            || flow.replies.sequence as u16 == packet.acknowledged;
        let Some(attempts) = Attempts::of(&packet.tuple).filter(|_| is_done) else {
            return false;
        };
        for place in 1..=MAX_ATTEMPTS {
            if let Some(failed) = attempts.beside(flow, place).filter(|it| it.state.has(State::CREDIBLE)) {
                blame(failed, &flow.inside.source);
            }
        }
        true
    })
}

#[inline(never)]
fn blame<A: Ip>(failed: &Flow<A>, client: &A) -> bool {
    let evidence = &core::hint::black_box(Evidence {
        is_confirmed: true,
        ..Evidence::default()
    });
    let ejects = |key: &BackendKey<A>| {
        A::health()
            .find(key)
            .is_some_and(|it| health::add_evidence(it, client, evidence))
    };
    let endpoint = &mut endpoint(failed);
    if ejects(endpoint) {
        report::count(Counter::Ejections);
    }
    health::with_address(endpoint, ejects)
}
