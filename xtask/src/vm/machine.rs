//! A QEMU guest with no network, whose root is this machine's files, read-only, under an overlay.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::packages::Kernel;
use crate::shell::run;

const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];
const TIME_LIMIT: &str = "60m";
const PASSED: &str = "The guest's command succeeded.";

/// The initramfs's `/init`.
const EARLY: &str = r#"#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mkdir -p /host /changes /root
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
/busybox mount -t tmpfs changes /changes
/busybox mkdir /changes/upper /changes/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /root
/busybox cp /busybox /late /command /root/
exec /busybox switch_root /root /bin/sh /late
"#;

/// What an init system would do, given `$MODULES`. It leaves process 1 to reap orphans.
const LATE: &str = r#"
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t bpf bpf /sys/fs/bpf
mount -t devtmpfs dev /dev
mount -t tmpfs run /run
mkdir -p /dev/pts /dev/shm /lib/modules
mount -t devpts devpts /dev/pts
mount --bind "$MODULES" /lib/modules
ip link set lo up
sh /command && echo "$PASSED"
/busybox poweroff -f
"#;

/// Boots `kernel`, and runs `command` in it as root. It must succeed.
pub fn run_in(kernel: &Kernel, busybox: &Path, command: &Command) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let initramfs = initramfs(scratch.path(), kernel, busybox, command)?;
    let mut qemu = Command::new("timeout")
        .args(["--foreground", TIME_LIMIT, "qemu-system-x86_64"])
        // Emulated even where KVM is offered, which inside another guest may not work.
        .args(["-accel", "tcg", "-cpu", "Nehalem"])
        .args([
            "-smp",
            "2",
            "-m",
            "4G",
            "-nodefaults",
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "stdio",
            "-no-reboot",
        ])
        .args([
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        ])
        .args([
            "-append",
            "console=ttyS0 loglevel=3 panic=-1 mitigations=off ebpf-proxy-guest",
            "-kernel",
        ])
        .args([&kernel.image(), Path::new("-initrd"), &initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        passed |= line == PASSED;
        println!("{line}");
    }
    let status = qemu.wait()?;
    ensure!(
        passed,
        "the tests on Linux {} failed, or took over {TIME_LIMIT} (QEMU: {status})",
        kernel.release
    );
    Ok(())
}

fn initramfs(
    scratch: &Path,
    kernel: &Kernel,
    busybox: &Path,
    command: &Command,
) -> Result<PathBuf> {
    let root = scratch.join("root");
    fs::create_dir_all(root.join("modules"))?;
    for (number, file) in kernel.module_files(&BOOT_MODULES)?.iter().enumerate() {
        let name = file.file_name().context("a module has no name")?.display();
        fs::copy(file, root.join(format!("modules/{number:02}-{name}")))?;
    }
    fs::copy(busybox, root.join("busybox"))?;
    let settings = format!(
        "MODULES={} PASSED={}",
        quoted(kernel.root.join("lib/modules")),
        quoted(PASSED)
    );
    for (name, script) in [
        ("init", EARLY.to_owned()),
        ("late", settings + LATE),
        ("command", script(command)),
    ] {
        fs::write(root.join(name), script)?;
        fs::set_permissions(root.join(name), fs::Permissions::from_mode(0o755))?;
    }
    let pack = "./busybox find modules -name '*.xz' -exec ./busybox unxz {} +
        ./busybox find . | ./busybox cpio -o -H newc > ../initramfs 2> /dev/null";
    run(Command::new("sh").args(["-ec", pack]).current_dir(root))?;
    Ok(scratch.join("initramfs"))
}

fn script(command: &Command) -> String {
    let settings = (command.get_envs())
        .map(|(name, value)| format!("{}={}", name.display(), quoted(value.unwrap_or_default())));
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(quoted);
    settings.chain(words).collect::<Vec<_>>().join(" ")
}

fn quoted(word: impl AsRef<Path>) -> String {
    format!(
        "'{}'",
        word.as_ref().display().to_string().replace('\'', r"'\''")
    )
}
