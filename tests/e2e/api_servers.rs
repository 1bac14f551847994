//! Several API servers, with no balancer in front of them.

use std::fs;
use std::net::SocketAddr;

use proxy_lab::address::LAN;

use crate::support::*;

matrix!(once:
    a_learnt_server_stands_in_now_and_at_the_next_start(cluster().proxies(0)),
    only_a_server_that_answers_and_verifies_is_used(cluster().proxies(0)),
);

/// Packets between the first node and `server` vanish. The lab's own still arrive.
fn silence(lab: &Lab, server: SocketAddr) -> Result<()> {
    let (node, ip, port) = (lab.nodes[0].ip[Family::V4], server.ip(), server.port());
    lab.router.nft(format!(
        "table inet silence {{
            chain in {{
                type filter hook input priority 0
                ip saddr {node} ip daddr {ip} tcp dport {port} drop
            }}
            chain out {{
                type filter hook output priority 0
                ip daddr {node} ip saddr {ip} tcp sport {port} drop
            }}
        }}"
    ))
}

fn a_learnt_server_stands_in_now_and_at_the_next_start(lab: &Lab) -> Result<()> {
    let (node, api) = (&lab.nodes[0], lab.api()?);
    let first = api.address;
    let second = SocketAddr::new(LAN.host(2)[Family::V4], first.port());
    lab.router.add_address("lan", LAN.host(2), LAN)?;
    let mut other = api.add_server(second.ip())?;
    let state = lab.directory().join("state");
    fs::create_dir(&state)?;
    let flag = format!("--state-path={}", state.display());
    start(lab, &[&flag])?;
    node.await_log(&[&second.to_string(), "stand in"])?;

    silence(lab, first)?;
    lab.settle()?;
    node.await_log(&["leaving", &first.to_string()])?;
    eventually(|| {
        ensure_mentions(
            &fs::read_to_string(state.join("api-servers"))?,
            &[&second.to_string()],
        )
    })?;

    restart(lab, Signal::KILL, &[])?;
    node.await_log(&["watching", &second.to_string()])?;

    // As after a reboot, with no pins.
    node.stop_proxy(Signal::TERM)?;
    node.cli(&["cleanup"])?;
    start(lab, &[&flag])?;
    node.await_log(&["watching", &second.to_string()])?;

    lab.router.nft("delete table inet silence")?;
    other.signal(Signal::KILL)?;
    lab.settle()?;
    node.await_log(&["leaving", &second.to_string()])?;

    node.stop_proxy(Signal::TERM)?;
    node.cli(&["cleanup", &flag])?;
    ensure_eq!(fs::read_dir(&state)?.count(), 0);
    ensure!(!node.pin_path.join("api_servers").is_symlink());
    Ok(())
}

fn only_a_server_that_answers_and_verifies_is_used(lab: &Lab) -> Result<()> {
    let (node, real) = (&lab.nodes[0], lab.api()?.address);
    let [refusing, silent, stranger] = [1, 2, 3].map(|port| SocketAddr::new(real.ip(), port));
    silence(lab, silent)?;
    start(lab, &[&format!("--master={refusing},{silent},{real}")])?;

    // It has the right names, from another authority, and prints what it is sent.
    let script = format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out crt -subj /CN=api \
            -addext subjectAltName=IP:{},DNS:kubernetes.default.svc -addext basicConstraints=CA:false
        exec openssl s_server -quiet -key key -cert crt -accept {stranger}",
        stranger.ip()
    );
    let mut command = lab.router.command("sh");
    command.args(["-ec", &script]).current_dir(lab.directory());
    let listener = lab.router.spawn("stranger", &mut command)?;
    eventually(|| ensure_mentions(&lab.router.sh("ss -Htln")?, &[&format!("{stranger} ")]))?;
    lab.apply(&json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"namespace": "default", "name": "more", "labels": {"kubernetes.io/service-name": "kubernetes"}},
        "addressType": "IPv4",
        "ports": [{"name": "https", "port": stranger.port()}],
        "endpoints": [{"addresses": [stranger.ip()]}],
    }))?;
    node.await_log(&[&format!("{stranger}/ cannot stand in")])?;

    lab.api()?.signal(Signal::STOP)?;
    node.await_log(&["none of the API servers", &format!("{stranger}/")])?;
    eventually(|| ensure_mentions(&listener.log()?, &["alert"]))?;
    lab.api()?.signal(Signal::CONT)?;
    lab.settle()?;
    let heard = listener.log()?;
    ensure!(!heard.contains("Bearer"), "{heard}");
    Ok(())
}
