//! Requests over a blocking netlink socket.

use std::io::{self, ErrorKind};

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{
    DecodeError, DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable, Nla,
    NlasIterator, Parseable,
};
use rtnetlink::sys::{Socket, SocketAddr, protocols};

/// The kernel sends at most this much of a dump at a time.
const DATAGRAM_BYTES: usize = 64 * 1024;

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

pub trait Message: NetlinkSerializable + NetlinkDeserializable {}

impl<M: NetlinkSerializable + NetlinkDeserializable> Message for M {}

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

pub fn netfilter_message(
    family: NetfilterProtoFamily,
    body: impl Into<NetfilterMessageInner>,
) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), body)
}

/// For a kernel that lacks a subsystem, which then holds nothing.
pub fn unless_absent<T: Default>(result: io::Result<T>) -> io::Result<T> {
    let absent = [
        libc::EPROTONOSUPPORT,
        libc::EAFNOSUPPORT,
        libc::EOPNOTSUPP,
        libc::EINVAL,
        libc::ENOENT,
    ];
    match result {
        Err(error)
            if error
                .raw_os_error()
                .is_some_and(|code| absent.contains(&code)) =>
        {
            Ok(T::default())
        }
        result => result,
    }
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let socket = Socket::new(protocol)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(DATAGRAM_BYTES),
        })
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(protocols::NETLINK_NETFILTER)
    }

    pub fn dump<M: Message>(&mut self, request: M, visit: impl FnMut(M)) -> io::Result<()> {
        self.send([(request, NLM_F_DUMP)])?;
        self.receive(visit)
    }

    /// Returns the reply, if there is one beside the acknowledgement.
    pub fn request<M: Message>(&mut self, request: M) -> io::Result<Option<M>> {
        self.send([(request, NLM_F_ACK)])?;
        let mut reply = None;
        self.receive(|message| reply = Some(message))?;
        Ok(reply)
    }

    /// Sends messages, each with its flags, in one datagram.
    pub fn send<M: Message>(
        &mut self,
        messages: impl IntoIterator<Item = (M, u16)>,
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        for (message, flags) in messages {
            let mut message = NetlinkMessage::new(
                NetlinkHeader::default(),
                NetlinkPayload::InnerMessage(message),
            );
            message.header.flags = NLM_F_REQUEST | flags;
            message.finalize();
            let start = bytes.len();
            bytes.resize(start + message.buffer_len().next_multiple_of(4), 0);
            message.serialize(&mut bytes[start..]);
        }
        self.socket.send(&bytes, 0).map(drop)
    }

    /// Reads up to the first acknowledgement, error or end of a dump.
    pub fn receive<M: Message>(&mut self, mut visit: impl FnMut(M)) -> io::Result<()> {
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            };
            let mut rest = &self.buffer[..];
            while !rest.is_empty() {
                let length = NetlinkBuffer::new_checked(rest)
                    .map_err(io::Error::other)?
                    .length() as usize;
                match NetlinkMessage::<M>::deserialize(rest)
                    .map_err(io::Error::other)?
                    .payload
                {
                    NetlinkPayload::InnerMessage(message) => visit(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                    _ => {}
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

pub fn value_of(attributes: &[DefaultNla], kind: u16) -> Option<Vec<u8>> {
    let attribute = attributes
        .iter()
        .find(|attribute| attribute.kind() == kind)?;
    let mut value = vec![0; attribute.value_len()];
    attribute.emit_value(&mut value);
    Some(value)
}

/// A message of generic netlink.
pub struct Generic {
    pub family: u16,
    pub command: u8,
    pub attributes: Vec<DefaultNla>,
}

impl Generic {
    /// The command, the version and two reserved bytes.
    const HEADER: usize = 4;
}

impl NetlinkSerializable for Generic {
    fn message_type(&self) -> u16 {
        self.family
    }

    fn buffer_len(&self) -> usize {
        Self::HEADER + self.attributes.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer[..Self::HEADER].copy_from_slice(&[self.command, 1, 0, 0]);
        self.attributes.as_slice().emit(&mut buffer[Self::HEADER..]);
    }
}

impl NetlinkDeserializable for Generic {
    type Error = DecodeError;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let (start, rest) = payload
            .split_at_checked(Self::HEADER)
            .ok_or("no generic netlink header")?;
        let attributes = NlasIterator::new(rest).map(|attribute| DefaultNla::parse(&attribute?));
        Ok(Self {
            family: header.message_type,
            command: start[0],
            attributes: attributes.collect::<Result<_, _>>()?,
        })
    }
}
