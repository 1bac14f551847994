//! Taking everything of ours off the node.

use std::path::Path;

use anyhow::Result;

use super::{hooks, on_link};
use crate::datapath::bpf::object;
use crate::datapath::bpf::pins::Pins;
use crate::datapath::host::netlink::Netlink;

/// Detaches every program and removes every pin and route of ours. Fails while an agent runs.
pub fn cleanup(pin_path: &Path) -> Result<()> {
    let pins = pin_path
        .exists()
        .then(|| Pins::claim(pin_path))
        .transpose()?;
    on_link::remove_all()?;
    hooks::detach_all(pins.as_ref(), &mut Netlink::route()?)?;
    pins.map_or(Ok(()), |pins| pins.remove(&object::pinned_maps()?))
}
