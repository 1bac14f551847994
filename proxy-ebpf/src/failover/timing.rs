//! Timing a flow's first answer, and moving a UDP flow that gets none.

use proxy_common::failover::{MEMORY, PATIENCE};
use proxy_common::flow_table::Flow;
use proxy_common::{State, hash_address};

use super::{answers, attempts, health};
use crate::flow::cell;
use crate::global::global_fn;
use crate::kernel;
use crate::maps::Lookup;
use crate::packet::{Headers, Ip, Signal};

/// A FIN that follows a request this soon, in microseconds, only says that the request is whole.
pub const HALF_CLOSE: u32 = 20_000;
/// A client that has paused for this many ticks is waiting for an answer, and not sending a stream.
const PAUSE: u32 = 2;

/// For a segment of a flow that is [`State::TIMED`].
#[inline(always)]
pub fn follow_tcp<A: Ip>(segment: &Headers<A>, flow: &mut Flow<A>) -> bool {
    global_fn!(time_tcp, A, fn(segment: &Headers<A>, flow: &mut Flow<A>) -> bool {
        let (state, backend) = (flow.state, &flow.backend());
        let (waited, was_asked) = (kernel::elapsed(flow.clock), state.has(State::ASKED));
        let has_data = segment.data_end() != segment.sequence;
        let is_request = segment.is_request();
        if has_data && is_request && !was_asked {
            ask(flow);
            return answers::note_request(backend).is_some();
        }
        // A client that expects no answer closes first, and then the backend's FIN is one.
        let has_closed_in_turn = !is_request && segment.signal == Signal::Fin && state.has(State::CLIENT_FIN);
        let is_half_close = was_asked && is_request && segment.signal == Signal::Fin && waited < HALF_CLOSE;
        let is_end = matches!(segment.signal, Signal::Fin | Signal::Reset) && !is_half_close;
        if !is_request && (has_data || (has_closed_in_turn && was_asked)) {
            stop(flow) && answers::note_answer(backend, waited, was_asked)
        } else if is_end && state.has(State::CONFIRMED) {
            stop(flow) && answers::note_no_answer(backend, waited, was_asked)
        } else {
            // It may be a stream that nothing answers, which is for the fast path.
            was_asked && waited > MEMORY && stop(flow)
        }
    })
}

#[inline(always)]
fn ask<A>(flow: &mut Flow<A>) {
    flow.clock = kernel::microseconds() as u32;
    kernel::set_bits(&mut flow.state.bits, State::ASKED);
}

/// Fails if another CPU was quicker.
#[inline(always)]
fn stop<A>(flow: &mut Flow<A>) -> bool {
    const TIMING: u32 = State::TIMED | State::ASKED;
    kernel::clear_bits(&mut flow.state.bits, TIMING) & TIMING != 0
}

/// For a datagram of the client's, before the flow has noted it. Returns whether it is for another backend.
#[inline(always)]
pub fn follow_request<A: Ip>(flow: &mut Flow<A>) -> bool {
    if flow.state.has(State::ASKED) {
        global_fn!(wait_for_udp, A, fn(flow: &mut Flow<A>) -> bool {
            kernel::elapsed(flow.clock) > PATIENCE && gives_up(flow)
        })
    } else {
        global_fn!(ask_by_udp, A, fn(flow: &mut Flow<A>) -> bool {
            let leaves = leaves_at_once(flow);
            if !leaves {
                start_waiting(flow);
            }
            leaves
        })
    }
}

/// Any backend can answer a resolver, so it leaves one that is ejected before it loses a query.
#[inline(always)]
fn leaves_at_once<A: Ip>(flow: &mut Flow<A>) -> bool {
    if !flow.state.has(State::REPLIED) || !flow.is_dns() {
        return false;
    }
    let endpoint = &attempts::endpoint(flow);
    answers::eject_if_silent(endpoint, &endpoint.port);
    let leaves = health::is_ejected(endpoint, hash_address(&flow.inside.source), true);
    if leaves {
        kernel::set_bits(&mut flow.state.bits, State::RETRY);
    }
    leaves
}

/// Once a flow has been answered, its datagrams need not be. So it waits again only for DNS, or for a backend
/// that is in doubt.
#[inline(always)]
fn start_waiting<A: Ip>(flow: &mut Flow<A>) -> Option<()> {
    let (is_answered, key) = (
        flow.state.has(State::REPLIED),
        &mut attempts::endpoint(flow),
    );
    (!is_answered || flow.is_dns() || health::is_in_doubt(key)).then_some(())?;
    ask(flow);
    // A session's media may well go one way, and all of it to one backend.
    const IN_SESSION: u32 = State::IN_RANGE | State::HAS_SESSION;
    (flow.state.bits & IN_SESSION != IN_SESSION).then_some(())?;
    let had_served = health::take_served(key, &flow.inside.source);
    key.port = flow.slot_port();
    let answers = answers::note_request(key)?;
    if had_served || !answers.had_served {
        (answers.client, answers.had_served) = (flow.inside.source.words(), had_served);
    }
    if answers.credit > 0 {
        kernel::set_bits(&mut flow.state.bits, State::TIMED);
    }
    if is_answered {
        flow.replies.reported = 0;
        cell::raise(flow);
    }
    Some(())
}

#[inline(always)]
fn gives_up<A: Ip>(flow: &mut Flow<A>) -> bool {
    let (key, port) = (&mut flow.backend(), flow.inside.destination_port);
    let has_paused = kernel::now() >= flow.last_seen + PAUSE && !flow.state.has(State::REPLIED);
    let expects_answer = flow.state.has(State::TIMED) && (has_paused || flow.is_dns());
    if !expects_answer {
        kernel::clear_bits(&mut flow.state.bits, State::TIMED);
    }
    if flow.attempt_limit <= 1 {
        return false;
    }
    let asks_again = expects_answer
        && !flow.state.has(State::HAS_SESSION)
        && flow.other_attempts + 1 < flow.attempt_limit
        && A::answers()
            .find(key)
            .is_some_and(|it| it.is_overdue(kernel::microseconds()));
    answers::eject_if_silent(key, &flow.inside.destination_port);
    key.port = port;
    let moves = asks_again || health::is_ejected(key, hash_address(&flow.inside.source), true);
    if moves {
        kernel::set_bits(&mut flow.state.bits, State::RETRY);
    }
    moves
}

/// For a datagram of the backend's, in a flow that is [`State::ASKED`].
#[inline(always)]
pub fn follow_reply<A: Ip>(flow: &mut Flow<A>) -> bool {
    global_fn!(answer_by_udp, A, fn(flow: &mut Flow<A>) -> bool {
        // Its earlier attempts have lost, and the next silence starts anew.
        (flow.attempt, flow.other_attempts, flow.initial_sequence) = (0, 0, kernel::random());
        stop(flow) && answers::note_answer(&flow.backend(), kernel::elapsed(flow.clock), true)
    })
}
