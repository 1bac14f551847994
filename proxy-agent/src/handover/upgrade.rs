//! The flows of formats 1 and 2 whose paths the programs no longer have: the node's own, those of pods with no
//! programs, and those with SNAT in TC or XDP.

use anyhow::Result;
use aya::maps::MapData;
use proxy_common::{Path, Side, Stored, V4, V6};
use tracing::info;

use super::guard::{self, Guard};
use super::{Flows, Found, has_snat_in_tc};
use crate::bpf::object::Object;
use crate::bpf::pins::{Pins, is_format_1};
use crate::bpf::state::set_draining;
use crate::bpf::sys::RawMap;
use crate::bpf::table::StoredAddress;

/// Its steps go around the first commit of our `nat` chains, and the switch to our programs.
pub struct Upgrade<Found = ()> {
    guard: Guard,
    found: Found,
}

impl Upgrade {
    /// `None` unless an earlier format's flows are yet to move.
    pub fn begin(pins: &Pins) -> Result<Option<Self>> {
        if !pins.holds_earlier_flows() {
            // An agent may have been killed in a handover.
            return guard::remove().map(|()| None);
        }
        Ok(Some(Self {
            guard: Guard::raise()?,
            found: (),
        }))
    }

    /// Once our chains can serve new connections.
    pub fn hand_over(self, pins: &Pins) -> Result<Upgrade<(Flows<V4>, Flows<V6>)>> {
        // Format 1's programs would go on opening such flows.
        if is_format_1(pins.root()) {
            set_draining(pins.root(), true)?;
        }
        let found = (self.of_family(pins)?, self.of_family(pins)?);
        Ok(Upgrade {
            guard: self.guard,
            found,
        })
    }

    fn of_family<A: StoredAddress>(&self, pins: &Pins) -> Result<Flows<A>> {
        let retired = &pins.retired();
        let mut flows = Flows::find(retired, |found| match found.flow.path {
            Path::Stack => has_snat_in_tc(found) || !found.flow.client.has_macs(),
            path => path != Path::Netfilter,
        })?;
        if !flows.is_empty() {
            info!(
                flows = flows.0.len(),
                "handing flows of the last release to conntrack"
            );
        }
        if flows.is_empty() || !is_format_1(pins.root()) {
            flows.give_to_conntrack(&self.guard, |_| Ok(()))?.give_up();
            return Ok(flows);
        }
        let legs = MapData::from_pin(retired.join(format!("legs_v{}", A::FAMILY as u8)))?;
        let legs = RawMap::of(&legs)?;
        // With no entry for its SNAT, a flow stays in TC.
        for found in flows.take_masqueraded()? {
            legs.delete(found.flow.inside.on(Side::Egress).as_bytes())?;
        }
        // Its programs run a moment longer. While they have the entry for a flow's replies, they take those from
        // conntrack, and give another port to the requests that it has translated.
        let forget_replies = |found: &Found<A>| {
            if found.flow.path == Path::Rerouted {
                legs.delete(found.outside.reply(Side::Ingress).as_bytes())?;
            }
            Ok(())
        };
        let mut left = flows.give_to_conntrack(&self.guard, forget_replies)?;
        if !left.is_empty() {
            // Our chains have just masqueraded new connections to their ports, and format 1 has moved those aside.
            let is_in_the_way = |it: &Found<A>| {
                it.flow.service == 0 && left.0.iter().any(|old| old.outside.is(&it.key))
            };
            let newcomers = Flows::find(retired, is_in_the_way)?.0;
            flows.0.extend(newcomers.clone());
            left.0.extend(newcomers);
            left.give_to_conntrack(&self.guard, forget_replies)?
                .give_up();
        }
        Ok(flows)
    }
}

impl Upgrade<(Flows<V4>, Flows<V6>)> {
    /// Once our programs have taken over.
    pub fn finish(self, pins: &Pins, object: &mut Object) -> Result<()> {
        self.found.0.stop_translating(object)?;
        self.found.1.stop_translating(object)?;
        set_draining(pins.root(), false)
    }
}
