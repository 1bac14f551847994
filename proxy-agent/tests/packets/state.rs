//! A flow's life: what keeps it, what ends it, and what only pretends to.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::Duration;

use proxy_agent::bpf::table::Table;
use proxy_common::{Counter, Family, Protocol, Scheduler};

use crate::kernel::Hook;
use crate::network::*;
use crate::packet::*;
use crate::rig::{Connection, Rig, eventually, everywhere, frame};
use crate::service::*;
use crate::translation::ways;

/// A UDP flow looks at its backend once a jiffy, which is at most 10 ms.
const LONGEST_JIFFY: Duration = Duration::from_millis(20);

/// Each new pick is another backend, so a test can tell a new flow from an old one.
fn alternating() -> Service {
    Service::of([REMOTE_POD, REMOTE_POD.plus(1)]).by(Scheduler::RoundRobin)
}

/// The state that `proxy-agent flows` shows for the one flow of this client.
fn state(rig: &Rig, client: SocketAddr) -> Option<String> {
    let flows = rig.json(&format!(
        "flows --address={} --port={}",
        client.ip(),
        client.port()
    ));
    assert!(flows.len() <= 1, "{flows:?}");
    Some(flows.first()?["state"].as_str()?.to_owned())
}

pub fn close(rig: &Rig, connection: &Connection) {
    connection.assert_works(rig);
    rig.forward(&connection.request.then(FIN | ACK, 5));
    rig.forward(&connection.reply.then(FIN | ACK, 5));
    rig.forward(&connection.request.then(ACK, 6));
}

#[test]
fn tcp_goes_through_its_states() {
    everywhere(|rig, family| {
        rig.serve(&alternating());
        for (client, frontend) in ways(family, 40000) {
            let request = Packet::first(Protocol::Tcp, client, frontend);
            let reply = rig.forward(&request).answer();
            assert_eq!(state(rig, client).unwrap(), "unanswered");
            for (packet, expected) in [
                (reply.clone(), "opening"),
                (request.then(ACK, 1), "established"),
                (reply.then(FIN | ACK, 1), "half_closed"),
                (request.then(ACK, 1), "half_closed"),
                (request.then(FIN | ACK, 1), "closed"),
                (reply.then(ACK, 2), "closed"),
            ] {
                assert_ne!(rig.forward(&packet).ends(), packet.ends());
                assert_eq!(state(rig, client).unwrap(), expected, "after {packet:?}");
            }
        }
    });
}

#[test]
fn a_retried_syn_keeps_its_backend_and_a_reused_port_gets_a_new_pick() {
    everywhere(|rig, family| {
        rig.serve(&alternating());
        for (client, frontend) in ways(family, 40000) {
            let syn = Packet::first(Protocol::Tcp, client, frontend);
            let arrived = rig.forward(&syn);
            assert_eq!(
                rig.counting(Counter::FlowsOpened, 0, || rig.forward(&syn)),
                arrived
            );

            let closed = rig.connect(client, frontend);
            assert_eq!(closed.backend(), arrived.destination);
            close(rig, &closed);
            let after_fin = rig.exchange(&syn.then(SYN, 90_000));
            assert_ne!(after_fin.destination, closed.backend());

            rig.forward(&syn.then(RST, 90_001));
            let after_reset = rig.exchange(&syn.then(SYN, 180_000));
            assert_ne!(after_reset.destination, after_fin.destination);
        }
        assert_eq!(rig.flows(family), 2);
    });
}

#[test]
fn a_blind_reset_fin_or_syn_does_not_end_a_connection() {
    everywhere(|rig, family| {
        rig.serve(&alternating());
        for (client, frontend) in ways(family, 40000) {
            let connection = rig.connect(client, frontend);
            connection.assert_works(rig);
            for side in [&connection.request, &connection.reply] {
                for flags in [RST, RST | ACK, FIN | ACK, SYN] {
                    rig.try_forward(&side.then(flags, 1 << 30));
                    assert_eq!(
                        state(rig, client).unwrap(),
                        "established",
                        "{flags:#x} from {side:?}"
                    );
                }
            }
            connection.assert_works(rig);
            rig.forward(&connection.reply.then(RST, 5));
            assert_eq!(state(rig, client).unwrap(), "reset");
        }
    });
}

/// A forged segment is free to carry any sequence number, so it must not make a reset plausible.
#[test]
fn a_blind_ack_does_not_prepare_the_way_for_a_blind_reset() {
    everywhere(|rig, family| {
        rig.serve(&alternating());
        for (client, frontend) in ways(family, 40000) {
            let connection = rig.connect(client, frontend);
            for flags in [ACK, RST, SYN] {
                rig.try_forward(&connection.request.then(flags, 1 << 30));
            }
            connection.assert_works(rig);
            assert_eq!(state(rig, client).unwrap(), "established");
        }
    });
}

#[test]
fn a_reset_counts_only_if_it_is_exact_and_its_sender_then_keeps_quiet() {
    everywhere(|rig, family| {
        rig.serve(&alternating());
        for (client, frontend) in ways(family, 40000) {
            let connection = rig.connect(client, frontend);
            for side in [&connection.request, &connection.reply] {
                for (packet, expected) in [
                    (side.then(RST, 1001), "established"),
                    (side.then(RST, 1), "reset"),
                    (side.then(ACK, 1).carrying(*b"more"), "established"),
                ] {
                    rig.forward(&packet);
                    assert_eq!(state(rig, client).unwrap(), expected, "after {packet:?}");
                }
            }
        }
    });
}

#[test]
fn a_port_gets_a_new_backend_after_a_fin_that_nobody_has_acknowledged() {
    let rig = &Rig::new(|_| {});
    rig.serve(&Service::of([REMOTE_POD]));
    let abandon = |(client, frontend)| {
        let request = Packet::first(Protocol::Tcp, client, frontend);
        let acknowledge = |packet: Packet, acknowledged| match packet.body {
            Body::Tcp {
                flags, sequence, ..
            } => packet.with(Body::Tcp {
                flags,
                sequence,
                acknowledged,
            }),
            _ => unreachable!(),
        };
        rig.forward(&acknowledge(rig.forward(&request).answer(), 1001));
        rig.forward(&request.then(ACK, 1));
        rig.forward(&request.then(FIN | ACK, 1));
        request.then(SYN, 90_000)
    };
    let syns: Vec<_> = Family::ALL
        .into_iter()
        .flat_map(|family| ways(family, 40000))
        .map(abandon)
        .collect();
    assert!(
        rig.json("flows")
            .iter()
            .all(|flow| flow["timeoutSeconds"] == 120)
    );
    rig.serve(&Service::of([OTHER_POD]));
    for syn in syns {
        eventually("the new backend gets it", || {
            Device::towards(rig.forward(&syn).destination.ip()) == Device::OtherPod
        });
    }
}

#[test]
fn replies_on_another_cpu_do_not_spoil_a_flow_that_is_opening() {
    let rig = &Rig::new(|_| {});
    rig.serve(&Service::of([OTHER_POD]));
    for family in Family::ALL {
        let request = |port| {
            Packet::first(
                Protocol::Udp,
                POD.at(family, port),
                CLUSTER_IP.at(family, PORT),
            )
        };
        let reply =
            |port| request(port).between(OTHER_POD.at(family, TARGET_PORT), POD.at(family, port));
        let (ports, opening) = (20_000..24_000, &AtomicU16::new(20_000));
        let mut arrived = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                while let port @ 1.. = opening.load(Relaxed) {
                    let frame = frame(Hook::Egress, Device::Pod, &reply(port).bytes());
                    (0..20).for_each(|_| drop(rig.run(Hook::Egress, Device::Pod, &frame)));
                }
            });
            for port in ports.clone() {
                opening.store(port, Relaxed);
                arrived.push([(); 2].map(|()| rig.try_forward(&request(port))));
            }
            opening.store(0, Relaxed);
        });
        // A reply that comes too early is other UDP, and the flow then takes another port.
        for (port, [first, second]) in ports.zip(arrived) {
            let (first, second) = (first.unwrap(), second.unwrap());
            assert_eq!(first.ends(), second.ends());
            assert_eq!(
                rig.forward(&first.answer()).ends(),
                request(port).answer().ends()
            );
        }
    }
}

#[test]
fn tcp_outlives_its_endpoint_and_its_service() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([REMOTE_POD]));
        let connections =
            ways(family, 40000).map(|(client, frontend)| rig.connect(client, frontend));
        let assert_work = || {
            connections
                .iter()
                .for_each(|connection| connection.assert_works(rig))
        };
        rig.serve(&Service::of([OTHER_POD]).by(Scheduler::Maglev));
        assert_work();
        rig.serve(&Service::of([]));
        assert_work();
        rig.delete(0);
        assert_work();
    });
}

#[test]
fn udp_stays_while_its_backend_serves_and_then_moves() {
    everywhere(|rig, family| {
        for (client, frontend) in ways(family, 40000) {
            let datagram = Packet::first(Protocol::Udp, client, frontend);
            let backend = || rig.exchange(&datagram).destination.ip();
            let (old, new) = (REMOTE_POD, REMOTE_POD.plus(1));
            rig.serve(&Service::of([old]));
            assert_eq!(backend(), old.ip(family));
            rig.serve(&Service::of([old, new]));
            assert!((0..20).all(|_| backend() == old.ip(family)));
            rig.serve(&Service::of([new]));
            sleep(LONGEST_JIFFY);
            assert_eq!(backend(), new.ip(family));
            rig.delete(0);
            sleep(LONGEST_JIFFY);
            assert_eq!(rig.forward(&datagram), datagram);
        }
        assert_eq!(rig.flows(family), 0);
    });
}

#[test]
fn idle_flows_expire_with_no_agent_while_a_busy_one_stays() {
    let rig = &Rig::new(|options| {
        (options.timeouts.established, options.timeouts.close_wait) = (8, 1);
        (options.timeouts.udp, options.timeouts.udp_stream) = (1, 1);
    });
    rig.serve(&Service::of([REMOTE_POD]).by(Scheduler::LeastConnections));
    let mut busy = Vec::new();
    for family in Family::ALL {
        let connect =
            |port| ways(family, port).map(|(client, frontend)| rig.connect(client, frontend));
        busy.extend(connect(40000));
        let (idle, half_closed, reset) = (connect(40001), connect(40002), connect(40003));
        for way in 0..2 {
            rig.forward(&half_closed[way].request.then(FIN | ACK, 1));
            rig.forward(&reset[way].request.then(RST, 1));
            let (client, frontend) = idle[way].request.ends();
            rig.exchange(&Packet::first(Protocol::Udp, client, frontend));
        }
    }
    eventually("only the busy flows are left", || {
        busy.iter()
            .for_each(|connection| connection.assert_works(rig));
        Family::ALL.map(|family| rig.flows(family)) == [2, 2]
    });
    assert_eq!(rig.open_connections(), 4);

    eventually("no flow is left", || {
        Family::ALL.map(|family| rig.flows(family)) == [0, 0]
    });
    assert_eq!(rig.open_connections(), 0);
    for entries in ["legs_v4", "legs_v6"] {
        eventually("no NAT entry is left", || {
            rig.shell(&format!("bpftool -j map dump pinned $PINS/{entries}"))
                .trim()
                == "[]"
        });
    }
    for family in Family::ALL {
        let counts =
            Table::<u32, u64>::open_family(&rig.network.pin_path, "entry_counts", family).unwrap();
        eventually("no NAT entry is counted", || {
            counts
                .entries()
                .unwrap()
                .iter()
                .all(|&(_, count)| count == 0)
        });
    }
}

#[test]
fn affinity_is_shared_by_a_ports_frontends_and_ends_with_the_backend() {
    everywhere(|rig, family| {
        let sticky = |service| Service {
            affinity_seconds: 600,
            ..service
        };
        rig.serve(&sticky(alternating()));
        let frontends = [
            NODE.at(family, NODE_PORT),
            BALANCER.at(family, PORT),
            CLUSTER_IP.at(family, PORT),
        ];
        let backends = |port| {
            frontends.map(|frontend| {
                rig.connect(OUTSIDE.at(family, port), frontend)
                    .backend()
                    .ip()
            })
        };
        let [first, ..] = backends(40000);
        assert_eq!(backends(40001), [first; 3]);

        let mut rest = alternating();
        rest.backends.retain(|(host, _)| host.ip(family) != first);
        let other = rest.backends[0].0.ip(family);
        rig.serve(&sticky(rest));
        assert_eq!(backends(40002), [other; 3]);
    });
}
