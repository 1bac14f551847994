//! The real datapath on a [`Network`], with the test in the place of the node's stack.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use prometheus_client::registry::Registry;
use proxy_agent::bpf::program::Program;
use proxy_agent::bpf::state::read_counters;
use proxy_agent::datapath::Datapath;
use proxy_agent::datapath::growth::SharedDatapath;
use proxy_agent::model::ObjectName;
use proxy_agent::options::{
    DEFAULT_MASQUERADE_MARK, FastPathMode, Limits, NodeNetwork, NodePortAddresses, Options,
    PodDetection, SocketLb, XdpMode,
};
use proxy_agent::programmer::Programmer;
use proxy_common::metadata::tag;
use proxy_common::{Counter, Family, Protocol, Timeouts};

use crate::kernel::{self, Hook, Runnable, Verdict};
use crate::network::{Device, Network, POD_RANGES};
use crate::packet::{ACK, Packet, addresses_of, ends_of};
use crate::service::Service;

pub const ETHERNET_LEN: usize = 14;

pub struct Rig {
    pub network: Network,
    pub has_xdp: bool,
    pub registry: Registry,
    pub datapath: SharedDatapath,
    programmer: Mutex<Programmer>,
}

/// A packet that has crossed the node, from its IP header on.
#[derive(Debug, PartialEq, Eq)]
pub struct Crossed {
    pub bytes: Vec<u8>,
    /// The hook that sent it off by itself, and so had to do the stack's work.
    pub sent_by: Option<Hook>,
}

/// Both directions of a TCP connection, each as its sender's first packet.
pub struct Connection {
    pub request: Packet,
    pub reply: Packet,
}

/// Runs a fixture with TC alone and with XDP too, in each family.
pub fn everywhere(fixture: impl Fn(&Rig, Family)) {
    everywhere_with(|_| {}, fixture);
}

pub fn everywhere_with(configure: impl Fn(&mut Options), fixture: impl Fn(&Rig, Family)) {
    for xdp in [XdpMode::Off, XdpMode::Native] {
        let rig = Rig::new(|options| {
            options.xdp = xdp;
            configure(options);
        });
        for family in Family::ALL {
            println!("XDP {xdp:?}, {family:?}");
            fixture(&rig, family);
        }
    }
}

pub fn eventually(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub fn frame(hook: Hook, device: Device, packet: &[u8]) -> Vec<u8> {
    let macs = match hook {
        Hook::Egress => [device.neighbour_mac(), device.mac()],
        Hook::Ingress | Hook::Xdp => [device.mac(), device.neighbour_mac()],
    };
    let ether_type = if packet[0] >> 4 == 4 {
        [0x08, 0x00]
    } else {
        [0x86, 0xdd]
    };
    [macs.as_flattened(), &ether_type, packet].concat()
}

impl Rig {
    pub fn new(configure: impl Fn(&mut Options)) -> Self {
        let network = Network::enter();
        let mut options = Options {
            pin_path: network.pin_path.clone(),
            cgroup_root: None,
            xdp: XdpMode::Off,
            socket_lb: Some(SocketLb::Off),
            loopback_fallback: false,
            asks_for_liberal_conntrack: false,
            masquerade_all: false,
            pod_detection: PodDetection::ClusterCidr(
                POD_RANGES.map(|range| range.parse().unwrap()).into(),
            ),
            node_port_addresses: NodePortAddresses::All,
            localhost_node_ports: false,
            timeouts: Timeouts::DEFAULT,
            limits: Limits {
                services: 64,
                endpoints: 4096,
                flows: 8192,
            },
            memory_limit: None,
            debug_log: false,
            host_root: "/".into(),
            masquerade_mark: DEFAULT_MASQUERADE_MARK,
            replies_follow_routes: false,
            fast_path: FastPathMode::Auto,
            failover: true,
            service_metrics: proxy_agent::options::ServiceMetrics::Off,
            tunnel_port: proxy_common::tunnel::DEFAULT_PORT,
            node_ports_on_primary: false,
            health_port: 0,
        };
        configure(&mut options);
        let mut datapath = Datapath::open(&options).unwrap();
        datapath
            .attach(Some(&NodeNetwork::default()), || Ok(()))
            .unwrap();
        let datapath = SharedDatapath::new(datapath);
        let mut registry = Registry::default();
        let programmer = Programmer::open(datapath.clone(), &mut registry).unwrap();
        Self {
            network,
            has_xdp: options.xdp != XdpMode::Off,
            registry,
            datapath,
            programmer: programmer.into(),
        }
    }

    /// Asked for each time, since the programs are loaded again when a map grows.
    fn program(&self, hook: Hook) -> Runnable {
        let program = match hook {
            Hook::Ingress => Program::TcIngress,
            Hook::Egress => Program::TcEgress,
            Hook::Xdp => Program::Xdp,
        };
        let mut datapath = self.datapath.lock();
        Runnable::new(datapath.program(program).unwrap(), &self.network.pin_path)
    }

    pub fn programmer(&self) -> MutexGuard<'_, Programmer> {
        self.programmer.lock().unwrap()
    }

    pub fn serve(&self, service: &Service) {
        let applied = self
            .programmer()
            .apply([(name(service.number), service.ports())]);
        assert!(applied.failures.is_empty(), "{applied:?}");
    }

    pub fn delete(&self, number: u16) {
        assert!(
            self.programmer()
                .apply([(name(number), Vec::new())])
                .failures
                .is_empty()
        );
    }

    pub fn count(&self, counter: Counter) -> u64 {
        read_counters(&self.network.pin_path).unwrap().get(counter)
    }

    /// Runs `work`, and checks by how much that raised a counter.
    #[track_caller]
    pub fn counting<T>(&self, counter: Counter, rise: u64, work: impl FnOnce() -> T) -> T {
        let before = self.count(counter);
        let result = work();
        assert_eq!(self.count(counter) - before, rise, "{counter:?}");
        result
    }

    pub fn flows(&self, family: Family) -> u64 {
        read_counters(&self.network.pin_path).unwrap().flows(family)
    }

    pub fn hooks(&self) -> &[Hook] {
        &[Hook::Ingress, Hook::Egress, Hook::Xdp][..2 + usize::from(self.has_xdp)]
    }

    pub fn run(
        &self,
        hook: Hook,
        device: Device,
        frame: &[u8],
    ) -> std::io::Result<(Verdict, Vec<u8>)> {
        kernel::run(&self.program(hook), hook, device, frame)
    }

    /// Whether ingress asks netfilter to masquerade this packet.
    pub fn masquerades(&self, packet: &Packet) -> bool {
        let (hook, device) = (Hook::Ingress, Device::towards(packet.source.ip()));
        let frame = frame(hook, device, &packet.bytes());
        let (.., priority) =
            kernel::run_for_tag(&self.program(hook), hook, device, &frame).unwrap();
        priority & (tag::KIND | tag::MASQUERADE) == tag::TRANSLATED | tag::MASQUERADE
    }

    /// Takes a packet through each hook on its way across the node. `None` if one drops it.
    pub fn carry(&self, packet: &[u8]) -> Option<Crossed> {
        let entry = Device::towards(addresses_of(packet).0);
        let xdp = (self.has_xdp && entry == Device::Uplink).then_some(Hook::Xdp);
        let mut bytes = packet.to_vec();
        for hook in xdp.into_iter().chain([Hook::Ingress, Hook::Egress]) {
            let exit = Device::towards(addresses_of(&bytes).1);
            let device = if hook == Hook::Egress { exit } else { entry };
            let (verdict, out) = self
                .run(hook, device, &frame(hook, device, &bytes))
                .unwrap();
            if hook == Hook::Xdp && verdict == Verdict::Send {
                assert_eq!(out[..12], [entry.neighbour_mac(), entry.mac()].concat());
            }
            bytes = out[ETHERNET_LEN..].to_vec();
            match verdict {
                Verdict::Pass => {}
                Verdict::Drop => return None,
                Verdict::Send => {
                    return Some(Crossed {
                        bytes,
                        sent_by: Some(hook),
                    });
                }
            }
        }
        Some(Crossed {
            bytes,
            sent_by: None,
        })
    }

    /// Carries a packet, checks that only its ends and checksums changed, and returns it as it left.
    #[track_caller]
    pub fn try_forward(&self, packet: &Packet) -> Option<Packet> {
        let crossed = self.carry(&packet.bytes())?;
        let (source, destination) = ends_of(&crossed.bytes);
        let mut expected = packet.between(source, destination);
        expected.hop_limit -= crossed.hops();
        assert_eq!(
            crossed.bytes,
            expected.bytes(),
            "{packet:?} to {expected:?}"
        );
        Some(expected)
    }

    #[track_caller]
    pub fn forward(&self, packet: &Packet) -> Packet {
        let forwarded = self.try_forward(packet);
        forwarded.unwrap_or_else(|| panic!("dropped: {packet:?}"))
    }

    /// Sends a first packet and its answer, checks that the client gets that from the address it
    /// asked, and returns the first packet as the backend got it.
    #[track_caller]
    pub fn exchange(&self, first: &Packet) -> Packet {
        let arrived = self.forward(first);
        assert_eq!(
            self.forward(&arrived.answer()).ends(),
            (first.destination, first.source)
        );
        arrived
    }

    #[track_caller]
    pub fn connect(&self, client: SocketAddr, frontend: SocketAddr) -> Connection {
        let request = Packet::first(Protocol::Tcp, client, frontend);
        let arrived = self.exchange(&request);
        assert_eq!(self.forward(&request.then(ACK, 1)).ends(), arrived.ends());
        let reply = arrived.answer();
        Connection { request, reply }
    }
}

impl Crossed {
    pub fn hops(&self) -> u8 {
        self.sent_by.is_some().into()
    }
}

impl Connection {
    pub fn backend(&self) -> SocketAddr {
        self.reply.source
    }

    /// Checks that data still gets through, both ways, as it did at first.
    #[track_caller]
    pub fn assert_works(&self, rig: &Rig) {
        for (ours, theirs) in [(&self.request, &self.reply), (&self.reply, &self.request)] {
            let arrived = rig.forward(&ours.then(ACK, 1).carrying(*b"data"));
            assert_eq!(arrived.ends(), (theirs.destination, theirs.source));
        }
    }
}

pub fn name(number: u16) -> ObjectName {
    ObjectName::new("shop", &format!("web-{number}"))
}
