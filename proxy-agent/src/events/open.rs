//! The problems that stand now, for those who ask while the update thread is busy.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::Report;
use crate::model::Problem;

#[derive(Clone, Serialize, Deserialize)]
pub struct OpenProblem {
    pub subject: String,
    pub reason: String,
    pub message: String,
}

/// A cheap handle: clones share one list.
#[derive(Clone, Default)]
pub struct OpenProblems(Arc<Mutex<BTreeMap<String, Vec<Problem>>>>);

impl OpenProblems {
    pub(super) fn set(&self, report: &Report) {
        let subject = report.subject.to_string();
        match report.problems.is_empty() {
            true => self.lock().remove(&subject),
            false => self.lock().insert(subject, report.problems.clone()),
        };
    }

    pub fn list(&self) -> Vec<OpenProblem> {
        let mut all = Vec::new();
        for (subject, problems) in self.lock().iter() {
            all.extend(problems.iter().map(|problem| OpenProblem {
                subject: subject.clone(),
                reason: problem.reason.name(),
                message: problem.message.clone(),
            }));
        }
        all
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Vec<Problem>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Display for OpenProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}: {}", self.subject, self.reason, self.message)
    }
}
