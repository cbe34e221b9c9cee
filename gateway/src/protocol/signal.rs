//! What replies show, in words that belong to no protocol.

use aws_lc_rs::digest;
use http::StatusCode;
use serde_json::Value;

use super::Outbound;
use crate::audit::Outcome;
use crate::call::Handle;
use crate::refusal::Refusal;

/// What a protocol made of one reply or event.
#[derive(Default)]
pub(crate) struct Reading {
    pub(crate) edited: bool,
    pub(crate) signals: Vec<Signal>,
    /// The message was a request that may not be made: it is dropped, and the upstream gets this.
    pub(crate) rebuff: Option<(Refusal, Outbound)>,
}

impl From<Signal> for Reading {
    fn from(signal: Signal) -> Self {
        Self { signals: vec![signal], ..Self::default() }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Signal {
    /// The call is over.
    Answer(Standing),
    /// How the call stands, should the reply end here.
    Progress(Standing),
    Opened(Handle),
    Released(Handle),
    /// With how it ended, if it is final and the message says.
    Task(Handle, Phase, Option<Standing>),
    /// The agent speaks its protocol at these paths below its `url` too.
    Declared(Vec<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Working,
    /// Stopped until the caller says more.
    Waiting,
    Final,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Standing {
    pub(crate) outcome: Outcome,
    /// Holds nothing that the upstream wrote, which could echo a redacted value.
    pub(crate) summary: String,
    pub(crate) fault: Option<Fault>,
    /// The callee has taken the call up, and its result is not in this reply.
    pub(crate) is_partial: bool,
    /// A hash of what an error said, which tells it from others with the same summary.
    pub(crate) wording: u64,
    /// Set if the reply shows a task that has stopped, whatever the call asked about it.
    pub(crate) fate: Option<Fate>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Completed,
    Failed,
    Cancelled,
    NeedsAPerson,
}

/// The summary of a tool's error that an MCP SDK gives before the tool runs.
pub(crate) const INVALID_ARGUMENTS: &str = "tool error: invalid arguments";

/// Whether a call that ended so may or may not have taken effect. A failure shows that it has not
/// only if the upstream turned the request down. It takes the summary, which the log keeps too.
pub(crate) fn leaves_doubt(outcome: Outcome, summary: &str) -> bool {
    let number = |prefix| summary.strip_prefix(prefix)?.parse::<i64>().ok();
    let was_turned_down = match (number("HTTP "), number("error ")) {
        (Some(status), _) => matches!(status, 307 | 308 | 400..500) && status != 408,
        // JSON-RPC's codes for a bad request, and an application's own unless they are HTTP's for a crash.
        (_, Some(code)) => matches!(code, -32700 | -32602..=-32600 | -31403 | 1..500 | 600..),
        _ => ["success: false", "task rejected", INVALID_ARGUMENTS].contains(&summary),
    };
    outcome == Outcome::Unknown || (outcome == Outcome::Failed && !was_turned_down)
}

/// Why an upstream failed a call, as far as its reply shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// It understood, and said no.
    Declined,
    /// It is broken or busy.
    Broken,
    /// The error could mean either.
    Unclear,
}

impl Standing {
    pub(crate) fn new(outcome: Outcome, summary: impl Into<String>) -> Self {
        Self {
            outcome,
            summary: summary.into(),
            fault: None,
            is_partial: false,
            wording: 0,
            fate: None,
        }
    }

    pub(crate) fn succeeded(summary: impl Into<String>) -> Self {
        Self::new(Outcome::Succeeded, summary)
    }

    pub(crate) fn failed(summary: impl Into<String>, fault: Fault) -> Self {
        Self { fault: Some(fault), ..Self::new(Outcome::Failed, summary) }
    }

    pub(crate) fn partial(summary: impl Into<String>) -> Self {
        Self { is_partial: true, ..Self::succeeded(summary) }
    }

    /// Words with a digit are left out, since ids and times make every error look new.
    pub(crate) fn saying(self, text: Option<&Value>) -> Self {
        const COMPARED_WORDS: usize = 30;
        let words = text.and_then(Value::as_str).unwrap_or("").split_whitespace();
        let words =
            words.filter(|word| !word.contains(|c: char| c.is_ascii_digit())).take(COMPARED_WORDS);
        let hash = digest::digest(&digest::SHA256, words.collect::<Vec<_>>().join(" ").as_bytes());
        Self {
            wording: u64::from_be_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default()),
            ..self
        }
    }

    pub(crate) fn leaves_doubt(&self) -> bool {
        leaves_doubt(self.outcome, &self.summary)
    }

    /// The same for the same error.
    pub(crate) fn error(&self) -> String {
        format!("{} {}", self.summary, self.wording)
    }

    /// What an HTTP status alone says about a call.
    pub(crate) fn of_status(status: StatusCode) -> Self {
        let summary = format!("HTTP {}", status.as_u16());
        match status.as_u16() {
            200..=299 => Self::succeeded(summary),
            303 | 304 => Self::partial(summary),
            // Another proxy gave up, and does not know either.
            502 | 504 => Self::new(Outcome::Unknown, summary),
            401 | 408 | 429 | 500.. => Self::failed(summary, Fault::Broken),
            400 | 403 | 422 | 451 => Self::failed(summary, Fault::Declined),
            _ => Self::failed(summary, Fault::Unclear),
        }
    }
}
