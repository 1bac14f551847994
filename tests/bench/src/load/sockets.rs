//! Traffic between two pods. One thread holds both ends, so nothing waits and nothing is woken.
//!
//! It runs in a process of its own, because socket hooks go by the process's cgroup.

use std::env;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use proxy_lab::{Family, Host};
use rustix::net::{RecvFlags, recv};
use rustix::thread::move_into_link_name_space;
use socket2::{Domain, SockRef, Socket, Type};

use super::{Turn, pin_to_cpu};

pub const LOAD_PORT: u16 = 9010;
/// A lost packet is a failure, not a slow turn.
const PATIENCE: Option<Duration> = Some(Duration::from_millis(900));

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// Connect, accept, and close both ends
    Connections,
    /// The same with a request and its answer, of one byte each
    Requests,
    /// One byte each way on an open TCP connection
    Segments,
    /// One-byte datagrams of one UDP flow
    Datagrams,
    /// One TCP stream, which the receiver discards without copying
    Bulk,
}

#[derive(clap::Args)]
pub struct Job {
    workload: Workload,
    to: SocketAddr,
    server_namespace: PathBuf,
    /// It is added to the ports.
    cpu: u16,
    #[command(flatten)]
    turn: Turn,
}

impl Workload {
    /// What arrives in a second: connections, packets or bits.
    pub fn rate(
        self,
        client: &Host,
        server: &Host,
        mut to: SocketAddr,
        cpu: u16,
        turn: Turn,
    ) -> Result<f64> {
        to.set_port(to.port() + cpu);
        let name = self.to_possible_value().context("a hidden workload")?;
        let mut command = client.command(env::current_exe()?);
        command
            .args(["sockets", name.get_name(), &to.to_string()])
            .args([server.namespace(), cpu.to_string()])
            .arg(format!("--length={}", turn.length.as_secs_f64()))
            .arg(format!("--cpu-clock={}", turn.cpu_clock));
        let done = command.output()?;
        let complaint = String::from_utf8_lossy(&done.stderr);
        anyhow::ensure!(done.status.success(), "{}", complaint.trim());
        Ok(String::from_utf8(done.stdout)?.trim().parse()?)
    }
}

impl Job {
    pub fn work(&self) -> Result<f64> {
        pin_to_cpu(self.cpu)?;
        let (listener, receiver) = self.listen()?;
        let outcome = match self.workload {
            Workload::Connections => self.connections(&listener),
            Workload::Requests => self.requests(&listener),
            Workload::Segments => self.segments(&listener),
            Workload::Datagrams => self.datagrams(&receiver),
            Workload::Bulk => self.bulk(&listener),
        };
        outcome.with_context(|| format!("traffic to {}", self.to))
    }

    fn any_address(&self) -> IpAddr {
        Family::of(self.to.ip()).pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    fn listen(&self) -> Result<(TcpListener, UdpSocket)> {
        let own = File::open("/proc/self/ns/net")?;
        move_into_link_name_space(File::open(&self.server_namespace)?.as_fd(), None)?;
        let address = (self.any_address(), LOAD_PORT + self.cpu);
        let (listener, receiver) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
        move_into_link_name_space(own.as_fd(), None)?;
        SockRef::from(&listener).set_read_timeout(PATIENCE)?;
        receiver.set_read_timeout(PATIENCE)?;
        Ok((listener, receiver))
    }

    /// The client's end and the server's.
    fn connect(&self, listener: &TcpListener) -> Result<[TcpStream; 2]> {
        let client = Socket::new(Domain::for_address(self.to), Type::STREAM, None)?;
        client.set_write_timeout(PATIENCE)?;
        client.connect(&self.to.into()).context("connect")?;
        Ok([client.into(), listener.accept().context("accept")?.0])
    }

    fn connections(&self, listener: &TcpListener) -> Result<f64> {
        self.repeat(|| self.connect(listener).map(|_| 1))
    }

    fn requests(&self, listener: &TcpListener) -> Result<f64> {
        self.repeat(|| {
            let ends = self.connect(listener)?;
            // The server's end has the listener's.
            ends[0].set_read_timeout(PATIENCE)?;
            exchange(&ends).map(|()| 1)
        })
    }

    fn segments(&self, listener: &TcpListener) -> Result<f64> {
        let ends = self.connect(listener)?;
        for end in &ends {
            end.set_nodelay(true)?;
            end.set_read_timeout(PATIENCE)?;
        }
        self.repeat(|| exchange(&ends).map(|()| 2))
    }

    fn datagrams(&self, receiver: &UdpSocket) -> Result<f64> {
        let sender = UdpSocket::bind((self.any_address(), 0))?;
        sender.connect(self.to)?;
        self.repeat(|| {
            sender.send(&[0])?;
            Ok(receiver.recv(&mut [0])?)
        })
    }

    fn bulk(&self, listener: &TcpListener) -> Result<f64> {
        let [mut client, server] = self.connect(listener)?;
        client.set_nonblocking(true)?;
        client.set_nodelay(true)?;
        server.set_read_timeout(PATIENCE)?;
        let mut buffer = vec![0; 256 << 10];
        self.repeat(|| {
            match client.write(&buffer) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                _ => {}
            }
            let (_, bytes) = recv(&server, &mut buffer, RecvFlags::TRUNC)?;
            Ok(8 * bytes)
        })
    }

    /// The sum of what `step` returns, by the second, after a short warm-up.
    fn repeat(&self, mut step: impl FnMut() -> Result<usize>) -> Result<f64> {
        let warm_up = Turn {
            length: Duration::from_millis(10),
            ..self.turn
        };
        warm_up.repeat(|| step().map(drop))?;
        let mut total = 0;
        let seconds = self.turn.repeat(|| step().map(|amount| total += amount))?;
        Ok(total as f64 / seconds)
    }
}

/// One byte each way.
fn exchange([client, server]: &[TcpStream; 2]) -> Result<()> {
    for (mut from, mut to) in [(client, server), (server, client)] {
        from.write_all(&[0])?;
        to.read_exact(&mut [0])?;
    }
    Ok(())
}
