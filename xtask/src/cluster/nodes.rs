//! Kubernetes on the two guests. The first also runs the control plane.

use std::env::consts::ARCH;
use std::env::{self};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::guest::Guest;
use crate::architecture::Architecture;
use crate::dist::{self, Image};
use crate::shell::{announce, run, workspace};
use crate::vm::{self, Machine};
use crate::{build, setup};

/// The tag of the image that the cluster is upgraded to.
pub const NEXT_TAG: &str = "next";

/// What a node does at each boot. Each node has a range for its pods, and a route to the other's.
const BOOT: &str = r#"
    hostname node$NUMBER
    mount --make-rshared /
    mkdir /disk && mount /dev/vda /disk
    for directory in /var/lib/cni /var/lib/containerd /var/lib/etcd /var/lib/kubelet /var/log; do
        mkdir -p $directory /disk$directory && mount --bind /disk$directory $directory
    done
    modprobe -a br_netfilter nf_conntrack
    sysctl -qw net.ipv4.ip_forward=1
    ip link set eth0 up
    ip address add 192.0.2.$NUMBER/24 dev eth0
    ip route add 10.244.$((3 - NUMBER)).0/24 via 192.0.2.$((3 - NUMBER))
    # There is no such router, but a ClusterIP needs a route.
    ip route add default via 192.0.2.254
    : > /etc/resolv.conf
    mkdir -p /etc/cni/net.d /etc/kubernetes /opt/cni
    sed "s/NUMBER/$NUMBER/" "$FILES/bridge.conflist" > /etc/cni/net.d/bridge.conflist
    ln -s "$RUNTIME/usr/lib/cni" /opt/cni/bin
    ln -s "$(command -v kube-proxy)" /opt/kube-proxy
    containerd --config "$FILES/containerd.toml" >> /var/log/containerd.log 2>&1 &
    ctr --connect-timeout=10m version
"#;

/// With kube-proxy's DaemonSet, as kubeadm makes it.
const CONTROL_PLANE: &str = r#"
    start() { "$@" > "/var/log/$1.log" 2>&1 & }
    start etcd --data-dir=/var/lib/etcd/data --unsafe-no-fsync --heartbeat-interval=1000 --election-timeout=10000
    kubeadm init phase certs all --config="$FILES/kubeadm.yaml"
    kubeadm init phase kubeconfig super-admin --config="$FILES/kubeadm.yaml"
    cd /etc/kubernetes/pki
    start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=192.0.2.1 --allow-privileged \
        --enable-priority-and-fairness=false \
        --service-cluster-ip-range=10.96.0.0/16 --authorization-mode=RBAC --client-ca-file=ca.crt \
        --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --kubelet-preferred-address-types=InternalIP \
        --service-account-issuer=guest --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key
    timeout 10m sh -c 'until kubectl get --raw=/readyz; do sleep 15; done'
    kubeadm init phase addon kube-proxy --config="$FILES/kubeadm.yaml" --kubeconfig="$KUBECONFIG"
    kubectl -n kube-system patch daemonset kube-proxy --patch-file="$FILES/kube-proxy.yaml"
    start kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 --root-ca-file=ca.crt \
        --controllers=daemonset,deployment,replicaset,job,endpointslice,serviceaccount,root-ca-cert-publisher,nodelifecycle,garbagecollector \
        --node-monitor-grace-period=1h
    start kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0
"#;

const IMPORT: &str =
    r#"for image in "$IMAGES"/*.oci.tar; do ctr --namespace=k8s.io images import "$image"; done"#;

const KUBELET: &str = r#"
    kubelet --kubeconfig="$KUBECONFIG" --config="$FILES/kubelet.yaml" --node-ip=192.0.2.$NUMBER \
        --housekeeping-interval=10m >> /var/log/kubelet.log 2>&1 &
"#;

pub struct Cluster {
    pub nodes: [Guest; 2],
    parts: Parts,
}

/// What the nodes are made of.
struct Parts {
    machine: Machine,
    /// The files of containerd, runc and the CNI plugins.
    runtime: PathBuf,
    /// For the disks, the sockets, the images and our tools.
    scratch: TempDir,
}

impl Cluster {
    /// Boots the guests. [`Self::start`] makes nodes of them.
    pub fn boot(kernel: &str) -> Result<Self> {
        let parts = Parts::gather(kernel)?;
        announce(format!(
            "Booting Linux {} twice",
            parts.machine.kernel.release
        ));
        Ok(Self {
            nodes: [parts.boot(1)?, parts.boot(2)?],
            parts,
        })
    }

    pub fn start(&mut self) -> Result<()> {
        for node in &mut self.nodes {
            node.sh(IMPORT)?;
        }
        self.sh(CONTROL_PLANE)?;
        self.share_kubeconfig()?;
        for node in &mut self.nodes {
            node.sh(KUBELET)?;
        }
        Ok(())
    }

    /// Runs a script where `kubectl` and `helm` are set up.
    pub fn sh(&mut self, script: &str) -> Result<String> {
        self.nodes[0].sh(script)
    }

    pub fn reboot_second_node(&mut self) -> Result<()> {
        self.nodes[1].power_off()?;
        self.nodes[1] = self.parts.boot(2)?;
        self.share_kubeconfig()?;
        self.nodes[1].sh(KUBELET).map(drop)
    }

    fn share_kubeconfig(&mut self) -> Result<()> {
        let content = vm::quoted(self.sh("cat $KUBECONFIG")?);
        self.nodes[1].sh(&format!("echo {content} > $KUBECONFIG"))?;
        Ok(())
    }
}

impl Parts {
    fn gather(kernel: &str) -> Result<Self> {
        ensure!(ARCH == "x86_64", "the cluster needs an x86-64 machine");
        setup::test_tools()?;
        setup::programs(&[("mkfs.ext4", "e2fsprogs")])?;
        setup::kubernetes()?;
        setup::node_programs()?;
        setup::helm()?;
        let packages = ["containerd", "containernetworking-plugins", "runc"];
        let scratch = tempfile::tempdir()?;
        let agent =
            build::chosen_agent().unwrap_or_else(|| build::static_agent(Architecture::NATIVE))?;
        for name in ["proxy-agent", dist::PLUGIN] {
            fs::copy(&agent, scratch.path().join(name))?;
        }
        write_images(scratch.path(), &agent)?;
        Ok(Self {
            machine: Machine::new(Architecture::NATIVE, kernel, "/".into())?,
            runtime: vm::unpacked(Architecture::NATIVE, "containerd", &packages)?,
            scratch,
        })
    }

    fn boot(&self, number: u8) -> Result<Guest> {
        let mut node = Guest::boot(&self.machine, self.scratch.path(), number)?;
        let scratch = self.scratch.path().display();
        let (runtime, path) = (self.runtime.display(), env::var("PATH")?);
        node.export(
            "PATH",
            format!("{scratch}:{runtime}/usr/bin:{runtime}/usr/sbin:{path}"),
        )?;
        node.export("NUMBER", number.to_string())?;
        node.export("RUNTIME", &self.runtime)?;
        node.export("IMAGES", self.scratch.path())?;
        node.export("FILES", workspace().join("xtask/src/cluster/files"))?;
        node.export("MANIFESTS", workspace().join("manifests"))?;
        node.export("KUBECONFIG", "/etc/kubernetes/super-admin.conf")?;
        // The guests have memory to spare, and no time to collect garbage.
        node.export("GOGC", "400")?;
        node.sh(BOOT)?;
        Ok(node)
    }
}

/// The nodes can pull no image.
fn write_images(directory: &Path, agent: &Path) -> Result<()> {
    let agent = [(Architecture::NATIVE, fs::read(agent)?)];
    for tag in [crate::version::VERSION, NEXT_TAG] {
        let path = directory.join(format!("ebpf-proxy-{tag}.oci.tar"));
        fs::write(path, dist::image(tag, &agent)?)?;
    }

    let workload = directory.join("workload");
    announce("Building the workload");
    run(Command::new("rustc")
        .args(["--edition=2024", "-O", "-Ctarget-feature=+crt-static"])
        .args(["-Cstrip=symbols", "xtask/examples/workload.rs", "-o"])
        .arg(&workload)
        .current_dir(workspace()))?;
    let image = Image {
        name: "localhost/workload:lab",
        programs: &[(Architecture::NATIVE, fs::read(workload)?)],
        commands: &["workload"],
    };
    Ok(fs::write(
        directory.join("workload.oci.tar"),
        image.build()?,
    )?)
}
