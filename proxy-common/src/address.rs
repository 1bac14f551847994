//! Addresses of either family, and the protocols that have ports.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::Stored;

stored_enum! {
    pub enum Family {
        V4 = 4,
        V6 = 6,
    }

    pub enum Protocol {
        Tcp = 6,
        Udp = 17,
        Sctp = 132,
    }
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    /// Its place in an array that has a value for each family.
    #[inline(always)]
    pub const fn index(self) -> u32 {
        match self {
            Self::V4 => 0,
            Self::V6 => 1,
        }
    }

    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }
}

impl Protocol {
    #[inline(always)]
    pub fn from_number(number: u8) -> Option<Self> {
        match number {
            6 => Some(Self::Tcp),
            17 => Some(Self::Udp),
            132 => Some(Self::Sctp),
            _ => None,
        }
    }

    /// The name that Kubernetes uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

/// An IP address of one family. Code that is generic over it serves both.
pub trait Address: Stored + Eq + core::hash::Hash + core::fmt::Debug {
    const FAMILY: Family;
    const UNSPECIFIED: Self;
    /// The length in 32-bit words.
    const WORDS: usize = size_of::<Self>() / 4;

    /// Word `index`, as it lies in memory; zero past the end.
    fn word(&self, index: usize) -> u32;

    fn from_words(words: [u32; 4]) -> Self;

    /// `None` for an address of the other family.
    fn from_ip(address: IpAddr) -> Option<Self>;

    fn to_ip(self) -> IpAddr;

    #[inline(always)]
    fn words(&self) -> [u32; 4] {
        [self.word(0), self.word(1), self.word(2), self.word(3)]
    }

    /// Equality by words: `==` compares bytes in a loop, which costs the verifier dearly.
    #[inline(always)]
    fn is(&self, other: &Self) -> bool {
        let differs = |index| self.word(index) ^ other.word(index);
        differs(0) | differs(1) | differs(2) | differs(3) == 0
    }
}

stored! {
    #[repr(align(4))]
    pub struct V4 {
        pub octets: [u8; 4],
    }

    #[repr(align(4))]
    pub struct V6 {
        pub octets: [u8; 16],
    }
}

impl Address for V4 {
    const FAMILY: Family = Family::V4;
    const UNSPECIFIED: Self = Self { octets: [0; 4] };

    #[inline(always)]
    fn word(&self, index: usize) -> u32 {
        if index == 0 {
            u32::from_ne_bytes(self.octets)
        } else {
            0
        }
    }

    #[inline(always)]
    fn from_words(words: [u32; 4]) -> Self {
        Self {
            octets: words[0].to_ne_bytes(),
        }
    }

    fn from_ip(address: IpAddr) -> Option<Self> {
        match address {
            IpAddr::V4(address) => Some(Self {
                octets: address.octets(),
            }),
            IpAddr::V6(_) => None,
        }
    }

    fn to_ip(self) -> IpAddr {
        Ipv4Addr::from(self.octets).into()
    }
}

impl Address for V6 {
    const FAMILY: Family = Family::V6;
    const UNSPECIFIED: Self = Self { octets: [0; 16] };

    #[inline(always)]
    fn word(&self, index: usize) -> u32 {
        // SAFETY: the type is four aligned words. Read as bytes, they would be loaded one by one.
        let words = unsafe { &*core::ptr::from_ref(self).cast::<[u32; 4]>() };
        words.get(index).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn from_words(words: [u32; 4]) -> Self {
        // SAFETY: both types are 16 bytes, and every bit pattern is valid for each.
        unsafe { core::mem::transmute::<[u32; 4], Self>(words) }
    }

    fn from_ip(address: IpAddr) -> Option<Self> {
        match address {
            IpAddr::V4(_) => None,
            IpAddr::V6(address) => Some(Self {
                octets: address.octets(),
            }),
        }
    }

    fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.octets).into()
    }
}
