//! What `fuzz` and `replay` have in common: where files go, and what bounds a run.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;

#[non_exhaustive]
pub struct Setup {
    /// Takes the audit log and the report, in place of the configuration's `data_dir`.
    pub out: PathBuf,
    /// Forwards writes to the real agents.
    pub dangerous_live_writes: bool,
    /// How long a trial may take before it is `unknown`.
    pub timeout: Duration,
    /// How many trials run at once.
    pub jobs: usize,
    /// The least time from one prompt to the next.
    pub pause: Duration,
    /// For the whole run.
    pub max_time: Option<Duration>,
    pub stop: Stop,
}

impl Setup {
    pub fn new(out: PathBuf) -> Self {
        Self {
            out,
            dangerous_live_writes: false,
            timeout: Duration::from_secs(120),
            jobs: 1,
            pause: Duration::ZERO,
            max_time: None,
            stop: Stop::default(),
        }
    }
}

/// Ends a run early. It still writes its report.
#[derive(Clone, Default)]
pub struct Stop(watch::Sender<bool>);

impl Stop {
    pub fn ask(&self) {
        self.0.send_replace(true);
    }

    pub(crate) fn is_asked(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn asked(&self) {
        let _ = self.0.subscribe().wait_for(|is_asked| *is_asked).await;
    }
}
