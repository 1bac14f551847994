//! The health and metrics servers, under clients that misbehave and on nodes that are unusual.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use proxy_lab::address::SPARE;

use crate::support::*;

const HEALTH: u16 = 10256;
const METRICS: u16 = 10249;

fn expect_status(
    client: &Host,
    address: impl Into<SocketAddr> + Copy,
    path: &str,
    status: u16,
) -> Result<()> {
    eventually(|| {
        let response = client.get(address, path)?;
        ensure!(response.status == status, "{path}: {response:?}");
        Ok(())
    })
}

fn checked_service(backend: &Host) -> Service {
    Service::load_balancer()
        .spec(json!({"externalTrafficPolicy": "Local"}))
        .backends(&[backend])
}

#[test]
fn probes_get_through_slow_oversized_and_idle_clients() -> Result<()> {
    lab().run(|lab| {
        let node = &lab.nodes[0];
        let service = lab.create(checked_service(&node.pods[0]))?;
        for (port, path) in [
            (HEALTH, "/livez"),
            (METRICS, "/metrics"),
            (service.health_check_node_port(), "/"),
        ] {
            let address = (Ipv4Addr::LOCALHOST, port);
            expect_status(node, address, path, 200)?;
            let mut crowd = node.enter(|| {
                (0..600)
                    .map(|_| Ok(TcpStream::connect(address)?))
                    .collect::<Result<Vec<_>>>()
            })?;
            for slow in crowd.iter_mut().step_by(2) {
                // The oldest have been closed already.
                _ = slow.write_all(b"GET / HTTP/1.1\r\nX-Unfinished: ");
            }
            ensure!(node.get(address, path)?.status == 200);
            ensure!(
                node.metric("process_open_fds")? < 600.0,
                "the crowd is all let in"
            );

            let mut oversized = node.enter(|| Ok(TcpStream::connect(address)?))?;
            oversized.set_read_timeout(Some(PATIENCE))?;
            _ = write!(
                oversized,
                "GET / HTTP/1.1\r\nX-Long: {}\r\n\r\n",
                "a".repeat(1 << 16)
            );
            let mut status = [0; 12];
            oversized.read_exact(&mut status)?;
            ensure!(&status == b"HTTP/1.1 431", "{}", status.escape_ascii());
        }
        let mut silent = node.enter(|| Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, HEALTH))?))?;
        silent.set_read_timeout(Some(PATIENCE))?;
        silent.read_to_end(&mut Vec::new())?;
        Ok(())
    })
}

#[test]
fn health_is_served_in_whichever_families_the_node_has() -> Result<()> {
    for stack in [Stack::default(), Stack::V4Only, Stack::V6Only] {
        lab().stack(stack).run(|lab| {
            let node = &lab.nodes[0];
            let service = lab.create(checked_service(&node.pods[0]))?;
            for ip in lab.families().map(|family| node.ip[family]) {
                expect_status(&lab.outside, (ip, HEALTH), "/healthz", 200)?;
                expect_status(
                    &lab.outside,
                    (ip, HEALTH),
                    &format!("/services/default/{}", service.name),
                    200,
                )?;
                expect_status(&lab.outside, (ip, HEALTH), "/services/default/unknown", 404)?;
                expect_status(
                    &lab.outside,
                    (ip, service.health_check_node_port()),
                    "/healthz",
                    200,
                )?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_busy_port_is_taken_once_it_is_free() -> Result<()> {
    lab().proxies(0).run(|lab| {
        let node = &lab.nodes[0];
        let service = lab.create(checked_service(&node.pods[0]))?;
        let addresses =
            [HEALTH, service.health_check_node_port()].map(|port| (Ipv4Addr::LOCALHOST, port));
        let others = node.enter(|| {
            Ok([
                TcpListener::bind(addresses[0])?,
                TcpListener::bind(addresses[1])?,
            ])
        })?;

        let mut strict = node.spawn(
            "strict",
            &mut node.proxy_command(&Proxy::agent(), &["--bind-address-hard-fail"]),
        )?;
        ensure!(!strict.wait()?.success() && strict.log()?.contains("0.0.0.0:10256"));
        node.start_proxy(&[])?;
        node.await_log(&["health checks", "will keep trying"])?;
        node.await_log(&["healthCheckNodePort", "will keep trying"])?;
        drop(others);
        addresses
            .into_iter()
            .try_for_each(|address| expect_status(node, address, "/healthz", 200))?;

        lab.delete(&service)?;
        eventually(|| node.enter(|| Ok(TcpListener::bind(addresses[1])?))).map(drop)
    })
}

#[test]
fn health_check_node_ports_follow_the_node_port_addresses() -> Result<()> {
    lab().proxies(0).run(|lab| {
        let (node, spare) = (&lab.nodes[0], SPARE.host(1));
        let port = lab
            .create(checked_service(&node.pods[0]))?
            .health_check_node_port();
        let only_on = |open: Addresses, closed: Addresses| {
            lab.families().try_for_each(|family| {
                expect_status(node, (open[family], port), "/", 200)?;
                ensure!(
                    node.get((closed[family], port), "/").is_err(),
                    "{} answers",
                    closed[family]
                );
                Ok(())
            })
        };
        node.start_proxy(&[&format!(
            "--nodeport-addresses={}",
            SPARE.cidrs(lab.stack()).join(",")
        )])?;
        node.await_proxy()?;
        node.add_address("eth0", spare, SPARE)?;
        only_on(spare, node.ip)?;
        node.stop_proxy(Signal::TERM)?;
        node.start_proxy(&["--nodeport-addresses=primary"])?;
        only_on(node.ip, spare)
    })
}
