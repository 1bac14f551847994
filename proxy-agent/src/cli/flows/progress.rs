//! How far a connection has got, by its flow or its entry in conntrack.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use proxy_common::flow_table::{self, Flow};
use proxy_common::{Protocol, State, Timeouts, Tuple};

use crate::bpf::clock;
use crate::host::sockets::{Socket, Sockets, Transfer};
use crate::host::tunables::conntrack_timeout;
use crate::netfilter::conntrack::{Direction, Entry};

/// TCP has sent its SYN again by then.
const HANDSHAKE: Duration = Duration::from_secs(1);
/// How long a request may wait for the first byte of its answer.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// A client that closes sooner has not waited for an answer.
const HASTE: Duration = Duration::from_millis(250);
/// A client that has sent more is taken to be uploading.
const LONGEST_REQUEST: u32 = 64 << 10;

#[derive(Clone, Copy)]
pub struct Progress {
    /// Conntrack knows only when an entry last changed.
    pub age: Duration,
    pub fate: Fate,
    pub is_open: bool,
    pub connect_time: Option<Duration>,
    /// TCP's payload from each end, modulo 4 GiB.
    pub sent: Option<u32>,
    pub received: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is too soon to tell.
    Pending,
    /// The handshake is done, and no answer is known to be owed.
    Connected,
    Answered,
    /// Something was sent, and nothing came back. That is a failure only on a port that answers.
    OneWay,
    /// The backend has taken what the client sent, and nothing has come back for long. That may be a request, or a
    /// line of a log.
    Ignored,
    /// The node has closed it and the backend has not, as one that hangs would not. Its bytes are not known.
    Unclosed,
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Unanswered,
    Refused,
    /// The backend's SYN-ACK has come, and the client has not acknowledged it.
    Unconfirmed,
    /// One end sends again what the other does not acknowledge.
    Stalled,
    /// The backend has accepted it, and has sent nothing in answer to its request.
    Hung,
}

impl Fate {
    /// `port_answers` says whether its Service's port is known to answer what it is sent.
    pub fn failure(self, protocol: Protocol, port_answers: bool) -> Option<Failure> {
        match self {
            Self::Failed(failure) => Some(failure),
            Self::OneWay if port_answers && protocol == Protocol::Udp => Some(Failure::Unanswered),
            Self::OneWay | Self::Ignored if port_answers => Some(Failure::Hung),
            _ => None,
        }
    }
}

/// Some protocols never answer over UDP, but DNS always does.
pub fn always_answers(port: u16) -> bool {
    port == 53
}

/// HTTP's usual ports, on which a client that waits is taken to wait for an answer.
pub fn is_for_http(ends: [SocketAddr; 2]) -> bool {
    ends.iter()
        .any(|it| matches!(it.port(), 80 | 443 | 8000 | 8080 | 8443))
}

/// Reads flows as of one moment.
pub struct Meter {
    now: u32,
}

/// What each end has sent, and whether the backend has acknowledged all of the client's.
struct Exchange {
    sent: u32,
    received: u32,
    is_acknowledged: bool,
    /// The client has acknowledged nothing but the handshake, as far as 16 bits tell.
    has_heard_nothing: bool,
}

impl Meter {
    pub fn start() -> Result<Self> {
        Ok(Self { now: clock::now()? })
    }

    pub fn since(&self, time: u32) -> Duration {
        clock::from_ticks(self.now.saturating_sub(time))
    }

    pub fn read<A>(&self, key: &Tuple<A>, flow: &Flow<A>) -> Progress {
        let (age, exchange) = (self.since(flow.opened), Exchange::of(flow));
        let busy_for = clock::from_ticks(flow.last_seen.saturating_sub(flow.opened));
        // Only its time tells of an answer that came after another attempt had won.
        let is_overtaken = key.attempt != 0 && flow.connect_time != 0;
        let fate = match is_overtaken {
            true => Fate::Connected,
            false => fate(key.protocol, flow.state, exchange.as_ref(), age, busy_for),
        };
        Progress {
            age,
            fate,
            is_open: key.attempt == 0
                && !flow.state.has(State::ENDING)
                && (flow.state.has(State::REPLIED) || !matches!(fate, Fate::Failed(_))),
            connect_time: (flow.connect_time != 0)
                .then(|| Duration::from_micros(flow.connect_time.into())),
            sent: exchange.as_ref().map(|it| it.sent),
            received: exchange.as_ref().map(|it| it.received),
        }
    }
}

impl Exchange {
    fn of<A>(flow: &Flow<A>) -> Option<Self> {
        let state = flow.state;
        let misses_replies = state.has(State::TUNNELLED) && state.has(State::DIRECT);
        if flow.inside.protocol != Protocol::Tcp || flow.connect_time == 0 || misses_replies {
            return None;
        }
        let (request, reply) = (flow.requests, flow.replies);
        // The SYN and the FIN take a number each.
        let bytes = |direction: &flow_table::Direction, initial: u32, fin| {
            direction
                .sequence
                .wrapping_sub(initial)
                .saturating_sub(1 + u32::from(state.has(fin)))
        };
        (request.has_sequence && reply.has_sequence).then(|| Self {
            sent: bytes(&request, flow.initial_sequence, State::CLIENT_FIN),
            received: bytes(&reply, flow.backend_sequence, State::BACKEND_FIN),
            is_acknowledged: reply.checked == request.sequence as u16,
            has_heard_nothing: request.checked == flow.backend_sequence.wrapping_add(1) as u16,
        })
    }
}

/// `busy_for` is the time from its first packet to its last.
fn fate(
    protocol: Protocol,
    state: State,
    exchange: Option<&Exchange>,
    age: Duration,
    busy_for: Duration,
) -> Fate {
    use self::Failure::*;
    let after = |limit, fate| after(limit, age, fate);
    if protocol == Protocol::Udp {
        return match state.has(State::REPLIED) {
            true => Fate::Answered,
            false if state.has(State::FAILED) => Fate::Failed(Unanswered),
            false => after(HANDSHAKE, Fate::OneWay),
        };
    }
    let is_reset_by_backend =
        state.has(State::RESET) && !state.has(State::RESET_BY_CLIENT | State::DRAINED);
    if !state.has(State::CONFIRMED | State::ACKNOWLEDGED) {
        return match state.has(State::REPLIED) {
            _ if is_reset_by_backend || state.has(State::REFUSED) => Fate::Failed(Refused),
            true => after(HANDSHAKE, Fate::Failed(Unconfirmed)),
            false if state.has(State::FAILED) => Fate::Failed(Unanswered),
            false => after(HANDSHAKE, Fate::Failed(Unanswered)),
        };
    }
    if state.has(State::AWAITS_BACKEND | State::AWAITS_CLIENT) && !state.phase().is_over() {
        return after(PATIENCE, Fate::Failed(Stalled));
    }
    let has_given_up = state.has(State::CLIENT_FIN | State::RESET_BY_CLIENT) && busy_for >= HASTE;
    match exchange {
        // The answer was lost, and only what followed it has come by.
        Some(Exchange {
            received: 1..0xffff,
            has_heard_nothing: true,
            ..
        }) if has_given_up && state.has(State::CLIENT_FIN) => Fate::Failed(Stalled),
        Some(Exchange { received: 1.., .. }) => Fate::Answered,
        Some(Exchange {
            sent: 1..=LONGEST_REQUEST,
            is_acknowledged,
            ..
        }) => match state.phase().is_over() {
            true if is_reset_by_backend => Fate::Failed(Hung),
            true if has_given_up && state.has(State::BACKEND_FIN) => Fate::Ignored,
            true if has_given_up => Fate::Failed(Hung),
            true => Fate::OneWay,
            // A backend that reads would have closed its end too.
            false if state.has(State::CLIENT_FIN) && *is_acknowledged => {
                after(PATIENCE, Fate::Failed(Hung))
            }
            false => waiting(*is_acknowledged, age),
        },
        _ => Fate::Connected,
    }
}

/// For a request that has had no answer for this long.
fn waiting(is_acknowledged: bool, time: Duration) -> Fate {
    let fate = match is_acknowledged {
        true => Fate::Ignored,
        false => Fate::Failed(Failure::Stalled),
    };
    after(PATIENCE, time, fate)
}

fn after(limit: Duration, time: Duration, fate: Fate) -> Fate {
    if time < limit { Fate::Pending } else { fate }
}

pub fn request_of(socket: &Socket) -> Option<Direction> {
    let [source, destination] = socket.ends()?;
    Some(Direction {
        source,
        destination,
        protocol: Protocol::Tcp,
    })
}

/// The same for connections that have no flow.
pub struct TrackedMeter {
    sockets: HashMap<Direction, Socket>,
    /// Conntrack's timeouts, from which an entry's age follows. These are by the number of TCP's state.
    tcp: [u32; 9],
    udp: [u32; 2],
}

impl TrackedMeter {
    pub fn open() -> Self {
        let sockets = Sockets::open()
            .and_then(|mut it| it.list(&[]))
            .unwrap_or_default();
        let states = [
            "",
            "syn_sent",
            "syn_recv",
            "established",
            "fin_wait",
            "close_wait",
            "last_ack",
            "time_wait",
            "close",
        ];
        let Timeouts {
            udp, udp_stream, ..
        } = Timeouts::DEFAULT;
        Self {
            sockets: sockets
                .into_iter()
                .filter_map(|it| Some((request_of(&it)?, it)))
                .collect(),
            tcp: states
                .map(|state| conntrack_timeout(&format!("tcp_timeout_{state}")).unwrap_or(0)),
            udp: [("udp_timeout", udp), ("udp_timeout_stream", udp_stream)]
                .map(|(name, usual)| conntrack_timeout(name).unwrap_or(usual)),
        }
    }

    pub fn read(&self, entry: &Entry, request: &Direction) -> Progress {
        const SYN_RECEIVED: u8 = 2;
        let (protocol, socket) = (request.protocol, self.sockets.get(request));
        let transfer = socket.and_then(Socket::transfer);
        // What is left is rounded down.
        let left = entry.seconds_left().saturating_add(1);
        let timeout = match entry.tcp_state() {
            Some(state) => self.tcp.get(usize::from(state)).copied(),
            None => self
                .udp
                .into_iter()
                .find(|&it| protocol == Protocol::Udp && it.saturating_add(1) >= left),
        };
        let age = Duration::from_secs(timeout.unwrap_or(0).saturating_sub(left).into());
        let fate = match (protocol, entry.is_answered()) {
            (Protocol::Udp, true) => Fate::Answered,
            (_, true) if entry.tcp_state() != Some(SYN_RECEIVED) => match &transfer {
                Some(Transfer { received: 1.., .. }) => Fate::Answered,
                Some(it) if (1..=LONGEST_REQUEST.into()).contains(&it.sent) => {
                    waiting(it.is_acknowledged, it.since_last_sent)
                }
                None if socket.is_some_and(Socket::awaits_fin) => {
                    after(HANDSHAKE, age, Fate::Unclosed)
                }
                _ => Fate::Connected,
            },
            _ if age < HANDSHAKE => Fate::Pending,
            (Protocol::Udp, _) => Fate::OneWay,
            (_, true) => Fate::Failed(Failure::Unconfirmed),
            (_, false) => Fate::Failed(Failure::Unanswered),
        };
        Progress {
            age,
            fate,
            is_open: !entry.is_closed() && !matches!(fate, Fate::Failed(_)),
            connect_time: None,
            sent: transfer.as_ref().map(|it| it.sent as u32),
            received: transfer.as_ref().map(|it| it.received as u32),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Failure::*;
    use super::Fate::*;
    use super::*;

    #[test]
    fn a_tcp_connection_fails_only_once_somebody_has_waited() {
        const OPEN: u32 = State::REPLIED | State::CONFIRMED;
        const CLOSED: u32 = OPEN | State::BOTH_FINS;
        for (bits, [sent, received], [age, busy_for], expected) in [
            (0, [0, 0], [500, 0], Pending),
            (0, [0, 0], [1500, 0], Failed(Unanswered)),
            (
                State::REPLIED | State::RESET,
                [0, 0],
                [0, 0],
                Failed(Refused),
            ),
            (
                State::REFUSED | State::FAILED,
                [0, 0],
                [0, 0],
                Failed(Refused),
            ),
            (State::REPLIED, [0, 0], [1500, 0], Failed(Unconfirmed)),
            (OPEN, [0, 0], [9000, 0], Connected),
            (OPEN, [20, 0], [2000, 0], Pending),
            (OPEN, [20, 0], [4000, 0], Ignored),
            (OPEN | State::CLIENT_FIN, [20, 0], [4000, 0], Failed(Hung)),
            (OPEN, [1 << 20, 0], [4000, 4000], Connected),
            (
                OPEN | State::AWAITS_BACKEND,
                [20, 9],
                [4000, 4000],
                Failed(Stalled),
            ),
            (OPEN | State::RESET, [20, 0], [0, 0], Failed(Hung)),
            (CLOSED, [20, 0], [1000, 1000], Ignored),
            (CLOSED, [20, 0], [1000, 0], OneWay),
            (CLOSED, [20, 9], [1000, 1000], Answered),
        ] {
            let exchange = Exchange {
                sent,
                received,
                is_acknowledged: true,
                has_heard_nothing: received == 0,
            };
            let [age, busy_for] = [age, busy_for].map(Duration::from_millis);
            let found = fate(
                Protocol::Tcp,
                State { bits },
                Some(&exchange),
                age,
                busy_for,
            );
            assert_eq!(found, expected, "{bits:#x}, {sent} bytes, {age:?}");
        }
    }
}
