//! Protocol-neutral descriptions of what an upstream's reply shows.

use aws_lc_rs::digest;
use http::StatusCode;
use serde_json::Value;

use super::Outbound;
use crate::call::Handle;
use crate::record::Outcome;
use crate::refusal::Refusal;

/// The result of reading one reply or event.
#[derive(Default)]
pub struct ReplyAnalysis {
    /// Whether the message was changed, and so must be serialized again.
    pub edited: bool,
    pub signals: Vec<Signal>,
    /// Set if the message is a request that the upstream may not make. The message is dropped, and
    /// the upstream is sent this error response.
    pub rejection: Option<(Refusal, Outbound)>,
}

impl From<Signal> for ReplyAnalysis {
    fn from(signal: Signal) -> Self {
        Self { signals: vec![signal], ..Self::default() }
    }
}

/// One fact that a reply shows about the call, or about a task or session.
#[derive(Debug, PartialEq)]
pub enum Signal {
    /// The call is over.
    Finished(CallStatus),
    /// The call's status if the reply ends here.
    Progress(CallStatus),
    /// The upstream has given the caller this handle.
    HandleIssued(Handle),
    /// The handle is no longer valid.
    HandleReleased(Handle),
    /// A task's phase, with its final status if it has ended and the message gives one.
    Task(Handle, TaskPhase, Option<CallStatus>),
    /// The agent also serves its protocol at these paths below its `url`.
    DeclaredPaths(Vec<String>),
}

/// How far a task has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TaskPhase {
    Working,
    /// The task is paused until the caller sends more input.
    Waiting,
    Final,
}

/// The status of a call, as far as its reply shows.
#[derive(Debug, Clone, PartialEq)]
pub struct CallStatus {
    pub outcome: Outcome,
    /// A short description. It never quotes the upstream, whose text could echo a redacted value.
    pub summary: String,
    pub fault: Option<UpstreamFault>,
    /// The callee has accepted the call, but the result is not in this reply.
    pub is_partial: bool,
    /// A hash of the error's text, which distinguishes errors that have the same summary.
    pub error_hash: u64,
    /// The task's state, if the reply shows a task that has stopped, whichever operation the call
    /// was.
    pub task_state: Option<TaskState>,
}

/// The state of a task that has ended or is waiting for a person.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TaskState {
    Completed,
    Failed,
    Cancelled,
    NeedsInput,
}

/// The summary for a validation error, which an MCP SDK returns before the tool runs.
pub(crate) const INVALID_ARGUMENTS: &str = "tool error: invalid arguments";

/// Whether it is unknown if a call took effect. A failed call is known to have had no effect only
/// if the upstream rejected the request. This reads the summary so that it works on audit records
/// too.
pub fn is_effect_unknown(outcome: Outcome, summary: &str) -> bool {
    let number = |prefix| summary.strip_prefix(prefix)?.parse::<i64>().ok();
    let was_rejected = match (number("HTTP "), number("error ")) {
        (Some(status), _) => matches!(status, 307 | 308 | 400..500) && status != 408,
        // JSON-RPC's codes for a bad request, and application codes other than HTTP's 5xx.
        (_, Some(code)) => matches!(code, -32700 | -32602..=-32600 | -31403 | 1..500 | 600..),
        _ => ["success: false", "task rejected", INVALID_ARGUMENTS].contains(&summary),
    };
    outcome == Outcome::Unknown || (outcome == Outcome::Failed && !was_rejected)
}

/// Why an upstream failed a call, as far as its reply shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UpstreamFault {
    /// The upstream understood the call and declined it.
    Declined,
    /// The upstream is broken or busy.
    Unhealthy,
    /// The error could mean either.
    Ambiguous,
}

impl CallStatus {
    pub fn new(outcome: Outcome, summary: impl Into<String>) -> Self {
        Self {
            outcome,
            summary: summary.into(),
            fault: None,
            is_partial: false,
            error_hash: 0,
            task_state: None,
        }
    }

    pub fn succeeded(summary: impl Into<String>) -> Self {
        Self::new(Outcome::Succeeded, summary)
    }

    pub fn failed(summary: impl Into<String>, fault: UpstreamFault) -> Self {
        Self { fault: Some(fault), ..Self::new(Outcome::Failed, summary) }
    }

    pub fn partial(summary: impl Into<String>) -> Self {
        Self { is_partial: true, ..Self::succeeded(summary) }
    }

    /// Records a hash of the error's text. Words with a digit are left out, because ids and times
    /// would make every error look new.
    pub fn with_error_text(self, text: Option<&Value>) -> Self {
        const COMPARED_WORDS: usize = 30;
        let words = text.and_then(Value::as_str).unwrap_or("").split_whitespace();
        let words =
            words.filter(|word| !word.contains(|c: char| c.is_ascii_digit())).take(COMPARED_WORDS);
        let hash = digest::digest(&digest::SHA256, words.collect::<Vec<_>>().join(" ").as_bytes());
        Self {
            error_hash: u64::from_be_bytes(
                hash.as_ref().first_chunk().copied().unwrap_or_default(),
            ),
            ..self
        }
    }

    pub fn is_effect_unknown(&self) -> bool {
        is_effect_unknown(self.outcome, &self.summary)
    }

    /// A key that is equal for repeats of the same error.
    pub fn error_key(&self) -> String {
        format!("{} {}", self.summary, self.error_hash)
    }

    /// The call's status, judged by the HTTP status alone.
    pub fn from_http_status(status: StatusCode) -> Self {
        let summary = format!("HTTP {}", status.as_u16());
        match status.as_u16() {
            200..=299 => Self::succeeded(summary),
            303 | 304 => Self::partial(summary),
            // Another proxy gave up, and it does not know the outcome either.
            502 | 504 => Self::new(Outcome::Unknown, summary),
            401 | 408 | 429 | 500.. => Self::failed(summary, UpstreamFault::Unhealthy),
            400 | 403 | 422 | 451 => Self::failed(summary, UpstreamFault::Declined),
            _ => Self::failed(summary, UpstreamFault::Ambiguous),
        }
    }
}
