//! The agent routes the node's own traffic for an on-link frontend to a gateway that does not
//! exist, so that it reaches us without waiting for a neighbour. What we do not send to a backend
//! must go to its real next hop after all.

use proxy_common::{DUMMY_GATEWAY_MAC, Side};

use super::redirect::{NEXT, redirect_by_route};
use crate::packet::{Bytes, Context, ETHERNET_LEN, InPlace, Skb, TcIndex};

#[inline(always)]
pub fn reroute(skb: Skb, side: Side, link_len: u32, verdict: i32) -> i32 {
    if verdict == NEXT && side == Side::Egress && link_len == ETHERNET_LEN && is_for_gateway(skb) {
        skb.set_tc_index(TcIndex::SENT);
        // This lookup names no port, so the agent's rules do not apply to it.
        return redirect_by_route(skb.device());
    }
    verdict
}

#[inline(always)]
fn is_for_gateway(skb: Skb) -> bool {
    let [a, b, c, d, e, f] = DUMMY_GATEWAY_MAC;
    InPlace(skb).read(0) == Some(u32::from_ne_bytes([a, b, c, d]))
        && InPlace(skb).read(4) == Some(u16::from_ne_bytes([e, f]))
}
