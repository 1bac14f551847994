//! Telling what is being waited for, once that takes a while.

use std::io::{IsTerminal, Write, stderr};
use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

const QUIET: Duration = Duration::from_secs(1);
const CLEAR_LINE: &str = "\r\x1b[K";

/// A terminal gets one line that changes. A log gets a line a second, if there is news.
pub async fn during<T>(work: impl Future<Output = T>, tell: impl Fn() -> String) -> T {
    let (mut work, is_terminal) = (pin!(work), stderr().is_terminal());
    let mut told = String::new();
    loop {
        let is_shown = is_terminal && !told.is_empty();
        let pause = if is_shown { QUIET / 10 } else { QUIET };
        if let Ok(result) = timeout(pause, &mut work).await {
            if is_shown {
                _ = write!(stderr(), "{CLEAR_LINE}");
            }
            return result;
        }
        if std::mem::replace(&mut told, tell()) != told {
            let [start, end] = if is_terminal {
                [CLEAR_LINE, ""]
            } else {
                ["", "\n"]
            };
            _ = write!(stderr(), "{start}{told}{end}");
        }
    }
}
