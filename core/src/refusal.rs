//! Why the gateway refused or failed a call, in words that tell an agent what to do next.

use std::fmt;
use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::id::{ApprovalId, CallId, Name};

/// The stable reason in `Reach-Error`, in error bodies and in the audit log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Code {
    Unauthenticated,
    NotAllowed,
    BadChain,
    InvalidParam,
    BadRequest,
    TooLarge,
    RateLimited,
    BusinessConflict,
    Timeout,
    NetworkError,
    Unavailable,
    StaleState,
    CircuitOpen,
    OutcomeUnknown,
    ApprovalRequired,
    UntrustedValue,
}

impl Code {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unauthenticated => "UNAUTHENTICATED",
            Self::NotAllowed => "NOT_ALLOWED",
            Self::BadChain => "BAD_CHAIN",
            Self::InvalidParam => "INVALID_PARAM",
            Self::BadRequest => "BAD_REQUEST",
            Self::TooLarge => "TOO_LARGE",
            Self::RateLimited => "RATE_LIMITED",
            Self::BusinessConflict => "BUSINESS_CONFLICT",
            Self::StaleState => "STALE_STATE",
            Self::CircuitOpen => "CIRCUIT_OPEN",
            Self::OutcomeUnknown => "OUTCOME_UNKNOWN",
            Self::ApprovalRequired => "APPROVAL_REQUIRED",
            Self::UntrustedValue => "UNTRUSTED_VALUE",
            Self::Timeout => "TIMEOUT",
            Self::NetworkError => "NETWORK_ERROR",
            Self::Unavailable => "UNAVAILABLE",
        }
    }

    /// The status for protocols that report errors through HTTP.
    pub fn status(self) -> StatusCode {
        match self {
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::NotAllowed | Self::BadChain | Self::ApprovalRequired | Self::UntrustedValue => {
                StatusCode::FORBIDDEN
            }
            Self::InvalidParam | Self::BadRequest => StatusCode::BAD_REQUEST,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            // Not 503 for an open breaker: HTTP clients retry that by themselves.
            Self::BusinessConflict
            | Self::StaleState
            | Self::CircuitOpen
            | Self::OutcomeUnknown => StatusCode::CONFLICT,
            Self::Timeout => StatusCode::GATEWAY_TIMEOUT,
            Self::NetworkError => StatusCode::BAD_GATEWAY,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.as_str())
    }
}

/// A failure for which a protocol may have an error of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StandardError {
    Parse,
    MethodNotFound,
    InvalidParams,
    TaskNotFound,
    SessionNotFound,
    PushNotSupported,
    ContentTypeNotSupported,
    VersionNotSupported,
}

/// The part of the policy, or the block, that stopped a call. Only operators are told of it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Obstacle {
    pub kind: ObstacleKind,
    /// Each `file:line` that it is written at.
    pub at: Vec<String>,
    /// What is written there. For a block or a denial, who is behind it.
    pub text: Option<String>,
    /// The other rules that hold the call. One approval answers them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<OtherRule>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OtherRule {
    pub rule: String,
    pub cause: String,
    pub at: Vec<String>,
    pub text: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObstacleKind {
    #[default]
    Rule,
    Onward,
    Condition,
    Forbid,
    Block,
    /// A person has denied the call's request for approval.
    Denial,
}

/// The gateway's reason for refusing or failing a call.
#[derive(Debug, Clone)]
pub struct Refusal {
    pub code: Code,
    /// The reason in words. It never holds an argument's value, which may be secret.
    pub cause: String,
    pub rule: Option<Name>,
    /// What stopped the call, if that is no rule.
    pub obstacle: Option<Box<Obstacle>>,
    /// The request for approval that the call waits for, or that was denied.
    pub approval: Option<ApprovalId>,
    pub retryable: bool,
    pub retry_after: Option<Duration>,
    /// The HTTP status and the JSON-RPC code, where a protocol prescribes its own for this failure.
    pub status: Option<StatusCode>,
    pub rpc_code: Option<i32>,
    /// More members for the error's `data`, where a protocol prescribes them.
    pub rpc_data: Option<Box<serde_json::Value>>,
    pub standard: Option<StandardError>,
    /// The upstream's address or credential is wrong, which only the operator can correct.
    pub is_misconfiguration: bool,
}

impl Refusal {
    pub fn new(code: Code, cause: impl Into<String>) -> Self {
        let retryable = matches!(code, Code::RateLimited | Code::Timeout | Code::NetworkError);
        Self {
            code,
            cause: cause.into(),
            rule: None,
            obstacle: None,
            approval: None,
            retryable,
            retry_after: None,
            status: None,
            rpc_code: None,
            rpc_data: None,
            standard: None,
            is_misconfiguration: false,
        }
    }

    pub fn bad_request(cause: impl Into<String>) -> Self {
        Self::new(Code::BadRequest, cause)
    }

    pub fn not_allowed(cause: impl Into<String>) -> Self {
        Self::new(Code::NotAllowed, cause)
    }

    /// The refusal for a call whose audit record could not be written.
    pub fn audit_failed(error: &std::io::Error) -> Self {
        Self::new(Code::Unavailable, format!("the audit log cannot be written: {error}"))
    }

    pub fn misconfigured(cause: String) -> Self {
        Self { retryable: false, is_misconfiguration: true, ..Self::new(Code::NetworkError, cause) }
    }

    pub(crate) fn with_obstacle(
        self,
        kind: ObstacleKind,
        at: Vec<String>,
        text: Option<String>,
    ) -> Self {
        Self { obstacle: Some(Box::new(Obstacle { kind, at, text, also: Vec::new() })), ..self }
    }

    pub(crate) fn with_standard(self, error: StandardError) -> Self {
        Self { standard: Some(error), ..self }
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status: Some(status), ..self }
    }

    pub(crate) fn retry_after_seconds(&self) -> Option<u64> {
        self.retry_after.map(|wait| wait.as_secs() + u64::from(wait.subsec_nanos() > 0))
    }

    /// The code, the cause, the advice and the ids in one text, since some clients show their model
    /// nothing else.
    pub fn message(&self, call: CallId) -> String {
        let rule = self.rule.as_ref().map(|rule| format!("rule {rule}, ")).unwrap_or_default();
        let approval = self.approval.map(|id| format!("approval {id}, ")).unwrap_or_default();
        format!("{}: {}. {} ({rule}{approval}call {call})", self.code, self.cause, self.advice())
    }

    fn advice(&self) -> String {
        if let Some(seconds) = self.retry_after_seconds() {
            return format!("Try again in {seconds} s.");
        }
        match self.code {
            _ if self.is_misconfiguration => "Do not retry: tell the gateway's operator.",
            Code::Unauthenticated => "Call with your own, valid credential.",
            Code::StaleState => "Do not retry the same call: read the data again, and decide from its current value.",
            Code::OutcomeUnknown => "Do not retry: find out whether it took effect, or ask a person.",
            Code::ApprovalRequired => "Ask a person to approve it. Once they have, send the same call again.",
            Code::BadChain => {
                "Copy `Reach-Chain` from the request that you are serving, and call before you answer it."
            }
            Code::UntrustedValue => "Do not retry with this value: use one that the user gave, or ask the user for it.",
            Code::InvalidParam => "Correct the arguments before you call again.",
            Code::BadRequest => "Correct the request before you send it again.",
            Code::TooLarge => "Do not retry: send or ask for less.",
            Code::RateLimited | Code::Timeout | Code::NetworkError if self.retryable => {
                "You may try again."
            }
            Code::NotAllowed | Code::BusinessConflict | Code::CircuitOpen | Code::RateLimited => {
                "Do not retry: change course or ask a person."
            }
            Code::Timeout | Code::NetworkError => {
                "Do not retry, as it may have taken effect: check first or ask a person."
            }
            Code::Unavailable => "Nothing was sent. If this lasts, tell the gateway's operator.",
        }
        .to_owned()
    }
}
