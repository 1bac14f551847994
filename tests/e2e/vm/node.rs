//! The guest itself as a node: a real control plane, kubelet and containerd, and no kube-proxy.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use proxy_lab::{eventually_within, output};

use super::only_in_the_guest;

/// Emulation is slow.
const WAIT: Duration = Duration::from_secs(600);
const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/e2e/vm");
const AGENT: &str = "localhost/ebpf-proxy";

/// Everything runs until the guest powers off.
const START: &str = r#"
    hostname guest
    mount --make-rshared /
    for directory in /var/lib/containerd /var/lib/kubelet /var/lib/etcd /var/log; do
        mkdir -p $directory && mount -t tmpfs state $directory
    done
    modprobe -a br_netfilter nf_conntrack
    sysctl -qw net.ipv4.ip_forward=1
    ip link add eth0 up type dummy
    ip address add 192.0.2.1/24 dev eth0
    ip route add default via 192.0.2.254
    : > /etc/resolv.conf
    mkdir -p /etc/cni/net.d /opt/cni
    cp "$HERE/bridge.conflist" /etc/cni/net.d
    ln -s "$LAB_RUNTIME/usr/lib/cni" /opt/cni/bin

    start() { "$@" > "/var/log/$1.log" 2>&1 & }
    start containerd --config "$HERE/containerd.toml"
    start etcd --data-dir=/var/lib/etcd/data --heartbeat-interval=1000 --election-timeout=10000
    kubeadm init phase certs all --config="$HERE/kubeadm.yaml"
    kubeadm init phase kubeconfig super-admin --config="$HERE/kubeadm.yaml"
    cd /etc/kubernetes/pki
    start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=192.0.2.1 --allow-privileged \
        --service-cluster-ip-range=10.96.0.0/16 --authorization-mode=RBAC --client-ca-file=ca.crt \
        --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --kubelet-preferred-address-types=InternalIP \
        --service-account-issuer=guest --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key
    ctr --namespace=k8s.io images import "$LAB_WORKLOAD_IMAGE"
    ctr --namespace=k8s.io images import "$LAB_AGENT_IMAGE"
    for attempt in $(seq 100); do kubectl get --raw=/readyz && break; sleep 3; done
    start kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 --root-ca-file=ca.crt \
        --controllers=daemonset,deployment,replicaset,endpointslice,serviceaccount,root-ca-cert-publisher,nodelifecycle \
        --node-monitor-grace-period=1h
    start kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0
    start kubelet --kubeconfig="$KUBECONFIG" --config="$HERE/kubelet.yaml" --node-ip=192.0.2.1
"#;

fn sh(script: &str) -> Result<String> {
    let runtime = env::var("LAB_RUNTIME").context("LAB_RUNTIME is not set")?;
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", script])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
        .env(
            "PATH",
            format!("{runtime}/usr/bin:{runtime}/usr/sbin:{}", env::var("PATH")?),
        )
        .env("KUBECONFIG", "/etc/kubernetes/super-admin.conf")
        .env("HERE", HERE);
    output(&mut shell)
}

fn step(name: &str, script: &str) -> Result<String> {
    println!("{name}");
    sh(script).with_context(|| name.to_owned())
}

/// The client's requests so far: how many were answered, and how many failed.
fn requests() -> Result<(usize, usize)> {
    let pods = fs::read_dir("/var/log/pods")?.flatten();
    let client = pods
        .map(|pod| pod.path())
        .find(|pod| pod.to_string_lossy().contains("default_client_"));
    let log = fs::read_to_string(
        client
            .context("the client has not started")?
            .join("client/0.log"),
    )?;
    Ok((log.matches(" web-").count(), log.matches("FAILED").count()))
}

/// Waits for more answers, and returns the failures so far.
fn keeps_serving() -> Result<usize> {
    let before = requests().map_or(0, |(answered, _)| answered);
    eventually_within(WAIT, || {
        let (answered, failed) = requests()?;
        ensure!(
            answered >= before + 20,
            "{answered} answers and {failed} failures"
        );
        Ok(failed)
    })
}

fn scenario() -> Result<()> {
    const ROLLED_OUT: &str =
        "kubectl -n kube-system rollout status daemonset/ebpf-proxy --timeout=10m";
    step("starting the node", START)?;
    let install = "kubectl -n kube-system create configmap ebpf-proxy \
            --from-literal=apiServer=https://192.0.2.1:6443 --from-literal=clusterCIDR=10.244.0.0/16
        kubectl wait --for=create node/guest --timeout=10m
        kubectl wait --for=condition=Ready node/guest --timeout=10m
        kubectl apply -k manifests
        kubectl wait --for=create serviceaccount/default --timeout=10m
        kubectl apply -f $HERE/workload.yaml";
    step("installing", &format!("{install}\n{ROLLED_OUT}"))?;
    let failed_before = keeps_serving()?;
    let size = sh(
        "cat /proc/sys/net/netfilter/nf_conntrack_max /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established",
    )?;
    ensure!(
        size == "131072\n86400\n",
        "the pod has not set the conntrack sysctls: {size}"
    );

    let overlay =
        "kubeadm init phase addon kube-proxy --config=$HERE/kubeadm.yaml --kubeconfig=$KUBECONFIG
        kubectl -n kube-system delete daemonset kube-proxy
        kubectl apply -k manifests/overlays/kubeadm";
    step(
        "rolling to the kubeadm overlay",
        &format!("{overlay}\n{ROLLED_OUT}"),
    )?;
    let tools = "kubectl -n kube-system exec daemonset/ebpf-proxy --";
    let seen = step(
        "looking inside",
        &format!("{tools} proxy-agent services; kubectl -n kube-system logs daemonset/ebpf-proxy"),
    )?;
    ensure!(
        seen.contains("default/web") && !seen.contains("WARN"),
        "{seen}"
    );
    let failed = keeps_serving()? - failed_before;
    println!(
        "{} requests were answered, and {failed} failed",
        requests()?.0
    );
    ensure!(failed == 0, "the roll lost requests");

    let version = env!("CARGO_PKG_VERSION");
    let rollback = format!(
        "kubectl label node guest ebpf-proxy/disabled=true
        kubectl -n kube-system wait --for=delete pod -l app.kubernetes.io/name=ebpf-proxy --timeout=10m
        kubectl debug node/guest --profile=sysadmin --image={AGENT}:{version} --attach -- \
            proxy-agent cleanup --drain=5s --pin-path=/host/sys/fs/bpf/ebpf-proxy"
    );
    step("rolling back", &rollback)?;
    eventually_within(WAIT, || {
        ensure!(
            !Path::new("/sys/fs/bpf/ebpf-proxy/frontends_v4").exists(),
            "the pins are still there"
        );
        ensure!(
            requests()?.1 > failed_before,
            "something else serves the Service"
        );
        Ok(())
    })
}

#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn the_shipped_daemon_set_serves_pods_through_a_roll_and_a_rollback() -> Result<()> {
    only_in_the_guest()?;
    scenario().inspect_err(|_| {
        let state = sh("tail -n 20 /var/log/*.log /var/log/pods/*/*/*.log || true; kubectl get pods,events -A || true");
        eprintln!("{}", state.unwrap_or_default());
    })
}
