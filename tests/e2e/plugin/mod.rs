//! `kubectl ebpf-proxy`, through the real API server.

mod kubelet;
mod scale;

use std::process::{Command, Output};
use std::sync::atomic::{AtomicBool, Ordering};

use self::kubelet::with_kubelets;
use crate::support::*;

const PLUGIN: &str = "kubectl-ebpf_proxy";

/// Makes a running pod, as the kubelet would leave it.
fn add_pod(lab: &Lab, name: &str, node: &str, ip: Addresses, patch: Value) -> Result<()> {
    let addresses = Vec::from_iter(lab.families().map(|family| json!({"ip": ip[family]})));
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "default", "name": name},
        "spec": {"nodeName": node, "containers": [{"name": "app", "image": "app"}]},
        "status": {"phase": "Running", "podIP": addresses[0]["ip"], "podIPs": addresses},
    });
    merge(&mut pod, &patch);
    lab.apply(&pod)
}

/// Its pod is named after `name`, and runs as the agent of `node`.
fn add_agent(lab: &Lab, name: &str, node: &Node) -> Result<()> {
    let pin_path = format!("--pin-path={}", node.pin_path.display());
    let patch = json!({
        "metadata": {"namespace": "kube-system", "labels": {"app.kubernetes.io/name": "ebpf-proxy"}},
        "spec": {"hostNetwork": true, "containers": [{"name": "proxy-agent", "image": "agent", "args": [pin_path]}]},
    });
    add_pod(lab, &format!("agent-{name}"), name, node.ip, patch)
}

fn install(lab: &Lab) -> Result<()> {
    std::os::unix::fs::symlink(agent_path(), lab.directory().join(PLUGIN))?;
    for node in &lab.nodes {
        add_agent(lab, &node.name, node)?;
        for pod in &node.pods {
            add_pod(lab, &pod.name, &node.name, pod.ip, json!({}))?;
        }
    }
    Ok(())
}

fn run_on(node: &Node, command: &[&str]) -> Result<Output> {
    let ["proxy-agent", arguments @ ..] = command else {
        anyhow::bail!("the image has no {command:?}");
    };
    Ok(node.command(agent_path()).args(arguments).output()?)
}

/// It runs outside the cluster.
fn plugin(lab: &Lab, words: &str) -> Result<Command> {
    let mut command = lab.outside.command(lab.directory().join(PLUGIN));
    command
        .env("KUBECONFIG", lab.api()?.kubeconfig())
        .args(words.split(' '));
    Ok(command)
}

/// On a busy machine a node that works may be slow.
fn ask(lab: &Lab, words: &str) -> Result<String> {
    output(plugin(lab, words)?.arg("--timeout=200s"))
}

fn ask_json(lab: &Lab, words: &str) -> Result<Value> {
    Ok(serde_json::from_str(&ask(
        lab,
        &format!("{words} --output=json"),
    )?)?)
}

/// The API server is slow to start, so one lab serves for all.
#[test]
fn it_shows_every_node() -> Result<()> {
    cluster().proxies(2).run(|lab| {
        install(lab)?;
        let is_silent = AtomicBool::new(false);
        let runtime = |pod: &str, command: &[&str]| {
            let node = lab
                .nodes
                .iter()
                .find(|it| pod.ends_with(&it.name))
                .context("no such pod")?;
            (!is_silent.load(Ordering::Relaxed))
                .then(|| run_on(node, command))
                .transpose()
        };
        with_kubelets(lab, &runtime, || {
            status(lab).context("status")?;
            flows_and_top(lab).context("flows and top")?;
            explain(lab).context("explain")?;
            rights(lab).context("rights")?;
            is_silent.store(true, Ordering::Relaxed);
            silence(lab).context("silence")
        })
    })
}

/// The third node's pod is there, and no agent has ever run in it.
fn status(lab: &Lab) -> Result<()> {
    for name in ["bare", "starting"] {
        lab.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}))?;
    }
    add_agent(lab, "starting", &lab.nodes[2])?;
    let starting = "/api/v1/namespaces/kube-system/pods/agent-starting";
    let waiting =
        json!({"name": "proxy-agent", "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
    lab.api()?.request(
        "PATCH",
        &format!("{starting}/status"),
        &json!({"status": {"containerStatuses": [waiting]}}),
    )?;

    // An agent gives the API server little time to answer it.
    eventually(|| {
        let text = complaint(&lab.outside, &mut plugin(lab, "status --timeout=200s")?)?;
        let rows = text
            .lines()
            .skip_while(|it| !it.starts_with("NODE"))
            .skip(1)
            .take(5);
        let rows =
            Vec::from_iter(rows.map(|it| Vec::from_iter(it.split_whitespace().take(2)).join(" ")));
        ensure_eq!(
            rows,
            [
                "node3 UNHEALTHY",
                "starting NO-ANSWER",
                "bare no-agent",
                "node1 healthy",
                "node2 healthy"
            ],
            "{text}"
        );
        ensure_mentions(
            &text,
            &["no agent is running", "CrashLoopBackOff", "2 of 4 nodes"],
        )
    })?;
    let told = eventually(|| ask_json(lab, "status --node=node1,node2"))?;
    ensure_eq!(
        json!([
            told["nodes"][1]["node"],
            told["nodes"][1]["healthy"],
            told["unanswered"]
        ]),
        json!(["node2", true, []])
    );
    lab.api()?.request(
        "DELETE",
        &format!("{starting}?gracePeriodSeconds=0"),
        &Value::Null,
    )?;
    Ok(())
}

fn flows_and_top(lab: &Lab) -> Result<()> {
    let [one, two, three] = &lab.nodes;
    let service = lab.create(Service::cluster_ip().backends(&[&three.pods[0]]))?;
    let request = service.on_cluster_ip(Family::V4.tcp()).size(1000);
    let _held = [
        Held::open(&one.pods[0], request)?,
        Held::open(&two.pods[1], request)?,
    ];
    one.pods[0].tally(request, 2)?;
    let name = &service.name;

    let told = ask_json(lab, &format!("flows {name}"))?;
    let open = told["flows"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|it| it["state"] == "established");
    let mut open = Vec::from_iter(open.map(|it| {
        json!([
            it["node"],
            it["clientPod"],
            it["backendPod"],
            it["frontend"]
        ])
    }));
    open.dedup();
    let row = |node, client| json!([node, client, "default/node3-pod0", request.to]);
    ensure_eq!(
        open,
        [
            row("node1", "default/node1-pod0"),
            row("node2", "default/node2-pod1")
        ],
        "{told:#}"
    );
    ensure_eq!(told["unanswered"][0]["node"], "node3");
    ensure_mentions(&told["unanswered"].to_string(), &["no agent has pinned"])?;
    let table = ask(
        lab,
        &format!("flows default/{name} --node=node2 --protocol=tcp"),
    )?;
    ensure_mentions(&table, &["default/node2-pod1:", "default/node3-pod0:8000"])?;
    ensure!(!table.contains("node1"), "{table}");

    let told = ask_json(lab, &format!("top {name} --count=1"))?;
    let busiest = &told["rows"][0];
    ensure_eq!(
        json!(
            [
                "clientPod",
                "backendPod",
                "connections",
                "open",
                "failures",
                "bytesSent"
            ]
            .map(|key| &busiest[key])
        ),
        json!([
            "default/node1-pod0",
            "default/node3-pod0",
            3,
            1,
            0,
            3 * 1004
        ]),
        "{told:#}"
    );
    ensure!(
        busiest["bytesReceived"].as_u64() > Some(3000)
            && busiest["connectMicroseconds"].as_u64() > Some(0),
        "{told:#}"
    );

    let closed = Service::cluster_ip().ports(Port::tcp_and_udp(80, 9));
    let closed = lab.create(closed.backends(&[&three.pods[1]]))?;
    eventually(|| {
        two.pods[0].fails(closed.on_cluster_ip(Family::V4.tcp()), Failure::Refused)?;
        let tables = ask(lab, "top --protocol=tcp --count=2 --interval=1s --limit=1")?;
        let failures = tables
            .lines()
            .filter(|it| it.starts_with("default/node2-pod0") && it.contains(&closed.name));
        ensure_eq!(failures.count(), 2, "{tables}");
        Ok(())
    })
}

fn explain(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    let service = Service::cluster_ip().families(&[Family::V4]);
    let service = lab.create(service.backends(&[&there.pods[0]]))?;
    let (client, request) = (&here.pods[1], service.on_cluster_ip(Family::V4.tcp()));
    let words = format!("explain default/{}:tcp --from={client}", service.name);
    let (address, pods) = (
        client.ip[Family::V4],
        address::Subnet::pods_of(1).cidr(Family::V4),
    );

    let backend = there.pods[0].ip[Family::V4];

    eventually(|| {
        let text = ask(lab, &words)?;
        ensure_mentions(
            &text,
            &["served: default/node1-pod1 on node1", "node2  firewall"],
        )
    })?;
    for (make, undo, cause) in [
        (
            format!("iptables -A FORWARD -s {address} -j DROP"),
            "iptables -F FORWARD".to_owned(),
            "on node2, the firewall drops",
        ),
        (
            format!("ip route del {pods}"),
            format!("ip route add {pods} via {}", here.ip[Family::V4]),
            "on node2, no route back to the client",
        ),
        (
            format!("ip route del {backend}"),
            format!("ip route add {backend} dev pod0"),
            "on node2, no route to the backend",
        ),
    ] {
        there.sh(make)?;
        client.fails(request, Failure::TimedOut)?;
        let told = ask_json(lab, &words)?;
        ensure_eq!(told["outcome"], "failing", "{told:#}");
        ensure_mentions(&told["cause"].to_string(), &[cause])
            .with_context(|| format!("{told:#}"))?;
        there.sh(undo)?;
    }

    ensure_eq!(
        ask_json(
            lab,
            &format!("explain default/none --from=default/{client}")
        )?["outcome"],
        "untouched"
    );
    for (words, error) in [
        (
            "explain default/web --from=nobody",
            "no pod nobody in default",
        ),
        ("explain default/web --from=a/b/c", "no pod's name"),
        ("explain 10.0.0.1:80 --from=node1-pod0", "NAMESPACE/NAME"),
        ("status --agent-namespace=default", "--agent-namespace"),
    ] {
        ensure_mentions(
            &complaint(&lab.outside, &mut plugin(lab, words)?)?,
            &[error],
        )?;
    }
    Ok(())
}

/// With the role that the docs give, and with less.
fn rights(lab: &Lab) -> Result<()> {
    let grant = |rules: Value| {
        let (version, metadata) = (
            "rbac.authorization.k8s.io/v1",
            json!({"namespace": "kube-system", "name": "operator"}),
        );
        lab.apply(
            &json!({"apiVersion": version, "kind": "Role", "metadata": metadata, "rules": rules}),
        )?;
        lab.apply(&json!({
            "apiVersion": version, "kind": "RoleBinding", "metadata": metadata,
            "roleRef": {"kind": "Role", "name": "operator"}, "subjects": [{"kind": "User", "name": "ada"}],
        }))
    };
    let rule =
        |resource, verbs| json!({"apiGroups": [""], "resources": [resource], "verbs": verbs});
    let (list, exec) = (
        rule("pods", json!(["list"])),
        rule("pods/exec", json!(["get", "create"])),
    );
    let words = "flows --as=ada --node=node1 --timeout=200s";
    let is_refused = |what| {
        eventually(|| {
            ensure_mentions(
                &complaint(&lab.outside, &mut plugin(lab, words)?)?,
                &["ada", what],
            )
        })
    };
    is_refused("cannot list the agents' pods")?;
    grant(json!([list]))?;
    is_refused("pods/exec")?;
    grant(json!([list, exec]))?;
    eventually(|| {
        let done = plugin(lab, words)?.output()?;
        ensure_mentions(&String::from_utf8(done.stderr)?, &["pods are not named"])?;
        ensure_mentions(
            &String::from_utf8(done.stdout)?,
            &[&lab.nodes[0].pods[0].ip[Family::V4].to_string()],
        )
    })
}

fn silence(lab: &Lab) -> Result<()> {
    let text = complaint(&lab.outside, &mut plugin(lab, "flows --timeout=1500ms")?)?;
    ensure_mentions(
        &text,
        &[
            "0 of 3 done",
            "no answer from node1, node2, node3: no answer in 1.5s",
        ],
    )
}
