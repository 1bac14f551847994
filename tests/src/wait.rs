//! Waiting on conditions.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// How long anything that should happen may take. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(240);

/// Retries `attempt` until it succeeds, or returns its last error after [`PATIENCE`].
pub fn eventually<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_within(PATIENCE, attempt)
}

pub fn eventually_within<T>(limit: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        let outcome = attempt();
        if outcome.is_ok() || start.elapsed() > limit {
            return outcome.with_context(|| format!("still so after {limit:?}"));
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}
