//! ICMP errors that pass through a translation, and the refusals that the datapath makes itself.

use proxy_common::{Counter, Family, Protocol};

use crate::kernel::{Hook, Verdict};
use crate::network::*;
use crate::packet::*;
use crate::rig::{ETHERNET_LEN, Rig, everywhere, frame};
use crate::service::*;
use crate::translation::ways;

/// An IP header and the eight bytes that every error must quote, and more than any packet here has.
fn quote_lengths(family: Family) -> [usize; 2] {
    [if family == Family::V4 { 28 } else { 48 }, 256]
}

/// SCTP's CRC cannot be made right from a quote, and no receiver checks it there.
fn quotes(family: Family) -> impl Iterator<Item = (Protocol, usize)> {
    let [short, long] = quote_lengths(family);
    let rest = [Protocol::Tcp, Protocol::Udp].map(|protocol| (protocol, long));
    PROTOCOLS
        .map(|protocol| (protocol, short))
        .into_iter()
        .chain(rest)
}

#[test]
fn an_error_about_a_request_reaches_the_client_in_its_own_terms() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([REMOTE_POD]));
        for (client, frontend) in ways(family, 40000) {
            for (protocol, quoted) in quotes(family) {
                let arrived = rig.forward(&Packet::first(protocol, client, frontend));
                for (error, sender) in [
                    (IcmpError::PortUnreachable, REMOTE_POD),
                    (IcmpError::TooBig(1300), GATEWAY),
                ] {
                    let crossed = rig
                        .carry(&arrived.error(error, sender.ip(family), quoted))
                        .unwrap();
                    let expected =
                        arrived
                            .between(client, frontend)
                            .error(error, frontend.ip(), quoted);
                    assert_eq!(
                        crossed.bytes,
                        aged(&expected, crossed.hops()),
                        "{arrived:?} {error:?}"
                    );
                }
            }
        }
    });
}

#[test]
fn an_error_about_a_reply_reaches_the_backend_in_its_own_terms() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([REMOTE_POD]));
        for (client, frontend) in ways(family, 40000) {
            for (protocol, quoted) in quotes(family) {
                let reply = rig
                    .forward(&Packet::first(protocol, client, frontend))
                    .answer();
                let (arrived, error) = (rig.forward(&reply), IcmpError::TooBig(1300));
                let crossed = rig
                    .carry(&arrived.error(error, client.ip(), quoted))
                    .unwrap();
                let sent = arrived.between(reply.source, reply.destination);
                let expected = sent.error(error, client.ip(), quoted);
                assert_eq!(crossed.bytes, aged(&expected, crossed.hops()), "{reply:?}");
            }
        }
    });
}

/// The answer that goes straight back out of the device that `packet` came in on.
#[track_caller]
fn answer_to(rig: &Rig, packet: &Packet) -> Vec<u8> {
    let device = Device::towards(packet.source.ip());
    let input = frame(Hook::Ingress, device, &packet.bytes());
    if rig.has_xdp && device == Device::Uplink {
        assert_eq!(
            rig.run(Hook::Xdp, device, &input).unwrap(),
            (Verdict::Pass, input.clone())
        );
    }
    let (verdict, out) = rig.run(Hook::Ingress, device, &input).unwrap();
    assert_eq!(verdict, Verdict::Send, "{packet:?}");
    assert_eq!(
        out[..ETHERNET_LEN],
        frame(Hook::Egress, device, &packet.bytes())[..ETHERNET_LEN]
    );
    out[ETHERNET_LEN..].to_vec()
}

fn reset(syn: &Packet) -> Vec<u8> {
    let body = Body::Tcp {
        flags: RST | ACK,
        sequence: 0,
        acknowledged: 1001 + syn.payload.len() as u32,
    };
    syn.answer().with(body).carrying([]).bytes()
}

#[test]
fn tcp_to_a_service_with_no_backend_is_reset() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([]));
        for (client, frontend) in ways(family, 40000) {
            let syn = Packet::first(Protocol::Tcp, client, frontend);
            for syn in [syn.carrying(*b"fast open"), syn] {
                let answer = rig.counting(Counter::NoEndpoints, 1, || answer_to(rig, &syn));
                assert_eq!(answer, reset(&syn));
            }
        }
        assert_eq!(rig.flows(family), 0);
    });
}

#[test]
fn other_traffic_to_a_service_with_no_backend_finds_the_port_unreachable() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([]));
        for (client, frontend) in ways(family, 40000) {
            let [mut tcp, udp, sctp] =
                PROTOCOLS.map(|protocol| Packet::first(protocol, client, frontend));
            tcp.extensions = vec![DESTINATION_OPTIONS];
            for packet in [tcp, udp.carrying([]), udp.carrying([7; 1400]), udp, sctp] {
                let expected = packet.error(IcmpError::PortUnreachable, frontend.ip(), 256);
                assert_eq!(answer_to(rig, &packet), expected, "{packet:?}");
            }
        }
    });
}

#[test]
fn a_closed_node_refuses_only_new_connections_from_outside() {
    everywhere(|rig, family| {
        let (service, frontend) = (Service::of([REMOTE_POD]), NODE.at(family, NODE_PORT));
        rig.serve(&service);
        let open = rig.connect(OUTSIDE.at(family, 40000), frontend);
        rig.serve(&Service {
            closed: true,
            ..service
        });

        let syn = Packet::first(Protocol::Tcp, OUTSIDE.at(family, 40001), frontend);
        assert_eq!(
            rig.counting(Counter::NotAnEntryNode, 1, || answer_to(rig, &syn)),
            reset(&syn)
        );
        open.assert_works(rig);
        rig.connect(POD.at(family, 40000), frontend)
            .assert_works(rig);
    });
}

#[test]
fn a_local_policy_with_no_local_backend_drops() {
    everywhere(|rig, family| {
        rig.serve(&Service {
            external_policy_local: true,
            ..Service::of([REMOTE_POD])
        });
        let syn = Packet::first(
            Protocol::Tcp,
            OUTSIDE.at(family, 40000),
            NODE.at(family, NODE_PORT),
        );
        assert_eq!(
            rig.counting(Counter::NoLocalEndpoints, 1, || rig.carry(&syn.bytes())),
            None
        );
    });
}

#[test]
fn a_client_outside_the_source_ranges_is_dropped() {
    everywhere(|rig, family| {
        rig.serve(&Service {
            only_from: Some(OUTSIDE),
            ..Service::of([REMOTE_POD])
        });
        let frontend = BALANCER.at(family, PORT);
        rig.connect(OUTSIDE.at(family, 40000), frontend)
            .assert_works(rig);
        for stranger in [OUTSIDE.plus(1), POD] {
            let syn = Packet::first(Protocol::Tcp, stranger.at(family, 40000), frontend);
            assert_eq!(
                rig.counting(Counter::SourceNotAllowed, 1, || rig.carry(&syn.bytes())),
                None
            );
        }
    });
}
