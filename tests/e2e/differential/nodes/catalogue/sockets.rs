//! What clients do with their sockets.

use std::io;

use socket2::Socket;

use crate::differential::nodes::setting::{Change, Setting};
use crate::support::sockets::{set_option, set_unicast_device};
use crate::support::*;

pub fn all() -> Vec<Setting> {
    let changes = [
        (
            "socket-tos",
            Change::Socket(|socket, request| traffic_class(socket, request, 0x10)),
        ),
        (
            "socket-ttl",
            Change::Socket(|socket, request| hop_limit(socket, request, 17)),
        ),
        (
            "socket-priority",
            Change::Socket(|socket, _| {
                set_option(socket, libc::SOL_SOCKET, libc::SO_PRIORITY, 0x1_0010)
            }),
        ),
        (
            "socket-mark",
            Change::Socket(|socket, _| socket.set_mark(0xca6c)),
        ),
        (
            "socket-bound-to-device",
            Change::Socket(|socket, _| socket.bind_device(Some(b"eth0"))),
        ),
        ("socket-unicast-if", Change::Socket(unicast_device)),
        ("socket-small-segments", Change::Socket(small_segments)),
        ("socket-may-fragment", Change::Socket(may_fragment)),
        ("socket-no-checksum", Change::Socket(no_checksum)),
        ("socket-bound-to-address", Change::Request(bound)),
        ("socket-unconnected", Change::Request(unconnected)),
    ];
    let setting = |(name, change): (&str, _)| Setting {
        name: name.into(),
        change,
    };
    changes.map(setting).into()
}

fn traffic_class(socket: &Socket, request: Request, class: u32) -> io::Result<()> {
    match request.to.is_ipv4() {
        true => socket.set_tos_v4(class),
        false => socket.set_tclass_v6(class),
    }
}

fn hop_limit(socket: &Socket, request: Request, hops: u32) -> io::Result<()> {
    match request.to.is_ipv4() {
        true => socket.set_ttl_v4(hops),
        false => socket.set_unicast_hops_v6(hops),
    }
}

fn unicast_device(socket: &Socket, request: Request) -> io::Result<()> {
    match request.transport {
        Transport::Tcp => Ok(()),
        _ => set_unicast_device(socket, Family::of(request.to.ip()), "eth0"),
    }
}

fn small_segments(socket: &Socket, request: Request) -> io::Result<()> {
    match request.transport {
        Transport::Tcp => socket.set_tcp_mss(900),
        _ => Ok(()),
    }
}

fn may_fragment(socket: &Socket, request: Request) -> io::Result<()> {
    match request.to.is_ipv4() {
        true => set_option(
            socket,
            libc::IPPROTO_IP,
            libc::IP_MTU_DISCOVER,
            libc::IP_PMTUDISC_DONT,
        ),
        false => Ok(()),
    }
}

fn no_checksum(socket: &Socket, _: Request) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_NO_CHECK, 1)
}

fn bound(client: &Host, request: &mut Request) {
    *request = request.source((client.ip[Family::of(request.to.ip())], 0));
}

fn unconnected(_: &Host, request: &mut Request) {
    if request.transport == Transport::Udp {
        request.transport = Transport::UnconnectedUdp;
    }
}
