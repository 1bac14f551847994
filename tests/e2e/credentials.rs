//! The kubeconfigs that kube-proxy takes, against a real API server.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

matrix!(once:
    a_renewed_certificate_of_version_1_is_taken_up(cluster().proxies(0)),
    a_token_may_come_from_a_file_or_a_plugin(cluster().proxies(0)),
);

/// Writes a kubeconfig in the lab's directory, and returns the flag for it. `null` removes a field.
fn kubeconfig_flag(lab: &Lab, cluster: Value, user: Value) -> Result<String> {
    let mut kubeconfig = lab.api()?.kubeconfig_for("");
    merge(&mut kubeconfig["clusters"][0]["cluster"], &cluster);
    merge(&mut kubeconfig["users"][0]["user"], &user);
    let path = lab.directory().join("kubeconfig");
    fs::write(&path, kubeconfig.to_string())?;
    Ok(format!("--kubeconfig={}", path.display()))
}

fn a_renewed_certificate_of_version_1_is_taken_up(lab: &Lab) -> Result<()> {
    let (node, api) = (&lab.nodes[0], lab.api()?);
    let (certificate, key) = ("client.crt", "client.key");
    let write = |name, text| fs::write(lab.directory().join(name), text);
    let (old, new) = (api.certify("nobody")?, api.certify("system:masters")?);
    write(certificate, old.0)?;
    write(key, old.1)?;
    let user = json!({"client-certificate": certificate, "client-key": key});
    node.start_proxy(&[&kubeconfig_flag(lab, json!({}), user)?])?;
    node.await_log(&["status 403", "User \"nobody\""])?;

    write(certificate, new.0)?;
    node.await_log(&["keeping the last good credentials", "does not belong"])?;
    write(key, new.1)?;
    lab.settle()
}

fn a_token_may_come_from_a_file_or_a_plugin(lab: &Lab) -> Result<()> {
    let (node, api) = (&lab.nodes[0], lab.api()?);
    let administrator: Value = serde_json::from_slice(&fs::read(api.kubeconfig())?)?;
    let token = administrator["users"][0]["user"]["token"].as_str();
    let token = token.context("no token")?;
    let file = lab.directory().join("token");
    let is_renewed = |flags: &[&str], renewed: String| {
        node.start_proxy(flags)?;
        node.await_log(&["status 401"])?;
        fs::write(&file, renewed)?;
        lab.settle()?;
        ensure!(node.metric(r#"rest_client_requests_total{code="401""#)? > 0.0);
        node.stop_proxy(Signal::TERM).map(drop)
    };

    fs::write(&file, "expired\n")?;
    let no_server = json!({"server": null, "certificate-authority-data": "", "proxy-url": ""});
    let kubeconfig = kubeconfig_flag(lab, no_server, json!({"tokenFile": "token"}))?;
    let mut unaided = node.proxy_command(&Proxy::agent(), &[&kubeconfig]);
    ensure_mentions(&complaint(node, &mut unaided)?, &["no server", "--master"])?;
    let master = format!("--master={}", api.address);
    is_renewed(&[&kubeconfig, &master], format!("{token}\r\n"))?;

    let plugin = lab.directory().join("plugin");
    fs::write(&plugin, format!("#!/bin/sh\ncat {}", file.display()))?;
    fs::set_permissions(&plugin, fs::Permissions::from_mode(0o700))?;
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin"});
    let credential =
        |token| json!({"kind": "ExecCredential", "status": {"token": token}}).to_string();
    fs::write(&file, credential("expired"))?;
    let unchecked = json!({"certificate-authority": null, "insecure-skip-tls-verify": true});
    let kubeconfig = kubeconfig_flag(lab, unchecked, json!({"exec": exec}))?;
    is_renewed(&[&kubeconfig], credential(token))
}
