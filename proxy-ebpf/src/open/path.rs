//! A new flow's way through the node, and whether netfilter is to masquerade it.

use proxy_common::fast_path::device::IS_SHARED;
use proxy_common::flow_table::Departure;
use proxy_common::{Path, Protocol, Rule, State};

use super::draft::Draft;
use crate::fib::FibLookup;
use crate::flow::departure;
use crate::kernel::OWN_NETNS;
use crate::maps::{BRIDGED_PODS, DEVICES, Lookup};
use crate::packet::{Ip, Packet, Skb};

impl<A: Ip> Draft<A> {
    /// Returns whether the flow is masqueraded.
    #[inline(never)]
    pub fn choose_path(&mut self, packet: &Packet<Skb, A>) -> bool {
        let flow = &mut self.flow;

        if self.is_bridged {
            return false;
        }
        let (client, backend) = (&flow.inside.source, &flow.inside.destination);

        // The tunnel's requests have passed their entry node.
        if !flow.state.has(State::FROM_TUNNEL | State::ADMITTED) {
            flow.departure = Departure::Awaited;
        }
        let is_for_node = A::addresses().holds(backend);
        // No egress sees a datagram for the node, others' programs may clear `tc_index`, and no answer may come.
        if (is_for_node || self.device.fast_path & IS_SHARED != 0)
            && packet.tuple.protocol == Protocol::Udp
        {
            departure::keep_session(flow);
        }
        if flow.path == Path::Netfilter || flow.state.has(State::TUNNELLED) {
            return false;
        }
        if is_for_node {
            (self.backend_netns, self.onward.source) = (OWN_NETNS, *backend);
            return false;
        }
        let snat = self.choice.snat || client.is(backend);
        // Under the cluster policy it is pods that keep their address, and their sockets we can see.
        let may_be_remote = self.choice.rule != Rule::ClusterPolicy;
        if !snat && self.device.bridge == 0 && !may_be_remote {
            return false;
        }
        let entry = match self.device.bridge {
            0 => flow.client.device,
            bridge => bridge,
        };
        let mut route = FibLookup::of(&flow.inside, entry, 1);
        let reach = route.look_up_with_source(packet.context);
        if let Some(exit) = DEVICES.find(&route.device) {
            // A client on the same bridge is a pod too, so its own sockets tell.
            let is_bridged = exit.bridge != 0 && route.device != entry;
            let pod = is_bridged.then(|| BRIDGED_PODS.find(&route.next_hop));
            self.backend_netns = pod.flatten().map_or(exit.peer_namespace, |it| *it).into();
        }
        if snat {
            flow.state.bits |= State::MASQUERADED;
            self.onward.source = route.source(reach).unwrap_or(*client);
            return true;
        }
        if self.device.bridge != 0 && reach.has_device() && route.device == entry {
            flow.state.bits |= State::SAME_BRIDGE;
            flow.client.macs.source = self.device.mac;
        }
        false
    }
}
