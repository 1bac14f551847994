//! Datagrams in pieces, of which only the first has ports.

use proxy_common::{Family, Protocol};

use crate::network::*;
use crate::packet::*;
use crate::rig::{Rig, everywhere};
use crate::service::*;
use crate::translation::ways;
use crate::wire::Wire;

const PIECE: usize = 512;

fn long(packet: &Packet) -> Packet {
    packet.carrying((0..1800).map(|at: u32| (at % 251) as u8))
}

/// Checks that each piece becomes the same piece of the translated datagram, which it returns.
#[track_caller]
fn forward_in_pieces(rig: &Rig, packet: &Packet, id: u32) -> Packet {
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
            long(&first).fragments(id.into(), PIECE)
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

/// A piece that overtakes the first is sent again once that has come.
#[test]
fn fragments_that_come_before_the_first_still_reach_the_backend() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([OTHER_POD]));
        let backend = OTHER_POD.at(family, TARGET_PORT);
        let wire = Wire::new(rig);
        for (client, frontend) in ways(family, 40000) {
            let datagram = long(&Packet::first(Protocol::Udp, client, frontend));
            let pieces = datagram.fragments(9, PIECE);
            for index in [3, 1, 0, 2] {
                wire.send_bytes(&pieces[index]);
            }
            let is_for_backend = |bytes: &[u8]| addresses_of(bytes).1 == backend.ip();
            let arrived = pieces
                .iter()
                .map(|_| wire.receive(is_for_backend))
                .collect::<Vec<_>>();
            let (source, _) = ends_of(&arrived[0]);
            // Netfilter puts it together, and in IPv6 cuts it up under another id.
            let id = if family == Family::V4 {
                9
            } else {
                u32::from_be_bytes(*arrived[0][44..].first_chunk().unwrap())
            };
            let expected = datagram.between(source, backend).fragments(id, PIECE);
            assert_eq!(
                arrived,
                Vec::from_iter(expected.iter().map(|piece| aged(piece, 1)))
            );
        }
    });
}
