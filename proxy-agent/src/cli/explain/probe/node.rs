//! Probes from the node's own address: a TCP connection that sends nothing, or an empty datagram.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Result;
use futures::future::join_all;
use proxy_common::Protocol;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::passage::Tracer;
use super::reply::{Reply, Sent, TIMEOUT};
use crate::cli::flows::progress::PATIENCE;
use crate::cli::runtime::block_on;
use crate::netfilter::conntrack::{self, Direction};

/// With a `tracer`, one that has had no answer is sent once more, and followed.
pub fn ask(
    backends: HashSet<(SocketAddr, Protocol)>,
    tracer: Option<&mut Tracer>,
) -> Result<HashMap<(SocketAddr, Protocol), Sent>> {
    let probes = backends.into_iter().map(|(backend, protocol)| async move {
        (
            (backend, protocol),
            Sent::with(exchange(backend, protocol).await),
        )
    });
    let mut probes = block_on(async { Ok(join_all(probes).await) })?;
    if let Some(tracer) = tracer {
        for ((backend, protocol), sent) in &mut probes {
            if matches!(sent.reply, Reply::Silent | Reply::Failed(_)) {
                follow(*backend, *protocol, sent, tracer)?;
            }
        }
    }
    Ok(probes.into_iter().collect())
}

/// For each that accepts a connection: whether it reacts when that is closed, as any server does that reads.
pub fn ask_to_close(backends: HashSet<SocketAddr>) -> Result<HashMap<SocketAddr, bool>> {
    let probes = backends.into_iter().map(|backend| async move {
        let mut stream = timeout(TIMEOUT, TcpStream::connect(backend))
            .await
            .ok()?
            .ok()?;
        _ = stream.shutdown().await;
        Some((backend, timeout(PATIENCE, stream.read_u8()).await.is_ok()))
    });
    block_on(async { Ok(join_all(probes).await.into_iter().flatten().collect()) })
}

/// Whether a qdisc drops each of a few datagrams for a pod.
pub fn is_lost_in_a_qdisc(pod: IpAddr, tracer: &mut Tracer) -> bool {
    const DISCARD: u16 = 9;
    (0..3).all(|_| {
        let mut sent = Sent::with(Reply::Silent);
        follow((pod, DISCARD).into(), Protocol::Udp, &mut sent, tracer).is_ok()
            && sent.is_dropped_by_a_qdisc()
    })
}

async fn exchange(backend: SocketAddr, protocol: Protocol) -> Reply {
    let exchange = async {
        match protocol {
            Protocol::Tcp => TcpStream::connect(backend).await.map(drop),
            _ => send_datagram(backend).await,
        }
    };
    match timeout(TIMEOUT, exchange).await {
        Ok(Ok(())) => Reply::Answered,
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Reply::Refused,
        Ok(Err(error)) => Reply::Failed(error),
        Err(_) => Reply::Silent,
    }
}

async fn send_datagram(backend: SocketAddr) -> io::Result<()> {
    let any: IpAddr = match backend {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(backend).await?;
    socket.send(&[]).await?;
    socket.ready(Interest::READABLE | Interest::ERROR).await?;
    socket.take_error()?.map_or(Ok(()), Err)
}

fn follow(
    destination: SocketAddr,
    protocol: Protocol,
    sent: &mut Sent,
    tracer: &mut Tracer,
) -> io::Result<()> {
    let kind = if protocol == Protocol::Tcp {
        Type::STREAM
    } else {
        Type::DGRAM
    };
    let socket = Socket::new(Domain::for_address(destination), kind.nonblocking(), None)?;
    // The first probe has given the error. TCP stops at `connect`, which is in progress.
    sent.passage = tracer.follow(|| {
        _ = socket
            .connect(&destination.into())
            .and_then(|()| socket.send(&[]));
    });
    if let Some(source) = socket.local_addr()?.as_socket() {
        let entry = conntrack::get(Direction {
            source,
            destination,
            protocol,
        });
        sent.seen_as = entry.ok().flatten().and_then(|it| it.seen_as());
    }
    Ok(())
}
