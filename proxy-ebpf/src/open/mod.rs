//! A packet that belongs to no flow: is it for a Service, and which way shall its flow go?

mod bystander;
mod ports;

use proxy_common::*;

use crate::flow::{self, Admission};
use crate::kernel::{self, LOOPBACK, OWN_NAMESPACE, Socket};
use crate::maps::{self, DEVICES, FRONTEND_PORTS, Lookup, SERVICES, SETTINGS};
use crate::packet::{Context, Headers, Ip, Kind, Packet, Signal};
use crate::report;
use crate::route::{Reach, Route};
use crate::select::Pick;
use crate::stages::Stages;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Opening {
    /// The packet has a leg now.
    Opened,
    NotOurs,
    Refuse,
    Drop,
}

/// A flow in the making. It is too large for the stack.
struct Draft<A> {
    flow: Flow<A>,
    leg: Leg<A>,
    pick: Pick<A>,
    search: ports::Search<A>,
    device: Device,
    /// Where the backend's sockets are, if that is on this node and known.
    backend_namespace: u64,
    rule: Rule,
    source_nat: bool,
    /// The backend may see the client's own port.
    keeps_port: bool,
    counted: bool,
    /// The packet goes from one port of a bridge to another, and is not routed.
    is_bridged: bool,
    /// Why there is no flow, if that is the outcome.
    failure: Counter,
}

#[inline(always)]
pub fn find_frontend<A: Ip>(tuple: &Tuple<A>) -> Option<Frontend> {
    frontend_at(&tuple.destination, tuple.destination_port, tuple.protocol).copied()
}

#[inline(always)]
fn frontend_at<A: Ip>(address: &A, port: u16, protocol: Protocol) -> Option<&'static Frontend> {
    if is_frontend_port(port) {
        look_up_frontend(address, port, protocol)
    } else {
        None
    }
}

#[inline(always)]
fn is_frontend_port(port: u16) -> bool {
    FRONTEND_PORTS
        .find(&port.into())
        .is_some_and(|&mut mark| mark != 0)
}

#[inline(never)]
fn look_up_frontend<A: Ip>(
    address: &A,
    port: u16,
    protocol: Protocol,
) -> Option<&'static Frontend> {
    let mut key = FrontendKey::new(*address, port, protocol);
    if let Some(frontend) = A::frontends().find(&key) {
        return (frontend.kind != FrontendKind::NodePort).then_some(frontend);
    }
    if !A::addresses().find(&key.address)?.serves_node_ports {
        return None;
    }
    key.address = A::UNSPECIFIED;
    A::frontends().find(&key).map(|frontend| &*frontend)
}

/// False if [`open`] would certainly do nothing for this whole packet. It makes no call.
#[inline(always)]
pub fn may_matter<C: Context, A: Ip>(packet: &Packet<C, A>) -> bool {
    may_open(packet)
        && (is_frontend_port(packet.tuple.destination_port) || bystander::may_collide(packet))
}

#[inline(always)]
pub fn open<C: Context, A: Stages<C>>(packet: &Packet<C, A>) -> Opening {
    if may_open(packet) {
        A::open(packet)
    } else {
        Opening::NotOurs
    }
}

/// Only the first packet may: a reply to the node's own connection can arrive on a NodePort's number.
#[inline(always)]
fn may_open<A>(headers: &Headers<A>) -> bool {
    headers.kind == Kind::Transport
        && (headers.signal == Signal::Open || headers.tuple.protocol == Protocol::Udp)
}

#[inline(always)]
pub fn open_new<C: Context, A: Ip>(packet: &Packet<C, A>) -> Opening {
    let tuple = &packet.tuple;
    let frontend = frontend_at(&tuple.destination, tuple.destination_port, tuple.protocol);
    if frontend.is_none() && (C::IS_XDP || !bystander::collides(packet)) {
        return Opening::NotOurs;
    }
    // SAFETY: each step below writes the fields that the later ones read.
    let room = unsafe { maps::scratch::<(Headers<A>, Draft<A>)>() };
    let (Some((headers, draft)), Some(settings)) = (room, SETTINGS.find(&0)) else {
        return Opening::NotOurs;
    };
    // Its tuple becomes a map's key: see `stages`.
    copy_headers(packet, headers);
    let packet = &Packet {
        context: packet.context,
        headers,
    };
    if !draft.begin(packet) {
        return Opening::NotOurs;
    }
    let mut opening = match frontend {
        Some(frontend) if !settings.draining && !draft.is_bridged => {
            draft.choose_backend(packet, frontend, settings)
        }
        Some(_) => Opening::NotOurs,
        None => Opening::Opened,
    };
    if opening == Opening::Opened && !(draft.choose_way(packet) && draft.commit(packet, settings)) {
        opening = Opening::Drop;
    }
    match opening {
        Opening::NotOurs => {}
        Opening::Opened => report::opened(tuple, &draft.flow, draft.rule),
        // XDP leaves these to TC, which will count them.
        Opening::Refuse | Opening::Drop if C::IS_XDP => {}
        Opening::Refuse | Opening::Drop => {
            report::dropped(tuple, draft.flow.service, draft.failure)
        }
    }
    opening
}

/// Its own frame keeps the copy's spills off the deepest stack.
#[inline(never)]
fn copy_headers<A: Ip>(from: &Headers<A>, to: &mut Headers<A>) {
    *to = *from;
}

impl<A: Ip> Draft<A> {
    /// Starts with a flow that changes nothing. Fails if the node would not pass the packet on.
    #[inline(never)]
    fn begin<C: Context>(&mut self, packet: &Packet<C, A>) -> bool {
        let (tuple, flow) = (&packet.tuple, &mut self.flow);
        let now = kernel::now();
        (flow.inside, flow.outside) = (*tuple, *tuple);
        flow.client = packet.way_back();
        (flow.service, flow.state, flow.initial_sequence) = (0, State::default(), packet.sequence);
        (flow.opened, flow.last_seen, flow.due) = (now, now, now);
        flow.path = if packet.is_routed() {
            Path::Rerouted
        } else {
            Path::Stack
        };
        (flow.same_bridge, flow._pad) = (false, [0; 6]);
        (self.rule, self.source_nat, self.counted) = (Rule::ClusterPolicy, false, false);
        (self.keeps_port, self.is_bridged) = (true, false);
        self.backend_namespace = NO_NAMESPACE.into();

        let Some(device) = DEVICES.find(&flow.client.device) else {
            return false;
        };
        self.device = *device;
        if flow.client.device == LOOPBACK {
            return true;
        }
        let mac = |mac: [u8; 6]| {
            u64::from_ne_bytes([mac[0], mac[1], mac[2], mac[3], mac[4], mac[5], 0, 0])
        };
        let for_us = packet.is_routed()
            || packet.context.is_for_host()
            || mac(flow.client.macs.source) == mac(self.device.mac);
        self.is_bridged = !for_us;
        (for_us || self.device.bridge != 0)
            && tuple.source.is_unicast()
            && !tuple.source.is_loopback()
            && !tuple.destination.is_loopback()
    }

    #[inline(never)]
    fn choose_backend<C: Context>(
        &mut self,
        packet: &Packet<C, A>,
        frontend: &Frontend,
        settings: &Settings,
    ) -> Opening {
        let (tuple, frontend) = (&packet.tuple, *frontend);
        if bystander::is_expected_reply(tuple)
            || (frontend.kind == FrontendKind::ClusterIp && has_local_listener(packet))
        {
            return Opening::NotOurs;
        }
        let Some(service) = SERVICES.find(&frontend.service) else {
            return Opening::NotOurs;
        };
        (self.flow.service, self.pick.id, self.pick.service) =
            (frontend.service, frontend.service, *service);
        if frontend.restricted && !is_in_source_ranges(frontend.service, &tuple.source) {
            self.failure = Counter::SourceNotAllowed;
            return Opening::Drop;
        }
        let opening = self.apply_policy(self.classify(packet), &frontend, settings);
        if opening != Opening::Opened {
            return opening;
        }
        self.pick.client = tuple.source;
        if !self.pick.choose(self.rule == Rule::PreferLocal) {
            self.failure = Counter::NoEndpoints;
            return Opening::Drop;
        }
        if self.rule == Rule::PreferLocal && self.pick.set == SetKind::Local {
            self.source_nat = false;
        }
        self.counted = self.pick.service.counts_connections();
        (
            self.flow.inside.destination,
            self.flow.inside.destination_port,
        ) = (self.pick.backend.address, self.pick.backend.port);
        Opening::Opened
    }

    #[inline(never)]
    fn classify<C: Context>(&self, packet: &Packet<C, A>) -> Client {
        let source = &packet.tuple.source;
        if self.flow.client.device == LOOPBACK
            || (packet.is_routed() && A::addresses().holds(source))
        {
            Client::Node
        } else if (self.device.leads_to_pods && !packet.is_routed())
            || maps::covers(A::pod_ranges(), *source)
        {
            Client::Pod
        } else {
            Client::Outside
        }
    }

    #[inline(never)]
    fn apply_policy(
        &mut self,
        client: Client,
        frontend: &Frontend,
        settings: &Settings,
    ) -> Opening {
        let (outcome, rule) = decide(
            frontend,
            &self.pick.service,
            client,
            settings.masquerade(A::FAMILY),
        );
        self.rule = rule;
        self.failure = match rule {
            Rule::NotAnEntryNode => Counter::NotAnEntryNode,
            Rule::NoLocalEndpoints => Counter::NoLocalEndpoints,
            _ => Counter::NoEndpoints,
        };
        match outcome {
            Outcome::Serve { set, source_nat } => {
                (self.pick.set, self.source_nat) = (set, source_nat);
                Opening::Opened
            }
            Outcome::Refuse => Opening::Refuse,
            Outcome::Drop => Opening::Drop,
        }
    }

    /// Settles the path, and the address that the backend will see.
    #[inline(never)]
    fn choose_way<C: Context>(&mut self, packet: &Packet<C, A>) -> bool {
        let flow = &mut self.flow;
        flow.outside = flow.inside;
        if self.is_bridged {
            return true;
        }
        let (client, backend) = (&flow.inside.source, &flow.inside.destination);
        if A::addresses().holds(backend) {
            self.backend_namespace = OWN_NAMESPACE;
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
        let source_nat = self.source_nat || client.is(backend) || is_private;
        // Under the cluster policy it is pods that keep their address, and their sockets we can see.
        let may_be_remote = self.rule != Rule::ClusterPolicy;
        if !source_nat && self.device.bridge == 0 && !may_be_remote {
            return true;
        }
        let entry = match (flow.path, self.device.bridge) {
            (Path::Rerouted, _) => LOOPBACK,
            (_, 0) => flow.client.device,
            (_, bridge) => bridge,
        };
        let mut route = Route::of(&flow.inside, entry, 1);
        let reach = route.look_up_with_source(packet.context);
        let exit = DEVICES.find(&route.device);
        if let Some(exit) = &exit {
            self.backend_namespace = exit.peer_namespace.into();
        }
        if !source_nat {
            flow.same_bridge = flow.path == Path::Stack
                && self.device.bridge != 0
                && reach.has_device()
                && route.device == entry;
            return true;
        }
        self.failure = Counter::NoRoute;
        let Some(source) = route.source::<A>(reach) else {
            return false;
        };
        flow.outside.source = source;
        if C::IS_XDP && reach != Reach::Nowhere && exit.is_some_and(|exit| exit.has_xdp) {
            flow.path = Path::Express;
        }
        true
    }

    /// Enters the flow, the legs of its replies first.
    #[inline(never)]
    fn commit<C: Context>(&mut self, packet: &Packet<C, A>, settings: &Settings) -> bool {
        let key = &packet.tuple;
        self.failure = Counter::FlowTableFull;
        if !flow::admit(key, settings) || !self.claim_ports(packet, settings) {
            return false;
        }
        self.failure = Counter::FlowTableFull;
        if flow::insert(key, &self.flow, self.counted) != Admission::Added {
            flow::remove_leg(key, &self.flow, Role::ToBackend);
            flow::remove_leg(key, &self.flow, Role::FromBackend);
            flow::remove_leg(key, &self.flow, Role::ToClient);
        }
        // If another CPU opened the same flow first, this packet joins that one.
        A::flows().find(key).is_some_and(|stored| {
            !stored.state.has(State::ENDED)
                && flow::add_leg(key, stored, Role::FromClient, &mut self.leg) != Admission::Full
        })
    }
}

#[inline(never)]
fn is_in_source_ranges<A: Ip>(service: ServiceId, &address: &A) -> bool {
    maps::covers(A::source_ranges(), SourceRangeKey { service, address })
}

/// A ClusterIP that is bound on this node, as by NodeLocal DNSCache, is left to its listener.
#[inline(always)]
fn has_local_listener<C: Context, A: Ip>(packet: &Packet<C, A>) -> bool {
    A::addresses().holds(&packet.tuple.destination)
        && kernel::find_socket(packet.context.raw(), &packet.tuple, OWN_NAMESPACE) != Socket::None
}
