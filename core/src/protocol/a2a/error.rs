//! The errors that the A2A specification defines, in section 5.4.

use http::StatusCode;
use serde_json::{Value, json};

use crate::protocol::rpc_code;
use crate::refusal::StandardError;

/// How A2A represents one standard error in each binding.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct SpecError {
    pub(in crate::protocol) rpc_code: i32,
    pub(in crate::protocol) status: StatusCode,
    /// The status's name in `google.rpc.Status`.
    pub(in crate::protocol) status_name: &'static str,
    /// The `reason` of the `ErrorInfo`. Errors that JSON-RPC itself defines have none.
    reason: Option<&'static str>,
}

impl SpecError {
    pub(in crate::protocol) fn from_standard(error: StandardError) -> Option<Self> {
        let not_found = (StatusCode::NOT_FOUND, "NOT_FOUND");
        let invalid = (StatusCode::BAD_REQUEST, "INVALID_ARGUMENT");
        let unsupported = (StatusCode::BAD_REQUEST, "FAILED_PRECONDITION");
        let (rpc_code, (status, status_name), reason) = match error {
            StandardError::Parse => (rpc_code::PARSE_ERROR, invalid, None),
            StandardError::MethodNotFound => (rpc_code::METHOD_NOT_FOUND, not_found, None),
            StandardError::InvalidParams => (rpc_code::INVALID_PARAMS, invalid, None),
            StandardError::TaskNotFound => (-32001, not_found, Some("TASK_NOT_FOUND")),
            StandardError::PushNotSupported => {
                (-32003, unsupported, Some("PUSH_NOTIFICATION_NOT_SUPPORTED"))
            }
            StandardError::ContentTypeNotSupported => {
                let media_type = (StatusCode::UNSUPPORTED_MEDIA_TYPE, "INVALID_ARGUMENT");
                (-32005, media_type, Some("CONTENT_TYPE_NOT_SUPPORTED"))
            }
            StandardError::VersionNotSupported => {
                (-32009, unsupported, Some("VERSION_NOT_SUPPORTED"))
            }
            StandardError::SessionNotFound => return None,
        };
        Some(Self { rpc_code, status, status_name, reason })
    }

    /// The `google.rpc.ErrorInfo` by which HTTP+JSON clients tell errors apart.
    pub(in crate::protocol) fn error_info(self) -> Option<Value> {
        Some(json!({
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": self.reason?,
            "domain": "a2a-protocol.org",
            "metadata": {},
        }))
    }
}
