//! Putting a new flow and its NAT entries in the maps.

use proxy_common::{Counter, Role, Settings, State, Tuple};

use super::draft::Draft;
use crate::flow::admit;
use crate::flow::table::{self, Admission};
use crate::maps::Lookup;
use crate::packet::{Ip, Packet, Skb};
use crate::report;

impl<A: Ip> Draft<A> {
    #[inline(always)]
    pub fn make_room(&mut self, key: &Tuple<A>, settings: &Settings) -> bool {
        self.failure = Counter::FlowTableFull;
        admit::make_room(key, settings, &mut self.evicted)
    }

    #[inline(always)]
    pub fn report(&mut self, key: &Tuple<A>) {
        let (outside, onward) = (&self.flow.outside, &mut self.onward);
        (onward.destination, onward.destination_port) =
            (outside.destination, outside.destination_port);
        if !self.flow.state.has(State::MASQUERADED) {
            onward.source = outside.source;
        }
        report::opened(key, onward, &self.flow, self.rule);
    }

    /// Enters the flow, the entries of its replies first.
    #[inline(never)]
    pub fn commit(&mut self, packet: &Packet<Skb, A>) -> bool {
        let key = &packet.tuple;
        if !self.claim_ports(packet) {
            return false;
        }
        self.failure = Counter::FlowTableFull;
        if admit::insert(key, &self.flow, self.counted) != Admission::Added {
            table::remove_entry(key, &self.flow, Role::FromBackend);
            table::remove_entry(key, &self.flow, Role::ToClient);
        }
        // If another CPU opened the same flow first, this packet joins that one.
        A::flows().find(key).is_some_and(|stored| {
            !stored.state.has(State::ENDED)
                && table::add_entry(key, stored, Role::FromClient, &mut self.entry)
                    != Admission::Full
        })
    }
}
