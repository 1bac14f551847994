//! Where a client's packets come in.

use crate::host::lookup::Way;

pub struct Arrival {
    /// The device as routes and netfilter see it, which may be a bridge.
    pub device: u32,
    /// Where our programs belong: that device, or the bridge's ports that the client may be behind.
    pub edges: Vec<u32>,
    pub way_back: Option<Way>,
    /// Only routes tell of it, and not as of a pod behind its own device or bridge.
    pub is_guessed: bool,
}

impl Arrival {
    pub fn has(&self, device: u32) -> bool {
        self.device == device || self.edges.contains(&device)
    }

    pub fn has_reverse_path(&self) -> bool {
        self.way_back.is_some_and(|way| way.device == self.device)
    }
}
