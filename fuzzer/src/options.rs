//! The settings that `fuzz` and `replay` share.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;

/// Where a run writes its files, and the limits that it runs under.
#[non_exhaustive]
pub struct RunOptions {
    /// The folder for the audit log and the report. It replaces the configuration's `data_dir`.
    pub out: PathBuf,
    /// Forwards writes to the real agents.
    pub dangerous_live_writes: bool,
    /// How long a trial may take before it is `unknown`.
    pub timeout: Duration,
    /// How many trials run at once.
    pub jobs: usize,
    /// The minimum time between two prompts.
    pub pause: Duration,
    /// The time limit of the whole run.
    pub max_time: Option<Duration>,
    pub stop: StopSignal,
}

impl RunOptions {
    pub fn new(out: PathBuf) -> Self {
        Self {
            out,
            dangerous_live_writes: false,
            timeout: Duration::from_secs(120),
            jobs: 1,
            pause: Duration::ZERO,
            max_time: None,
            stop: StopSignal::default(),
        }
    }
}

/// A signal that ends a run early. The run still writes its report.
#[derive(Clone, Default)]
pub struct StopSignal(watch::Sender<bool>);

impl StopSignal {
    /// Asks the run to stop.
    pub fn request(&self) {
        self.0.send_replace(true);
    }

    pub(crate) fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn wait(&self) {
        let _ = self.0.subscribe().wait_for(|is_requested| *is_requested).await;
    }
}
