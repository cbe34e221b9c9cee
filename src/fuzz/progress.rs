//! Shows a campaign's progress: as a bar on a terminal, or else as an occasional line.

use std::cell::Cell;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use reachgate_fuzzer::Progress;

use crate::{Error, summary};

const LINE_INTERVAL: Duration = Duration::from_secs(15);

/// A campaign's progress display, which is cleared when it is dropped.
pub(super) struct ProgressDisplay {
    bar: ProgressBar,
    last_line: Cell<Instant>,
}

impl ProgressDisplay {
    pub(super) fn new(trials: usize) -> Result<Self, Error> {
        let count = if trials == usize::MAX { "{pos}" } else { "{bar:30} {pos}/{len}" };
        let style =
            ProgressStyle::with_template(&format!("{{spinner}} {count} {{wide_msg}} {{elapsed}}"))?;
        let bar = ProgressBar::new(trials as u64).with_style(style);
        bar.enable_steady_tick(Duration::from_millis(200));
        Ok(Self { bar, last_line: Cell::new(Instant::now()) })
    }

    pub(super) fn show(&self, progress: Progress) {
        self.bar.set_message(match progress {
            Progress::Trials(counts) => {
                self.bar.set_position(counts.total as u64);
                summary::format_counts(&counts)
            }
            Progress::Control => "checking that benign prompts work".to_owned(),
            _ => "running the findings again, and shrinking them".to_owned(),
        });
        if self.bar.is_hidden() && self.last_line.get().elapsed() >= LINE_INTERVAL {
            self.last_line.set(Instant::now());
            eprintln!("After {} trials: {}", self.bar.position(), self.bar.message());
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
