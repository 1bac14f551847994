//! One node in namespaces of the test's own: an uplink, and two pods' veths. The far end of each
//! lies in a second namespace, where nothing answers.

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use proxy_common::Family;

/// An address in each family: `a.b.c.d` and `fd00:a:b:c::d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host(pub [u8; 4]);

pub const NODE: Host = Host([192, 0, 2, 1]);
pub const GATEWAY: Host = Host([192, 0, 2, 254]);
pub const OUTSIDE: Host = Host([198, 51, 100, 7]);
/// The node's address on its pods' veths.
pub const POD_GATEWAY: Host = Host([10, 244, 1, 1]);
pub const POD: Host = Host([10, 244, 1, 10]);
pub const OTHER_POD: Host = Host([10, 244, 1, 11]);
pub const REMOTE_POD: Host = Host([10, 244, 2, 1]);
pub const CLUSTER_IP: Host = Host([10, 96, 0, 1]);
pub const BALANCER: Host = Host([203, 0, 113, 1]);
pub const POD_RANGES: [&str; 2] = ["10.244.0.0/16", "fd00:a:f4::/48"];

impl Host {
    pub fn ip(self, family: Family) -> IpAddr {
        let [a, b, c, d] = self.0.map(u16::from);
        match family {
            Family::V4 => Ipv4Addr::from(self.0).into(),
            Family::V6 => Ipv6Addr::new(0xfd00, a, b, c, 0, 0, 0, d).into(),
        }
    }

    pub fn at(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }

    pub fn plus(self, count: u32) -> Self {
        Self((u32::from_be_bytes(self.0) + count).to_be_bytes())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Uplink = 10,
    Pod,
    OtherPod,
}

impl Device {
    const ALL: [Self; 3] = [Self::Uplink, Self::Pod, Self::OtherPod];

    pub fn towards(address: IpAddr) -> Self {
        let is = |host: Host| host.ip(Family::of(address)) == address;
        match () {
            () if is(POD) => Self::Pod,
            () if is(OTHER_POD) => Self::OtherPod,
            () => Self::Uplink,
        }
    }

    pub fn index(self) -> u32 {
        self as u32
    }

    pub fn far_index(self) -> u32 {
        self.index() + 10
    }

    pub fn mac(self) -> [u8; 6] {
        [2, 0, 0, 0, 1, self as u8]
    }

    pub fn neighbour_mac(self) -> [u8; 6] {
        [2, 0, 0, 0, 2, self as u8]
    }

    /// The node's address on it, and the neighbour's.
    fn hosts(self) -> (Host, Host) {
        match self {
            Self::Uplink => (NODE, GATEWAY),
            Self::Pod => (POD_GATEWAY, POD),
            Self::OtherPod => (POD_GATEWAY, OTHER_POD),
        }
    }
}

pub struct Network {
    pub pin_path: PathBuf,
    near: File,
    far: File,
}

impl Network {
    /// Moves this thread, and what it starts, into the node's namespaces.
    pub fn enter() -> Self {
        const NONE: Option<&str> = None;
        let new_namespace = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("the packet tests need root");
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let (far, near) = (new_namespace(), new_namespace());
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(NONE, "/", NONE, MsFlags::MS_PRIVATE | MsFlags::MS_REC, NONE).unwrap();
        mount(
            Some("bpf"),
            "/sys/fs/bpf",
            Some("bpf"),
            MsFlags::empty(),
            NONE,
        )
        .unwrap();
        for (sysctl, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv6/conf/default/accept_dad", "0"),
        ] {
            fs::write(format!("/proc/sys/net/{sysctl}"), value).unwrap();
        }
        let pin_path = "/sys/fs/bpf/ebpf-proxy".into();
        let network = Self {
            pin_path,
            near,
            far,
        };
        Device::ALL
            .into_iter()
            .for_each(|device| network.add(device));
        ip("link set lo up");
        for family in Family::ALL {
            ip(&format!("route add default via {}", GATEWAY.ip(family)));
        }
        network
    }

    /// Runs `work` where the far ends of the veths are, each with its device's name.
    pub fn at_far_end<T>(&self, work: impl FnOnce() -> T) -> T {
        setns(&self.far, CloneFlags::CLONE_NEWNET).unwrap();
        let result = work();
        setns(&self.near, CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    fn add(&self, device: Device) {
        let text = |mac: [u8; 6]| mac.map(|byte| format!("{byte:02x}")).join(":");
        let (index, mac, far_mac) = (
            device.index(),
            text(device.mac()),
            text(device.neighbour_mac()),
        );
        let far = format!("/proc/{}/fd/{}", process::id(), self.far.as_raw_fd());
        ip(&format!(
            "link add {device:?} index {index} address {mac} up type veth \
             peer name {device:?} index {} address {far_mac} netns {far}",
            device.far_index()
        ));
        self.at_far_end(|| ip(&format!("link set {device:?} up")));
        for family in Family::ALL {
            let (own, neighbour) = device.hosts();
            let (own, neighbour) = (own.ip(family), neighbour.ip(family));
            // An uplink is a device with neighbours, and a pod's veth has none.
            let prefix = match (device, family) {
                (Device::Uplink, Family::V4) => "/24",
                (Device::Uplink, Family::V6) => "/64",
                _ => "",
            };
            ip(&format!(
                "address add {own}{prefix} dev {device:?}\n\
                 route add {neighbour} dev {device:?}\n\
                 neighbour add {neighbour} lladdr {far_mac} dev {device:?}"
            ));
        }
    }
}

/// Runs `ip` commands, one to a line.
pub fn ip(commands: &str) {
    let mut ip = Command::new("ip")
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    writeln!(ip.stdin.take().unwrap(), "{commands}").unwrap();
    assert!(ip.wait().unwrap().success(), "{commands}");
}
