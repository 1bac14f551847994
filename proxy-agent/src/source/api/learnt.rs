//! The API servers that the Service `default/kubernetes` has named, in this run or an earlier one.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::bpf::pins;
use crate::document;
use crate::model::Slice;

const MOST: usize = 16;
/// Under `--state-path`.
const FILE: &str = "api-servers";
const NEXT_FILE: &str = "api-servers.next";

/// Those that are listed now come first. A server takes itself off the list as it stops, and may be
/// the only one left when it is back, so it stays until newer ones push it out.
pub type Learnt = watch::Sender<Vec<SocketAddr>>;

/// Takes any slice.
pub fn learn(learnt: &Learnt, slice: &Slice) {
    if (slice.service.namespace(), slice.service.name()) != ("default", "kubernetes") {
        return;
    }
    let Some(port) = slice.ports.iter().find(|port| &*port.name == "https") else {
        return;
    };
    let ready = slice.endpoints.iter().filter(|endpoint| endpoint.ready);
    let mut listed = Vec::from_iter(ready.map(|it| SocketAddr::new(it.address, port.number)));
    // So that the nodes of a server that has gone spread over the others.
    fastrand::shuffle(&mut listed);
    learnt.send_modify(|known| {
        known.retain(|server| !listed.contains(server));
        known.splice(..0, listed);
        known.truncate(MOST);
    });
}

/// The pins are gone after a reboot.
pub fn recall(pin_path: &Path, state_path: Option<&Path>) -> Vec<SocketAddr> {
    let on_disk = || document::read_text(&state_path?.join(FILE), 1).ok();
    let text = pins::read_api_servers(pin_path)
        .ok()
        .or_else(on_disk)
        .unwrap_or_default();
    text.split(',')
        .flat_map(|it| it.trim().parse())
        .take(MOST)
        .collect()
}

/// For the agent that has claimed the pins.
pub async fn remember(
    mut learnt: watch::Receiver<Vec<SocketAddr>>,
    pin_path: PathBuf,
    state_path: Option<PathBuf>,
) {
    while learnt.changed().await.is_ok() {
        let text = Vec::from_iter(learnt.borrow().iter().map(SocketAddr::to_string)).join(",");
        if text.is_empty() {
            continue;
        }
        let (pin_path, state_path) = (pin_path.clone(), state_path.clone());
        let write = move || {
            pins::write_api_servers(&pin_path, &text)?;
            state_path.map_or(Ok(()), |it| write_to_disk(&it, &text))
        };
        if let Ok(Err(error)) = spawn_blocking(write).await {
            tracing::warn!("a later start may know only the configured API servers: {error:#}");
        }
    }
}

/// A power cut leaves the old list or the new.
fn write_to_disk(directory: &Path, text: &str) -> Result<()> {
    let (path, next) = (directory.join(FILE), directory.join(NEXT_FILE));
    File::create(&next)
        .and_then(|mut file| writeln!(file, "{text}").and_then(|()| file.sync_all()))
        .and_then(|()| fs::rename(&next, &path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Removes what is ours by name, since the directory may be shared.
pub fn forget(state_path: &Path) -> Result<()> {
    for path in [FILE, NEXT_FILE].map(|name| state_path.join(name)) {
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.with_context(|| format!("cannot remove {}", path.display()))?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::source::wire::{self, Convert};

    fn slice(namespace: &str, hosts: impl Iterator<Item = u8>) -> Slice {
        let endpoints = hosts.map(|host| json!({"addresses": [format!("10.0.0.{host}")]}));
        let slice = json!({
            "metadata": {"namespace": namespace, "name": "a", "labels": {"kubernetes.io/service-name": "kubernetes"}},
            "ports": [{"name": "https", "port": 6443}],
            "endpoints": Vec::from_iter(endpoints),
        });
        let slice: wire::Slice = serde_json::from_str(&slice.to_string()).unwrap();
        slice.convert("").unwrap().unwrap()
    }

    #[test]
    fn a_server_that_has_left_the_list_stays_until_newer_ones_push_it_out() {
        let learnt = Learnt::default();
        let known = || Vec::from_iter(learnt.borrow().iter().map(SocketAddr::to_string));
        learn(&learnt, &slice("default", 1..3));
        learn(&learnt, &slice("default", 2..3));
        learn(&learnt, &slice("default", 0..0));
        learn(&learnt, &slice("other", 9..10));
        assert_eq!(known(), ["10.0.0.2:6443", "10.0.0.1:6443"]);
        learn(&learnt, &slice("default", 100..115));
        assert_eq!(known()[15..], ["10.0.0.2:6443"]);
    }
}
