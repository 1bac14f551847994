//! Packets, built from scratch by etherparse. A fixture builds the packet that it expects too, so
//! comparing bytes checks the datapath's incremental checksums against whole, independent ones.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, IpFragOffset, IpNumber, Ipv4Header,
    Ipv6Header, LaxIpSlice, TcpHeader, UdpHeader,
};
use proxy_common::{Family, Protocol};

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const ACK: u8 = 16;

pub const SCTP_DATA: u8 = 0;
pub const SCTP_INIT: u8 = 1;
pub const SCTP_INIT_ACK: u8 = 2;

pub const HOP_BY_HOP: u8 = 0;
pub const ROUTING: u8 = 43;
pub const DESTINATION_OPTIONS: u8 = 60;
const FRAGMENT: u8 = 44;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub body: Body,
    pub payload: Vec<u8>,
    pub hop_limit: u8,
    /// IPv6 extension headers. In IPv4, each stands for a word of options.
    pub extensions: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Tcp {
        flags: u8,
        sequence: u32,
        acknowledged: u32,
    },
    Udp {
        checksummed: bool,
    },
    Sctp {
        chunk: u8,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum IcmpError {
    PortUnreachable,
    TooBig(u16),
}

impl Packet {
    /// The first packet of a flow.
    pub fn first(protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Self {
        let (body, payload) = match protocol {
            Protocol::Tcp => (Body::tcp(SYN, 1000), Vec::new()),
            Protocol::Udp => (Body::Udp { checksummed: true }, b"an odd length".to_vec()),
            Protocol::Sctp => (Body::Sctp { chunk: SCTP_INIT }, (1..=16).collect()),
        };
        Self {
            source,
            destination,
            body,
            payload,
            hop_limit: 64,
            extensions: Vec::new(),
        }
    }

    /// The usual answer to a first packet.
    pub fn answer(&self) -> Self {
        let body = match self.body {
            Body::Tcp { .. } => Body::tcp(SYN | ACK, 5_000_000),
            Body::Sctp { .. } => Body::Sctp {
                chunk: SCTP_INIT_ACK,
            },
            udp => udp,
        };
        Self {
            hop_limit: 64,
            ..self.between(self.destination, self.source).with(body)
        }
    }

    pub fn between(&self, source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            source,
            destination,
            ..self.clone()
        }
    }

    pub fn with(&self, body: Body) -> Self {
        Self {
            body,
            ..self.clone()
        }
    }

    pub fn carrying(&self, payload: impl IntoIterator<Item = u8>) -> Self {
        Self {
            payload: payload.into_iter().collect(),
            ..self.clone()
        }
    }

    /// A later TCP segment in the same direction, `advance` further on in the stream.
    pub fn then(&self, flags: u8, advance: u32) -> Self {
        let Body::Tcp { sequence, .. } = self.body else {
            panic!("not TCP: {self:?}");
        };
        self.with(Body::tcp(flags, sequence.wrapping_add(advance)))
    }

    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        (self.source, self.destination)
    }

    /// From the IP header on.
    pub fn bytes(&self) -> Vec<u8> {
        self.envelope().around(&self.transport(), None)
    }

    /// The same datagram in pieces of `size` bytes, a multiple of 8.
    pub fn fragments(&self, id: u32, size: usize) -> Vec<Vec<u8>> {
        let whole = self.transport();
        let fragment = |(index, piece): (usize, &[u8])| {
            let more = (index + 1) * size < whole.len();
            let offset = (index * size / 8) as u16;
            self.envelope().around(piece, Some((id, offset, more)))
        };
        whole.chunks(size).enumerate().map(fragment).collect()
    }

    /// What `sender` tells this packet's source, quoting at most `quoted` bytes.
    pub fn error(&self, error: IcmpError, sender: IpAddr, quoted: usize) -> Vec<u8> {
        let mut quote = self.bytes();
        quote.truncate(quoted);
        let ((type_u8, code_u8), mtu) = match (error, Family::of(sender)) {
            (IcmpError::PortUnreachable, Family::V4) => ((3, 3), 0),
            (IcmpError::PortUnreachable, Family::V6) => ((1, 4), 0),
            (IcmpError::TooBig(mtu), Family::V4) => ((3, 4), mtu),
            (IcmpError::TooBig(mtu), Family::V6) => ((2, 0), mtu),
        };
        let bytes5to8 = u32::from(mtu).to_be_bytes();
        let (protocol, header) = match (sender, self.source.ip()) {
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let kind = Icmpv6Type::Unknown {
                    type_u8,
                    code_u8,
                    bytes5to8,
                };
                let header = Icmpv6Header::with_checksum(kind, from.octets(), to.octets(), &quote);
                (IpNumber::IPV6_ICMP, header.unwrap().to_bytes().to_vec())
            }
            _ => {
                let kind = Icmpv4Type::Unknown {
                    type_u8,
                    code_u8,
                    bytes5to8,
                };
                let header = Icmpv4Header::with_checksum(kind, &quote);
                (IpNumber::ICMP, header.to_bytes().to_vec())
            }
        };
        let envelope = Envelope {
            source: sender,
            destination: self.source.ip(),
            protocol,
            hop_limit: 64,
            extensions: &[],
        };
        envelope.around(&[header, quote].concat(), None)
    }

    fn envelope(&self) -> Envelope<'_> {
        Envelope {
            source: self.source.ip(),
            destination: self.destination.ip(),
            protocol: match self.body {
                Body::Tcp { .. } => IpNumber::TCP,
                Body::Udp { .. } => IpNumber::UDP,
                Body::Sctp { .. } => IpNumber::SCTP,
            },
            hop_limit: self.hop_limit,
            extensions: &self.extensions,
        }
    }

    fn transport(&self) -> Vec<u8> {
        let (from, to, payload) = (
            self.source.port(),
            self.destination.port(),
            &self.payload[..],
        );
        macro_rules! checksum {
            ($header:expr) => {
                match (self.source.ip(), self.destination.ip()) {
                    (IpAddr::V4(a), IpAddr::V4(b)) => {
                        $header.calc_checksum_ipv4_raw(a.octets(), b.octets(), payload)
                    }
                    (IpAddr::V6(a), IpAddr::V6(b)) => {
                        $header.calc_checksum_ipv6_raw(a.octets(), b.octets(), payload)
                    }
                    _ => panic!("two families: {self:?}"),
                }
                .unwrap()
            };
        }
        match self.body {
            Body::Tcp {
                flags,
                sequence,
                acknowledged,
            } => {
                let window = if flags & RST == 0 { 4096 } else { 0 };
                let mut header = TcpHeader::new(from, to, sequence, window);
                [header.fin, header.syn, header.rst, header.ack] =
                    [FIN, SYN, RST, ACK].map(|flag| flags & flag != 0);
                header.acknowledgment_number = acknowledged;
                header.checksum = checksum!(header);
                [&header.to_bytes()[..], payload].concat()
            }
            Body::Udp { checksummed } => {
                let mut header = UdpHeader::without_ipv4_checksum(from, to, payload.len()).unwrap();
                if checksummed {
                    header.checksum = checksum!(header);
                }
                [&header.to_bytes()[..], payload].concat()
            }
            Body::Sctp { chunk } => {
                let tag = if chunk == SCTP_INIT {
                    [0; 4]
                } else {
                    [1, 2, 3, 4]
                };
                let length = (4 + payload.len() as u16).to_be_bytes();
                let (from, to) = (from.to_be_bytes(), to.to_be_bytes());
                let mut bytes =
                    [&from[..], &to, &tag, &[0; 4], &[chunk, 0], &length, payload].concat();
                bytes.resize(bytes.len().next_multiple_of(4), 0);
                let crc = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(&bytes);
                bytes[8..12].copy_from_slice(&crc.to_le_bytes());
                bytes
            }
        }
    }
}

impl Body {
    pub fn tcp(flags: u8, sequence: u32) -> Self {
        Self::Tcp {
            flags,
            sequence,
            acknowledged: 0,
        }
    }
}

struct Envelope<'a> {
    source: IpAddr,
    destination: IpAddr,
    protocol: IpNumber,
    hop_limit: u8,
    extensions: &'a [u8],
}

impl Envelope<'_> {
    /// `fragment` is the datagram's id, the offset in units of 8 bytes, and whether more follow.
    fn around(&self, content: &[u8], fragment: Option<(u32, u16, bool)>) -> Vec<u8> {
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                const NO_OPERATION: u8 = 1;
                let mut header = Ipv4Header::new(
                    0,
                    self.hop_limit,
                    self.protocol,
                    source.octets(),
                    destination.octets(),
                )
                .unwrap();
                header.options = vec![NO_OPERATION; 4 * self.extensions.len()][..]
                    .try_into()
                    .unwrap();
                header.set_payload_len(content.len()).unwrap();
                if let Some((id, offset, more)) = fragment {
                    (
                        header.identification,
                        header.dont_fragment,
                        header.more_fragments,
                    ) = (id as u16, false, more);
                    header.fragment_offset = IpFragOffset::try_new(offset).unwrap();
                }
                header.header_checksum = header.calc_header_checksum();
                [&header.to_bytes()[..], content].concat()
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let (mut next, mut rest) = (self.protocol.0, content.to_vec());
                if let Some((id, offset, more)) = fragment {
                    let position = (offset << 3 | u16::from(more)).to_be_bytes();
                    rest = [&[next, 0][..], &position, &id.to_be_bytes(), &rest].concat();
                    next = FRAGMENT;
                }
                // Zeros are padding in an options header, and no segments left in a routing header.
                for &extension in self.extensions.iter().rev() {
                    rest = [&[next, 1][..], &[0; 14], &rest].concat();
                    next = extension;
                }
                let header = Ipv6Header {
                    payload_length: rest.len() as u16,
                    next_header: IpNumber(next),
                    hop_limit: self.hop_limit,
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv6Header::default()
                };
                [&header.to_bytes()[..], &rest].concat()
            }
            _ => panic!("two families"),
        }
    }
}

pub fn addresses_of(bytes: &[u8]) -> (IpAddr, IpAddr) {
    let (ip, _) = LaxIpSlice::from_slice(bytes).unwrap();
    (ip.source_addr(), ip.destination_addr())
}

pub fn ends_of(bytes: &[u8]) -> (SocketAddr, SocketAddr) {
    let (ip, _) = LaxIpSlice::from_slice(bytes).unwrap();
    let port = |at: usize| u16::from_be_bytes(ip.payload().payload[at..at + 2].try_into().unwrap());
    (
        (ip.source_addr(), port(0)).into(),
        (ip.destination_addr(), port(2)).into(),
    )
}

/// The same packet after `hops` routers.
pub fn aged(bytes: &[u8], hops: u8) -> Vec<u8> {
    match Ipv4Header::from_slice(bytes) {
        Ok((mut header, rest)) => {
            header.time_to_live -= hops;
            header.header_checksum = header.calc_header_checksum();
            [&header.to_bytes()[..], rest].concat()
        }
        Err(_) => {
            let (mut header, rest) = Ipv6Header::from_slice(bytes).unwrap();
            header.hop_limit -= hops;
            [&header.to_bytes()[..], rest].concat()
        }
    }
}
