//! The samples behind one cell of a table.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a row measures.
#[derive(Clone, Copy)]
pub struct Measure<'a> {
    pub name: &'a str,
    pub unit: &'a str,
    pub more_is_better: bool,
}

impl<'a> Measure<'a> {
    pub const fn cost(name: &'a str, unit: &'a str) -> Self {
        Self {
            name,
            unit,
            more_is_better: false,
        }
    }

    pub const fn rate(name: &'a str, unit: &'a str) -> Self {
        Self {
            more_is_better: true,
            ..Self::cost(name, unit)
        }
    }

    /// `services` is 0 where the cluster has only the Services that are measured.
    pub fn of(self, who: &'a str, services: u32) -> Cell<'a> {
        Cell {
            measure: self,
            who,
            services,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Cell<'a> {
    pub measure: Measure<'a>,
    pub who: &'a str,
    pub services: u32,
}

/// Why a contender has no figure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    pub timed_out: bool,
}

impl Failure {
    pub fn of(error: &anyhow::Error) -> Self {
        let earlier = error.downcast_ref::<Self>();
        Self {
            reason: format!("{error:#}"),
            timed_out: error.is::<crate::rounds::TimedOut>()
                || earlier.is_some_and(|failure| failure.timed_out),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.reason)
    }
}

impl std::error::Error for Failure {}

#[derive(Serialize, Deserialize)]
pub struct Series {
    pub what: String,
    pub unit: String,
    pub who: String,
    pub services: u32,
    pub samples: Vec<f64>,
    pub failure: Option<Failure>,
}

impl Series {
    pub(super) fn new(cell: Cell) -> Self {
        Self {
            what: cell.measure.name.to_owned(),
            unit: cell.measure.unit.to_owned(),
            who: cell.who.to_owned(),
            services: cell.services,
            samples: Vec::new(),
            failure: None,
        }
    }

    pub(super) fn is(&self, cell: Cell) -> bool {
        self.what == cell.measure.name && self.who == cell.who && self.services == cell.services
    }

    /// Samples from before a failure do not count.
    pub fn percentile(&self, share: f64) -> Option<f64> {
        (self.failure.is_none() && !self.samples.is_empty())
            .then(|| percentile(&self.samples, share))
    }

    pub fn median(&self) -> Option<f64> {
        self.percentile(0.5)
    }

    /// The median, then the quartiles and the count.
    pub fn summary(&self) -> String {
        let at = |share| self.percentile(share).map(figure).unwrap_or_default();
        match (&self.failure, self.samples.len()) {
            (Some(failure), _) if failure.timed_out => failure.to_string(),
            (Some(failure), _) => format!("failed: {failure}"),
            (None, 0 | 1) => at(0.5),
            (None, count) => format!("{} ({}–{}, n={count})", at(0.5), at(0.25), at(0.75)),
        }
    }
}

/// Interpolates between the two nearest of `values`, which must not be empty.
pub fn percentile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

/// At least three significant digits, unless it is whole, with commas between thousands.
pub fn figure(value: f64) -> String {
    if value.fract() != 0.0 && value < 100.0 {
        let decimals = (2.0 - value.log10().floor()) as usize;
        return format!("{value:.decimals$}");
    }
    let mut digits = format!("{value:.0}");
    for place in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(place, ',');
    }
    digits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate() {
        let values = [4.0, 1.0, 3.0, 2.0];
        assert_eq!(
            [0.0, 0.5, 1.0].map(|share| percentile(&values, share)),
            [1.0, 2.5, 4.0]
        );
    }

    #[test]
    fn figures_are_short() {
        assert_eq!(
            [0.0, 0.012_345, 0.9876, 4.0, 12.345, 123.45, 1234.6, 1e6].map(figure),
            [
                "0",
                "0.0123",
                "0.988",
                "4",
                "12.3",
                "123",
                "1,235",
                "1,000,000"
            ]
        );
    }
}
