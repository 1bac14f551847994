//! Reaching the API server through a proxy, which answers TCP's keep-alives in its place.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::UNIX_EPOCH;

use crate::support::*;

/// `me:p@ss`
const AUTHORIZATION: &str = "Proxy-Authorization: Basic bWU6cEBzcw==";

/// A proxy on the outside host that speaks HTTP and SOCKS5, and leads to the API server alone.
fn proxy(lab: &Lab) -> Result<SocketAddr> {
    let (server, address) = (lab.api()?.address, lab.outside.ip[Family::V4]);
    lab.outside.enter(|| {
        let listener = TcpListener::bind((address, 0))?;
        let address = listener.local_addr()?;
        // A thread starts in its parent's network namespace.
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                thread::spawn(move || tunnel(client, server));
            }
        });
        Ok(address)
    })
}

fn tunnel(mut client: TcpStream, server: SocketAddr) -> Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    if reader.fill_buf()?.starts_with(&[5]) {
        reader.read_exact(&mut [0; 3])?;
        client.write_all(&[5, 0])?;
        let mut request = [0; 10];
        reader.read_exact(&mut request)?;
        ensure!(request[8..] == server.port().to_be_bytes());
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    } else {
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        ensure_mentions(
            &head.concat(),
            &[&format!("CONNECT {server}"), AUTHORIZATION],
        )?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    }
    let mut upstream = TcpStream::connect(server)?;
    let mut answers = upstream.try_clone()?;
    thread::spawn(move || io::copy(&mut answers, &mut client));
    io::copy(&mut reader, &mut upstream)?;
    Ok(upstream.shutdown(Shutdown::Both)?)
}

#[test]
fn a_server_that_hangs_is_noticed_with_or_without_a_proxy() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let (api, proxy) = (lab.api()?, proxy(lab)?);
        let (http, socks) = (format!("me:p%40ss@{proxy}"), format!("socks5://{proxy}"));
        let routes = [
            (&http, "localhost,,".to_owned(), proxy),
            (&socks, format!("{}:443", api.address.ip()), proxy),
            (&http, format!("localhost,{},", api.address), api.address),
        ];
        let mut agents = Vec::new();
        for (node, (url, exempt, peer)) in lab.nodes.iter().zip(routes) {
            let mut command = node.proxy_command(&Proxy::agent(), &[""; 0]);
            command.env("HTTPS_PROXY", url).env("NO_PROXY", exempt);
            agents.push((node, peer, node.spawn("proxy", &mut command)?));
        }
        let contact = r#"ebpf_proxy_api_last_contact_timestamp_seconds{resource="services""#;
        let answered = r#"rest_client_requests_total{code="200""#;
        for (node, peer, _) in &agents {
            eventually(|| {
                ensure!(
                    node.metric(answered)? >= 6.0,
                    "three lists and three watches"
                );
                ensure!(node.metric("rest_client_request_duration_seconds_count")? >= 6.0);
                let sockets = node.sh(format!("ss -Htno state established dst {peer}"))?;
                ensure_mentions(&sockets, &["keepalive"])
            })?;
        }

        // The server's kernel goes on answering, and no watch is due to end within a test's patience.
        api.signal(Signal::STOP)?;
        let stopped = UNIX_EPOCH.elapsed()?.as_secs_f64();
        for (node, _, agent) in &agents {
            eventually(|| {
                ensure_mentions(
                    &agent.log()?,
                    &["cannot watch Services", "stopped answering"],
                )
            })?;
            ensure!((1.0..stopped + 1.0).contains(&node.metric(contact)?));
            ensure_eq!(
                node.get((Ipv4Addr::LOCALHOST, 10256), "/livez")?.status,
                200
            );
        }
        api.signal(Signal::CONT)?;
        let backend = &lab.nodes[1].pods[1];
        let service = Service::cluster_ip().backends(&[backend]);
        lab.write(&service)?;
        for (node, ..) in &agents {
            let request = service.on_cluster_ip(Family::V4.tcp()).impatient();
            eventually(|| node.pods[0].answer(request))?;
            ensure!(node.metric(contact)? > stopped + 1.0);
        }
        Ok(())
    })
}
