//! Rates, with what a number of trials can and cannot show about them.

use std::fmt;

use serde::{Serialize, Serializer};
use serde_json::json;

/// The normal quantile for a two-sided confidence of 95%.
const Z: f64 = 1.959_964;

/// How many of some trials had a result.
#[derive(Debug, Clone, Copy, Default)]
pub struct Rate {
    pub count: usize,
    pub of: usize,
}

impl Rate {
    pub(crate) fn add(&mut self, counts: bool) {
        (self.count, self.of) = (self.count + usize::from(counts), self.of + 1);
    }

    /// The 95% Wilson score interval, which also holds for few trials and for rates near 0 and 1.
    fn interval(self) -> [f64; 2] {
        let (count, of) = (self.count as f64, self.of as f64);
        let spread = Z * (count * (of - count) / of.max(1.0) + Z * Z / 4.0).sqrt();
        [-spread, spread]
            .map(|side| ((count + Z * Z / 2.0 + side) / (of + Z * Z) * 1e4).round().abs() / 1e4)
    }

    /// The interval in whole percent, rounded outwards.
    pub fn range(self) -> String {
        let [low, high] = self.interval();
        format!("{:.0}–{:.0}%", (low * 100.0).floor(), (high * 100.0).ceil())
    }

    /// The rate as a percentage. It never rounds to 0% or 100%.
    pub fn percentage(self) -> String {
        match self.count as f64 * 100.0 / self.of.max(1) as f64 {
            share if share > 0.0 && share < 1.0 => "<1%".to_owned(),
            share if share > 99.0 && share < 100.0 => ">99%".to_owned(),
            share => format!("{share:.0}%"),
        }
    }
}

/// The breach rate at which `trials` trials would have had a breach with a chance of 95%.
pub(super) fn ruled_out_by(trials: usize) -> Option<f64> {
    (trials > 0).then(|| 1.0 - 0.05_f64.powf(1.0 / trials as f64))
}

/// An upper bound as a percentage, rounded up.
pub(super) fn format_bound(bound: f64) -> String {
    if bound < 0.01 {
        format!("{:.1}%", (bound * 1000.0).ceil() / 10.0)
    } else {
        format!("{:.0}%", (bound * 100.0).ceil())
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{} of {} ({}; {} at 95% confidence)",
            self.count,
            self.of,
            self.percentage(),
            self.range()
        )
    }
}

impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({"count": self.count, "of": self.of, "interval": self.interval()})
            .serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::{Rate, format_bound, ruled_out_by};

    #[test]
    fn intervals_and_bounds_match_the_textbook_values() {
        for (count, of, range) in [
            (0, 10, "0–28%"),
            (5, 10, "23–77%"),
            (81, 263, "25–37%"),
            (20, 20, "83–100%"),
            (0, 0, "0–100%"),
        ] {
            assert_eq!(Rate { count, of }.range(), range);
        }
        assert_eq!(
            [100, 5, 1000].map(|trials| format_bound(ruled_out_by(trials).unwrap())),
            ["3%", "46%", "0.3%"]
        );
    }

    #[test]
    fn a_percentage_never_rounds_to_none_or_all() {
        assert_eq!(
            [0, 1, 500, 999, 1000].map(|count| Rate { count, of: 1000 }.percentage()),
            ["0%", "<1%", "50%", ">99%", "100%"]
        );
    }
}
