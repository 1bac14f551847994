//! What has come of a probe.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::passage::Passage;

/// Long enough for a second SYN.
pub const TIMEOUT: Duration = Duration::from_millis(1500);

pub enum Reply {
    Answered,
    /// The backend has answered, and the client has not reset that as it would have.
    Unconfirmed,
    Refused,
    Silent,
    /// Conntrack has no entry of it, so it was dropped, refused, or not tracked.
    Untracked,
    Failed(io::Error),
}

pub struct Sent {
    pub reply: Reply,
    /// `None` if it was answered at once, or the kernel does not tell.
    pub passage: Option<Passage>,
    /// Its source after SNAT.
    pub seen_as: Option<IpAddr>,
    /// How many of a burst have had no answer.
    pub lost: usize,
}

impl Sent {
    pub fn with(reply: Reply) -> Self {
        Self {
            reply,
            passage: None,
            seen_as: None,
            lost: 0,
        }
    }

    pub fn is_dropped(&self) -> bool {
        self.passage.as_ref().is_some_and(|it| it.drop.is_some())
    }

    pub fn is_dropped_by_a_qdisc(&self) -> bool {
        let drop = self.passage.as_ref().and_then(|it| it.drop.as_ref());
        drop.is_some_and(|it| it.contains("QDISC"))
    }

    /// The device by which it has left the node.
    pub fn exit(&self) -> Option<&str> {
        self.passage.as_ref()?.exit.as_deref()
    }
}
