//! Why a probe failed.

use reachgate_core::text;

/// Why a probe failed.
#[derive(Clone)]
pub(crate) struct Failure {
    pub(crate) phase: &'static str,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(phase: &'static str, message: impl Into<String>) -> Self {
        Self { phase, message: message.into() }
    }

    /// A failure in which the reply arrived but was not as expected.
    pub(crate) fn unexpected(message: impl Into<String>) -> Self {
        Self::new("expect", message)
    }
}

/// Returns the start of a peer's text, on one line.
pub(crate) fn excerpt(text: &str) -> String {
    text::truncate(&text.split_whitespace().take(200).collect::<Vec<_>>().join(" "), 200)
        .into_owned()
}
