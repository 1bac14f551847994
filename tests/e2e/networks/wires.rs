//! What NICs, switches and neighbours do to a packet.

use std::io::Write;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use crate::support::*;

matrix!(tc_and_xdp:
    a_refusal_is_right_whoever_finishes_checksums,
    a_frame_of_another_vlan_is_not_served,
    a_quiet_next_hop_with_a_new_mac_is_found_again,
    an_alias_that_is_not_utf8_changes_nothing,
);

matrix!(once: a_nic_keeps_vlan_tags_in_the_frame_for_as_long_as_it_has_xdp(lab().flag("--xdp=native")));

fn a_refusal_is_right_whoever_finishes_checksums(lab: &Lab) -> Result<()> {
    let (node, pod) = (&lab.nodes[0], &lab.nodes[0].pods[0]);
    let empty = lab.create(Service::node_port())?;
    for (there, back) in [("on", "on"), ("on", "off"), ("off", "off"), ("off", "on")] {
        pod.sh(format!("ethtool --offload eth0 tx {there}"))?;
        node.sh(format!(
            "for device in pod0 eth0; do ethtool --offload $device tx {back}; done"
        ))?;
        for (client, request) in paths(lab, &empty) {
            for size in [0, 1, 300, 1200] {
                client
                    .fails(request.size(size), Failure::Refused)
                    .with_context(|| format!("offload {there} and {back}"))?;
            }
            // Netfilter, which refuses the node's own, sends no error for a GSO packet.
            if request.transport == Transport::Udp && there == "on" && client.name != node.name {
                let mut connection = client.connect(request.size(4000))?;
                segment(&connection, 1000)?;
                ensure_eq!(
                    connection.ask().err(),
                    Some(Failure::Refused),
                    "for {client} to {request} with GSO"
                );
            }
        }
    }
    Ok(())
}

/// Has the socket hand over each write as one GSO packet.
fn segment(connection: &Connection, size: libc::c_int) -> Result<()> {
    let (socket, len) = (connection.socket.as_raw_fd(), size_of_val(&size) as u32);
    // SAFETY: the pointer is valid for that length.
    let status = unsafe {
        libc::setsockopt(
            socket,
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            (&raw const size).cast(),
            len,
        )
    };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(())
}

/// The switch takes the tag out of the frame, and hands it over beside it as a NIC does.
fn a_frame_of_another_vlan_is_not_served(lab: &Lab) -> Result<()> {
    only_untagged_frames_are_served(lab, 1)
}

fn a_nic_keeps_vlan_tags_in_the_frame_for_as_long_as_it_has_xdp(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let strips = |expected: &str| {
        eventually(|| {
            let lines = ["rx-vlan-offload", "rx-vlan-stag-hw-parse"]
                .map(|name| format!("{name}: {expected}"));
            ensure_mentions(
                &node.sh("ethtool --show-offload eth0")?,
                &lines.each_ref().map(String::as_str),
            )
        })
    };
    strips("off")?;
    node.sh("ethtool --offload eth0 rxvlan on")?;
    strips("off")?;
    // A veth has no say in that: it gets a tag as its other end sends it.
    lab.router
        .sh(format!("ethtool --offload {} txvlan off", node.name))?;
    let in_xdp = || node.metric("ebpf_proxy_packets_total{hook=\"xdp\"");
    // Only the wait for the fast path is repeated, and not a failure.
    eventually(|| {
        let (before, outcome) = (in_xdp()?, only_untagged_frames_are_served(lab, 20));
        ensure!(
            outcome.is_err() || in_xdp()? > before + 40.0,
            "too few took XDP"
        );
        Ok(outcome)
    })??;

    restart(lab, Signal::TERM, &["--xdp=off"])?;
    strips("on")?;
    restart(lab, Signal::TERM, &["--xdp=generic"])?;
    strips("off")?;
    node.stop_proxy(Signal::TERM)?;
    node.cli(&["cleanup"])?;
    strips("on")
}

/// In each round a tagged frame comes ahead of an untagged one, and all have one tuple.
fn only_untagged_frames_are_served(lab: &Lab, rounds: usize) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    let mac = |host: &Host| {
        let text = host.sh("ip -json link show eth0 | jq -r '.[0].address'")?;
        text.trim()
            .split(':')
            .map(|byte| Ok(u8::from_str_radix(byte, 16)?))
            .collect::<Result<Vec<_>>>()
    };
    let macs = [mac(node)?, mac(&lab.outside)?].concat();
    for family in lab.families() {
        let to = service.on_node(node, family.udp()).to;
        let socket = lab
            .outside
            .enter(|| Ok(UdpSocket::bind(SocketAddr::new(lab.outside.ip[family], 0))?))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut wire = raw::wire(&lab.outside, "eth0")?;
        for _ in 0..rounds {
            for (tag, payload) in [(&[0x81, 0, 0, 100][..], b"tagged!!"), (&[], b"untagged")] {
                let packet = raw::udp(socket.local_addr()?, to, payload)?;
                wire.write_all(
                    &[
                        &macs[..],
                        tag,
                        &family.pick(0x0800_u16, 0x86dd).to_be_bytes(),
                        &packet,
                    ]
                    .concat(),
                )?;
            }
            let mut reply = [0; 200];
            let len = socket.recv(&mut reply)?;
            ensure!(
                reply[..len].ends_with(b"untagged"),
                "the tagged frame was served"
            );
        }
    }
    Ok(())
}

fn a_quiet_next_hop_with_a_new_mac_is_found_again(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    for family in ["ipv4", "ipv6"] {
        node.sysctl(&format!("{family}/neigh/eth0/delay_first_probe_time"), 1)?;
        node.sysctl(&format!("{family}/neigh/eth0/retrans_time_ms"), 100)?;
    }
    for family in lab.families() {
        let request = service.on_node(node, family.udp()).impatient();
        let mut held = eventually(|| Held::open(&lab.outside, request))?;
        node.sh(format!(
            "ip neighbour replace {} dev eth0 lladdr 02:00:00:00:99:01 nud stale",
            there.ip[family]
        ))?;
        eventually(|| lab.outside.answer(request))?;
        eventually(|| held.check())?;
    }
    Ok(())
}

fn an_alias_that_is_not_utf8_changes_nothing(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    traffic::without_loss(&paths(lab, &service), || {
        node.sh(
            r"for device in eth0 pod0; do ip link set $device alias $(printf 'c\342ble'); done",
        )?;
        restart(lab, Signal::TERM, &[])
    })
}
