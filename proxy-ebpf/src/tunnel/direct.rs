//! Under `direct` the entry node sees no reply, so the backend's node tells it of those that matter.

use proxy_common::State;
use proxy_common::flow_table::Flow;
use proxy_common::tunnel::{Message, Vni};

use crate::failover::attempts;
use crate::flow::track::change_state;
use crate::kernel;
use crate::packet::Ip;

#[inline(never)]
pub fn hear_of_reply<A: Ip>(flow: &mut Flow<A>, vni: Vni) -> bool {
    if !flow.state.has(State::REPLIED) {
        attempts::note_answer(flow);
    }
    let (mut set, mut clear) = (State::REPLIED, 0);
    if vni.is(Message::Reset) {
        set |= State::RESET;
    } else if vni.is(Message::Finished) {
        set |= State::BACKEND_FIN;
    } else if flow.state.has(State::NEW_SYN) {
        // A new connection, on the tuple of one whose end we missed.
        (flow.requests.has_sequence, clear) = (false, State::ENDING | State::NEW_SYN);
    }
    if flow.state.has(State::ACKNOWLEDGED) {
        set |= State::CONFIRMED;
    }

    (flow.requests.reported, flow.last_seen) = (0, kernel::now());
    change_state(flow, set, clear)
}
