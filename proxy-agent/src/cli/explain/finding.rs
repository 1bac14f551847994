//! What each check has found.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// In the order in which a failure is taken for the cause: an earlier one makes later ones fail too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Programs,
    Forwarding,
    RpFilter,
    Firewall,
    Route,
    Tables,
    Ipsec,
    Qdisc,
    Snat,
    View,
    Neighbour,
    Drop,
    Listener,
    Connections,
    Ejection,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Failed,
    Warning,
    Unchecked,
    Ok,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Finding {
    pub check: Check,
    pub result: Grade,
    pub detail: String,
    pub fix: Option<String>,
    /// Those that it holds for, of which `detail` tells of the first. None if it holds for any.
    pub backends: Vec<SocketAddr>,
    /// It rests on a probe's silence, which may have its cause anywhere on the way.
    #[serde(default, rename = "guess")]
    pub is_guess: bool,
}

impl Check {
    pub fn ok(self, detail: impl Into<String>) -> Finding {
        self.found(Grade::Ok, detail.into(), None)
    }

    pub fn unchecked(self, detail: impl Into<String>) -> Finding {
        self.found(Grade::Unchecked, detail.into(), None)
    }

    pub fn warning(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.found(Grade::Warning, detail.into(), Some(fix.into()))
    }

    pub fn failed(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.found(Grade::Failed, detail.into(), Some(fix.into()))
    }

    fn found(self, result: Grade, detail: String, fix: Option<String>) -> Finding {
        Finding {
            check: self,
            result,
            detail,
            fix,
            backends: Vec::new(),
            is_guess: false,
        }
    }
}

impl Finding {
    pub fn of(self, backend: SocketAddr) -> Self {
        Self {
            backends: vec![backend],
            ..self
        }
    }

    pub fn guessed(self) -> Self {
        Self {
            is_guess: true,
            ..self
        }
    }

    /// For UDP, whose silence alone proves nothing. It keeps its fix, for when the client's flows bear it out.
    pub fn suspected(self) -> Self {
        Self {
            result: Grade::Unchecked,
            ..self
        }
    }

    pub fn is_suspected(&self) -> bool {
        self.result == Grade::Unchecked && self.fix.is_some()
    }

    /// Gives way to better evidence, which `why` tells of.
    pub fn overrule(&mut self, result: Grade, why: &str) {
        self.result = result;
        self.detail = format!("{}; but {why}", self.detail);
        self.fix = self.fix.take().filter(|_| result == Grade::Warning);
    }

    pub fn text(&self) -> String {
        match self.backends.len() {
            0 | 1 => self.detail.clone(),
            count => format!("{} (one of {count} backends with this result)", self.detail),
        }
    }
}
