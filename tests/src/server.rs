//! The server on every host.
//!
//! It answers a request with the line `NAME CLIENT_ADDRESS OWN_ADDRESS`, then the request's bytes.
//! On UDP a request is a datagram; on TCP it is a 32-bit big-endian length and that many bytes.

use std::io;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;

use crate::Host;

/// Where every host answers, on TCP and UDP.
pub const SERVER_PORT: u16 = 8000;

impl Host {
    /// Answers on one more address, on TCP and UDP, for as long as the host lives.
    pub fn serve(&self, address: impl Into<SocketAddr>) -> Result<()> {
        let address = address.into();
        let bind = |kind| -> io::Result<Socket> {
            let socket = self.socket(Domain::for_address(address), kind, None)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into())?;
            Ok(socket)
        };
        let cannot = || format!("{self} cannot listen on {address}");
        let (tcp, udp) = (
            bind(Type::STREAM).with_context(cannot)?,
            bind(Type::DGRAM).with_context(cannot)?,
        );
        tcp.listen(4096)?;

        let _runtime = self.sandbox.runtime.enter();
        let mut servers = self
            .servers
            .lock()
            .expect("starting a server does not panic");
        servers.spawn(accept(
            TcpListener::from_std(tcp.into())?,
            self.name.clone(),
        ));
        servers.spawn(answer_datagrams(
            UdpSocket::from_std(udp.into())?,
            self.name.clone(),
        ));
        Ok(())
    }

    /// Answers on `port` at each of the host's own addresses.
    pub fn serve_port(&self, port: u16) -> Result<()> {
        self.families()
            .iter()
            .try_for_each(|&family| self.serve((self.ip[family], port)))
    }
}

fn greeting(name: &str, client: SocketAddr, own: SocketAddr) -> Vec<u8> {
    format!("{name} {client} {own}\n").into_bytes()
}

async fn accept(listener: TcpListener, name: String) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (stream, client) = listener.accept().await?;
        let greeting = greeting(&name, client, stream.local_addr()?);
        connections.spawn(answer_stream(stream, greeting));
        while connections.try_join_next().is_some() {}
    }
}

async fn answer_stream(mut stream: TcpStream, greeting: Vec<u8>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let length = stream.read_u32().await?;
        let mut reply = greeting.clone();
        (&mut stream)
            .take(length.into())
            .read_to_end(&mut reply)
            .await?;
        stream.write_all(&reply).await?;
    }
}

async fn answer_datagrams(socket: UdpSocket, name: String) -> io::Result<()> {
    let mut request = vec![0; u16::MAX.into()];
    loop {
        let (length, client) = socket.recv_from(&mut request).await?;
        let mut reply = greeting(&name, client, socket.local_addr()?);
        reply.extend(&request[..length]);
        // One client that cannot be reached must not end the server.
        _ = socket.send_to(&reply, client).await;
    }
}
