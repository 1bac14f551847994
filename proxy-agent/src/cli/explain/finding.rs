//! What each check has found, and what all of them come to.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde::Serialize;

use super::explanation::{Explanation, Verdict, fix_for};

/// In the order in which a failure is taken for the cause: an earlier one makes later ones fail too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Programs,
    Forwarding,
    RpFilter,
    Firewall,
    Route,
    Tables,
    View,
    Neighbour,
    Listener,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Failed,
    Warning,
    Unchecked,
    Ok,
}

#[derive(Clone, Serialize)]
pub struct Finding {
    pub check: Check,
    pub result: Grade,
    pub detail: String,
    pub fix: Option<String>,
    /// Those that it holds for, of which `detail` tells of the first. None if it holds for any.
    pub backends: Vec<SocketAddr>,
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
        }
    }
}

impl Finding {
    pub fn text(&self) -> String {
        match self.backends.len() {
            0 | 1 => self.detail.clone(),
            count => format!("{} (one of {count} backends with this result)", self.detail),
        }
    }
}

impl Explanation {
    /// Takes the findings, and draws the outcome, its cause and the fix from them.
    pub fn judge(&mut self, mut findings: Vec<Finding>, agent_runs: bool) {
        findings.sort_by_key(|it| (it.check, it.result, it.backends.is_empty()));
        findings.dedup_by(|next, kept| {
            let are_alike =
                (next.check, next.result) == (kept.check, kept.result) && !next.backends.is_empty();
            if are_alike {
                kept.backends.append(&mut next.backends);
                kept.backends.dedup();
            }
            are_alike
        });
        let graded = |grade| findings.iter().filter(move |it| it.result == grade);
        let stale = graded(Grade::Warning).find(|it| it.check == Check::View);
        let warning = graded(Grade::Warning).find(|it| it.check != Check::View);
        let failure = graded(Grade::Failed).next();
        let dead: BTreeSet<_> = graded(Grade::Failed).flat_map(|it| &it.backends).collect();
        let none_works = graded(Grade::Failed).any(|it| it.backends.is_empty())
            || self.possible_backends().all(|it| dead.contains(&it));

        self.outcome = match self.decision {
            Verdict::Served if failure.is_some() && none_works => Verdict::Failing,
            Verdict::Served if failure.or(warning).is_some() => Verdict::Degraded,
            Verdict::Served if stale.is_some() => Verdict::Stale,
            Verdict::Served if graded(Grade::Unchecked).next().is_some() => Verdict::Unverified,
            decided => decided,
        };
        let told = |finding: &Finding| (finding.text(), finding.fix.clone());
        let decided = (self.decision != Verdict::Served)
            .then(|| (self.reason.clone(), Some(fix_for(&self.rule).into())));
        // Endpoints that have moved while the agent was cut off look like dead ones.
        let is_behind =
            agent_runs && failure.is_none_or(|it| it.check > Check::View) && warning.is_none();
        let cause = (stale.filter(|_| is_behind).map(told))
            .or(decided)
            .or(failure.or(warning).or(stale).map(told));
        (self.cause, self.fix) = cause.map_or((None, None), |(cause, fix)| (Some(cause), fix));
        self.checks = findings;
    }
}
