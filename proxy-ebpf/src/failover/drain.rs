//! Resetting both ends of a connection whose backend's drain timeout is up.

use proxy_common::failover::Syn;
use proxy_common::flow_table::Flow;
use proxy_common::metadata::tc_index;
use proxy_common::{State, Tuple};

use super::retry;
use crate::flow::track::change_state;
use crate::maps::{self, Caller, Lookup};
use crate::packet::{ETHERNET_LEN, Flag, Ip, Skb, model_bare};
use crate::{constants, kernel};

/// The backend's reset takes the way of the client's own packets, so conntrack sees the connection end.
/// `skb` is only room to write them in.
#[inline(always)]
pub fn reset_both_ends<A: Ip>(skb: Skb, key: &Tuple<A>) -> Option<()> {
    let flow = A::flows().find(key)?;
    // From now on it resets whatever its ends still send.
    flow.last_seen = kernel::now();
    change_state(flow, State::DRAINED | State::RESET, 0);
    (flow.requests.reported, flow.replies.reported) = (0, 0);

    if constants::has_tunnel() && flow.state.has(State::TUNNELLED) && flow.state.has(State::DIRECT)
    {
        provoke_client(skb, flow);
    } else if write(skb, &flow.reply_key(), Flag::Reset, flow.replies.sequence) {
        skb.set_macs(&flow.client.macs);
        skb.send_clone(flow.client.device, tc_index::NONE);
    }
    write(skb, key, Flag::Reset, flow.requests.sequence).then_some(())?;
    retry::address_as_request(skb, flow);
    skb.inject_clone(flow.client.device, tc_index::NONE)
}

/// A reset needs the backend's sequence number, which the entry node of a `direct` flow has never seen.
/// The client tells it in its answer to a segment outside its window, and the drained flow resets that.
#[inline(always)]
fn provoke_client<A: Ip>(skb: Skb, flow: &Flow<A>) -> Option<()> {
    write(skb, &flow.answer(), Flag::Ack, 0).then_some(())?;
    skb.set_macs(&flow.client.macs)?;
    skb.send_clone(flow.client.device, tc_index::SENT)
}

#[inline(never)]
fn write<A: Ip>(skb: Skb, tuple: &Tuple<A>, flag: Flag, sequence: u32) -> bool {
    // SAFETY: it is filled at once, and the agent runs one program at a time on a CPU.
    let Some(model) = (unsafe { maps::scratch_of::<Syn>(Caller::Agent) }) else {
        return false;
    };
    model_bare(model, flag, sequence);
    let offsets = [ETHERNET_LEN, ETHERNET_LEN + A::HEADER_LEN];
    skb.become_segment(offsets, tuple, model).is_some()
}
