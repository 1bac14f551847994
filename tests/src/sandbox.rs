//! What a lab owns on the machine, and how all of it goes away.
//!
//! Files and mounts live in a private mount namespace, which the kernel frees. Cgroups and the
//! processes in them would outlive a killed test, so a janitor process removes those.

use std::cell::Cell;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::runtime::{self, Runtime};

use crate::{Cni, Stack};

/// Covered by a private tmpfs, so that not even a mount point is made on the machine.
const ROOT: &str = "/dev/shm";

/// Waits for its input to close, which it does however the lab's process ends.
const JANITOR: &str = r#"
read -r _
for attempt in $(seq 600); do
    for pid in $(find "$1" -name cgroup.procs -exec cat {} +); do kill -KILL "$pid"; done
    find "$1" -depth -type d -exec rmdir {} +
    [ -d "$1" ] || exit 0
    sleep 0.05
done"#;

pub(crate) struct Sandbox {
    pub directory: PathBuf,
    pub cgroup: PathBuf,
    pub cni: Cni,
    pub stack: Stack,
    /// Runs every host's servers.
    pub runtime: Runtime,
    pub udp_sockets_made: AtomicU32,
    janitor: Child,
}

impl Sandbox {
    pub fn new(cni: Cni, stack: Stack) -> Result<Self> {
        static LABS: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "proxy-lab-{}-{}",
            process::id(),
            LABS.fetch_add(1, Ordering::Relaxed)
        );

        make_mounts_private().context("cannot make a mount namespace: the lab needs root")?;
        let mut open_files = getrlimit(Resource::Nofile);
        open_files.current = open_files.maximum;
        setrlimit(Resource::Nofile, open_files)?;

        let directory = Path::new(ROOT).join(&name);
        mount_new("tmpfs", &directory)?;
        fs::create_dir(directory.join("logs"))?;
        let cgroup = cgroup_root(&directory)?.join(name);
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_io()
            .build()?;
        let janitor = Command::new("sh")
            .args(["-c", JANITOR, "janitor"])
            .arg(&cgroup)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of Ctrl-C's reach.
            .process_group(0)
            .spawn()?;
        Ok(Self {
            directory,
            cgroup,
            cni,
            stack,
            runtime,
            udp_sockets_made: AtomicU32::new(0),
            janitor,
        })
    }

    pub fn new_cgroup(&self, name: &str) -> Result<PathBuf> {
        let path = self.cgroup.join(name);
        fs::create_dir_all(&path)
            .with_context(|| format!("cannot make the cgroup {}", path.display()))?;
        Ok(path)
    }

    pub fn logs(&self) -> PathBuf {
        self.directory.join("logs")
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the janitor's input first.
        _ = self.janitor.wait();
        _ = mount::unmount(&self.directory, UnmountFlags::DETACH);
    }
}

/// Makes the directory `path` and mounts a new file system on it.
pub(crate) fn mount_new(file_system: &str, path: &Path) -> Result<()> {
    fs::create_dir_all(path)?;
    mount::mount(file_system, path, file_system, MountFlags::empty(), None)
        .with_context(|| format!("cannot mount {file_system} on {}", path.display()))
}

/// Moves this thread, with the threads and processes that it starts, to its own mount namespace.
fn make_mounts_private() -> Result<()> {
    thread_local!(static PRIVATE: Cell<bool> = const { Cell::new(false) });
    if !PRIVATE.get() {
        // SAFETY: the table of file descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        mount_new("tmpfs", Path::new(ROOT))?;
        PRIVATE.set(true);
    }
    Ok(())
}

/// Prefers the machine's mount, because mounting cgroup v2 again resets its options for everyone.
fn cgroup_root(directory: &Path) -> Result<PathBuf> {
    for line in fs::read_to_string("/proc/thread-self/mounts")?.lines() {
        if let [_, path, "cgroup2", options, ..] = line.split(' ').collect::<Vec<_>>()[..]
            && options.starts_with("rw")
            && !path.starts_with(ROOT)
        {
            return Ok(path.into());
        }
    }
    let path = directory.join("cgroup");
    mount_new("cgroup2", &path)?;
    Ok(path)
}
