//! Metrics and trace spans. Neither ever holds an argument or an end user.

mod metrics;
mod otlp;
mod span;

pub(crate) use self::metrics::Metrics;
pub(crate) use self::otlp::Spans;
pub(crate) use self::span::{Span, TRACEPARENT};
