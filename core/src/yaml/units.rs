//! Reads counts, durations and sizes.

use std::time::Duration;

use super::{Diagnostic, Node};

/// Ten years, which keeps sums of times far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

impl Node {
    /// A whole number, zero or more.
    pub fn count(&self) -> Result<u64, Diagnostic> {
        self.trimmed_text().parse().map_err(|_| {
            self.type_error("a whole number")
                .help("write digits only, without a sign or separators")
        })
    }

    pub fn positive(&self) -> Result<usize, Diagnostic> {
        usize::try_from(self.count()?)
            .ok()
            .filter(|count| *count > 0)
            .ok_or_else(|| self.diagnostic("this must be at least 1"))
    }

    pub fn duration(&self) -> Result<Duration, Diagnostic> {
        let text = self.trimmed_text();
        let help = "write a number and a unit, such as `500ms`, `30s`, `1m`, `2h` or `7d`";
        if text.ends_with('M') {
            return Err(self
                .diagnostic(format!("`{text}` could mean minutes or months"))
                .help("write `m` for minutes, or count in days, such as `30d`"));
        }
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(duration) if (Duration::from_millis(1)..=MAX_DURATION).contains(&duration) => {
                Ok(duration)
            }
            Ok(_) => Err(self.diagnostic("a duration must be between 1ms and 10 years")),
            Err(_) => Err(self.diagnostic(format!("`{text}` is not a duration")).help(help)),
        }
    }

    /// Like [`Node::duration`], but also accepts zero.
    pub fn duration_or_zero(&self) -> Result<Duration, Diagnostic> {
        match humantime::parse_duration(&self.trimmed_text()) {
            Ok(Duration::ZERO) => Ok(Duration::ZERO),
            _ => self.duration(),
        }
    }

    /// A number of bytes, with an optional unit.
    pub fn size(&self) -> Result<usize, Diagnostic> {
        let text = self.trimmed_text().to_lowercase();
        let digits = text.trim_end_matches(|character: char| !character.is_ascii_digit());
        let unit = match text.strip_prefix(digits).unwrap_or("").trim() {
            "" | "b" => Some(1),
            "kb" => Some(1_000),
            "mb" => Some(1_000_000),
            "gb" => Some(1_000_000_000),
            "k" | "kib" => Some(1 << 10),
            "m" | "mib" => Some(1 << 20),
            "g" | "gib" => Some(1 << 30),
            _ => None,
        };
        unit.zip(digits.parse::<usize>().ok())
            .and_then(|(unit, count)| count.checked_mul(unit))
            .filter(|bytes| *bytes > 0)
            .ok_or_else(|| {
                self.type_error("a size").help("write a whole number and a unit, such as `4MiB`")
            })
    }
}
