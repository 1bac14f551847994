//! A flow in the making, which each step of opening it adds to.

use proxy_common::flow_table::{Flow, Origin};
use proxy_common::tunnel::Forwarding;
use proxy_common::*;

use crate::choice::Choice;
use crate::failover::earlier::Tried;
use crate::flow::table::Admission;
use crate::maps::{DEVICES, Lookup};
use crate::packet::{Headers, Ip, Packet, Signal, Skb};
use crate::{kernel, maps, spill};

/// It is too large for the stack, and so lies in `scratch`.
pub struct Draft<A> {
    pub flow: Flow<A>,
    pub frontend: Frontend,
    pub choice: Choice<A>,
    pub tried: Tried,
    pub search: PortSearch<A>,
    /// For `trace`: the backend, and the address that it will see.
    pub onward: Tuple<A>,
    pub device: Device,
    /// Where the backend's sockets are, if that is on this node and known.
    pub backend_netns: u64,
    /// What the Service asks for this client.
    pub forwarding: Forwarding,
    pub counted: bool,
    /// The packet goes from one port of a bridge to another, and is not routed.
    pub is_bridged: bool,
}

pub struct PortSearch<A> {
    /// The replies' key under the port being tried.
    pub reply: Tuple<A>,
    pub result: Admission,
}

/// The packet that opens a flow, and that flow.
///
/// # Safety
///
/// As for [`maps::scratch`].
#[inline(always)]
pub unsafe fn room<A>() -> Option<&'static mut (Headers<A>, Draft<A>)> {
    // SAFETY: the caller answers for it.
    unsafe { maps::scratch() }
}

impl<A: Ip> Draft<A> {
    /// Starts with a flow that changes nothing. Fails if the node would not pass the packet on.
    #[inline(never)]
    pub fn begin(&mut self, packet: &Packet<Skb, A>) -> bool {
        let (tuple, flow) = (&packet.tuple, &mut self.flow);
        let now = kernel::now();
        spill::clear(flow);
        (flow.inside, flow.origin) = (*tuple, Origin::of(tuple));
        flow.client = packet.way_back();
        (flow.opened, flow.last_seen, flow.initial_sequence) = (now, now, packet.sequence);
        (flow.attempt, flow.other_attempts) = (self.tried.count as u8, self.tried.count as u8);
        flow.clock = kernel::microseconds() as u32 | 1;
        if packet.signal == Signal::Open && tuple.protocol == Protocol::Tcp {
            flow.requests.begin(packet.sequence);
        }
        if tuple.protocol == Protocol::Udp {
            flow.initial_sequence = if self.tried.count == 0 {
                flow.clock
            } else {
                self.tried.initial_sequence
            };
        }
        (self.choice.rule, self.choice.snat, self.counted) = (Rule::ClusterPolicy, false, false);
        (self.is_bridged, self.forwarding) = (false, Forwarding::Nat);
        self.backend_netns = NO_NAMESPACE.into();

        let Some(device) = DEVICES.find(&flow.client.device) else {
            return false;
        };
        self.device = *device;

        let for_us = packet.is_for(device);
        self.is_bridged = !for_us;
        (for_us || self.device.bridge != 0)
            && tuple.source.is_unicast()
            && !tuple.source.is_loopback()
            && !tuple.destination.is_loopback()
    }
}
