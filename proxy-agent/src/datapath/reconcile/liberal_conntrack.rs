//! The sysctls by which conntrack puts up with the TCP segments that the fast path takes past it.
//!
//! What each was before is kept among the pins, as the target of a symbolic link, for `cleanup`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::info;

use crate::datapath::host::sysctls::{conntrack_sysctl, get, set};

/// A segment that is out of the window that conntrack knows is not invalid.
const LIBERAL: &str = "tcp_be_liberal";
/// Conntrack may see data and miss its acknowledgement, and would forget the idle connection early.
const UNACKNOWLEDGED: &str = "tcp_timeout_unacknowledged";

pub fn ensure(host_root: &Path, pin_path: &Path) -> Result<()> {
    let read = |name| {
        let path = conntrack_sysctl(host_root, name);
        get(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    for (name, wanted) in [
        (LIBERAL, 1),
        (UNACKNOWLEDGED, read("tcp_timeout_established")?),
    ] {
        let before = read(name)?;
        if before < wanted {
            let note = pin_path.join(name);
            if !note.is_symlink() {
                symlink(host_root.join(before.to_string()), &note)
                    .with_context(|| format!("cannot write {}", note.display()))?;
            }
            set(&conntrack_sysctl(host_root, name), wanted)?;
            info!("the fast path needs nf_conntrack_{name} so, and `cleanup` puts it back");
        }
    }
    Ok(())
}

pub fn restore(pin_path: &Path) -> Result<()> {
    for name in [LIBERAL, UNACKNOWLEDGED] {
        let note = pin_path.join(name);
        let Ok(target) = fs::read_link(&note) else {
            continue;
        };
        // The agent may have had the node's `/proc` elsewhere than we do.
        let paths = [target.parent(), Some(Path::new("/"))]
            .into_iter()
            .flatten();
        let path = paths
            .map(|root| conntrack_sysctl(root, name))
            .find(|path: &PathBuf| path.exists());
        let before = target
            .file_name()
            .and_then(|value| value.to_str()?.parse().ok());
        if let Some((path, before)) = path.zip(before) {
            set(&path, before)?;
        }
        fs::remove_file(note)?;
    }
    Ok(())
}
