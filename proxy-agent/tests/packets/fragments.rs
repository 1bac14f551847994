//! Datagrams in pieces, of which only the first has ports.

use std::io::Read;
use std::time::Duration;

use proxy_common::{Family, Protocol};
use socket2::{Domain, Socket, Type};

use crate::network::*;
use crate::packet::*;
use crate::rig::{Rig, everywhere};
use crate::service::*;
use crate::translation::ways;

const PIECE: usize = 512;

fn long(packet: &Packet) -> Packet {
    packet.carrying((0..1800).map(|at: u32| (at % 251) as u8))
}

/// Checks that each piece becomes the same piece of the translated datagram, which it returns.
#[track_caller]
fn forward_in_pieces(rig: &Rig, packet: &Packet, id: u16) -> Packet {
    let pieces = packet.fragments(id, PIECE);
    let crossed: Vec<_> = pieces
        .iter()
        .map(|piece| rig.carry(piece).unwrap())
        .collect();
    let (source, destination) = ends_of(&crossed[0].bytes);
    let expected = packet.between(source, destination);
    for (crossed, expected) in crossed.iter().zip(expected.fragments(id, PIECE)) {
        assert_eq!(crossed.bytes, aged(&expected, crossed.hops()));
    }
    expected
}

#[test]
fn fragments_follow_the_first_in_both_directions() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([REMOTE_POD]));
        for (client, frontend) in ways(family, 40000) {
            let opening = Packet::first(Protocol::Udp, client, frontend);
            let later = opening.between((client.ip(), 40001).into(), frontend);
            rig.exchange(&later);
            let segment = rig.connect(client, frontend).request.then(ACK, 1);
            for (id, packet) in (1..).zip([opening, later, segment]) {
                let arrived = forward_in_pieces(rig, &long(&packet), id);
                assert_eq!(arrived.destination, REMOTE_POD.at(family, TARGET_PORT));
                let reply = arrived.between(arrived.destination, arrived.source);
                assert_eq!(
                    forward_in_pieces(rig, &reply, id).ends(),
                    (frontend, packet.source)
                );
            }
        }
    });
}

#[test]
fn interleaved_datagrams_each_keep_their_backend() {
    everywhere(|rig, family| {
        rig.serve(
            &Service::of([REMOTE_POD, REMOTE_POD.plus(1)]).by(proxy_common::Scheduler::RoundRobin),
        );
        let datagrams = [1, 2].map(|id| {
            let first = Packet::first(
                Protocol::Udp,
                POD.at(family, 40000 + id),
                CLUSTER_IP.at(family, PORT),
            );
            long(&first).fragments(id, PIECE)
        });
        let backends_of = |piece: usize| {
            datagrams
                .each_ref()
                .map(|pieces| addresses_of(&rig.carry(&pieces[piece]).unwrap().bytes).1)
        };
        let backends = backends_of(0);
        assert_ne!(backends[0], backends[1]);
        for piece in [3, 1, 2] {
            assert_eq!(backends_of(piece), backends);
        }
    });
}

/// A piece that overtakes the first is sent again once that has come, for real: through the
/// node's stack, and out to where the backend is.
#[test]
fn fragments_that_come_before_the_first_still_reach_the_backend() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([OTHER_POD]));
        let mut wire = rig.network.at_far_end(|| listen(family));
        for (client, frontend) in ways(family, 40000) {
            let datagram = long(&Packet::first(Protocol::Udp, client, frontend));
            let pieces = datagram.fragments(9, PIECE);
            for early in [3, 1] {
                assert_eq!(rig.carry(&pieces[early]).unwrap().bytes, pieces[early]);
            }
            let timely = [0, 2].map(|timely| rig.carry(&pieces[timely]).unwrap().bytes);
            let (source, destination) = ends_of(&timely[0]);
            assert_eq!(destination, OTHER_POD.at(family, TARGET_PORT));
            let expected = datagram.between(source, destination).fragments(9, PIECE);
            assert_eq!(timely, [&expected[0][..], &expected[2]]);

            let mut missing = vec![aged(&expected[1], 1), aged(&expected[3], 1)];
            while !missing.is_empty() {
                let mut packet = [0; 2048];
                let length = wire
                    .read(&mut packet)
                    .expect("a held fragment was never sent");
                missing.retain(|piece| *piece != packet[..length]);
            }
        }
    });
}

/// Receives every packet of this family in the namespace.
fn listen(family: Family) -> Socket {
    let ether_type = if family == Family::V4 {
        libc::ETH_P_IP
    } else {
        libc::ETH_P_IPV6
    };
    let protocol = i32::from((ether_type as u16).to_be());
    let socket = Socket::new(Domain::PACKET, Type::DGRAM, Some(protocol.into())).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(20)))
        .unwrap();
    socket
}
