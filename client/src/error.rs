//! Why a request failed.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

/// Why a request got no usable reply. It names no address, since an address may hold a credential.
#[derive(Debug, Clone)]
pub enum ClientError {
    /// The request could not be built.
    InvalidRequest(String),
    /// The server could not be reached, or did not finish its reply.
    Unreachable(String),
    /// The server answered with a status other than success.
    Status {
        status: StatusCode,
        /// The body of the reply. It is not part of the message.
        body: Bytes,
        /// How long the server asked the client to wait before trying again.
        retry_after: Option<Duration>,
    },
    /// The reply is not what the protocol requires, or reports an error.
    InvalidReply(String),
    /// An MCP server does not know the method for a list, or answers it with something else.
    NoSuchList,
}

impl fmt::Display for ClientError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status { status, .. } => write!(out, "the server answered {status}"),
            Self::NoSuchList => out.write_str("its answer is not a list"),
            Self::InvalidRequest(cause) | Self::Unreachable(cause) | Self::InvalidReply(cause) => {
                out.write_str(cause)
            }
        }
    }
}

impl Error for ClientError {}

/// The message of the innermost error.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.last().unwrap_or(error).to_string()
}
