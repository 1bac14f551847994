//! Which backend each scheduler picks.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;

use proxy_common::{Family, Protocol, Scheduler};

use crate::network::*;
use crate::packet::*;
use crate::rig::{Connection, Rig, eventually, everywhere};
use crate::service::*;
use crate::state::close;

fn weighted(scheduler: Scheduler, weights: &[u16]) -> Service {
    let hosts = (0..).map(|number| REMOTE_POD.plus(number));
    Service {
        backends: hosts.zip(weights.iter().copied()).collect(),
        ..Service::default().by(scheduler)
    }
}

fn pick(rig: &Rig, family: Family, client: Host, port: u16) -> IpAddr {
    let syn = Packet::first(
        Protocol::Tcp,
        client.at(family, port),
        NODE.at(family, NODE_PORT),
    );
    // A test run carries no `tc_index` to the egress, so it is the answer that has the flow counted.
    rig.exchange(&syn).destination.ip()
}

fn picks(rig: &Rig, family: Family, ports: Range<u16>) -> Vec<IpAddr> {
    ports.map(|port| pick(rig, family, OUTSIDE, port)).collect()
}

/// How often each backend was picked, in the order of their addresses.
fn tally(picks: &[IpAddr]) -> Vec<usize> {
    let mut tally = BTreeMap::new();
    picks
        .iter()
        .for_each(|pick| *tally.entry(pick).or_default() += 1);
    tally.into_values().collect()
}

fn connect(rig: &Rig, family: Family, port: u16) -> Connection {
    rig.connect(OUTSIDE.at(family, port), NODE.at(family, NODE_PORT))
}

#[test]
fn random_spreads() {
    everywhere(|rig, family| {
        rig.serve(&weighted(Scheduler::Random, &[1; 4]));
        let tally = tally(&picks(rig, family, 10000..12000));
        // The bounds are more than seven standard deviations away.
        assert!(
            tally.len() == 4 && tally.iter().all(|count| (350..650).contains(count)),
            "{tally:?}"
        );
    });
}

#[test]
fn rr_is_exact_across_threads() {
    everywhere(|rig, family| {
        rig.serve(&weighted(Scheduler::RoundRobin, &[1; 7]));
        let picks = std::thread::scope(|scope| {
            let threads = [10000, 11000, 12000, 13000]
                .map(|from| scope.spawn(move || picks(rig, family, from..from + 700)));
            threads.map(|thread| thread.join().unwrap()).concat()
        });
        assert_eq!(tally(&picks), [400; 7]);
    });
}

#[test]
fn wrr_is_exact_in_every_round_and_interleaves() {
    everywhere(|rig, family| {
        rig.serve(&weighted(
            Scheduler::WeightedRoundRobin,
            &[100, 200, 300, 400],
        ));
        let picks = picks(rig, family, 10000..10100);
        for round in picks.windows(10) {
            assert_eq!(tally(round), [1, 2, 3, 4]);
        }
        assert!(
            picks.windows(3).all(|run| tally(run).len() > 1),
            "{picks:?}"
        );
    });
}

/// Serves `all` after a history that leaves its slots out of order.
fn serve_shuffled(rig: &Rig, all: impl Fn() -> Service) {
    for first in [40_usize, 25, 3, 0] {
        let mut service = all();
        service.backends.drain(..first);
        service.backends.truncate(280 + first % 2 * 5);
        rig.serve(&service);
    }
    rig.serve(&all());
}

#[test]
fn wrr_is_exact_in_a_large_set_that_was_edited() {
    let (rig, weights) = (&Rig::new(|_| {}), [1, 3, 2].repeat(110));
    serve_shuffled(rig, || weighted(Scheduler::WeightedRoundRobin, &weights));
    let expected = Vec::from_iter(weights.into_iter().map(usize::from));
    assert_eq!(tally(&picks(rig, Family::V4, 10000..10660)), expected);
}

#[test]
fn nodes_agree_on_a_large_maglev_set_and_on_where_a_refused_client_goes() {
    let by_port = || weighted(Scheduler::PortMaglev, &[1, 3, 2].repeat(110));
    let attempts = |rig: &Rig| {
        let of_client = |client: u16| {
            let from = POD.at(Family::V4, 10000 + client);
            let syn = Packet::first(Protocol::Tcp, from, CLUSTER_IP.at(Family::V4, PORT));
            let first = rig.forward(&syn);
            let reset = Body::Tcp {
                flags: RST | ACK,
                sequence: 0,
                acknowledged: 1001,
            };
            rig.carry(&first.answer().with(reset).bytes()).unwrap();
            [first.destination, rig.forward(&syn).destination]
        };
        Vec::from_iter((0..10).map(of_client))
    };

    let expected = {
        let fresh = &Rig::new(|_| {});
        fresh.serve(&by_port());
        attempts(fresh)
    };
    // No backend is met twice, so no ejection has a say.
    let met = Vec::from_iter(expected.as_flattened().iter().map(|it| it.ip()));
    assert_eq!(tally(&met), [1; 20]);
    let edited = &Rig::new(|_| {});
    serve_shuffled(edited, by_port);
    assert_eq!(attempts(edited), expected);
}

#[test]
fn lc_is_exact_at_64_backends_and_counts_fall_on_fin_and_reset() {
    everywhere(|rig, family| {
        rig.serve(&weighted(Scheduler::LeastConnections, &[1; 64]));
        let connections: Vec<_> = (10000..10128)
            .map(|port| connect(rig, family, port))
            .collect();
        for round in connections.chunks(64) {
            let backends: Vec<_> = round
                .iter()
                .map(|connection| connection.backend().ip())
                .collect();
            assert_eq!(tally(&backends), [1; 64]);
        }
        for (port, connection) in (20000..).zip(&connections[..20]) {
            match port % 3 {
                0 => close(rig, connection),
                1 => drop(rig.forward(&connection.request.then(RST, 1))),
                _ => drop(rig.forward(&connection.reply.then(RST, 1))),
            }
            assert_eq!(connect(rig, family, port).backend(), connection.backend());
        }
    });
}

#[test]
fn the_weighted_least_loaded_schedulers_differ_in_their_first_picks() {
    everywhere(|rig, family| {
        let cases = [
            (Scheduler::WeightedLeastConnections, vec![1, 1]),
            (Scheduler::ShortestExpectedDelay, vec![2]),
            (Scheduler::NeverQueue, vec![1, 1]),
        ];
        for (from, (scheduler, first_two)) in (10000..).step_by(100).zip(cases) {
            rig.delete(0);
            rig.serve(&weighted(scheduler, &[1, 4]));
            let picks = picks(rig, family, from..from + 50);
            assert_eq!(tally(&picks[..2]), first_two, "{scheduler:?}");
            assert_eq!(tally(&picks), [10, 40], "{scheduler:?}");
        }
    });
}

#[test]
fn connections_that_were_open_before_counting_began_are_counted() {
    let rig = &Rig::new(|_| {});
    rig.serve(&weighted(Scheduler::Random, &[1]));
    let old: Vec<_> = Family::ALL
        .into_iter()
        .flat_map(|family| (10000..10005).map(move |port| connect(rig, family, port)))
        .collect();
    rig.serve(&weighted(Scheduler::LeastConnections, &[1, 1]));
    eventually("the open connections are counted", || {
        rig.open_connections() == 10
    });
    for family in Family::ALL {
        assert_eq!(
            picks(rig, family, 20000..20005),
            [REMOTE_POD.plus(1).ip(family); 5]
        );
    }
    old.iter().for_each(|connection| close(rig, connection));
    assert_eq!(rig.open_connections(), 10);
}

#[test]
fn hashes_depend_only_on_the_client_and_the_set() {
    everywhere(|rig, family| {
        for (port, scheduler) in [(10000, Scheduler::SourceHash), (20000, Scheduler::Maglev)] {
            let by_client = |port| {
                (0..200)
                    .map(|client| pick(rig, family, OUTSIDE.plus(client), port))
                    .collect::<Vec<_>>()
            };
            rig.serve(&weighted(scheduler, &[1; 5]));
            let expected = by_client(port);
            assert!(
                tally(&expected).len() == 5 && tally(&expected).iter().all(|&count| count > 15)
            );

            // Another history, with other ids and the backends in another order.
            rig.delete(0);
            for first in (0..5).rev() {
                rig.serve(&Service::of(
                    (first..5).map(|number| REMOTE_POD.plus(number)),
                ));
            }
            rig.serve(&weighted(scheduler, &[1; 5]));
            assert_eq!(by_client(port + 1), expected);
        }
    });
}

#[test]
fn mh_follows_weights_and_a_removal_moves_few_other_clients() {
    everywhere(|rig, family| {
        let by_client = |port| {
            (0..1500)
                .map(|client| pick(rig, family, OUTSIDE.plus(client), port))
                .collect::<Vec<_>>()
        };
        let mut service = weighted(Scheduler::Maglev, &[1, 1, 2, 2, 4]);
        rig.serve(&service);
        let before = by_client(10000);
        for (count, due) in tally(&before).into_iter().zip([150, 150, 300, 300, 600]) {
            assert!(count.abs_diff(due) < 60, "{count} for {due}");
        }
        let gone = service.backends.remove(2).0.ip(family);
        rig.serve(&service);
        let after = by_client(10001);
        assert!(!after.contains(&gone));
        let moved = before
            .iter()
            .zip(&after)
            .filter(|&(old, new)| *old != gone && old != new);
        assert!(moved.count() < 15);
    });
}

#[test]
fn local_backends_overflow_when_full_and_come_back() {
    everywhere(|rig, family| {
        let service = |backends: &[Host]| Service {
            prefer_local: true,
            local_max_connections: 2,
            ..Service::of(backends.iter().copied())
        };
        rig.serve(&service(&[POD, OTHER_POD, REMOTE_POD]));
        let local: Vec<_> = (10000..10004)
            .map(|port| connect(rig, family, port))
            .collect();
        let backends: Vec<_> = local
            .iter()
            .map(|connection| connection.backend().ip())
            .collect();
        assert_eq!(tally(&backends), [2, 2]);
        assert!(
            local
                .iter()
                .all(|connection| connection.reply.destination == connection.request.source)
        );
        assert_eq!(picks(rig, family, 11000..11005), [REMOTE_POD.ip(family); 5]);

        close(rig, &local[0]);
        assert_eq!(connect(rig, family, 12000).backend(), local[0].backend());
        rig.serve(&service(&[POD, OTHER_POD]));
        assert!(backends.contains(&pick(rig, family, OUTSIDE, 13000)));
    });
}

#[test]
fn no_connection_is_lost_while_backends_and_schedulers_change() {
    let rig = &Rig::new(|options| options.limits.flows = 65536);
    rig.serve(&weighted(Scheduler::Random, &[1; 3]));
    std::thread::scope(|scope| {
        let client = scope.spawn(|| picks(rig, Family::V4, 10000..40000));
        let mut rng = fastrand::Rng::with_seed(0);
        while !client.is_finished() {
            let first = rng.u32(..8);
            let hosts = (first..first + rng.u32(1..5)).map(|number| REMOTE_POD.plus(number));
            let scheduler = rng.choice(Scheduler::ALL).filter(|_| rng.bool());
            rig.serve(&Service {
                scheduler,
                ..Service::of(hosts)
            });
        }
        let backends = REMOTE_POD.ip(Family::V4)..REMOTE_POD.plus(12).ip(Family::V4);
        assert!(
            client
                .join()
                .unwrap()
                .iter()
                .all(|pick| backends.contains(pick))
        );
    });
}
