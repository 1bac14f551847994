//! The directory under `--pin-path`: who owns it, what format it has, and what lies where.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::sys;

/// Raised whenever a pinned key or value changes its layout or meaning; `migrate` says what a change may be.
pub const FORMAT: u32 = 3;
/// A symbolic link whose target is the format's number: a BPF file system holds no ordinary files.
const FORMAT_LINK: &str = "format";
pub const ADOPT_PROGRAM: &str = "adopt_flow";
pub const END_PROGRAM: &str = "end_flow";
pub const RESET_PROGRAM: &str = "reset_flow";
/// Symbolic links, for each family in which an agent has started before iptables-legacy had a `nat` table.
pub const WITHOUT_LEGACY: [&str; 2] = ["without_legacy_nat_v4", "without_legacy_nat_v6"];
/// Another symbolic link, whose target is what the agent has last said of itself.
const SUMMARY: &str = "summary";
const NEXT_SUMMARY: &str = "next_summary";
/// And one with the addresses of the API servers that it has learnt of.
const API_SERVERS: &str = "api_servers";
const NEXT_API_SERVERS: &str = "next_api_servers";
const LINKS: &str = "links";
const RETIRED: &str = "retired";
const SPENT: &str = "spent";
const STAGED: &str = "staged";

/// The sole right to change what is pinned and attached on this node.
pub struct Pins {
    root: PathBuf,
    _directory_lock: File,
    _node_lock: UnixDatagram,
}

impl Pins {
    pub fn claim(root: &Path) -> Result<Self> {
        let shown = root.display();
        fs::create_dir_all(root).with_context(|| format!("cannot create {shown}"))?;
        let directory = File::open(root).with_context(|| format!("cannot open {shown}"))?;
        match directory.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another proxy-agent is running on {shown}; stop it first")
            }
            locked => locked.with_context(|| format!("cannot lock {shown}"))?,
        }
        // An abstract name belongs to the network namespace, so it also stops one with other pins.
        let node_lock =
            match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("ebpf-proxy/lock")?) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    bail!("another proxy-agent is running on this node; stop it first")
                }
                bound => bound.context("cannot lock this node")?,
            };
        check_format(root)?;
        Ok(Self {
            root: root.to_owned(),
            _directory_lock: directory,
            _node_lock: node_lock,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn links(&self) -> PathBuf {
        links_in(&self.root)
    }

    /// Where replaced flow tables stay until their flows have moved.
    pub fn retired(&self) -> PathBuf {
        retired_in(&self.root)
    }

    /// Whether the retired tables are an earlier format's, which had no counts of entries beside them.
    pub fn holds_earlier_flows(&self) -> bool {
        let is_retired = |name| self.retired().join(name).exists();
        is_retired("flows_v4") && !is_retired("entry_counts_v4")
    }

    /// What [`Self::retired`] is renamed to, to be removed.
    pub fn spent(&self) -> PathBuf {
        self.root.join(SPENT)
    }

    pub fn stamp_format(&self) -> Result<()> {
        if read_format(&self.root)? != Some(FORMAT) {
            self.replace(&self.root.join(FORMAT_LINK), |staged| {
                std::os::unix::fs::symlink(FORMAT.to_string(), staged)
            })?;
        }
        Ok(())
    }

    /// Pins an object, in one step in place of any other at that path.
    pub fn pin(&self, object: BorrowedFd<'_>, path: &Path) -> Result<()> {
        self.replace(path, |staged| sys::pin(object, staged))
    }

    fn replace(&self, path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let staged = self.root.join(STAGED);
        fs::create_dir_all(path.parent().unwrap_or(&self.root))
            .and_then(|()| absent_is_fine(fs::remove_file(&staged)))
            .and_then(|()| create(&staged))
            .and_then(|()| fs::rename(&staged, path))
            .with_context(|| format!("cannot pin {}", path.display()))
    }

    pub fn unpin<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        names
            .into_iter()
            .map(|name| self.root.join(name))
            .try_for_each(|path| {
                absent_is_fine(fs::remove_file(&path))
                    .with_context(|| format!("cannot remove {}", path.display()))
            })
    }

    /// Removes what is ours by name, since the directory may be shared.
    pub fn remove(self, maps: &[String]) -> Result<()> {
        for directory in [self.links(), self.retired(), self.spent()] {
            absent_is_fine(fs::remove_dir_all(&directory))
                .with_context(|| format!("cannot remove {}", directory.display()))?;
        }
        let programs = [ADOPT_PROGRAM, END_PROGRAM, RESET_PROGRAM];
        let notes = [SUMMARY, NEXT_SUMMARY, API_SERVERS, NEXT_API_SERVERS]
            .into_iter()
            .chain(WITHOUT_LEGACY);
        let maps = maps.iter().map(String::as_str);
        self.unpin(
            maps.chain(programs)
                .chain(notes)
                .chain([STAGED, FORMAT_LINK]),
        )?;
        // It stays if it is a mount point, or holds what is not ours.
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }
}

/// Whether an earlier run has attached anything.
pub fn has_links(root: &Path) -> bool {
    links_in(root).exists()
}

pub fn retired_in(root: &Path) -> PathBuf {
    root.join(RETIRED)
}

/// Whether the first release has made the maps, each as large as it may get.
pub fn is_format_1(root: &Path) -> bool {
    root.join("flow_counts").exists()
}

pub fn links_in(root: &Path) -> PathBuf {
    root.join(LINKS)
}

pub fn write_summary(root: &Path, text: &str) -> Result<()> {
    write_text(&root.join(SUMMARY), &root.join(NEXT_SUMMARY), text)
}

pub fn read_summary(root: &Path) -> io::Result<String> {
    read_text(&root.join(SUMMARY))
}

pub fn write_api_servers(root: &Path, text: &str) -> Result<()> {
    write_text(&root.join(API_SERVERS), &root.join(NEXT_API_SERVERS), text)
}

pub fn read_api_servers(root: &Path) -> io::Result<String> {
    read_text(&root.join(API_SERVERS))
}

fn write_text(path: &Path, staged: &Path, text: &str) -> Result<()> {
    absent_is_fine(fs::remove_file(staged))
        .and_then(|()| std::os::unix::fs::symlink(text, staged))
        .and_then(|()| fs::rename(staged, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn read_text(path: &Path) -> io::Result<String> {
    Ok(fs::read_link(path)?.display().to_string())
}

/// Refuses pins that a later release has written.
pub fn check_format(root: &Path) -> Result<()> {
    match read_format(root)? {
        Some(format) if format > FORMAT => bail!(
            "{} has pin format {format}, and this release knows formats up to {FORMAT}. The datapath \
             is left running. Use the newer release, or run its `proxy-agent cleanup` first",
            root.display()
        ),
        _ => Ok(()),
    }
}

fn read_format(root: &Path) -> Result<Option<u32>> {
    let path = root.join(FORMAT_LINK);
    let context = || format!("cannot read the pin format from {}", path.display());
    match fs::read_link(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        target => target
            .with_context(context)?
            .to_string_lossy()
            .parse()
            .map(Some)
            .with_context(context),
    }
}

fn absent_is_fine(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}
