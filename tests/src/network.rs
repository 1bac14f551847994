//! The wiring: what the data centre and the CNI would set up.

use std::sync::Arc;

use anyhow::Result;

use crate::address::{BALANCER_IPS, CLUSTER_IPS, EXTERNAL_IPS, LAN, PODS, Subnet};
use crate::sandbox::Sandbox;
use crate::{Addresses, Family, Host, SERVER_PORT};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cni {
    /// A veth for each pod, with a route and no address on the node's side, as Calico has.
    #[default]
    Routed,
    /// The bridge `pods` on each node, and plain routes between nodes.
    Bridge,
    /// That bridge, and the VXLAN device `overlay` between nodes, as Flannel has.
    Vxlan,
}

/// Leaves room for VXLAN over either family.
const OVERLAY_MTU: u16 = 1430;

pub(crate) const NODES: [u8; 3] = [1, 2, 3];

pub(crate) fn node_ip(node: u8) -> Addresses {
    LAN.host(10 + u32::from(node))
}

/// The switch `lan`, which is also everyone's default gateway. It forwards nothing.
pub(crate) fn router(sandbox: &Arc<Sandbox>) -> Result<Host> {
    let router = Host::new(sandbox, "router", LAN.host(1), None)?;
    router.sh(
        "ip link add lan address 02:1a:b0:00:00:01 up type bridge mcast_snooping 0
        sysctl -qew net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0",
    )?;
    router.add_address("lan", router.ip, LAN)?;
    // An answer tells "not translated" from "dropped", and spares a wait.
    let ranges = |family| {
        [CLUSTER_IPS, BALANCER_IPS, EXTERNAL_IPS]
            .map(|range| range.cidr(family))
            .join(", ")
    };
    router.nft(format!(
        "table inet router {{
            chain untranslated {{
                type filter hook prerouting priority 0
                ip daddr {{ {} }} reject with icmpx admin-prohibited
                ip6 daddr {{ {} }} reject with icmpx admin-prohibited
            }}
        }}",
        ranges(Family::V4),
        ranges(Family::V6),
    ))?;
    Ok(router)
}

/// Joins `host` to the switch by its `eth0`. The switch's port has the host's name.
pub(crate) fn plug_in(router: &Host, host: &Host) -> Result<()> {
    // A veth passes on unfinished checksums and oversized segments, which no wire does, and takes
    // frames from XDP only when it has GRO.
    router.sh(format!(
        "ip link add {host} master lan up type veth peer name eth0 netns {}
        ethtool --offload {host} tx off gro on",
        host.namespace()
    ))?;
    host.add_address("eth0", host.ip, LAN)?;
    host.sh_per_family(|family| format!("ip route add default via {}", router.ip[family]))?;
    host.serve_port(SERVER_PORT)
}

pub(crate) fn outside(router: &Host) -> Result<Host> {
    let outside = Host::new(&router.sandbox, "outside", LAN.host(50), None)?;
    plug_in(router, &outside)?;
    for range in [BALANCER_IPS, EXTERNAL_IPS] {
        outside.sh_per_family(|family| {
            format!(
                "ip route add {} via {}",
                range.cidr(family),
                node_ip(1)[family]
            )
        })?;
    }
    Ok(outside)
}

pub(crate) fn install_cni(host: &Host, node: u8) -> Result<()> {
    let cni = host.sandbox.cni;
    host.sysctl("ipv4/ip_forward", 1)?;
    host.sysctl("ipv6/conf/all/forwarding", 1)?;
    let [pods_v4, pods_v6] = [Family::V4, Family::V6].map(|family| PODS.cidr(family));
    host.nft(format!(
        "table inet cni {{
            chain leaving {{
                type nat hook postrouting priority srcnat + 10
                ip saddr {pods_v4} ip daddr != {pods_v4} masquerade
                ip6 saddr {pods_v6} ip6 daddr != {pods_v6} masquerade
            }}
        }}"
    ))?;

    let own = Subnet::pods_of(node);
    if cni != Cni::Routed {
        host.sh(format!(
            "ip link add pods address 02:1a:b0:00:01:{node:02x} type bridge mcast_snooping 0"
        ))?;
        host.add_address("pods", own.host(1), own)?;
    }
    let underlay = host.sandbox.stack.primary();
    if cni == Cni::Vxlan {
        host.sh(format!(
            "ip link add overlay address 02:1a:b0:00:02:{node:02x} mtu {OVERLAY_MTU} up \
                type vxlan id 32 dstport 4789 local {} dev eth0 nolearning",
            host.ip[underlay]
        ))?;
        host.sh_per_family(|family| format!("ip address add {} dev overlay", own.host(0)[family]))?;
    }
    let mut others = NODES.into_iter().filter(|&other| other != node);
    others.try_for_each(|other| route_to_pods(host, other))
}

pub(crate) fn route_to_pods(host: &Host, node: u8) -> Result<()> {
    let (range, address) = (Subnet::pods_of(node), node_ip(node));
    if host.sandbox.cni != Cni::Vxlan {
        return host.sh_per_family(|family| {
            format!(
                "ip route add {} via {}",
                range.cidr(family),
                address[family]
            )
        });
    }
    let (mac, underlay) = (
        format!("02:1a:b0:00:02:{node:02x}"),
        host.sandbox.stack.primary(),
    );
    host.sh(format!(
        "bridge fdb add {mac} dev overlay dst {}",
        address[underlay]
    ))?;
    host.sh_per_family(|family| {
        let (cidr, hop) = (range.cidr(family), range.host(0)[family]);
        format!("ip neighbour add {hop} lladdr {mac} dev overlay; ip route add {cidr} via {hop} dev overlay onlink")
    })
}

/// Makes a node's pod `number`, behind the node's device `podNUMBER`.
pub(crate) fn pod(host: &Host, node: u8, number: u8) -> Result<Host> {
    let range = Subnet::pods_of(node);
    let (ip, gateway) = (range.host(10 + u32::from(number)), range.host(1));
    let pod = Host::new(
        &host.sandbox,
        &format!("{host}-pod{number}"),
        ip,
        Some(node),
    )?;
    let cni = host.sandbox.cni;
    let mtu = if cni == Cni::Vxlan { OVERLAY_MTU } else { 1500 };
    let (device, mac) = (
        format!("pod{number}"),
        format!("02:1a:b0:03:{node:02x}:{number:02x}"),
    );
    host.sh(format!(
        "ip link add {device} address {mac} mtu {mtu} up type veth peer name eth0 mtu {mtu} netns {}",
        pod.namespace()
    ))?;
    if cni == Cni::Routed {
        host.sh_per_family(|family| format!("ip route add {} dev {device}", ip[family]))?;
        pod.sh_per_family(|family| {
            let (ip, gateway, flags) = (ip[family], gateway[family], family.pick("", "nodad"));
            format!(
                "ip link set eth0 up; ip address add {ip} dev eth0 {flags}
                ip neighbour add {gateway} lladdr {mac} dev eth0
                ip route add default via {gateway} dev eth0 onlink"
            )
        })?;
    } else {
        host.sh(format!(
            "ip link set {device} master pods; bridge link set dev {device} hairpin on"
        ))?;
        pod.add_address("eth0", ip, range)?;
        pod.sh_per_family(|family| format!("ip route add default via {}", gateway[family]))?;
    }
    pod.serve_port(SERVER_PORT)?;
    Ok(pod)
}

impl Host {
    /// Brings `device` up and gives it `ip`, with the prefix length of `subnet`.
    pub fn add_address(&self, device: &str, ip: Addresses, subnet: Subnet) -> Result<()> {
        self.sh_per_family(|family| {
            let (length, flags) = (subnet.prefix_length(family), family.pick("", "nodad"));
            format!(
                "ip link set {device} up; ip address add {}/{length} dev {device} {flags}",
                ip[family]
            )
        })
    }
}
