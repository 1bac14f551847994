//! The one program of the pods in `cargo xtask cluster`.
//!
//! - `workload serve` echoes TCP and UDP, and is ready until its `preStop` hook is called.
//! - `workload ask LOG NAME KIND/ADDRESS...` sends requests, and adds each outcome to the file `LOG`.
//! - With no arguments it only waits, as a pod's sandbox does.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};
use std::{env, thread};

const SERVER: &str = "0.0.0.0:8080";
const READINESS: &str = "0.0.0.0:8081";
const LIFETIME: Duration = Duration::from_secs(3600);
const PAUSE: Duration = Duration::from_millis(500);
/// Generous, because an emulated node can stall for seconds.
const TIMEOUT: Duration = Duration::from_secs(15);
/// How long a client keeps a TCP connection, as a pool would. A server that is told to stop outlasts it.
const KEEP_ALIVE: Duration = Duration::from_secs(20);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments[..] {
        [] => {}
        [verb] if verb == "serve" => serve()?,
        [verb, log, name, targets @ ..] if verb == "ask" => {
            for target in targets {
                let client = Client::new(target).ok_or(format!("{target} is no KIND/ADDRESS"))?;
                let log = File::options().create(true).append(true).open(log)?;
                let path = format!("{name}>{target}");
                thread::spawn(move || client.run(&path, log));
            }
        }
        _ => return Err("usage: workload [serve | ask LOG NAME KIND/ADDRESS...]".into()),
    }
    thread::sleep(LIFETIME);
    Ok(())
}

fn serve() -> io::Result<()> {
    let (udp, tcp) = (UdpSocket::bind(SERVER)?, TcpListener::bind(SERVER)?);
    thread::spawn(move || {
        let mut request = [0; 64];
        while let Ok((length, client)) = udp.recv_from(&mut request) {
            _ = udp.send_to(&request[..length], client);
        }
    });
    thread::spawn(move || {
        for stream in tcp.incoming().flatten() {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    // UDP flows leave a terminating pod only once it is not ready. A probe sends nothing, and the hook does.
    for mut stream in TcpListener::bind(READINESS)?.incoming().flatten() {
        if stream.read(&mut [0; 1024]).is_ok_and(|length| length != 0) {
            return stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n");
        }
    }
    Ok(())
}

enum Socket {
    Tcp(TcpStream),
    Udp(UdpSocket),
}

impl Socket {
    fn tcp(server: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&server, TIMEOUT)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self::Tcp(stream))
    }

    fn udp(server: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        socket.connect(server)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self::Udp(socket))
    }

    fn echo(&mut self, request: [u8; 8]) -> io::Result<()> {
        let mut answer = [0; 8];
        match self {
            Self::Tcp(stream) => {
                stream.write_all(&request)?;
                stream.read_exact(&mut answer)?;
            }
            Self::Udp(socket) => {
                socket.send(&request)?;
                socket.recv(&mut answer)?;
            }
        }
        if answer != request {
            return Err(io::Error::other("the answer is another request's"));
        }
        Ok(())
    }
}

struct Client {
    server: SocketAddr,
    open: fn(SocketAddr) -> io::Result<Socket>,
    /// For how long a socket is used again.
    reuse: Duration,
    kept: Option<(Socket, Instant)>,
}

impl Client {
    fn new(target: &str) -> Option<Self> {
        let (kind, server) = target.split_once('/')?;
        let (open, reuse): (fn(_) -> _, _) = match kind {
            "tcp" => (Socket::tcp, Duration::ZERO),
            "udp" => (Socket::udp, Duration::ZERO),
            "kept-tcp" => (Socket::tcp, KEEP_ALIVE),
            "kept-udp" => (Socket::udp, LIFETIME),
            _ => return None,
        };
        Some(Self {
            server: server.parse().ok()?,
            open,
            reuse,
            kept: None,
        })
    }

    /// Nothing is tried twice, so a lost datagram is a lost request.
    fn run(mut self, path: &str, mut log: File) -> io::Result<()> {
        for number in 0_u64.. {
            let start = Instant::now();
            let line = match self.ask(number) {
                Ok(()) => format!("{path} answered {}\n", start.elapsed().as_millis()),
                Err(error) => format!("{path} lost {error}\n"),
            };
            log.write_all(line.as_bytes())?;
            thread::sleep(PAUSE);
        }
        Ok(())
    }

    fn ask(&mut self, number: u64) -> io::Result<()> {
        let (mut socket, opened) = match self.kept.take() {
            Some(kept) => kept,
            None => ((self.open)(self.server)?, Instant::now()),
        };
        socket.echo(number.to_be_bytes())?;
        if opened.elapsed() < self.reuse {
            self.kept = Some((socket, opened));
        }
        Ok(())
    }
}
