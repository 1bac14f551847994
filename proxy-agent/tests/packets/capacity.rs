//! Running out of source ports, and of room for flows.

use std::collections::HashSet;

use proxy_common::{Counter, Family, Protocol};

use crate::network::*;
use crate::packet::*;
use crate::rig::{Rig, everywhere_with};
use crate::service::*;
use crate::state::close;

const FLOWS: u32 = 512;

fn first(protocol: Protocol, family: Family, client: u32) -> Packet {
    let source = OUTSIDE
        .plus(client / 50_000)
        .at(family, 10_000 + (client % 50_000) as u16);
    Packet::first(protocol, source, NODE.at(family, NODE_PORT))
}

#[test]
fn a_flood_evicts_no_established_connection_and_locks_no_client_out() {
    everywhere_with(
        |options| options.limits.flows = FLOWS,
        |rig, family| {
            rig.serve(&Service::of([REMOTE_POD]));
            let connect = |client| {
                let (client, frontend) = first(Protocol::Tcp, family, client).ends();
                rig.connect(client, frontend)
            };
            let mut connections: Vec<_> = (0..200).map(connect).collect();
            for client in 1000..6000 {
                let packet = first(
                    [Protocol::Tcp, Protocol::Udp][client as usize % 2],
                    family,
                    client,
                );
                match client % 100 {
                    0 => connections.push(connect(client)),
                    // A backend answers a forged SYN as it does any other.
                    1..50 => drop(rig.exchange(&packet)),
                    _ => drop(rig.forward(&packet)),
                }
                assert!(client % 50 != 0 || rig.flows(family) <= FLOWS.into());
            }
            assert_ne!(rig.count(Counter::FlowsEvicted), 0);
            connections
                .iter()
                .for_each(|connection| connection.assert_works(rig));
        },
    );
}

#[test]
fn a_table_full_of_connections_turns_new_ones_away_until_some_close() {
    everywhere_with(
        |options| options.limits.flows = FLOWS,
        |rig, family| {
            rig.serve(&Service::of([REMOTE_POD]));
            let syn = |client| first(Protocol::Tcp, family, client);
            let connect = |client| rig.connect(syn(client).source, syn(client).destination);
            let connections: Vec<_> = (0..FLOWS).map(connect).collect();
            let turned_away =
                rig.counting(Counter::FlowTableFull, 1, || rig.carry(&syn(FLOWS).bytes()));
            assert_eq!(turned_away, None);
            connections
                .iter()
                .for_each(|connection| connection.assert_works(rig));

            connections
                .iter()
                .for_each(|connection| close(rig, connection));
            let admitted = (1000..1200).filter(|&client| rig.try_forward(&syn(client)).is_some());
            assert!(
                admitted.count() > 100,
                "closed connections keep new ones out"
            );
        },
    );
}

#[test]
fn source_ports_are_used_up_before_any_connection_is_refused() {
    let rig = &Rig::new(|options| options.limits.flows = 100_000);
    rig.serve(&Service::of([REMOTE_POD]));
    let syn = |client| first(Protocol::Tcp, Family::V4, client);
    let mut connections = Vec::new();
    for client in 0..70_000 {
        let syn = syn(client);
        if rig.try_forward(&syn).is_none() {
            break;
        }
        connections.push(rig.connect(syn.source, syn.destination));
    }
    assert_eq!(rig.count(Counter::PortsExhausted), 1);
    assert!(connections.len() > 63_000, "{}", connections.len());
    let ports: HashSet<_> = connections
        .iter()
        .map(|connection| connection.reply.destination)
        .collect();
    assert_eq!(ports.len(), connections.len());

    let (closing, staying) = connections.split_at(2000);
    closing.iter().for_each(|connection| close(rig, connection));
    for client in 80_000..80_500 {
        rig.connect(syn(client).source, syn(client).destination);
    }
    staying
        .iter()
        .step_by(16)
        .for_each(|connection| connection.assert_works(rig));
}
