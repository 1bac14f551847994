//! Putting a new flow and its NAT entries in the maps.

use proxy_common::{Counter, Role, Settings, State};

use super::draft::Draft;
use crate::flow::admit;
use crate::flow::table::{self, Admission};
use crate::maps::Lookup;
use crate::packet::{Context, Ip, Packet};

impl<A: Ip> Draft<A> {
    /// Enters the flow, the entries of its replies first.
    #[inline(never)]
    pub fn commit<C: Context>(&mut self, packet: &Packet<C, A>, settings: &Settings) -> bool {
        let key = &packet.tuple;
        self.failure = Counter::FlowTableFull;
        if !admit::make_room(key, settings, &mut self.evicted)
            || !self.claim_ports(packet, settings)
        {
            return false;
        }
        self.failure = Counter::FlowTableFull;
        if admit::insert(key, &self.flow, self.counted) != Admission::Added {
            table::remove_entry(key, &self.flow, Role::ToBackend);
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
