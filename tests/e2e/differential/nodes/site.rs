//! A lab with its Services, on whose first node settings are tried.

use std::thread;
use std::time::Duration;

use super::capture::{Capture, Headers, Packet};
use super::flow::Frontend::*;
use super::flow::Party::*;
use super::flow::{Answered, Flow, Frontend, Outcome, Party, Stage, Way};
use super::setting::{OTHER_PORT, Setting};
use crate::support::*;

/// The agent has a second to notice a new rule.
const NOTICE: Duration = Duration::from_millis(1100);

const BACKENDS: [Party; 5] = [Pod, LocalPod, RemotePod, Node, RemoteNode];
const CAPTURED: [Party; 5] = [Pod, LocalPod, RemotePod, RemoteNode, Outside];
const WAYS: [(Party, Frontend, Party); 20] = [
    (Pod, ClusterIp, RemotePod),
    (Pod, ClusterIp, LocalPod),
    (Pod, ClusterIp, Node),
    (Pod, ClusterIp, RemoteNode),
    (Pod, NodePort, RemotePod),
    (Pod, NoService, RemotePod),
    (Pod, ClusterIp, Pod),
    (Pod, NodePort, Pod),
    (Node, ClusterIp, RemotePod),
    (Node, ClusterIp, LocalPod),
    (Node, ClusterIp, Node),
    (Node, NodePort, RemotePod),
    (Node, LocalBalancer, LocalPod),
    (Node, NoService, LocalPod),
    (Outside, NodePort, RemotePod),
    (Outside, NodePort, LocalPod),
    (Outside, NodePort, Node),
    (Outside, Balancer, RemoteNode),
    (Outside, LocalBalancer, LocalPod),
    (Outside, NoService, Node),
];

/// Each has one backend, so that nothing is left to chance. All labs have the same addresses.
#[derive(Clone)]
pub struct Services {
    by_backend: [(Party, Service); BACKENDS.len()],
    local: Service,
}

pub struct Site {
    pub lab: Lab,
    services: Services,
    captures: Vec<(Party, Capture)>,
}

/// A flow that has run. Its socket stays open until the captures are read.
struct Run {
    connection: Option<Connection>,
    first: Option<Answer>,
    failure: Option<(Stage, Failure)>,
}

impl Services {
    pub fn new() -> Self {
        Self {
            by_backend: BACKENDS.map(|backend| (backend, Service::load_balancer())),
            local: Service::load_balancer().spec(json!({"externalTrafficPolicy": "Local"})),
        }
    }
}

impl Site {
    pub fn start(builder: Builder, services: &Services) -> Result<Self> {
        let lab = builder.start()?;
        for (backend, service) in &services.by_backend {
            lab.write(&service.clone().backends(&[host(&lab, *backend)]))?;
        }
        lab.create(services.local.clone().backends(&[host(&lab, LocalPod)]))?;
        for party in [Node, LocalPod] {
            host(&lab, party).serve_port(OTHER_PORT)?;
        }
        let capture = |party| Ok((party, Capture::start(host(&lab, party))?));
        Ok(Self {
            captures: CAPTURED.into_iter().map(capture).collect::<Result<_>>()?,
            services: services.clone(),
            lab,
        })
    }

    pub fn flows(&self) -> Vec<Flow> {
        let mut flows = Vec::new();
        for (client, frontend, backend) in WAYS {
            let way = Way {
                client,
                frontend,
                backend,
            };
            for channel in self.lab.channels() {
                for is_long in [false, true] {
                    let request = self.request(way, channel).size(32 + flows.len());
                    flows.push(Flow {
                        way,
                        request,
                        is_long,
                    });
                }
            }
        }
        flows
    }

    /// Applies the settings, runs the flows side by side, and undoes the settings.
    pub fn observe(
        &self,
        settings: &[&Setting],
        flows: &[Flow],
        timeout: Duration,
    ) -> Result<Vec<Outcome>> {
        let applied = settings.iter().map(|setting| setting.apply(&self.lab));
        let applied = applied.collect::<Result<Vec<_>>>()?;
        thread::sleep(NOTICE.max(timeout));
        self.packets()?;
        let runs = thread::scope(|scope| {
            let start = |flow| scope.spawn(move || self.run(flow, settings, timeout));
            let threads = Vec::from_iter(flows.iter().map(start));
            Vec::from_iter(
                threads
                    .into_iter()
                    .map(|it| it.join().expect("a flow does not panic")),
            )
        });
        let packets = self.packets()?;
        let outcomes = flows
            .iter()
            .zip(&runs)
            .map(|(flow, run)| self.outcome(flow, run, &packets));
        let outcomes = outcomes.collect::<Result<_>>()?;
        for undo in applied.into_iter().rev() {
            undo.run(&self.lab)?;
        }
        drop(runs);
        // They have learnt MTUs and redirects.
        for party in CAPTURED.into_iter().chain([Node]) {
            host(&self.lab, party).sh("ip -4 route flush cache; ip -6 route flush cache; ip -6 route flush cache table local")?;
        }
        Ok(outcomes)
    }

    fn request(&self, way: Way, channel: Channel) -> Request {
        let mut services = self.services.by_backend.iter();
        let (_, service) = services
            .find(|(it, _)| *it == way.backend)
            .expect("each backend has a Service");
        match way.frontend {
            ClusterIp => service.on_cluster_ip(channel),
            NodePort => service.on_node(&self.lab.nodes[0], channel),
            Balancer => service.on_balancer(channel),
            LocalBalancer => self.services.local.on_balancer(channel),
            NoService => host(&self.lab, way.backend).direct(channel),
        }
    }

    fn run(&self, flow: &Flow, settings: &[&Setting], timeout: Duration) -> Run {
        let client = host(&self.lab, flow.way.client);
        let mut request = Request {
            timeout,
            ..flow.request
        };
        settings
            .iter()
            .for_each(|it| it.change_request(client, &mut request));
        let connected = client.connect_with(request, |socket| {
            settings
                .iter()
                .try_for_each(|it| it.change_socket(socket, request))
        });
        let (mut connection, mut first) = (None, None);
        let failure = match connected {
            Ok(connected) => {
                let failure;
                (first, failure) = flow.exchange(connection.insert(connected));
                failure
            }
            Err(failure) => Some((Stage::Connect, failure)),
        };
        Run {
            connection,
            first,
            failure,
        }
    }

    fn packets(&self) -> Result<Vec<(Party, Vec<Packet>)>> {
        let captures = self.captures.iter();
        captures
            .map(|(party, capture)| Ok((*party, capture.take()?)))
            .collect()
    }

    fn outcome(&self, flow: &Flow, run: &Run, packets: &[(Party, Vec<Packet>)]) -> Result<Outcome> {
        let at = |party| {
            let found = packets.iter().find(|(it, _)| *it == party);
            found.map_or(&[][..], |(_, packets)| packets)
        };
        let (
            Way {
                client, backend, ..
            },
            request,
        ) = (flow.way, flow.request);
        // A known difference: in IPv6, br_netfilter says nothing if it has no route for what it has translated.
        let is_silenced = self.lab.cni() == Cni::Bridge
            && client == Pod
            && request.to.is_ipv6()
            && !matches!(flow.way.frontend, NoService);
        let failure = match run.failure {
            Some((Stage::Connect, Failure::Unreachable)) if is_silenced => {
                Some((Stage::Connect, Failure::TimedOut))
            }
            failure => failure,
        };
        let mut outcome = Outcome {
            answered: None,
            failure,
            datagram_arrived: at(backend).iter().any(|it| {
                it.datagram_length == Some(request.size) && it.destination.port() == SERVER_PORT
            }),
        };
        if let (Some(connection), Some(first)) = (&run.connection, &run.first) {
            let mut own = connection
                .socket
                .local_addr()?
                .as_socket()
                .context("no address")?;
            own.set_ip(host(&self.lab, client).ip[Family::of(request.to.ip())]);
            let mut headers = [
                (backend, (first.client, first.server)),
                (client, (first.peer, own)),
            ]
            .map(|(party, ends)| Headers::of(at(party), request.transport, ends));
            // A known difference: what br_netfilter has translated it bridges, and what TC has is routed.
            if self.lab.cni() == Cni::Bridge && client == Pod && matches!(backend, Pod | LocalPod) {
                headers = headers.map(Headers::without_hop_limits);
            }
            let [at_backend, at_client] = headers;
            outcome.answered = Some(Answered {
                by: first.backend.clone(),
                port: first.server.port(),
                source_seen: first.client.ip(),
                is_from_the_address_asked: first.peer == request.to,
                at_backend,
                at_client,
            });
        }
        Ok(outcome)
    }
}

fn host(lab: &Lab, party: Party) -> &Host {
    let [here, there, _] = &lab.nodes;
    match party {
        Pod => &here.pods[0],
        LocalPod => &here.pods[1],
        RemotePod => &there.pods[0],
        Node => here,
        RemoteNode => there,
        Outside => &lab.outside,
    }
}
