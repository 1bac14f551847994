//! A QEMU guest with no network. It sees this machine's files, read-only, under `/host`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::packages::{self, Kernel};
use crate::architecture::Architecture;
use crate::setup;
use crate::shell::run;

const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];
/// QEMU translates a program anew for each address that it is loaded at, hence `norandmaps`.
const FOR_SPEED: &str = "mitigations=off init_on_alloc=0 norandmaps";
/// On a busy host the watchdog gives the TSC up, and patches the scheduler's code while the other CPU runs it,
/// which QEMU does not always survive.
const NO_CLOCK_WATCHDOG: &str = "tsc=reliable";
pub const TIME_LIMIT: &str = "60m";

/// The initramfs's `/init`, given `$ROOT`.
const EARLY: &str = r#"
set -e
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mkdir -p /host /changes /root
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
/busybox mount -t tmpfs changes /changes
/busybox mkdir /changes/upper /changes/work
/busybox mount -t overlay -o "lowerdir=/host$ROOT,upperdir=/changes/upper,workdir=/changes/work" root /root
/busybox mkdir -p /root/host
/busybox mount --bind /host /root/host
/busybox cp /busybox /late /script /root/
exec /busybox switch_root /root /bin/sh /late
"#;

/// What an init system would do, given `$MODULES`. It leaves process 1 to reap orphans.
const LATE: &str = r#"
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
mkdir -p /proc /sys /dev /run /tmp /lib/modules
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t bpf bpf /sys/fs/bpf
mount -t devtmpfs dev /dev
mount -t tmpfs run /run
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount --bind "/host$MODULES" /lib/modules
ip link set lo up
sh -e /script
/busybox poweroff -f
"#;

pub struct Machine {
    pub kernel: Kernel,
    /// The directory that the guest has for its root, under an overlay.
    root: PathBuf,
    busybox: PathBuf,
}

impl Machine {
    pub fn new(architecture: Architecture, series: &str, root: PathBuf) -> Result<Self> {
        let qemu = match architecture {
            Architecture::X86_64 => "qemu-system-x86",
            Architecture::Aarch64 => "qemu-system-arm",
        };
        setup::programs(&[
            (&format!("qemu-system-{architecture}"), qemu),
            ("cpio", "cpio"),
            ("depmod", "kmod"),
            ("unxz", "xz-utils"),
        ])?;
        let busybox = packages::unpacked(architecture, "busybox", &["busybox-static"])?;
        Ok(Self {
            kernel: Kernel::fetch(architecture, series)?,
            root,
            busybox: busybox.join("bin/busybox"),
        })
    }

    /// The command that boots the guest, runs `script` there as root, and powers it off. It prints
    /// the guest's console, and needs the directory `scratch` until the guest has booted.
    pub fn qemu(&self, scratch: &Path, script: &str) -> Result<Command> {
        let architecture = self.kernel.architecture;
        let (board, processor, console) = match architecture {
            Architecture::X86_64 => ("pc", "Nehalem", "ttyS0"),
            // Graviton2's and Ampere Altra's core.
            Architecture::Aarch64 => ("virt", "neoverse-n1", "ttyAMA0"),
        };
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", TIME_LIMIT])
            .arg(format!("qemu-system-{architecture}"))
            // Emulated even where KVM is offered, which inside another guest may not work.
            .args(["-accel", "tcg", "-machine", board, "-cpu", processor])
            .args(["-m", "4G", "-nodefaults", "-nic", "none"])
            .args(["-display", "none", "-serial", "stdio", "-no-reboot"])
            .arg("-virtfs")
            .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            .arg("-append")
            .arg(format!(
                "console={console} loglevel=3 panic=-1 {FOR_SPEED} {NO_CLOCK_WATCHDOG} ebpf-proxy-guest"
            ))
            .arg("-kernel")
            .arg(self.kernel.image())
            .arg("-initrd")
            .arg(self.initramfs(scratch, script)?)
            .stdin(Stdio::null());
        Ok(qemu)
    }

    fn initramfs(&self, scratch: &Path, script: &str) -> Result<PathBuf> {
        let root = tempfile::tempdir_in(scratch)?;
        let root = root.path();
        fs::create_dir(root.join("modules"))?;
        for (number, file) in self.kernel.module_files(&BOOT_MODULES)?.iter().enumerate() {
            let name = file.file_name().context("a module has no name")?.display();
            fs::copy(file, root.join(format!("modules/{number:02}-{name}")))?;
        }
        fs::copy(&self.busybox, root.join("busybox"))?;
        let early = format!("#!/busybox sh\nROOT={}{EARLY}", quoted(&self.root));
        let modules = quoted(self.kernel.root.join("lib/modules"));
        let late = format!("MODULES={modules}{LATE}");
        for (name, script) in [("init", &*early), ("late", &late), ("script", script)] {
            fs::write(root.join(name), script)?;
            fs::set_permissions(root.join(name), fs::Permissions::from_mode(0o755))?;
        }
        let pack = "find modules -name '*.xz' -exec unxz {} +
            find . | cpio --create --format=newc --quiet > ../initramfs";
        run(Command::new("sh").args(["-ec", pack]).current_dir(root))?;
        Ok(scratch.join("initramfs"))
    }
}

/// As one word for the shell.
pub fn quoted(word: impl AsRef<Path>) -> String {
    format!(
        "'{}'",
        word.as_ref().display().to_string().replace('\'', r"'\''")
    )
}
