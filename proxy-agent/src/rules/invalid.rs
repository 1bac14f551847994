//! Forwarded packets that conntrack calls invalid.
//!
//! NAT passes over them. So a segment of a live connection can reach its receiver from an address that this does not
//! know, and the reset that answers it ends the connection. kube-proxy drops them, unless conntrack is liberal: then
//! no such segment is invalid.

use std::fs;

use anyhow::Result;
use tracing::info;

use crate::host::saved_sysctls;
use crate::host::sysctls::{conntrack_sysctl, set};
use crate::options::Options;

const BE_LIBERAL: &str = "tcp_be_liberal";

pub fn is_conntrack_liberal() -> bool {
    fs::read_to_string(conntrack_sysctl("/".as_ref(), BE_LIBERAL))
        .is_ok_and(|value| value.trim() != "0")
}

/// Whether kube-proxy would drop them here, where conntrack may be liberal only by our doing.
pub fn are_to_be_dropped(options: &Options) -> bool {
    !is_conntrack_liberal()
        || (!options.asks_for_liberal_conntrack
            && saved_sysctls::has_note(&options.pin_path, BE_LIBERAL))
}

/// For a node that is to have no filter chain in a forwarded packet's way.
pub fn make_harmless(options: &Options) -> Result<()> {
    if !is_conntrack_liberal() {
        saved_sysctls::note(&options.host_root, &options.pin_path, BE_LIBERAL, 0)?;
        set(&conntrack_sysctl(&options.host_root, BE_LIBERAL), 1)?;
        info!("no rule drops invalid packets, so nf_conntrack_{BE_LIBERAL} is on until `cleanup`");
    }
    Ok(())
}
