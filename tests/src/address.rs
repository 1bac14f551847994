//! The lab's address plan.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Index;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    /// As Kubernetes spells it.
    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }
}

/// The families that a lab's hosts have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stack {
    #[default]
    Dual,
    /// IPv6 is disabled on every device, the loopback included.
    V4Only,
    V6Only,
}

impl Stack {
    /// The primary family comes first.
    pub fn families(self) -> &'static [Family] {
        match self {
            Self::Dual => &[Family::V4, Family::V6],
            Self::V4Only => &[Family::V4],
            Self::V6Only => &[Family::V6],
        }
    }

    pub fn primary(self) -> Family {
        self.families()[0]
    }
}

/// An address in each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses([IpAddr; 2]);

impl Index<Family> for Addresses {
    type Output = IpAddr;

    fn index(&self, family: Family) -> &IpAddr {
        &self.0[family as usize]
    }
}

/// A range in each family.
#[derive(Clone, Copy, Debug)]
pub struct Subnet {
    v4: (Ipv4Addr, u8),
    v6: (Ipv6Addr, u8),
}

/// The wire that joins the router, the nodes and the outside client.
pub const LAN: Subnet = Subnet::new(([198, 51, 100, 0], 24), ([0x2001, 0xdb8, 0x100, 0], 64));
pub const PODS: Subnet = Subnet::new(([10, 32, 0, 0], 16), ([0xfd32, 0, 0, 0], 48));
pub const CLUSTER_IPS: Subnet = Subnet::new(([10, 112, 0, 0], 16), ([0xfd70, 0, 0, 0], 112));
/// The outside client routes these, and [`EXTERNAL_IPS`], to the first node.
pub const BALANCER_IPS: Subnet = Subnet::new(([198, 18, 0, 0], 16), ([0x2001, 0xdb8, 0x18, 0], 64));
pub const EXTERNAL_IPS: Subnet = Subnet::new(([198, 19, 0, 0], 16), ([0x2001, 0xdb8, 0x19, 0], 64));
/// Left free for networks that a test adds.
pub const SPARE: Subnet = Subnet::new(([203, 0, 113, 0], 24), ([0x2001, 0xdb8, 0x113, 0], 64));

impl Subnet {
    const fn new(v4: ([u8; 4], u8), v6: ([u16; 4], u8)) -> Self {
        let [a, b, c, d] = v6.0;
        Self {
            v4: (Ipv4Addr::from_octets(v4.0), v4.1),
            v6: (Ipv6Addr::new(a, b, c, d, 0, 0, 0, 0), v6.1),
        }
    }

    /// The part of [`PODS`] that belongs to a node, counted from 1.
    pub fn pods_of(node: u8) -> Self {
        Self::new(([10, 32, node, 0], 24), ([0xfd32, 0, 0, node.into()], 64))
    }

    pub fn host(self, number: u32) -> Addresses {
        Addresses([
            Ipv4Addr::from_bits(self.v4.0.to_bits() + number).into(),
            Ipv6Addr::from_bits(self.v6.0.to_bits() + u128::from(number)).into(),
        ])
    }

    pub fn prefix_length(self, family: Family) -> u8 {
        family.pick(self.v4.1, self.v6.1)
    }

    pub fn cidr(self, family: Family) -> String {
        format!("{}/{}", self.host(0)[family], self.prefix_length(family))
    }

    pub fn cidrs(self, stack: Stack) -> Vec<String> {
        stack
            .families()
            .iter()
            .map(|&family| self.cidr(family))
            .collect()
    }
}
