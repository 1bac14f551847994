//! Following a TCP connection. As in conntrack, a segment counts only if the end that gets it
//! would take it. Unlike there, a reset or a FIN is taken back if its sender goes on.

use proxy_common::flow_table::{Direction, Flow};
use proxy_common::{Address, State, seconds_to_ticks};

use crate::kernel;
use crate::packet::{Headers, Signal};

/// How far from the expected sequence number a segment is looked at. A blind guess rarely is.
const WINDOW: u32 = 1 << 22;
/// How far one segment may move that number on: more than a burst of losses leaves out.
const STEP: u32 = 1 << 24;
const LONGEST_SEGMENT: u32 = 1 << 16;

/// What a segment does to its flow's [`State`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Transition {
    pub set: u32,
    pub clear: u32,
}

/// The bits that are about a segment's sender.
struct Sender {
    fin: u32,
    reset: u32,
    is_awaited: u32,
    awaits: u32,
}

const RESETS: u32 = State::RESET | State::RESET_BY_CLIENT;
const AWAITS: u32 = State::AWAITS_CLIENT | State::AWAITS_BACKEND;

impl Sender {
    #[inline(always)]
    fn of(is_request: bool) -> Self {
        match is_request {
            true => Self {
                fin: State::CLIENT_FIN,
                reset: RESETS,
                is_awaited: State::AWAITS_CLIENT,
                awaits: State::AWAITS_BACKEND,
            },
            false => Self {
                fin: State::BACKEND_FIN,
                reset: State::RESET,
                is_awaited: State::AWAITS_BACKEND,
                awaits: State::AWAITS_CLIENT,
            },
        }
    }
}

/// Notes how far a direction has got, by a segment that ends at `end`.
#[inline(always)]
pub fn advance<A>(segment: &Headers<A>, end: u32, own: &mut Direction) {
    if !own.has_sequence || end.wrapping_sub(own.sequence) <= STEP {
        own.reach(end);
    }
    if is_near(end, own) {
        own.checked = segment.acknowledged;
    }
}

/// Whether `sequence` could be this direction's.
#[inline(always)]
fn is_near(sequence: u32, own: &Direction) -> bool {
    !own.has_sequence || sequence.wrapping_sub(own.sequence).wrapping_add(WINDOW) <= 2 * WINDOW
}

/// Whether a SYN is that of a new connection, which may have another backend. If not, the old
/// backend answers it as TCP prescribes.
#[inline(always)]
pub fn supersedes<A>(syn: &Headers<A>, flow: &Flow<A>) -> bool {
    const ABANDONED: u32 = State::CLIENT_FIN | State::AWAITS_BACKEND;
    let is_abandoned = flow.state.bits & ABANDONED == ABANDONED
        && kernel::now().saturating_sub(flow.last_seen) > seconds_to_ticks(5);
    let is_unanswered = !flow.state.has(State::REPLIED) && syn.sequence != flow.initial_sequence;
    flow.state.phase().is_over() || is_abandoned || is_unanswered
}

/// `None` for a segment that says nothing of the connection, not even that it is alive.
#[inline(always)]
pub fn follow<A: Address>(segment: &Headers<A>, flow: &mut Flow<A>) -> Option<Transition> {
    let (sender, state) = (Sender::of(segment.is_request()), flow.state);
    let (own, other) = flow.directions(segment.is_request());
    // What the receiver last asked for. That is behind what was sent, while some is on its way or lost.
    let is_asked_for = other.has_sequence && segment.sequence as u16 == other.checked;
    match segment.signal {
        Signal::Open | Signal::Accept if segment.is_request() => Some(syn(segment, flow)),
        Signal::Open | Signal::Accept => syn_ack(segment, flow),
        Signal::Reset => {
            let is_exact = !own.has_sequence
                || segment.sequence.wrapping_sub(own.sequence)
                    <= LONGEST_SEGMENT * u32::from(own.is_rough)
                || (is_asked_for && is_near(segment.sequence, own));
            (is_exact && !state.has(State::RESET)).then_some(Transition {
                set: sender.reset,
                clear: 0,
            })
        }
        Signal::None | Signal::Fin => {
            let is_fin = segment.signal == Signal::Fin;
            let end = segment.data_end().wrapping_add(is_fin.into());
            let moves_on = match own.has_sequence {
                true => end.wrapping_sub(own.sequence) as i32,
                false => 1,
            };
            let acknowledges_more = segment.acknowledged.wrapping_sub(own.checked) as i16 > 0;
            advance(segment, end, own);
            if !is_near(end, own) {
                return None;
            }
            let mut transition = Transition {
                set: 0,
                clear: sender.is_awaited,
            };
            if state.bits & RESETS == sender.reset && (moves_on > 0 || acknowledges_more) {
                transition.clear |= RESETS;
            }
            if is_fin && (moves_on >= 0 || is_asked_for) {
                transition.set |= sender.fin;
            } else if moves_on > 0 {
                transition.clear |= sender.fin;
            }
            if is_asked_for && end != segment.sequence && (is_fin || moves_on <= 0) {
                transition.set |= sender.awaits;
                other.reported = 0;
            }
            Some(transition)
        }
    }
}

#[inline(always)]
fn syn<A>(segment: &Headers<A>, flow: &mut Flow<A>) -> Transition {
    if !flow.state.has(State::REPLIED) {
        flow.requests.begin(segment.sequence);
    }
    if segment.sequence == flow.initial_sequence {
        return Transition::default();
    }
    // A stray one must not move the window of a live connection, so the backend has the last word.
    (flow.initial_sequence, flow.replies.reported) = (segment.sequence, 0);
    Transition {
        set: State::NEW_SYN,
        clear: 0,
    }
}

/// The backend accepts a connection: the first, or a new one on the tuple of one whose end we missed.
#[inline(always)]
fn syn_ack<A>(segment: &Headers<A>, flow: &mut Flow<A>) -> Option<Transition> {
    let next = flow.initial_sequence.wrapping_add(1);
    let is_expected = !flow.state.has(State::CONFIRMED) || flow.state.has(State::NEW_SYN);
    if is_expected && segment.acknowledged == next as u16 {
        flow.requests.begin(flow.initial_sequence);
        flow.requests.reported = 0;
    } else if flow.replies.has_sequence || flow.state.has(State::CONFIRMED) {
        return None;
    }
    flow.replies.begin(segment.sequence);
    flow.replies.checked = segment.acknowledged;
    let clear = State::ENDING | RESETS | AWAITS | State::NEW_SYN | State::CONFIRMED;
    Some(Transition { set: 0, clear })
}
