//! The gateway's own observers of the engine. Metrics and spans never hold an argument or an end user.

mod candidate;
mod metrics;
mod notifications;
mod span;
mod spans;
pub(crate) mod usage;

pub(crate) use self::candidate::CandidatePolicy;
pub(crate) use self::metrics::Metrics;
pub(crate) use self::notifications::Notifications;
pub(crate) use self::span::TRACEPARENT;
pub(crate) use self::spans::Spans;
