//! Taking turns, so that a change in the machine's speed touches every contender alike.

use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::report::{Cell, Failure, Measure, Sheet};

/// Prints a line with the time since the first.
pub fn progress(message: impl AsRef<str>) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let seconds = START.elapsed().as_secs();
    eprintln!(
        "[{:2}:{:02}] {}",
        seconds / 60,
        seconds % 60,
        message.as_ref()
    );
}

#[derive(Debug)]
pub struct TimedOut(pub Duration);

impl fmt::Display for TimedOut {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "timed out after {:?}", self.0)
    }
}

impl std::error::Error for TimedOut {}

#[derive(Clone, Copy)]
pub struct Rounds {
    pub count: u32,
    /// An entry that has taken this long sits out the remaining rounds.
    pub allowance: Option<Duration>,
}

impl Rounds {
    pub const ONCE: Self = Self {
        count: 1,
        allowance: None,
    };
}

/// A column's part in `N` rows that are measured together.
pub struct Entry<'a, const N: usize> {
    who: &'a str,
    services: u32,
    turn: Box<dyn FnMut() -> Result<Vec<[f64; N]>> + 'a>,
    spent: Duration,
    failed: bool,
}

impl<'a, const N: usize> Entry<'a, N> {
    /// A turn gives one sample of each row.
    pub fn new(
        who: &'a str,
        services: u32,
        mut turn: impl FnMut() -> Result<[f64; N]> + 'a,
    ) -> Self {
        Self::of_many(who, services, move || Ok(vec![turn()?]))
    }

    pub fn of_many(
        who: &'a str,
        services: u32,
        turn: impl FnMut() -> Result<Vec<[f64; N]>> + 'a,
    ) -> Self {
        Self {
            who,
            services,
            turn: Box::new(turn),
            spent: Duration::ZERO,
            failed: false,
        }
    }

    fn cell(&self, measure: Measure<'a>) -> Cell<'a> {
        measure.of(self.who, self.services)
    }

    fn take_turn(&mut self, sheet: &mut Sheet, measures: [Measure<'a>; N]) {
        let start = Instant::now();
        let outcome = (self.turn)();
        self.spent += start.elapsed();
        self.failed = outcome.is_err();
        for (row, measure) in measures.into_iter().enumerate() {
            let series = sheet.series_mut(self.cell(measure));
            match &outcome {
                Ok(samples) => series
                    .samples
                    .extend(samples.iter().map(|sample| sample[row])),
                Err(error) => series.failure = Some(Failure::of(error)),
            }
        }
    }
}

/// Gives each entry a turn in each round, with another going first each time. One that fails is
/// recorded as that, and the others go on.
pub fn alternate<'a, const N: usize>(
    sheet: &mut Sheet,
    measures: [Measure<'a>; N],
    rounds: Rounds,
    entries: impl IntoIterator<Item = Entry<'a, N>>,
) {
    let mut entries: Vec<_> = entries.into_iter().collect();
    let count = entries.len();
    if count > 0 {
        progress(measures[0].name);
    }
    for round in 0..rounds.count as usize {
        for place in 0..count {
            let entry = &mut entries[(round + place) % count];
            if entry.failed || rounds.allowance.is_some_and(|most| entry.spent > most) {
                continue;
            }
            let before = entry.spent;
            entry.take_turn(sheet, measures);
            if entry.spent - before > Duration::from_secs(5) {
                let time = entry.spent - before;
                progress(format!(
                    "  round {}: {} took {time:.0?}",
                    round + 1,
                    entry.who
                ));
            }
        }
    }
    for entry in &entries {
        let summary = sheet.series_mut(entry.cell(measures[0])).summary();
        let (who, services, unit) = (entry.who, entry.services, measures[0].unit);
        let size = if services > 0 {
            format!(" at {services} Services")
        } else {
            String::new()
        };
        progress(format!("  {who}{size}, {unit}: {summary}"));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::report::testing::{TIME, sheet};

    #[test]
    fn turns_rotate_and_go_on_without_one_that_timed_out() {
        let order = RefCell::new(String::new());
        let entries = ["a", "b", "c"].map(|who| {
            let order = &order;
            Entry::new(who, 1, move || {
                order.borrow_mut().push_str(who);
                anyhow::ensure!(who != "c", TimedOut(Duration::from_secs(7)));
                Ok([1.0])
            })
        });
        let mut sheet = sheet();
        let rounds = Rounds {
            count: 3,
            allowance: None,
        };
        alternate(&mut sheet, [TIME], rounds, entries);
        assert_eq!(order.into_inner(), "abcbaab");
        assert_eq!(sheet.series_mut(TIME.of("a", 1)).samples.len(), 3);
        let summary = sheet.series_mut(TIME.of("c", 1)).summary();
        assert_eq!(summary, "timed out after 7s");
    }
}
