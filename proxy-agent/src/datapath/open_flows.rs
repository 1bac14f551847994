//! Work on flows that are open already. Each kind takes a walk over the flow table.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use proxy_common::flow_table::Flow;
use proxy_common::{BackendKey, Frontend, FrontendKey, Member, Path, Protocol, ServiceId, V4, V6};

use super::growth::SharedDatapath;
use crate::bpf::flows;
use crate::bpf::program::Program;
use crate::bpf::table::{StoredAddress, Table};
use crate::handover::{Flows, Found, Guard};
use crate::reconcile::{Cause, Outcome, Resource};

/// Counts what an earlier run may have left uncounted.
pub struct EarlierFlows(pub PathBuf);

impl Resource for EarlierFlows {
    const NAME: &str = "the counts of an earlier run's connections";
    type Desired = ();

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<()>> {
        flows::adopt(&self.0, &|_| true).map(|()| Outcome::Done)
    }
}

/// Counts the connections that were open before their port began to count. What is pending when the
/// agent stops is not lost: a start adopts every flow.
pub struct ConnectionCounts {
    pub pin_path: PathBuf,
    pub ports: Receiver<ServiceId>,
    pub pending: Vec<ServiceId>,
}

impl Resource for ConnectionCounts {
    const NAME: &str = "the counts of open connections";
    type Desired = ();

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<()>> {
        self.pending.extend(self.ports.try_iter());
        if !self.pending.is_empty() {
            flows::count_connections(&self.pin_path, &self.pending)?;
            self.pending.clear();
        }
        Ok(Outcome::InSync {
            desired: (),
            writes: 0,
        })
    }
}

/// Hands to conntrack the flows that TC has translated, for frontends that netfilter is now to.
pub struct NetfilterFrontends(pub SharedDatapath);

impl NetfilterFrontends {
    fn hand_over<A: StoredAddress>(&self) -> Result<()> {
        // The tables must not be replaced meanwhile.
        let datapath = &mut *self.0.lock();
        let pin_path = &datapath.options.pin_path;
        let frontends =
            Table::<FrontendKey<A>, Frontend>::open_family(pin_path, "frontends", A::FAMILY)?;
        let frontends: HashMap<_, _> = frontends.entries()?.into_iter().collect();
        if !frontends.values().any(|frontend| frontend.by_netfilter) {
            return Ok(());
        }
        let members =
            Table::<BackendKey<A>, Member<A>>::open_family(pin_path, "members", A::FAMILY)?;
        // Conntrack would keep it there. In TC, its next datagram gets another.
        let has_lost_backend = |flow: &Flow<A>| matches!(members.get(&flow.backend()), Ok(None));
        let flows = Flows::<A>::find(pin_path, |Found { key, flow, .. }| {
            let at = |address| {
                frontends.get(&FrontendKey::new(
                    address,
                    key.destination_port,
                    key.protocol,
                ))
            };
            let mut ranges = FrontendKey::new(key.destination, key.destination_port, key.protocol)
                .of_ranges_near();
            let frontend = match flow.state.has(proxy_common::State::IN_RANGE) {
                true => ranges.find_map(|range| {
                    frontends
                        .get(&range)
                        .filter(|it| it.has_in_range(key.destination_port))
                }),
                false => at(key.destination).or_else(|| at(A::UNSPECIFIED)),
            };
            flow.path == Path::Stack
                && frontend.is_some_and(|it| it.by_netfilter && it.service == flow.service)
                && !(key.protocol == Protocol::Udp && has_lost_backend(flow))
        })?;
        if !flows.is_empty() {
            let object = &mut datapath.object;
            object.program(Program::HandOverFlow)?;
            let guard = Guard::raise()?;
            // No guard holds a datagram back, and one that TC still translated would be masqueraded to another port.
            flows
                .give_to_conntrack(&guard, |found| match found.key.protocol {
                    Protocol::Udp => found.stop_translating(object),
                    _ => Ok(()),
                })?
                .give_up();
            flows.stop_translating(object)?;
        }
        Ok(())
    }
}

impl Resource for NetfilterFrontends {
    const NAME: &str = "the open flows of frontends that netfilter translates";
    /// A pass reads every frontend.
    const REST: u32 = 2;
    type Desired = ();

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<()>> {
        self.hand_over::<V4>().and(self.hand_over::<V6>())?;
        Ok(Outcome::InSync {
            desired: (),
            writes: 0,
        })
    }
}
