//! What a Service's annotations ask of failover. [`super::Steering`] is released with public fields,
//! and can take no more.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Failover {
    pub is_off: bool,
    /// Zero for none.
    pub slow_start: Duration,
    pub drain_timeout: Option<Duration>,
}
