//! The netlink client. It blocks, and is used where the work blocks anyway.

use std::io::{self, ErrorKind};
use std::sync::LazyLock;

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::SndBufForce;
use rtnetlink::packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_F_NESTED, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP,
    NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use rtnetlink::sys::{Socket, SocketAddr, protocols};

/// `nfgenmsg`: the family, a version and a resource id.
pub const NETFILTER_HEADER_LEN: usize = 4;
/// The kernel sends at most this much of a dump at a time.
const DATAGRAM_BYTES: usize = 64 * 1024;
/// A dump that the table changed under may lack entries, and is made again.
const DUMP_ATTEMPTS: u32 = 100;
/// The bits of a sequence number that count a socket's requests.
pub const SEQUENCE_MASK: u32 = 0xff;
/// The other bits, by which a notice shows that this process has caused it. Other programs count
/// from zero or from the time, which leaves the top bit clear.
pub static OWN_SEQUENCES: LazyLock<u32> =
    LazyLock::new(|| fastrand::u32(1 << 31..) & !SEQUENCE_MASK);

/// Finds the first `$variant` in a list of netlink attributes.
macro_rules! attribute {
    ($attributes:expr, $variant:path) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $variant(value) => Some(value),
            _ => None,
        })
    };
}
pub(crate) use attribute;

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
}

/// A message as its bytes.
#[derive(Clone)]
pub struct Raw {
    pub kind: u16,
    pub payload: Vec<u8>,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let socket = Socket::new(protocol)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(DATAGRAM_BYTES),
            sequence: 0,
        })
    }

    pub fn route() -> io::Result<Self> {
        Self::open(protocols::NETLINK_ROUTE)
    }

    /// The kernel then applies a dump's filters, and refuses a request that has stray fields.
    pub fn strict_route() -> io::Result<Self> {
        let netlink = Self::route()?;
        netlink.socket.set_netlink_get_strict_chk(true)?;
        Ok(netlink)
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(protocols::NETLINK_NETFILTER)
    }

    /// Visits a table that is too large to hold.
    pub fn dump<M: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: M,
        mut visit: impl FnMut(M),
    ) -> io::Result<()> {
        let mut outcome = Ok(());
        self.exchange([(request, NLM_F_DUMP)], |reply| match reply.decode() {
            Ok(message) => visit(message),
            Err(error) => outcome = Err(error),
        })?;
        outcome
    }

    /// A whole table, as it was at one time.
    pub fn list(&mut self, request: impl NetlinkSerializable + Clone) -> io::Result<Vec<Raw>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut replies = Vec::new();
            if self.exchange([(request.clone(), NLM_F_DUMP)], |reply| replies.push(reply))? {
                return Ok(replies);
            }
        }
        Err(io::Error::other(
            "the table changes faster than it can be read",
        ))
    }

    /// [`Self::list`] for finding what we made: that always decodes, while others' entries may not.
    pub fn list_decodable<M: NetlinkSerializable + NetlinkDeserializable + Clone>(
        &mut self,
        request: M,
    ) -> io::Result<Vec<M>> {
        Ok(self.list(request)?.iter().flat_map(Raw::decode).collect())
    }

    /// Returns the reply, if there is one beside the acknowledgement.
    pub fn request<M: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: M,
    ) -> io::Result<Option<M>> {
        let mut reply = None;
        self.exchange([(request, NLM_F_ACK)], |message| reply = Some(message))?;
        reply.as_ref().map(Raw::decode).transpose()
    }

    pub fn change(&mut self, request: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        self.exchange([(request, flags | NLM_F_ACK)], drop)
            .map(drop)
    }

    /// Sends messages, each with its flags, in one datagram, and reads up to the first
    /// acknowledgement, error or end of a dump. Returns whether the table held still meanwhile.
    pub fn exchange(
        &mut self,
        requests: impl IntoIterator<Item = (impl NetlinkSerializable, u16)>,
        mut visit: impl FnMut(Raw),
    ) -> io::Result<bool> {
        self.send(requests)?;
        let mut is_consistent = true;
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            };
            let mut rest = &self.buffer[..];
            while !rest.is_empty() {
                let (header, payload) = NetlinkMessage::deserialize(rest)
                    .map_err(io::Error::other)?
                    .into_parts();
                rest = rest
                    .get((header.length as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
                if header.sequence_number != self.sequence {
                    continue;
                }
                is_consistent &= header.flags & NLM_F_DUMP_INTR == 0;
                match payload {
                    NetlinkPayload::InnerMessage(reply) => visit(reply),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(is_consistent),
                    _ => {}
                }
            }
        }
    }

    fn send(
        &mut self,
        requests: impl IntoIterator<Item = (impl NetlinkSerializable, u16)>,
    ) -> io::Result<()> {
        self.sequence = *OWN_SEQUENCES | self.sequence.wrapping_add(1) & SEQUENCE_MASK;
        let mut bytes = Vec::new();
        for (request, flags) in requests {
            let mut message = NetlinkMessage::new(
                NetlinkHeader::default(),
                NetlinkPayload::InnerMessage(request),
            );
            (message.header.flags, message.header.sequence_number) =
                (NLM_F_REQUEST | flags, self.sequence);
            message.finalize();
            let start = bytes.len();
            bytes.resize(start + message.buffer_len().next_multiple_of(4), 0);
            message.serialize(&mut bytes[start..]);
        }
        if bytes.len() > DATAGRAM_BYTES {
            // A commit of nf_tables is one datagram, however large. If this fails, so may the sending.
            let _ = setsockopt(&self.socket, SndBufForce, &bytes.len());
        }
        self.socket.send(&bytes, 0).map(drop)
    }
}

impl Raw {
    pub fn decode<M: NetlinkDeserializable>(&self) -> io::Result<M> {
        let mut header = NetlinkHeader::default();
        header.message_type = self.kind;
        M::deserialize(&header, &self.payload).map_err(|error| io::Error::other(error.to_string()))
    }

    /// What follows a header of this length.
    pub fn attributes(&self, header_len: usize) -> Attributes<'_> {
        Attributes(self.payload.get(header_len..).unwrap_or_default())
    }
}

impl NetlinkSerializable for Raw {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer[..self.payload.len()].copy_from_slice(&self.payload);
    }
}

impl NetlinkDeserializable for Raw {
    type Error = DecodeError;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self {
            kind: header.message_type,
            payload: payload.to_vec(),
        })
    }
}

/// Attributes that are decoded only when asked for, so that an odd one hides no other.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// The values of one kind.
    fn all(self, kind: u16) -> impl Iterator<Item = &'a [u8]> {
        let attributes = NlasIterator::new(self.0).map_while(Result::ok);
        attributes
            .filter(move |attribute| attribute.kind() == kind)
            .filter_map(|attribute| {
                let len = attribute.length().into();
                attribute.into_inner().get(NLA_HEADER_SIZE..len)
            })
    }

    /// The lists of one kind.
    pub fn each(self, kind: u16) -> impl Iterator<Item = Self> {
        self.all(kind).map(Self)
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.all(kind).next()
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.try_into().ok()
    }

    /// Empty if there is none.
    pub fn text(self, kind: u16) -> String {
        self.texts(kind).next().unwrap_or_default()
    }

    pub fn texts(self, kind: u16) -> impl Iterator<Item = String> {
        let texts = self.all(kind).map(String::from_utf8_lossy);
        texts.map(|text| text.trim_end_matches('\0').to_owned())
    }

    /// Empty if there is none.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }
}

/// An attribute that holds others.
pub fn nest(kind: u16, inner: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; inner.buffer_len()];
    inner.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

pub fn netfilter_message(
    family: NetfilterProtoFamily,
    body: impl Into<NetfilterMessageInner>,
) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), body)
}

/// For a deletion, where what is gone already is no failure.
pub fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    unless(
        &[libc::ENOENT, libc::ESRCH, libc::ENODEV, libc::EADDRNOTAVAIL],
        result,
    )
}

/// For a kernel that lacks a subsystem, which then holds nothing.
pub fn unless_absent<T: Default>(result: io::Result<T>) -> io::Result<T> {
    unless(
        &[
            libc::EPROTONOSUPPORT,
            libc::EAFNOSUPPORT,
            libc::EOPNOTSUPP,
            libc::EINVAL,
            libc::ENOENT,
        ],
        result,
    )
}

fn unless<T: Default>(codes: &[i32], result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error)
            if error
                .raw_os_error()
                .is_some_and(|code| codes.contains(&code)) =>
        {
            Ok(T::default())
        }
        result => result,
    }
}
