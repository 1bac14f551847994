//! The number of writes follows the change, not the size of the Service or the cluster.

use proxy_common::{Family, Protocol, Scheduler, SetKind};

use super::Node;
use super::random::for_each_seed;
use super::world::{Endpoint, Spec, World};
use crate::plan::{Map, Planner, maglev};

#[test]
fn one_endpoint_costs_at_most_four_writes_in_each_set_that_it_affects() {
    for_each_seed(|rng| {
        let unhashed = Scheduler::ALL.into_iter().filter(|it| !it.is_hashing());
        let scheduler = rng.choice(unhashed.collect::<Vec<_>>()).unwrap();
        let protocol = rng.choice([Protocol::Tcp, Protocol::Udp]).unwrap();
        let mut world = World::of([Spec {
            prefer_local: rng.bool(),
            local_max_connections: rng.u32(..2),
            affinity_seconds: rng.u32(..2),
            ..Spec::new(protocol, scheduler, 0..rng.u32(..30))
        }]);
        // A local endpoint that stays keeps whole sets from coming and going.
        let spec = world.services.get_mut(&0).unwrap();
        spec.endpoints.insert(99, Endpoint::READY);
        let mut node = Node::with(&world.state());
        for _ in 0..30 {
            let endpoints = &mut world.services.get_mut(&0).unwrap().endpoints;
            // `wrr` is this cheap while the weights are equal.
            let heaviest = if scheduler.is_ordered() { 1 } else { 2 };
            let (host, ready, weight) = (rng.u32(..30), rng.bool(), rng.u16(1..=heaviest));
            if rng.bool() {
                endpoints.insert(host, Endpoint { ready, weight });
            } else {
                endpoints.remove(&host);
            }
            let sets = |node: &Node| node.meaning().ports.pop_first().unwrap().1.sets;
            let before = sets(&node);
            let writes = node.apply_checked(&world.state()).writes;
            let affected = before
                .iter()
                .zip(sets(&node))
                .filter(|(old, new)| *old != new);
            let affected = affected.count() as u64;
            assert!(
                writes <= (4 * affected).max(1),
                "{writes} for {affected} sets"
            );
        }
    });
}

#[test]
fn a_service_of_5000_endpoints_among_many_costs_no_more() {
    let small = Spec::new(Protocol::Tcp, Scheduler::Random, 0..2);
    for scheduler in [Scheduler::Random, Scheduler::WeightedRoundRobin] {
        let large = Spec::new(Protocol::Udp, scheduler, 0..5000);
        let mut world = World::of([large].into_iter().chain(vec![small.clone(); 2000]));
        let mut node = Node::with(&world.state());

        world.services.get_mut(&0).unwrap().endpoints.remove(&17);
        assert_eq!(node.apply(&world.state()).writes, 4);
        world
            .services
            .get_mut(&0)
            .unwrap()
            .endpoints
            .insert(17, Endpoint::READY);
        assert_eq!(node.apply(&world.state()).writes, 3);
    }
}

#[test]
fn one_of_5000_weighted_or_hashed_endpoints_costs_few_writes() {
    for (scheduler, most) in [
        (Scheduler::WeightedRoundRobin, 13 + 3),
        (Scheduler::Maglev, maglev::CHUNKS + 3),
    ] {
        let mut spec = Spec::new(Protocol::Tcp, scheduler, 0..5000);
        for (host, endpoint) in &mut spec.endpoints {
            endpoint.weight = 1 + (host % 7) as u16;
        }
        let mut world = World::of([spec]);
        let mut node = Node::with(&world.state());
        for (host, weight) in [(0, None), (2500, None), (17, Some(1000)), (0, Some(3))] {
            let endpoints = &mut world.services.get_mut(&0).unwrap().endpoints;
            match weight {
                Some(weight) => endpoints.insert(
                    host,
                    Endpoint {
                        ready: true,
                        weight,
                    },
                ),
                None => endpoints.remove(&host),
            };
            let writes = node.apply(&world.state()).writes;
            assert!(writes <= most.into(), "{writes} under {scheduler:?}");
        }
        node.assert_holds(&Node::with(&world.state()).meaning());
        node.restart();
        assert_eq!(node.apply(&world.state()).writes, 0);
    }
}

#[test]
fn an_ordered_table_is_rewritten_for_its_service_alone() {
    let spec = Spec::new(Protocol::Tcp, Scheduler::Maglev, 0..3);
    let mut world = World::of([spec.clone(), spec]);
    let mut node = Node::with(&world.state());
    let chunks = u64::from(maglev::CHUNKS);

    world.services.get_mut(&0).unwrap().endpoints.remove(&1);
    let writes = node.apply_checked(&world.state()).writes;
    assert_eq!(writes, (2 + chunks) + 1 + (3 + chunks));

    world.services.get_mut(&0).unwrap().endpoints.remove(&0);
    node.apply_checked(&world.state());
    assert_eq!(
        node.maps.len(Map::Maglev) as u64,
        chunks,
        "one backend needs no table"
    );
}

#[test]
fn a_plain_tcp_service_pays_for_nothing_else() {
    let node = Node::with(&World::of([Spec::new(Protocol::Tcp, Scheduler::Random, 0..3)]).state());
    let meaning = node.meaning();
    let expected = [
        (Map::Frontends(Family::V4), 1),
        (Map::Services, 1),
        (Map::Slots(Family::V4), 3),
        (Map::Names, 1),
    ];
    assert_eq!(meaning.entries, expected.into());
    assert!(
        meaning
            .ports
            .values()
            .all(|port| port.backends(SetKind::Cluster).len() == 3)
    );
}

#[test]
fn only_a_port_that_was_serving_begins_to_count() {
    let spec = |scheduler| Spec::new(Protocol::Tcp, scheduler, 0..2);
    let mut node = Node::with(&World::of([spec(Scheduler::Random)]).state());
    let counting = World::of(vec![spec(Scheduler::LeastConnections); 2]);
    assert_eq!(node.apply(&counting.state()).began_counting, [1]);
    let still = World::of(vec![spec(Scheduler::NeverQueue); 2]);
    assert_eq!(node.apply(&still.state()).began_counting, [0; 0]);
}

#[test]
fn ids_that_flows_hold_are_not_given_out_again() {
    let world = World::of([Spec::new(Protocol::Tcp, Scheduler::Random, 0..1)]);
    for (held, expected) in [(vec![7, 3], 8), (vec![7, u32::MAX - 1], 8), (vec![], 1)] {
        let mut node = Node::default();
        node.planner = Planner::recover(&node.maps, held).unwrap();
        node.apply(&world.state());
        assert_eq!(node.planner.ports().next().unwrap().id, expected);
    }
}
