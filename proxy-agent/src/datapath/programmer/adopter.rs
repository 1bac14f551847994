//! Counts the connections that were open before their port began to count. That takes a walk over
//! the flow table, so it has a thread of its own.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use proxy_common::ServiceId;
use tracing::warn;

use crate::datapath::count_connections;

const RETRY_DELAY: Duration = Duration::from_secs(5);

/// Dropping it ends the thread. What is owed then is not lost: a start adopts every flow.
pub struct Adopter(Sender<ServiceId>);

impl Adopter {
    pub fn start(pin_path: PathBuf) -> io::Result<Self> {
        let (sender, requests) = mpsc::channel();
        let thread = thread::Builder::new().name("adopter".to_owned());
        thread.spawn(move || work(&pin_path, &requests))?;
        Ok(Self(sender))
    }

    pub fn adopt(&self, port: ServiceId) {
        // The thread ends only after this handle.
        self.0.send(port).ok();
    }
}

fn work(pin_path: &Path, requests: &Receiver<ServiceId>) {
    let mut owed = Vec::new();
    loop {
        let patience = if owed.is_empty() {
            Duration::MAX
        } else {
            RETRY_DELAY
        };
        match requests.recv_timeout(patience) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => owed.extend(first.into_iter().chain(requests.try_iter())),
        }
        match count_connections(pin_path, &owed) {
            Ok(()) => owed.clear(),
            Err(error) => warn!("cannot count the open connections: {error:#}; trying again"),
        }
    }
}
