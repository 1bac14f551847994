//! The SYN that we make of a backend's refusal.

use std::net::IpAddr;

use etherparse::{IpHeaders, PacketBuilder, TcpOptionElement};
use proxy_agent::bpf::table::Table;
use proxy_common::failover::Syn;
use proxy_common::{Family, Protocol};

use crate::network::*;
use crate::packet::*;
use crate::rig::everywhere;
use crate::service::*;

/// The SYN of `plain`, as a client that uses all there is would send it.
fn with_options(plain: &Packet, options: &[TcpOptionElement]) -> Vec<u8> {
    let mut ip = IpHeaders::from_slice(&plain.bytes()).unwrap().0;
    match &mut ip {
        IpHeaders::Ipv4(header, _) => {
            (header.dscp, header.time_to_live) = (46.try_into().unwrap(), 200)
        }
        IpHeaders::Ipv6(header, _) => {
            (header.traffic_class, header.hop_limit) = (46 << 2, 200);
            header.flow_label = 0xabcde.try_into().unwrap();
        }
    }
    let segment =
        PacketBuilder::ip(ip).tcp(plain.source.port(), plain.destination.port(), 1000, 29_200);
    let mut bytes = Vec::new();
    segment
        .syn()
        .ece()
        .cwr()
        .options(options)
        .unwrap()
        .write(&mut bytes, &[])
        .unwrap();
    bytes
}

#[test]
fn a_refusal_becomes_the_clients_own_syn_byte_for_byte() {
    use TcpOptionElement::*;
    let usual = [
        MaximumSegmentSize(1234),
        SelectiveAcknowledgementPermitted,
        Timestamp(77, 0),
        Noop,
        WindowScale(9),
    ];
    let longest = [&usual[..], &[const { Noop }; 20]].concat();
    everywhere(|rig, family: Family| {
        rig.serve(&Service::of(
            [0, 1, 2, 3].map(|number| REMOTE_POD.plus(number)),
        ));
        let mut ports = 40_000..;
        for options in [&[][..], &usual, &longest] {
            for by_icmp in [false, true] {
                let client = POD.at(family, ports.next().unwrap());
                let plain = Packet::first(Protocol::Tcp, client, CLUSTER_IP.at(family, PORT));
                let syn = with_options(&plain, options);
                let refuse = |backend: IpAddr| {
                    let arrived = plain.between(client, (backend, TARGET_PORT).into());
                    let reset = Body::Tcp {
                        flags: RST | ACK,
                        sequence: 0,
                        acknowledged: 1001,
                    };
                    let refusal = match by_icmp {
                        true => arrived.error(IcmpError::PortUnreachable, backend, 100),
                        false => arrived.answer().with(reset).bytes(),
                    };
                    rig.carry(&refusal).unwrap()
                };
                let send = || addresses_of(&rig.carry(&syn).unwrap().bytes).1;
                let [first, second] = [(); 2].map(|()| {
                    let backend = send();
                    assert_eq!(refuse(backend).bytes, syn);
                    backend
                });
                let third = send();
                assert!(first != second && ![first, second].contains(&third));
                let last = refuse(third);
                assert_eq!(
                    (addresses_of(&last.bytes).1, last.sent_by),
                    (client.ip(), None)
                );
            }
        }
    });
}

#[test]
fn a_refusal_that_comes_after_its_syn_is_forgotten_sends_the_next_one_elsewhere() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([REMOTE_POD, REMOTE_POD.plus(1)]));
        let syn = Packet::first(
            Protocol::Tcp,
            POD.at(family, 40_000),
            CLUSTER_IP.at(family, PORT),
        );
        let arrived = rig.forward(&syn);
        let syns = Table::<u32, Syn>::open(&rig.network.pin_path, "syns").unwrap();
        for (index, kept) in syns
            .entries()
            .unwrap()
            .into_iter()
            .filter(|(_, it)| it.sequence != 0)
        {
            syns.put(
                &index,
                &Syn {
                    sequence: !kept.sequence,
                    ..kept
                },
            )
            .unwrap();
        }
        let reset = Body::Tcp {
            flags: RST | ACK,
            sequence: 0,
            acknowledged: 1001,
        };
        assert_eq!(rig.carry(&arrived.answer().with(reset).bytes()), None);
        assert_ne!(rig.exchange(&syn).destination, arrived.destination);
    });
}

#[test]
fn only_a_refusal_of_this_very_handshake_is_retried() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([REMOTE_POD, REMOTE_POD.plus(1)]));
        let syn = |port| {
            Packet::first(
                Protocol::Tcp,
                POD.at(family, port),
                CLUSTER_IP.at(family, PORT),
            )
        };
        let reset = |acknowledged| Body::Tcp {
            flags: RST | ACK,
            sequence: 0,
            acknowledged,
        };
        let (answered, waiting) = (rig.exchange(&syn(40_000)), rig.forward(&syn(40_001)));
        let backend = waiting.destination.ip();
        for packet in [
            answered.answer().with(reset(1001)).bytes(),
            waiting.error(IcmpError::TooBig(1280), backend, 100),
            waiting
                .then(SYN, 5)
                .error(IcmpError::PortUnreachable, backend, 100),
            waiting.answer().with(reset(999)).bytes(),
        ] {
            assert_eq!(rig.carry(&packet).unwrap().sent_by, None);
        }
    });
}
