//! Following a real API server.

use crate::support::*;

matrix!(once:
    other_proxies_services_are_skipped(cluster()),
    a_relist_applies_what_was_missed(cluster()),
);

fn other_proxies_services_are_skipped(lab: &Lab) -> Result<()> {
    let (client, backend) = (&lab.nodes[0].pods[0], &lab.nodes[1].pods[0]);
    let no_address =
        json!({"clusterIP": null, "clusterIPs": null, "ipFamilies": null, "ipFamilyPolicy": null});
    let headless = Service::cluster_ip()
        .spec(json!({"clusterIP": "None", "clusterIPs": ["None"]}))
        .backends(&[backend]);
    let mut alias = Service::cluster_ip().objects(lab.stack()).remove(0);
    merge(&mut alias["spec"], &no_address);
    merge(
        &mut alias["spec"],
        &json!({"type": "ExternalName", "externalName": "example.org"}),
    );
    lab.write(&headless)?;
    lab.apply(&alias)?;

    let mut service = lab.create(Service::node_port().backends(&[backend]))?;
    all_reach(&paths(lab, &service), &[backend])?;
    let listed = lab.nodes[0].cli(&["services"])?;
    for name in [&json!(headless.name), &alias["metadata"]["name"]] {
        let name = format!("default/{}", name.as_str().context("no name")?);
        ensure!(
            !listed.split([' ', ':', '\n']).any(|word| word == name),
            "{name} is listed:\n{listed}"
        );
    }

    let label =
        json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "another"}}});
    lab.update(&mut service, |service| service.with(label))?;
    lab.channels()
        .try_for_each(|channel| client.fails(service.on_cluster_ip(channel), Failure::Unreachable))
}

fn a_relist_applies_what_was_missed(lab: &Lab) -> Result<()> {
    let [node, second, third] = &lab.nodes;
    let (old, new) = (&second.pods[0], &third.pods[0]);
    let steady = lab.create(Service::node_port().backends(&[old, new]))?;
    let shrunk = lab.create(Service::node_port().backends(&[new]).slice(
        "extra",
        [Endpoint::of(old)],
        json!({}),
    ))?;
    let deleted = lab.create(Service::cluster_ip().backends(&[old]))?;
    let created = Service::node_port().backends(&[new]);

    traffic::without_loss(&paths(lab, &steady), || {
        // The agent sleeps through the changes, and wakes to a server that no longer has their history.
        node.with_proxy(|agent| agent.signal(Signal::STOP))?;
        lab.api()?.stop();
        lab.api()?.start()?;
        deleted
            .objects(lab.stack())
            .iter()
            .try_for_each(|object| lab.remove(object))?;
        shrunk.objects(lab.stack())[1..3]
            .iter()
            .try_for_each(|extra| lab.remove(extra))?;
        lab.write(&created)?;
        lab.api()?.stop();
        lab.api()?.start()?;
        node.with_proxy(|agent| agent.signal(Signal::CONT))?;
        lab.settle()
    })?;
    all_reach(&paths(lab, &created), &[new])?;
    eventually(|| all_reach(&paths(lab, &shrunk), &[new]))?;
    eventually(|| {
        lab.channels().try_for_each(|channel| {
            node.pods[0].fails(deleted.on_cluster_ip(channel), Failure::Unreachable)
        })
    })
}
