//! Seeded random changes. A failure prints its seed; `PLAN_SEEDS=5000` tries more of them.

use std::collections::BTreeMap;

use fastrand::Rng;
use proxy_common::{MOST_SORTED_SLOTS, Protocol, Scheduler};

use super::Node;
use super::world::{Endpoint, Spec, World};
use crate::plan::{Map, Planner, PortView, ports_of};

const STEPS: usize = 25;

pub fn for_each_seed(test: impl Fn(&mut Rng)) {
    let seeds = std::env::var("PLAN_SEEDS").map_or(20, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        test(&mut Rng::with_seed(seed));
    }
}

fn for_each_change(step: impl Fn(&mut Node, &mut World, &mut Rng)) {
    for_each_seed(|rng| {
        let (mut node, mut world) = (Node::default(), World::default());
        for _ in 0..STEPS {
            world.change(rng);
            step(&mut node, &mut world, rng);
        }
    });
}

#[test]
fn every_write_leaves_the_maps_valid_and_the_end_equals_a_fresh_build() {
    for_each_change(|node, world, _| drop(node.apply_checked(&world.state())));
}

#[test]
fn a_restart_with_nothing_changed_writes_nothing() {
    for_each_change(|node, world, _| {
        node.apply(&world.state());
        node.restart();
        assert_eq!(node.apply(&world.state()).writes, 0);
    });
}

#[test]
fn one_services_ports_read_alone_as_among_all() {
    for_each_change(|node, world, rng| {
        let state = world.state();
        node.apply(&state);
        let Some(name) = rng.choice(state.keys()) else {
            return;
        };
        let sorted = |views: Vec<PortView>| {
            BTreeMap::from_iter(views.into_iter().map(|it| (it.id, it.port)))
        };
        let among_all = node.planner.ports().filter(|view| view.service == *name);
        assert_eq!(
            sorted(ports_of(&node.maps, &|it| it == name).unwrap()),
            sorted(among_all.collect())
        );
    });
}

#[test]
fn failed_writes_stay_pending_until_they_succeed() {
    for_each_change(|node, world, rng| {
        node.check_each_write();
        node.maps
            .faults
            .set(rng.u128(..) & rng.u128(..) & rng.u128(..));
        let applied = node.apply(&world.state());
        for (name, _) in &applied.failures {
            assert!(node.planner.pending().any(|pending| pending == name));
        }
        assert!(!node.has_drift(), "a failed write changed the books");
        // Otherwise the next change comes first.
        if rng.bool() {
            node.maps.faults.set(0);
            node.apply(&world.state());
            node.assert_holds(&Node::with(&world.state()).meaning());
        }
    });
}

#[test]
fn an_agent_killed_at_any_write_is_followed_by_one_that_finishes() {
    for_each_change(|node, world, rng| {
        node.check_each_write();
        let horizon = rng.choice([4, 12, 100]).unwrap();
        node.maps.life.set(Some(rng.u64(..horizon)));
        node.apply(&world.state());
        node.maps.life.set(None);
        node.restart();
        if rng.bool() {
            world.change(rng);
        }
        node.apply(&world.state());
        node.assert_holds(&Node::with(&world.state()).meaning());
    });
}

#[test]
fn a_large_weighted_or_hashed_set_outlasts_failed_writes_and_kills() {
    for_each_seed(|rng| {
        let scheduler = rng
            .choice([Scheduler::WeightedRoundRobin, Scheduler::Maglev])
            .unwrap();
        let hosts = MOST_SORTED_SLOTS + 20;
        let mut world = World::of([Spec::new(Protocol::Tcp, scheduler, 0..hosts)]);
        let mut node = Node::with(&world.state());
        node.check_each_write();
        for _ in 0..4 {
            let endpoints = &mut world.services.get_mut(&0).unwrap().endpoints;
            for _ in 0..rng.u8(1..4) {
                let weight = rng.u16(1..5);
                match rng.bool() {
                    true => endpoints.insert(
                        rng.u32(..2 * hosts),
                        Endpoint {
                            ready: true,
                            weight,
                        },
                    ),
                    false => endpoints.remove(&rng.u32(..hosts)),
                };
            }
            let (is_killed, writes) = (rng.bool(), rng.u8(..12));
            match is_killed {
                true => node.maps.life.set(Some(writes.into())),
                false => node.maps.faults.set(1 << writes),
            }
            node.apply(&world.state());
            node.maps.life.set(None);
            node.maps.faults.set(0);
            assert!(!node.has_drift(), "a failed write changed the books");
            if is_killed {
                node.restart();
            }
        }
        node.maps.inspector = None;
        node.apply(&world.state());
        node.assert_holds(&Node::with(&world.state()).meaning());
    });
}

#[test]
fn any_edit_by_someone_else_is_found_and_repaired() {
    for_each_change(|node, world, rng| {
        node.apply(&world.state());
        let expected = node.meaning();
        (0..rng.u8(1..4)).for_each(|_| vandalise(node, rng));
        if rng.bool() {
            node.restart();
        } else if node.has_drift() {
            assert_ne!(node.planner.reload(&node.maps).unwrap(), 0);
        }
        node.apply(&world.state());
        node.assert_holds(&expected);
    });
}

#[test]
fn writes_made_during_a_check_are_no_drift() {
    for_each_change(|node, world, rng| {
        node.planner.watch();
        let earlier = Planner::recover(&node.maps, []).unwrap();
        node.apply(&world.state());
        let seen = if rng.bool() {
            earlier
        } else {
            Planner::recover(&node.maps, []).unwrap()
        };
        let touched = node.planner.unwatch(&seen);
        assert!(!node.planner.differs_from(&seen, &touched));
    });
}

/// Deletes an entry, changes a byte of its value, or copies it under another key.
fn vandalise(node: &Node, rng: &mut Rng) {
    let mut contents = node.maps.contents.borrow_mut();
    let maps: Vec<_> = contents
        .iter_mut()
        // A deadline comes from no Service, so nothing says what it should be.
        .filter(|(map, entries)| !matches!(map, Map::Draining(_)) && !entries.is_empty())
        .collect();
    let Some((map, entries)) = rng.choice(maps) else {
        return;
    };
    let mut key = rng.choice(entries.keys()).unwrap().clone();
    let mut value = entries[&key].clone();
    let flip =
        |bytes: &mut [u8], rng: &mut Rng| bytes[rng.usize(..bytes.len())] ^= 1 << rng.u8(..8);
    match (rng.u8(..3), map) {
        // The filter is an array, and in a trie only a key's presence counts.
        (0, _) | (_, Map::FrontendPorts) => return drop(entries.remove(&key)),
        (_, Map::SourceRanges(_)) => key[rng.usize(4..9)] ^= 1 << rng.u8(..8),
        (1, _) => flip(&mut key, rng),
        _ => flip(&mut value, rng),
    }
    entries.insert(key, value);
}
