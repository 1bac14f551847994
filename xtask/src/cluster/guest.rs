//! One of the two virtual machines: its disk, its link to the other, and a shell on it.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use proxy_lab::eventually;
use rustix::process::{Pid, Signal, kill_process};

use crate::shell::run;
use crate::vm::{Machine, quoted};

/// Runs what arrives on the serial port, but gives way to the pods. When that closes, the guest powers off.
const SHELL: &str = r#"
    modprobe -a virtio_console virtio_net virtio_blk ext4 crc32c_generic
    until [ -e /dev/vport*p1 ]; do sleep 0.1; done
    { printf '\0'; nice -n 10 sh; } <> "$(echo /dev/vport*p1)" >&0
"#;

pub struct Guest {
    /// 1 or 2.
    pub number: u8,
    qemu: Qemu,
    shell: BufReader<UnixStream>,
}

/// Ended when dropped.
struct Qemu(Child);

impl Drop for Qemu {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            // `timeout` passes this signal on.
            _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            _ = self.0.wait();
        }
    }
}

impl Guest {
    /// Both guests keep their files in `directory`. Only the disk outlasts a boot.
    pub fn boot(machine: &Machine, directory: &Path, number: u8) -> Result<Self> {
        let file = |number: u8, kind: &str| directory.join(format!("node{number}.{kind}"));
        let disk = file(number, "disk");
        if !disk.exists() {
            File::create(&disk)?.set_len(4 << 30)?;
            run(Command::new("mkfs.ext4").arg("-q").arg(&disk))?;
        }
        let [shell, link, peer] = [
            file(number, "shell"),
            file(number, "link"),
            file(3 - number, "link"),
        ];
        _ = fs::remove_file(&shell);
        let listener = UnixListener::bind(&shell)?;
        listener.set_nonblocking(true)?;

        let console = File::create(file(number, "console"))?;
        let [disk, shell, link, peer] = [&disk, &shell, &link, &peer].map(option);
        let mut qemu = machine.qemu(directory, SHELL)?;
        qemu.args(["-smp", "2", "-drive"])
            .arg(format!("file={disk},format=raw,if=virtio,cache=unsafe"))
            .args(["-chardev", &format!("socket,id=shell,path={shell}")])
            .args(["-device", "virtio-serial", "-device", "virtserialport,chardev=shell"])
            .arg("-netdev")
            .arg(format!("dgram,id=link,local.type=unix,local.path={link},remote.type=unix,remote.path={peer}"))
            .arg("-device")
            .arg(format!("virtio-net-pci,netdev=link,romfile=,mac=02:00:00:00:00:0{number}"));
        let qemu = Qemu(qemu.stdout(console).spawn().context("cannot start QEMU")?);
        let (shell, _) = eventually(|| Ok(listener.accept()?)).context("QEMU has not started")?;
        let mut guest = Self {
            number,
            qemu,
            shell: BufReader::new(shell),
        };
        guest.field().with_context(|| {
            let console = fs::read_to_string(file(number, "console"));
            format!("no boot:\n{}", console.unwrap_or_default())
        })?;
        Ok(guest)
    }

    /// Sets a variable for every later script.
    pub fn export(&mut self, name: &str, value: impl AsRef<Path>) -> Result<()> {
        Ok(writeln!(
            self.shell.get_ref(),
            "export {name}={}",
            quoted(value)
        )?)
    }

    /// Runs a script that stops at its first failure, and returns its standard output.
    pub fn sh(&mut self, script: &str) -> Result<String> {
        writeln!(
            self.shell.get_ref(),
            r"sh -ec {} < /dev/null 2> /run/errors; printf '\0%s\0' $?; cat /run/errors; printf '\0'",
            quoted(script)
        )?;
        let (output, status, errors) = (self.field()?, self.field()?, self.field()?);
        ensure!(
            status == "0",
            "on {self}, with status {status}:\n{script}\n{output}{errors}"
        );
        Ok(output)
    }

    /// No process is warned, and no pod is moved.
    pub fn power_off(&mut self) -> Result<()> {
        writeln!(self.shell.get_ref(), "exit")?;
        self.qemu.0.wait()?;
        Ok(())
    }

    /// What the shell prints up to its next NUL.
    fn field(&mut self) -> Result<String> {
        let mut field = Vec::new();
        self.shell.read_until(0, &mut field)?;
        ensure!(field.pop() == Some(0), "{self} has stopped");
        Ok(String::from_utf8_lossy(&field).into_owned())
    }
}

impl fmt::Display for Guest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "node{}", self.number)
    }
}

/// As the value of one of QEMU's options.
fn option(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string().replace(',', ",,")
}
