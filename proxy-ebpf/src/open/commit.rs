//! Putting a new flow in the maps.

use proxy_common::flow_table::Departure;
use proxy_common::metadata::tc_index;
use proxy_common::{Counter, State, Tuple};

use super::draft;
use super::draft::Draft;
use crate::choice::Verdict;
use crate::flow::table::Admission;
use crate::flow::{admit, departure, index, legs, table};
use crate::global::global_fn;
use crate::maps::{Caller, Lookup, SETTINGS};
use crate::nat::translate::tag_for_netfilter;
use crate::packet::{Ip, Packet, Skb};
use crate::report;

impl<A: Ip> Draft<A> {
    #[inline(always)]
    pub fn make_room(&mut self, key: &Tuple<A>) -> bool {
        self.choice.failure = Counter::FlowTableFull;
        SETTINGS
            .find(&0)
            .is_some_and(|settings| admit::make_room::<A>(settings.max_flows))
            && index::assign(key, &mut self.flow, Caller::Packet).is_some()
    }

    /// For a flow that could not be entered. Netfilter needs none, but it cannot take a packet into the tunnel or out.
    #[inline(never)]
    pub fn leave_to_netfilter(&self, skb: Skb) -> Verdict {
        let flow = &self.flow;
        let counter = match self.choice.failure {
            Counter::FlowTableFull => Counter::LeftForFullTable,
            Counter::OutOfMemory => Counter::LeftForMemory,
            _ => return Verdict::Drop,
        };
        if flow.service == 0 || flow.state.has(State::TUNNELLED | State::FROM_TUNNEL) {
            return Verdict::Drop;
        }
        skb.set_priority(tag_for_netfilter(flow));
        departure::keep_session(flow);
        report::count(counter);
        Verdict::NotOurs
    }

    #[inline(always)]
    pub fn report(&mut self, key: &Tuple<A>) {
        let (inside, onward) = (&self.flow.inside, &mut self.onward);
        (onward.destination, onward.destination_port) =
            (inside.destination, inside.destination_port);
        if !self.flow.state.has(State::MASQUERADED) {
            onward.source = inside.source;
        }
        report::opened(key, onward, &self.flow, self.choice.rule);
    }

    /// Enters the flow, its leg first, or gives its place back.
    #[inline(always)]
    fn commit(&mut self, packet: &Packet<Skb, A>) -> bool {
        self.keep_syn(packet);
        if !self.claim_port(packet) {
            index::release::<A>(self.flow.position);
            return false;
        }
        // A first packet meets rules that no other does, so the fast path learns nothing from it.
        packet.context.set_tc_index(tc_index::NONE);
        let admission = table::insert(&self.flow);
        self.choice.failure = admission.shortage();
        if admission != Admission::Added {
            legs::remove(&self.flow);
            index::release::<A>(self.flow.position);
            // If another CPU opened the same flow first, this packet joins that one.
            return A::flows()
                .find(&packet.tuple)
                .is_some_and(|flow| !flow.state.has(State::ENDED));
        }
        if self.flow.departure == Departure::Awaited {
            departure::expect(packet.context, &self.flow, self.counted);
            return true;
        }
        // Another CPU may have taken its backend's last connection meanwhile.
        self.choice.failure = Counter::BackendsFull;
        A::flows()
            .find(&packet.tuple)
            .is_none_or(|flow| departure::take_effect(flow, self.counted) || !table::end(flow))
    }
}

/// For a draft that has its place. It is looked up anew, as in [`super::backend::choose`].
#[inline(always)]
pub fn commit<A: Ip>(context: Skb) -> bool {
    global_fn!(commit, A, fn(context: Skb) -> bool {
        // SAFETY: the caller has filled it, and does not touch it until this returns.
        let room = unsafe { draft::room::<A>() };
        room.is_some_and(|(headers, draft)| draft.commit(&Packet { context, headers }))
    })
}
