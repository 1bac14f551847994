//! The sockets on which the tools ask the running agent.
//!
//! They are abstract, so they need no writable directory. Such a socket has no permissions, so each
//! side checks who the other is.

use std::convert::Infallible;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use serde::de::DeserializeOwned;
use tokio::net::{UnixListener, UnixStream};

/// How each one's name ends.
pub const QUERY: &str = "";
pub const FAST_PATH: &str = "/fast-path";
pub const STATUS: &str = "/status";

const TIMEOUT: Duration = Duration::from_secs(5);

/// `None` if no agent in this network namespace serves `pin_path`.
pub fn connect(pin_path: &Path, name: &str) -> Result<Option<net::UnixStream>> {
    let Ok(stream) = net::UnixStream::connect_addr(&address(pin_path, name)?) else {
        return Ok(None);
    };
    ensure!(is_trusted(&stream), "another user holds the agent's socket");
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(Some(stream))
}

/// What the agent says on a socket that takes no question. `None` if no agent listens.
pub fn read<T: DeserializeOwned>(pin_path: &Path, name: &str) -> Result<Option<T>> {
    let Some(mut stream) = connect(pin_path, name)? else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    (stream.read_to_end(&mut bytes)).map_err(|_| anyhow!("the agent does not answer"))?;
    serde_json::from_slice(&bytes).context("the agent's answer cannot be read")
}

/// Services are served without the socket, so a failure is only logged.
pub async fn serve<Talk>(
    pin_path: &Path,
    name: &str,
    converse: impl Fn(UnixStream) -> Talk,
) -> Infallible
where
    Talk: Future<Output = Result<()>> + Send + 'static,
{
    let listener = match listen(pin_path, name) {
        Ok(listener) => listener,
        Err(error) => {
            tracing::warn!("`explain` and `status` will not reach this agent: {error}");
            return std::future::pending().await;
        }
    };
    loop {
        match listener.accept().await {
            Ok((stream, _)) if is_trusted(&stream) => {
                tokio::spawn(tokio::time::timeout(TIMEOUT, converse(stream)));
            }
            Ok(_) => {}
            // Out of file descriptors, which trying again at once would not cure.
            Err(_) => tokio::time::sleep(TIMEOUT).await,
        }
    }
}

fn listen(pin_path: &Path, name: &str) -> io::Result<UnixListener> {
    let listener = net::UnixListener::bind_addr(&address(pin_path, name)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Named after the directory's inode, which is the same wherever it is mounted.
fn address(pin_path: &Path, name: &str) -> io::Result<net::SocketAddr> {
    let directory = pin_path.metadata()?;
    let (device, inode) = (directory.dev(), directory.ino());
    net::SocketAddr::from_abstract_name(format!("ebpf-proxy/{device}/{inode}{name}"))
}

fn is_trusted(stream: &impl AsFd) -> bool {
    let trusted = [0, nix::unistd::geteuid().as_raw()];
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| trusted.contains(&peer.uid()))
}
