//! Where the fast path may start and end.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use anyhow::Result;
use proxy_common::fast_path::{TCP, XDP};
use tracing::warn;

use super::liberal_conntrack;
use super::node::make_equal;
use crate::datapath::bpf::table::Table;
use crate::datapath::options::{MoreOptions, Options};

pub struct FastPath {
    devices: Table<u32, u8>,
    host_root: PathBuf,
    pin_path: PathBuf,
    has_warned: bool,
}

impl FastPath {
    pub fn open(options: &Options, more: &MoreOptions) -> Result<Self> {
        Ok(Self {
            devices: Table::open(&options.pin_path, "fast_devices")?,
            host_root: more.host_root.clone(),
            pin_path: options.pin_path.clone(),
            has_warned: false,
        })
    }

    /// Returns the number of writes.
    pub fn update(&mut self, xdp: &BTreeSet<u32>) -> Result<u64> {
        let mut wanted: HashMap<_, _> = xdp.iter().map(|&device| (device, XDP)).collect();
        if !wanted.is_empty() && self.takes_tcp() {
            wanted.values_mut().for_each(|bits| *bits |= TCP);
        }
        make_equal(&self.devices, wanted)
    }

    fn takes_tcp(&mut self) -> bool {
        let outcome = liberal_conntrack::ensure(&self.host_root, &self.pin_path);
        if let Err(error) = &outcome
            && !self.has_warned
        {
            warn!("TCP stays off the fast path: {error:#}");
        }
        self.has_warned = outcome.is_err();
        outcome.is_ok()
    }
}
