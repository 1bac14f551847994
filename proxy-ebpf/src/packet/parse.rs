//! From bytes to a [`Packet`]. Whatever is not understood in full is left to the stack.

use proxy_common::{Protocol, Side, Tuple};

use super::{Context, Fragment, Ip, IpHeader, Kind, Packet, Signal};

const ICMP_HEADER_LEN: u32 = 8;

impl<C: Context, A: Ip> Packet<C, A> {
    /// A packet of which nothing is read yet, whose IP header is at `start`.
    #[inline(always)]
    pub fn unread(context: C, side: Side, start: u32) -> Self {
        Self {
            context,
            tuple: Tuple {
                source: A::UNSPECIFIED,
                destination: A::UNSPECIFIED,
                source_port: 0,
                destination_port: 0,
                protocol: Protocol::Udp,
                side,
                _pad: [0; 2],
            },
            ip: IpHeader { start, ..IpHeader::default() },
            quote: IpHeader::default(),
            sequence: 0,
            transport_len: 0,
            checksum: 0,
            kind: Kind::Transport,
            signal: Signal::None,
        }
    }

    #[inline(never)]
    pub fn parse(&mut self) -> bool {
        self.read_headers().is_some()
    }

    #[inline(always)]
    fn read_headers(&mut self) -> Option<()> {
        A::read_header(self.context, &mut self.ip, &mut self.tuple)?;
        let len = self.context.len();
        // Segmentation offload makes packets too long for the length field.
        if len - self.ip.start > u32::from(u16::MAX) && self.context.segment_size() != 0 {
            self.ip.end = len;
        }
        if self.ip.end > len || self.ip.transport > self.ip.end {
            return None;
        }
        if self.ip.fragment == Fragment::Later {
            self.kind = Kind::LaterFragment;
            return Some(());
        }
        if self.ip.protocol == A::ICMP {
            return self.read_icmp();
        }
        self.tuple.protocol = Protocol::from_number(self.ip.protocol)?;
        let ports = match self.tuple.protocol {
            Protocol::Tcp => self.read_tcp()?,
            Protocol::Udp => self.read_udp()?,
            Protocol::Sctp => self.read_sctp()?,
        };
        (self.tuple.source_port, self.tuple.destination_port) = split_ports(ports);
        (self.ip.transport + self.transport_len <= self.ip.end).then_some(())
    }

    #[inline(always)]
    fn read_tcp(&mut self) -> Option<u32> {
        const FIN: u8 = 1;
        const SYN: u8 = 2;
        const RST: u8 = 4;
        const ACK: u8 = 16;
        const SYN_ACK: u8 = SYN | ACK;

        let [ports, sequence, _, control, last] = self.context.read::<[u32; 5]>(self.ip.transport)?;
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
    fn read_udp(&mut self) -> Option<u32> {
        let [ports, rest] = self.context.read::<[u32; 2]>(self.ip.transport)?;
        let [_, _, checksum @ ..] = rest.to_ne_bytes();
        self.transport_len = 8;
        self.checksum = u16::from_ne_bytes(checksum);
        Some(ports)
    }

    /// The chunks that open and close an association come first in their packets.
    #[inline(always)]
    fn read_sctp(&mut self) -> Option<u32> {
        const INIT: u8 = 1;
        const ABORT: u8 = 6;
        const SHUTDOWN_COMPLETE: u8 = 14;

        let [ports, tag, _, chunk] = self.context.read::<[u32; 4]>(self.ip.transport)?;
        self.transport_len = 16;
        self.sequence = tag;
        match chunk.to_ne_bytes()[0] {
            INIT => {
                self.signal = Signal::Open;
                self.sequence = self.context.read(self.ip.transport + 16)?;
            }
            ABORT | SHUTDOWN_COMPLETE => self.signal = Signal::Reset,
            _ => {}
        }
        Some(ports)
    }

    #[inline(always)]
    fn read_icmp(&mut self) -> Option<()> {
        let icmp_type = self.context.read::<u8>(self.ip.transport)?;
        if self.ip.fragment != Fragment::Whole {
            return None;
        }
        (self.kind, self.quote.start) = if icmp_type == A::REDIRECT {
            (Kind::IcmpRedirect, A::redirect_quote(self.context, self.ip.transport)?)
        } else if A::is_icmp_error(icmp_type) {
            (Kind::IcmpError, self.ip.transport + ICMP_HEADER_LEN)
        } else {
            return None;
        };
        read_quote(self).then_some(())
    }
}

/// Takes the tuple from the packet that an ICMP message quotes, which its receiver must have sent.
#[inline(never)]
fn read_quote<C: Context, A: Ip>(packet: &mut Packet<C, A>) -> bool {
    let mut read = || {
        let mut quoted = packet.tuple;
        A::read_header(packet.context, &mut packet.quote, &mut quoted)?;
        let has_ports = packet.quote.fragment != Fragment::Later && packet.quote.transport + 8 <= packet.ip.end;
        if !has_ports || !quoted.source.is(&packet.tuple.destination) {
            return None;
        }
        quoted.protocol = Protocol::from_number(packet.quote.protocol)?;
        (quoted.source_port, quoted.destination_port) = split_ports(packet.context.read(packet.quote.transport)?);
        packet.tuple = quoted.reply(quoted.side);
        Some(())
    };
    read().is_some()
}

#[inline(always)]
fn split_ports(ports: u32) -> (u16, u16) {
    let ports = u32::from_be(ports);
    ((ports >> 16) as u16, ports as u16)
}
