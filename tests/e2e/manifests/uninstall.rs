//! From kube-proxy to the agent and back by the documented commands, with real controllers. The test
//! stands in for the scheduler and for the first node's kubelet.

use std::fs;
use std::process::Command;

use super::{administer, as_administrator};
use crate::support::traffic::without_loss;
use crate::support::*;
use crate::takeover::handback::{ensure_state, state};
use crate::takeover::start_kube_proxy;

const PODS: &str = "/api/v1/namespaces/kube-system/pods";
const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";

fn start_controllers(lab: &Lab) -> Result<Process> {
    let mut command = lab.router.command("kube-controller-manager");
    command
        .arg(format!(
            "--kubeconfig={}",
            lab.api()?.kubeconfig().display()
        ))
        .args(["--leader-elect=false", "--secure-port=0"])
        .arg("--controllers=daemonset,job,garbagecollector");
    let controllers = lab.router.spawn("controllers", &mut command)?;
    for node in &lab.nodes {
        lab.set_node(
            node,
            json!({"metadata": {"labels": {"kubernetes.io/os": "linux"}}}),
        )?;
    }
    Ok(controllers)
}

/// Each with the node that its DaemonSet has made it for.
fn pods(lab: &Lab, name: &str) -> Result<Vec<(String, Value)>> {
    let selector = format!("labelSelector=app.kubernetes.io/name%3D{name}");
    let list = lab.api()?.get(&format!("{PODS}?{selector}"))?;
    let with_node = |pod: &Value| {
        let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let node = &required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0];
        (node.as_str().unwrap_or("node1").to_owned(), pod.clone())
    };
    let pods = list["items"].as_array().into_iter().flatten();
    Ok(pods.map(with_node).collect())
}

fn await_pods_on(lab: &Lab, name: &str, nodes: &[&str]) -> Result<()> {
    eventually(|| {
        let mut found: Vec<_> = pods(lab, name)?.into_iter().map(|(node, _)| node).collect();
        found.sort();
        ensure_eq!(found, nodes, "for {name}");
        Ok(())
    })
}

fn path_of(pod: &Value) -> String {
    format!("{PODS}/{}", pod["metadata"]["name"].as_str().unwrap_or(""))
}

/// Waits for the first node's pod, and binds it.
fn schedule(lab: &Lab, name: &str) -> Result<Value> {
    eventually(|| {
        let found = pods(lab, name)?
            .into_iter()
            .find(|(node, _)| node == "node1");
        let (node, pod) = found.with_context(|| format!("no pod of {name}"))?;
        let binding =
            json!({"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}});
        lab.api()?
            .request("POST", &format!("{}/binding", path_of(&pod)), &binding)?;
        Ok(pod)
    })
}

fn report(lab: &Lab, pod: &Value, status: Value) -> Result<()> {
    let path = format!("{}/status", path_of(pod));
    lab.api()?
        .request("PATCH", &path, &json!({"status": status}))
        .map(drop)
}

/// Waits until the pod is to stop, and says that it has.
fn await_deletion(lab: &Lab, pod: &Value) -> Result<()> {
    let (api, path) = (lab.api()?, path_of(pod));
    eventually(|| {
        ensure!(
            api.get(&path)?["metadata"]["deletionTimestamp"].is_string(),
            "{path} stays"
        );
        Ok(())
    })?;
    api.request("DELETE", &path, &json!({"gracePeriodSeconds": 0}))
        .map(drop)
}

/// A container's command line, on the first node.
fn command_of(lab: &Lab, container: &Value) -> Result<Command> {
    let (api, Proxy::Agent(program)) = (lab.api()?, Proxy::agent()) else {
        unreachable!()
    };
    let words = ["command", "args"].map(|key| container[key].as_array());
    let expand = |word: &str| {
        word.replace("$(NAMESPACE)", "kube-system")
            .replace("$(API_SERVER)", &format!("https://{}", api.address))
    };
    let mut command = lab.nodes[0].command(program);
    command.args(
        words
            .into_iter()
            .flatten()
            .flatten()
            .skip(1)
            .flat_map(Value::as_str)
            .map(expand),
    );
    Ok(command)
}

/// Returns the Job's pod and its process, which has only the rights of the Job's service account.
fn run_job(lab: &Lab) -> Result<(Value, Process)> {
    let pod = schedule(lab, "ebpf-proxy-uninstall")?;
    let token = administer(
        lab,
        "kubectl -n kube-system create token ebpf-proxy-uninstall",
    )?;
    let kubeconfig = lab.directory().join("service-account");
    fs::write(
        &kubeconfig,
        lab.api()?.kubeconfig_for(token.trim()).to_string(),
    )?;
    let mut command = command_of(lab, &pod["spec"]["containers"][0])?;
    command.arg("--kubeconfig").arg(kubeconfig);
    Ok((pod, lab.nodes[0].spawn("job", &mut command)?))
}

/// Returns the cleanup's pod and the process of its init container.
fn run_cleanup(lab: &Lab) -> Result<(Value, Process)> {
    let pod = schedule(lab, "ebpf-proxy-cleanup")?;
    let mut command = command_of(lab, &pod["spec"]["initContainers"][0])?;
    Ok((pod, lab.nodes[0].spawn("cleanup", &mut command)?))
}

fn finish(lab: &Lab, (pod, mut process): (Value, Process), status: Value) -> Result<()> {
    ensure!(process.wait()?.success(), "{}", process.log()?);
    report(lab, &pod, status)
}

fn create_kube_proxy(api: &ApiServer) -> Result<()> {
    let labels = json!({"app.kubernetes.io/name": "kube-proxy"});
    let pod = json!({"containers": [{"name": "kube-proxy", "image": "kube-proxy"}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let daemon_set = json!({"metadata": {"name": "kube-proxy"}, "spec": spec});
    api.request(
        "POST",
        KUBE_PROXY.trim_end_matches("/kube-proxy"),
        &daemon_set,
    )?;
    Ok(())
}

/// Waits for the Job to fail with these words.
fn ensure_stops(lab: &Lab, (pod, mut process): (Value, Process), words: &[&str]) -> Result<()> {
    ensure!(!process.wait()?.success(), "{}", process.log()?);
    ensure_mentions(&process.log()?, words)?;
    report(lab, &pod, json!({"phase": "Failed"}))
}

fn ensure_daemon_sets(lab: &Lab, names: &str) -> Result<()> {
    let listing = "kubectl get daemonsets -A -o 'jsonpath={.items[*].metadata.name}'";
    ensure_eq!(administer(lab, listing)?, names);
    Ok(())
}

fn ready() -> Value {
    json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
}

fn await_no_object_of_ours(lab: &Lab) -> Result<()> {
    eventually(|| {
        let kinds =
            "daemonsets,jobs,serviceaccounts,configmaps,secrets,clusterroles,clusterrolebindings";
        let objects = administer(lab, &format!("kubectl get {kinds} -A -o name"))?;
        let ours: Vec<_> = objects
            .lines()
            .filter(|it| it.contains("ebpf-proxy"))
            .collect();
        ensure!(ours.is_empty(), "{ours:?} are left");
        Ok(())
    })
}

#[test]
fn helm_moves_one_node_from_kube_proxy_and_back_with_no_lost_request() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let ([node, node2, _], api) = (&lab.nodes, lab.api()?);
        let _controllers = start_controllers(lab)?;
        create_kube_proxy(api)?;
        let service = lab.create(Service::node_port().backends(&[&node2.pods[0]]))?;
        let paths = tcp_paths(lab, &service);

        administer(lab, &format!(
            "helm install ebpf-proxy chart -n kube-system --set optIn=true,apiServer=https://{} --set 'extraArgs={{--pin-path={}}}'
            kubectl -n kube-system patch daemonset kube-proxy --patch-file=opt-in/kube-proxy.yaml
            kubectl label nodes node2 ebpf-proxy/disabled=true
            kubectl label nodes node1 node2 ebpf-proxy/enabled=true",
            api.address,
            node.pin_path.display()
        ))?;
        await_pods_on(lab, "ebpf-proxy", &["node1"])?;
        await_pods_on(lab, "kube-proxy", &["node2", "node3"])?;
        let agent = schedule(lab, "ebpf-proxy")?;
        start(lab, &[])?;

        let mut ours = Held::open_all(&paths)?;
        let mut command = as_administrator(lab, "helm uninstall ebpf-proxy -n kube-system")?;
        let mut helm = lab.router.spawn("helm", &mut command)?;
        let mut running = None;
        without_loss(&paths, || {
            let job = run_job(lab)?;
            eventually(|| ensure_mentions(&job.1.log()?, &["kube-proxy has no pod on node1"]))?;
            await_pods_on(lab, "ebpf-proxy-cleanup", &[])?;
            schedule(lab, "kube-proxy")?;
            let cleanup = run_cleanup(lab)?;
            await_deletion(lab, &agent)?;
            node.stop_proxy(Signal::TERM)?;
            let kube_proxy = start_kube_proxy(lab, "nftables", "nft", &service)?;
            eventually(|| ensure_mentions(&cleanup.1.log()?, &["open connections"]))?;
            running = Some((job, cleanup, kube_proxy));
            Ok(())
        })?;
        let (job, cleanup, _kube_proxy) = running.context("nothing was started")?;
        without_loss(&paths, || {
            ensure_mentions(&job.1.log()?, &["0 of 1 nodes are clean; still at work: node1"])?;
            Held::check_all(&mut ours)?;
            ours.into_iter().try_for_each(Held::finish)?;
            finish(lab, cleanup, ready())?;
            finish(lab, job, json!({"phase": "Succeeded"}))?;
            ensure!(helm.wait()?.success(), "{}", helm.log()?);
            Ok(())
        })?;
        ensure!(!node.pin_path.join("links").exists());
        let template = api.get(KUBE_PROXY)?["spec"]["template"].to_string();
        ensure!(!template.contains("ebpf-proxy") && template.contains("restartedAt"), "{template}");
        await_no_object_of_ours(lab)
    })
}

#[test]
fn kustomize_leaves_the_node_and_the_cluster_as_they_were() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let node = &lab.nodes[0];
        let _controllers = start_controllers(lab)?;
        let before = state(node)?;
        let argument = json!([{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": format!("--pin-path={}", node.pin_path.display())}]);
        administer(lab, &format!(
            "kubectl apply -k overlays/opt-in; kubectl apply -k pod-access
            kubectl -n kube-system patch daemonset ebpf-proxy --type=json -p '{argument}'
            kubectl -n kube-system annotate daemonset ebpf-proxy ebpf-proxy/force-uninstall=true
            kubectl label node node1 ebpf-proxy/enabled=true"
        ))?;
        await_pods_on(lab, "ebpf-proxy", &["node1"])?;
        let agent = schedule(lab, "ebpf-proxy")?;
        start(lab, &[])?;

        administer(lab, "kubectl apply -k uninstall")?;
        let (_, interrupted) = run_job(lab)?;
        let cleanup = run_cleanup(lab)?;
        await_deletion(lab, &agent)?;
        drop(interrupted);
        eventually(|| ensure_mentions(&cleanup.1.log()?, &["another proxy-agent is running"]))?;
        node.stop_proxy(Signal::TERM)?;
        finish(lab, cleanup, ready())?;
        ensure_state(node, &before)?;

        let (_, pod) = &pods(lab, "ebpf-proxy-uninstall")?[0];
        let mut again = command_of(lab, &pod["spec"]["containers"][0])?;
        output(again.arg("--kubeconfig").arg(lab.directory().join("service-account")))?;
        await_no_object_of_ours(lab)
    })
}

#[test]
fn applying_the_rendered_chart_only_installs() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let _controllers = start_controllers(lab)?;
        create_kube_proxy(lab.api()?)?;
        let server = lab.api()?.address;
        let apply = |flags| {
            let helm =
                format!("helm template chart -n kube-system --set apiServer=https://{server}");
            administer(lab, &format!("{helm} {flags} | kubectl apply -f -"))
        };
        apply("--dry-run=server")?;
        ensure_stops(lab, run_job(lab)?, &["nothing was removed", "--no-hooks"])?;
        ensure_daemon_sets(lab, "ebpf-proxy kube-proxy")?;

        let applied = apply("")?;
        ensure!(!applied.contains("uninstall"), "{applied}");
        await_pods_on(lab, "ebpf-proxy", &["node1", "node2", "node3"])
    })
}

#[test]
fn a_wrong_namespace_or_a_kube_proxy_that_is_turned_off_is_refused() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let (api, _controllers) = (lab.api()?, start_controllers(lab)?);
        create_kube_proxy(api)?;
        let off = json!({"spec": {"template": {"spec": {"nodeSelector": {"none": "true"}}}}});
        api.request("PATCH", KUBE_PROXY, &off)?;
        administer(
            lab,
            "helm template chart -n default --set apiServer=https://api | kubectl apply -f -",
        )?;
        administer(lab, "kubectl wait daemonset/ebpf-proxy --for=jsonpath={.status.desiredNumberScheduled}=3 --timeout=200s")?;
let uninstall = |flags: &[&str]| {
            let mut command = lab.router.command(agent_path());
            command
                .args(["cleanup", "cluster", "--kubeconfig"])
                .arg(api.kubeconfig())
                .args(flags);
            command
        };
        for (flag, words) in [
            ("--force", "Give --namespace=default"),
            ("--namespace=default", "selects no node"),
        ] {
            ensure_mentions(
                &complaint(&lab.router, &mut uninstall(&[flag]))?,
                &["nothing was removed", words],
            )?;
        }
        administer(
            lab,
            "kubectl get daemonset/ebpf-proxy clusterrolebinding/ebpf-proxy",
        )?;

        let _forced = lab.router.spawn(
            "forced",
            &mut uninstall(&["--namespace=default", "--force"]),
        )?;
        eventually(|| ensure_daemon_sets(lab, "ebpf-proxy-cleanup kube-proxy"))
    })
}

#[test]
fn with_no_kube_proxy_an_uninstall_needs_force_and_gives_way_to_an_install() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let [node, node2, _] = &lab.nodes;
        let _controllers = start_controllers(lab)?;
        let release = format!(
            "ebpf-proxy chart -n kube-system --set optIn=true,apiServer=https://{}",
            lab.api()?.address
        );
        administer(lab, &format!("helm install {release}; kubectl label node node1 ebpf-proxy/enabled=true"))?;
        let agent = schedule(lab, "ebpf-proxy")?;
        start(lab, &[])?;
        let service = lab.create(Service::node_port().backends(&[&node2.pods[0]]))?;
        let uninstall = || {
            let mut helm = as_administrator(lab, "helm uninstall ebpf-proxy -n kube-system")?;
            lab.router.spawn("helm", &mut helm)
        };

        let mut helm = uninstall()?;
        ensure_stops(lab, run_job(lab)?, &["nothing was removed", "no DaemonSet kube-system/kube-proxy"])?;
        ensure!(!helm.wait()?.success());
        ensure_daemon_sets(lab, "ebpf-proxy")?;

        administer(lab, &format!(
            "helm rollback ebpf-proxy 1 -n kube-system; helm upgrade {release} --set uninstall.force=true"
        ))?;
        let mut helm = uninstall()?;
        let job = run_job(lab)?;
        await_deletion(lab, &agent)?;
        node.stop_proxy(Signal::TERM)?;
        administer(lab, &format!("helm template {release} | kubectl apply -f -"))?;
        ensure_stops(lab, job, &["applied the DaemonSet ebpf-proxy again"])?;
        ensure!(!helm.wait()?.success());
        ensure_daemon_sets(lab, "ebpf-proxy")?;
        await_pods_on(lab, "ebpf-proxy-cleanup", &[])?;
        all_reach(&tcp_paths(lab, &service), &[&node2.pods[0]])
    })
}
