//! From bytes to [`Headers`]. Whatever is not understood in full is left to the stack.

use proxy_common::{Protocol, Side, Tuple};

use super::{Bytes, Fragment, Headers, Ip, IpHeader, Kind, Signal};

const ICMP_HEADER_LEN: u32 = 8;

impl<A: Ip> Headers<A> {
    /// Nothing is read yet but that the IP header is at `start`.
    #[inline(always)]
    pub fn unread(side: Side, start: u32) -> Self {
        Self {
            tuple: Tuple::towards(A::UNSPECIFIED, 0, Protocol::Udp).on(side),
            ip: IpHeader {
                start,
                ..IpHeader::default()
            },
            quote: IpHeader::default(),
            sequence: 0,
            transport_len: 0,
            checksum: 0,
            kind: Kind::Transport,
            signal: Signal::None,
            in_place: false,
            _pad: [0; 3],
        }
    }

    #[inline(always)]
    pub fn read<C: Bytes>(&mut self, context: C) -> Option<()> {
        A::read_header(context, &mut self.ip, &mut self.tuple)?;
        self.ip.end = context.oversize(self.ip.start).unwrap_or(self.ip.end);
        if !context.reaches(self.ip.end) || self.ip.transport > self.ip.end {
            return None;
        }
        if C::IS_DIRECT {
            if self.ip.fragment != Fragment::Whole {
                return None;
            }
        } else if self.ip.fragment == Fragment::Later {
            self.kind = Kind::LaterFragment;
            return Some(());
        } else if self.ip.protocol == A::ICMP {
            return self.read_icmp(context);
        }
        self.tuple.protocol = Protocol::from_number(self.ip.protocol)?;
        let ports = match self.tuple.protocol {
            Protocol::Tcp => self.read_tcp(context)?,
            Protocol::Udp => self.read_udp(context)?,
            Protocol::Sctp => self.read_sctp(context)?,
        };
        (self.tuple.source_port, self.tuple.destination_port) = split_ports(ports);
        (self.ip.transport + self.transport_len <= self.ip.end).then_some(())
    }

    #[inline(always)]
    fn read_tcp<C: Bytes>(&mut self, context: C) -> Option<u32> {
        const FIN: u8 = 1;
        const SYN: u8 = 2;
        const RST: u8 = 4;
        const ACK: u8 = 16;
        const SYN_ACK: u8 = SYN | ACK;

        let [ports, sequence, _, control, last] = context.read::<[u32; 5]>(self.ip.transport)?;
        let [offset, flags, ..] = control.to_ne_bytes();
        let [checksum @ .., _, _] = last.to_ne_bytes();
        self.transport_len = u32::from(offset >> 4) * 4;
        self.sequence = u32::from_be(sequence);
        self.checksum = u16::from_ne_bytes(checksum);
        self.signal = match flags & (FIN | SYN | RST | ACK) {
            ACK => Signal::None,
            SYN => Signal::Open,
            SYN_ACK => Signal::Accept,
            flags if flags & (RST | SYN) == RST => Signal::Reset,
            flags if flags == FIN | ACK => Signal::Fin,
            _ => Signal::None,
        };
        (self.transport_len >= 20).then_some(ports)
    }

    #[inline(always)]
    fn read_udp<C: Bytes>(&mut self, context: C) -> Option<u32> {
        let [ports, rest] = context.read::<[u32; 2]>(self.ip.transport)?;
        let [_, _, checksum @ ..] = rest.to_ne_bytes();
        self.transport_len = 8;
        self.checksum = u16::from_ne_bytes(checksum);
        Some(ports)
    }

    /// The chunks that open and close an association come first in their packets.
    #[inline(always)]
    fn read_sctp<C: Bytes>(&mut self, context: C) -> Option<u32> {
        const INIT: u8 = 1;
        const ABORT: u8 = 6;
        const SHUTDOWN_COMPLETE: u8 = 14;

        let [ports, tag, _, chunk] = context.read::<[u32; 4]>(self.ip.transport)?;
        self.transport_len = 16;
        self.sequence = tag;
        match chunk.to_ne_bytes()[0] {
            INIT => {
                self.signal = Signal::Open;
                self.sequence = context.read(self.ip.transport + 16)?;
            }
            ABORT | SHUTDOWN_COMPLETE => self.signal = Signal::Reset,
            _ => {}
        }
        Some(ports)
    }

    #[inline(always)]
    fn read_icmp<C: Bytes>(&mut self, context: C) -> Option<()> {
        let icmp_type = context.read::<u8>(self.ip.transport)?;
        if self.ip.fragment != Fragment::Whole {
            return None;
        }
        (self.kind, self.quote.start) = if icmp_type == A::REDIRECT {
            (
                Kind::IcmpRedirect,
                A::redirect_quote(context, self.ip.transport)?,
            )
        } else if A::is_icmp_error(icmp_type) {
            (Kind::IcmpError, self.ip.transport + ICMP_HEADER_LEN)
        } else {
            return None;
        };
        self.read_quote(context)
    }

    /// Takes the tuple from the packet that an ICMP message quotes, which its receiver must have sent.
    #[inline(always)]
    fn read_quote<C: Bytes>(&mut self, context: C) -> Option<()> {
        let mut quoted = self.tuple;
        A::read_header(context, &mut self.quote, &mut quoted)?;
        let has_ports =
            self.quote.fragment != Fragment::Later && self.quote.transport + 8 <= self.ip.end;
        if !has_ports || !quoted.source.is(&self.tuple.destination) {
            return None;
        }
        quoted.protocol = Protocol::from_number(self.quote.protocol)?;
        (quoted.source_port, quoted.destination_port) =
            split_ports(context.read(self.quote.transport)?);
        self.tuple = quoted.reply(quoted.side);
        Some(())
    }
}

#[inline(always)]
fn split_ports(ports: u32) -> (u16, u16) {
    let ports = u32::from_be(ports);
    ((ports >> 16) as u16, ports as u16)
}
