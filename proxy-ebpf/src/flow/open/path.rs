//! A new flow's way through the node, and its SNAT address.

use proxy_common::{Counter, Path, Rule, State};

use super::draft::Draft;
use crate::fib::{FibLookup, Reach};
use crate::kernel::{LOOPBACK, OWN_NETNS};
use crate::maps::{DEVICES, Lookup};
use crate::packet::{Ip, Packet, Skb};

impl<A: Ip> Draft<A> {
    /// Settles the path, and the address that the backend will see.
    #[inline(never)]
    pub fn choose_path(&mut self, packet: &Packet<Skb, A>) -> bool {
        let flow = &mut self.flow;
        flow.outside = flow.inside;
        if self.is_bridged {
            return true;
        }
        let (client, backend) = (&flow.inside.source, &flow.inside.destination);
        if A::addresses().holds(backend) {
            self.backend_netns = OWN_NETNS;
            // The reply must pass a hook of ours, and we may have none on this client's device.
            if flow.path == Path::Rerouted && !A::addresses().holds(client) {
                flow.outside.source = *backend;
            }
            return true;
        }
        // The CNI's masquerade may be using the same port towards this backend, unknown to us.
        self.keeps_port = flow.path != Path::Rerouted || !A::addresses().holds(client);
        // No reply could reach an address that only this node has, such as those on `kube-ipvs0`.
        let is_private =
            client.is_loopback() || (flow.client.device == LOOPBACK && self.keeps_port);
        let snat = self.snat || client.is(backend) || is_private;
        // Under the cluster policy it is pods that keep their address, and their sockets we can see.
        let may_be_remote = self.rule != Rule::ClusterPolicy;
        if !snat && self.device.bridge == 0 && !may_be_remote {
            return true;
        }
        let entry = match (flow.path, self.device.bridge) {
            (Path::Rerouted, _) => LOOPBACK,
            (_, 0) => flow.client.device,
            (_, bridge) => bridge,
        };
        let mut route = FibLookup::of(&flow.inside, entry, 1);
        let reach = route.look_up_with_source(packet.context);
        let exit = DEVICES.find(&route.device);
        if let Some(exit) = &exit {
            self.backend_netns = exit.peer_namespace.into();
        }
        if !snat {
            flow.same_bridge = flow.path == Path::Stack
                && self.device.bridge != 0
                && reach.has_device()
                && route.device == entry;
            return true;
        }
        let source = route.source::<A>(reach);
        if flow.path == Path::Stack {
            if !self.device.has_xdp
                || reach == Reach::Nowhere
                || !exit.is_some_and(|exit| exit.has_xdp)
            {
                flow.state.bits |= State::MASQUERADED;
                self.onward.source = source.unwrap_or(*client);
                return true;
            }
            flow.path = Path::Express;
        }
        self.failure = Counter::NoRoute;
        source.map(|source| flow.outside.source = source).is_some()
    }
}
