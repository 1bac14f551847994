//! Starting from a `KubeProxyConfiguration`.

use std::fs;

use proxy_lab::address::PODS;

use crate::support::*;

matrix!(once:
    the_file_wins_over_flags_and_says_so(cluster().proxies(0)),
    a_bad_value_stops_the_start(lab().proxies(0)),
    conntrack_timeouts_are_set_or_left_alone(lab().proxies(0)),
    gates_turn_external_ips_and_node_hints_off(lab()),
);

/// Writes the file as an editor on Windows would, and returns the flag for it.
fn config_flag(lab: &Lab, fields: &str) -> Result<String> {
    let path = lab.directory().join("config.conf");
    let head = "\u{feff}# From kubeadm\napiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
    // The size of the conntrack table is the machine's, so every file must leave it alone.
    fs::write(
        &path,
        format!("{head}conntrack: {{maxPerCore: 0, min: null, udpTimeout: 0s}}\n{fields}\n")
            .replace('\n', "\r\n"),
    )?;
    Ok(format!("--config={}", path.display()))
}

fn the_file_wins_over_flags_and_says_so(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let fields = [
        format!(
            "clientConnection: {{kubeconfig: {}, qps: 0, contentType: ''}}",
            lab.api()?.kubeconfig().display()
        ),
        format!("clusterCIDR: {}", PODS.cidrs(lab.stack()).join(",")),
        "mode: ipvs\nipvs: {scheduler: '', syncPeriod: 0s}\niptables: {masqueradeAll: true}"
            .to_owned(),
        "nodePortAddresses: null\nmetricsBindAddress: ''\nfavouriteColour: blue".to_owned(),
    ];
    start(
        lab,
        &[
            &config_flag(lab, &fields.join("\n"))?,
            "--masquerade-all=false",
            "--v=2",
        ],
    )?;
    node.await_log(&["--masquerade-all"])?;
    node.await_log(&["favouriteColour"])?;

    let service = lab.create(Service::cluster_ip().backends(&there.pods.each_ref()))?;
    for channel in lab.channels() {
        let request = service.on_cluster_ip(channel);
        // In IPVS mode, no scheduler means round robin.
        ensure_eq!(
            node.pods[0]
                .tally(request, 100)?
                .into_values()
                .collect::<Vec<_>>(),
            [50, 50]
        );
        ensure_eq!(
            node.pods[0].answer(request)?.client.ip(),
            node.ip[channel.family]
        );
    }
    Ok(())
}

fn a_bad_value_stops_the_start(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    for (fields, words) in [
        (
            "detectLocalMode: Sometimes",
            ["detectLocalMode", "NodeCIDR"],
        ),
        (
            "mode: ipvs\nipvs: {scheduler: lblc}",
            ["ipvs.scheduler", "lblc"],
        ),
    ] {
        let mut agent = node.proxy_command(&Proxy::agent(), &[config_flag(lab, fields)?]);
        ensure_mentions(&complaint(node, &mut agent)?, &words)?;
    }
    Ok(())
}

fn conntrack_timeouts_are_set_or_left_alone(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    node.sysctl("netfilter/nf_conntrack_tcp_timeout_close_wait", 77)?;
    start(
        lab,
        &[
            "--conntrack-tcp-timeout-established=2h",
            "--conntrack-tcp-timeout-close-wait=0",
        ],
    )?;
    let timeouts = node.sh("cd /proc/sys/net/netfilter; cat nf_conntrack_tcp_timeout_established nf_conntrack_tcp_timeout_close_wait")?;
    ensure_eq!(timeouts, "7200\n77\n");
    Ok(())
}

fn gates_turn_external_ips_and_node_hints_off(lab: &Lab) -> Result<()> {
    let [node, second, third] = &lab.nodes;
    let (client, near, far) = (&node.pods[0], &second.pods[0], &third.pods[0]);
    let hinted = |pod, node: &Node| {
        Endpoint::of(pod).with(json!({"hints": {"forNodes": [{"name": node.name}]}}))
    };
    let service = lab.create(
        Service::cluster_ip()
            .with_external_ip()
            .endpoints([hinted(near, node), hinted(far, third)]),
    )?;
    lab.channels()
        .try_for_each(|channel| client.reaches(service.on_external_ip(channel), &[near]))?;

    let gates = "AllowServiceExternalIPs=false,PreferSameTrafficDistribution=false";
    restart(lab, Signal::TERM, &[&format!("--feature-gates={gates}")])?;
    node.await_log(&[&service.name, "AllowServiceExternalIPs"])?;
    lab.channels().try_for_each(|channel| {
        client.fails(service.on_external_ip(channel), Failure::Unreachable)?;
        client.reaches(service.on_cluster_ip(channel), &[near, far])
    })
}
