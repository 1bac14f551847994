//! Reverse-path filters, policy routing, slow next hops, and devices with no Ethernet header.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use proxy_lab::address::{SPARE, Subnet};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{everyone_is_served, second_network};
use crate::support::*;

matrix!(everywhere: strict_reverse_path_filter);
matrix!(tc_and_xdp: replies_leave_by_the_card_that_requests_came_in_on, replies_pass_by_a_balancer_with_direct_return, pods_behind_a_tunnel, a_client_behind_a_tunnel);
matrix!(tc_and_xdp: replies_follow_the_routes_if_asked(lab().flag("--reply-by-routes")));

fn strict_reverse_path_filter(lab: &Lab) -> Result<()> {
    for node in &lab.nodes {
        node.sh("for setting in /proc/sys/net/ipv4/conf/all /proc/sys/net/ipv4/conf/default; do echo 1 > $setting/rp_filter; done")?;
    }
    everyone_is_served(lab)
}

/// As with AWS's VPC CNI: a pod's own traffic leaves by a second card, and a mark keeps replies to
/// NodePort clients on the first.
fn replies_leave_by_the_card_that_requests_came_in_on(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let (backend, second) = (&node.pods[1], second_network(lab)?);
    node.sh_per_family(|family| {
        let (ip, pod) = (family.pick("ip -4", "ip -6"), backend.ip[family]);
        format!(
            "{ip} route add default via {} table 2
            {ip} rule add priority 512 to {} lookup main
            {ip} rule add priority 1024 fwmark 0x80/0x80 lookup main
            {ip} rule add priority 1536 from {pod} lookup 2",
            second.ip[family],
            address::PODS.cidr(family),
        )
    })?;
    node.sysctl("ipv4/conf/eth0/rp_filter", 2)?;
    node.nft(
        r#"table inet vpc { chain marks {
            type filter hook prerouting priority mangle
            iifname "eth0" fib daddr . iif type local ct mark set ct mark | 0x80
            iifname "pod*" ct mark & 0x80 != 0 meta mark set meta mark | 0x80
        }; }"#,
    )?;
    for policy in ["Local", "Cluster"] {
        let service = lab.create(
            Service::node_port()
                .backends(&[backend])
                .spec(json!({"externalTrafficPolicy": policy})),
        )?;
        for channel in lab.channels() {
            lab.outside
                .reaches(service.on_node(node, channel), &[backend])
                .context(policy)?;
            second
                .reaches(service.on_node_address(SPARE.host(1), channel), &[backend])
                .context(policy)?;
        }
    }
    Ok(())
}

fn pods_behind_a_tunnel(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    with_tunnel(here, there, || {
        for (node, other) in [(here, 2), (there, 1)] {
            node.sh_per_family(|family| {
                format!(
                    "ip route replace {} dev tunnel",
                    Subnet::pods_of(other).cidr(family)
                )
            })?;
        }
        let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
        eventually(|| all_reach(&paths(lab, &service), &[&there.pods[0]]))?;
        tcp_paths(lab, &service)
            .iter()
            .try_for_each(|(client, request)| client.answer(request.size(200_000)).map(drop))
    })
}

fn a_client_behind_a_tunnel(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let client = lab.add_host("vpn-client", SPARE.host(2), None)?;
    with_tunnel(node, &client, || {
        client.sh_per_family(|family| format!("ip route add {} dev tunnel", node.ip[family]))?;
        let backends = every_kind_of_backend(lab);
        let (service, empty) = (
            lab.create(Service::node_port().backends(&backends))?,
            lab.create(Service::node_port())?,
        );
        for channel in lab.channels() {
            eventually(|| client.reaches(service.on_node(node, channel), &backends))?;
            client.fails(empty.on_node(node, channel), Failure::Refused)?;
        }
        Ok(())
    })
}

/// Runs `test` while the hosts are joined by tun devices named `tunnel`, as a VPN would join them.
fn with_tunnel(near: &Host, far: &Host, test: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let ends = [near.enter(open_tun)?, far.enter(open_tun)?];
    for (host, number) in [(near, 1), (far, 2)] {
        host.sh("ip link set tunnel mtu 1420")?;
        host.add_address("tunnel", SPARE.host(number), SPARE)?;
    }
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| copy_packets(&ends[0], &ends[1], &done));
        scope.spawn(|| copy_packets(&ends[1], &ends[0], &done));
        let outcome = scope.spawn(test).join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|cause| std::panic::resume_unwind(cause))
    })
}

fn open_tun() -> Result<File> {
    let tun = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    // A `struct ifreq`: the name, then the flags.
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..6].copy_from_slice(b"tunnel");
    request[libc::IFNAMSIZ..][..2]
        .copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the buffer is as large as the structure that the call reads and writes.
    let status = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    ensure!(
        status == 0,
        "cannot make a tun device: {}",
        io::Error::last_os_error()
    );
    Ok(tun)
}

fn copy_packets(mut from: &File, mut to: &File, done: &AtomicBool) -> io::Result<()> {
    let mut packet = [0; 2048];
    while !done.load(Ordering::Relaxed) {
        if poll(
            &mut [PollFd::new(from, PollFlags::IN)],
            Some(&Timespec {
                tv_sec: 0,
                tv_nsec: 50_000_000,
            }),
        )? > 0
        {
            let length = from.read(&mut packet)?;
            to.write_all(&packet[..length])?;
        }
    }
    Ok(())
}

/// The third node plays a balancer that forwards requests unchanged, and nothing else.
fn replies_pass_by_a_balancer_with_direct_return(lab: &Lab) -> Result<()> {
    let [node, there, balancer] = &lab.nodes;
    let service = lab.create(Service::load_balancer().backends(&[&there.pods[0]]))?;
    balancer.nft(format!(
        "table inet balancer {{
            chain through {{ type filter hook forward priority 0; ip daddr {} drop; ip6 daddr {} drop; }}
            chain out {{ type filter hook output priority 0; icmp type redirect drop; icmpv6 type nd-redirect drop; }}
        }}",
        lab.outside.ip[Family::V4],
        lab.outside.ip[Family::V6]
    ))?;
    for family in lab.families() {
        let address = service.on_balancer(family.udp()).to.ip();
        balancer.sh(format!(
            "ip route replace {address} via {}",
            node.ip[family]
        ))?;
        lab.outside.sh(format!(
            "ip route replace {address} via {}",
            balancer.ip[family]
        ))?;
    }
    for channel in lab.channels() {
        Held::open(&lab.outside, service.on_balancer(channel))?.check()?;
    }
    Ok(())
}

/// A balancer on a second NIC that only brings requests. Its client is on the first.
fn replies_follow_the_routes_if_asked(lab: &Lab) -> Result<()> {
    let (node, balancer) = (&lab.nodes[0], second_network(lab)?);
    let backends = every_kind_of_backend(lab);
    let service = lab.create(Service::load_balancer().backends(&backends))?;
    balancer.add_address("lo", lab.outside.ip, address::LAN)?;
    balancer.nft(r#"table inet one_way { chain in { type filter hook input priority 0; meta l4proto { tcp, udp } drop; }; }"#)?;
    lab.outside.nft("table inet seen { counter replies {}; chain in { type filter hook input priority 0; th sport 80 th dport 20000-20999 counter name replies drop; }; }")?;
    let mut ports = 20_000..;
    for family in lab.families() {
        let to = service.on_balancer(family.tcp()).to;
        balancer.sh(format!(
            "ip route add {} via {}",
            to.ip(),
            SPARE.host(1)[family]
        ))?;
        for port in ports.by_ref().take(20) {
            raw::send(
                &balancer,
                to.ip(),
                [raw::syn((lab.outside.ip[family], port).into(), to)?],
            )?;
        }
    }
    eventually(|| {
        let flows: Value =
            serde_json::from_str(&node.cli(&["flows", &service.name, "--output=json"])?)?;
        ensure_eq!(flows.as_array().map(Vec::len), Some(40));
        ensure!(
            counted(&lab.outside, "inet seen replies")? >= 40,
            "not all replies have come by the first NIC"
        );
        Ok(())
    })
}
