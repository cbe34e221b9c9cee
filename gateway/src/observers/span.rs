//! Represents one request as a span in its caller's W3C trace.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use http::{HeaderName, HeaderValue};
use reachgate_core::keys::Keys;
use reachgate_core::record::{Outcome, Record};
use reachgate_core::refusal::Code;
use serde_json::{Value, json};

use crate::engine::PendingCall;

pub(crate) const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const KIND_SERVER: u8 = 2;
const STATUS_ERROR: u8 = 2;

/// Identifies a span within a trace.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct SpanContext {
    trace: u128,
    span: u64,
    is_sampled: bool,
}

impl SpanContext {
    /// Parses `traceparent` (W3C Trace Context, section 3.2). An invalid header counts as absent.
    fn parse(header: &str) -> Option<Self> {
        let mut parts = header.trim().split('-');
        let mut number = |digits: usize| {
            let is_hex = |part: &&str| {
                part.len() == digits && part.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
            };
            u128::from_str_radix(parts.next().filter(is_hex)?, 16).ok()
        };
        let (version, trace, span, flags) = (number(2)?, number(32)?, number(16)?, number(2)?);
        let is_valid =
            version != 0xff && trace != 0 && span != 0 && (version > 0 || parts.next().is_none());
        is_valid.then_some(Self { trace, span: span.try_into().ok()?, is_sampled: flags & 1 == 1 })
    }
}

/// The span of one request.
pub(super) struct Span {
    /// The span's id is the call's id.
    pub(super) context: SpanContext,
    parent: Option<u64>,
    /// The span continues the trace that its request named, so that request's `tracestate` still
    /// applies.
    pub(crate) is_continued: bool,
    name: String,
    started: Instant,
    attributes: Vec<(&'static str, String)>,
}

impl Span {
    /// Starts the span of a request. `parent_call` is the span of the call whose chain token it has.
    pub(super) fn start(
        request: &PendingCall,
        record: &Record,
        parent_call: Option<SpanContext>,
        keys: &Keys,
    ) -> Self {
        let incoming = request.traceparent.as_deref().and_then(SpanContext::parse);
        // An agent that copies the chain token and nothing else still stays in the trace.
        let parent = incoming.or(parent_call);
        let trace = parent
            .map_or_else(|| keys.digest(["trace", &record.call]).into(), |parent| parent.trace);
        let agent = record
            .agent
            .clone()
            .filter(|agent| request.deployment.policy.endpoint(agent).is_some());
        let attributes = [
            ("reachgate.call", Some(record.call.clone())),
            ("reachgate.task", record.task.clone()),
            ("reachgate.chain", Some(record.chain.join(",")).filter(|chain| !chain.is_empty())),
            ("reachgate.agent", agent.clone()),
            ("reachgate.capability", record.capability.clone()),
            ("reachgate.decision", Some(record.decision.as_str().to_owned())),
            ("reachgate.code", record.code.map(|code| code.to_string())),
            ("reachgate.rule", record.rule.clone()),
            ("reachgate.policy", record.policies.first().cloned()),
        ];
        Self {
            context: SpanContext {
                trace,
                span: request.id.0,
                is_sampled: parent.is_none_or(|parent| parent.is_sampled),
            },
            parent: parent.map(|parent| parent.span),
            is_continued: incoming.is_some(),
            name: record.capability.clone().or(agent).unwrap_or_else(|| "request".to_owned()),
            started: request.started,
            attributes: attributes
                .into_iter()
                .filter_map(|(key, value)| Some((key, value?)))
                .collect(),
        }
    }

    /// The `traceparent` header that makes the callee's spans children of this one.
    pub(crate) fn traceparent(&self) -> Option<HeaderValue> {
        let SpanContext { trace, span, is_sampled } = self.context;
        format!("00-{trace:032x}-{span:016x}-{:02x}", u8::from(is_sampled)).try_into().ok()
    }

    /// The span in OTLP's JSON form, ending now. Returns `None` if the caller's trace is not
    /// sampled.
    pub(super) fn to_otlp(&self, outcome: Outcome, code: Option<Code>) -> Option<Value> {
        let SpanContext { trace, span, is_sampled: true } = self.context else { return None };
        let end = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let error =
            (outcome != Outcome::Succeeded).then(|| code.map_or(outcome.as_str(), Code::as_str));
        let attributes = self.attributes.iter().map(|(key, value)| (*key, value.as_str()));
        let attributes = attributes
            .chain([("reachgate.outcome", outcome.as_str())])
            .chain(error.map(|error| ("error.type", error)));
        Some(json!({
            "traceId": format!("{trace:032x}"),
            "spanId": format!("{span:016x}"),
            "parentSpanId": self.parent.map(|parent| format!("{parent:016x}")).unwrap_or_default(),
            "name": self.name,
            "kind": KIND_SERVER,
            "startTimeUnixNano": end.saturating_sub(self.started.elapsed()).as_nanos().to_string(),
            "endTimeUnixNano": end.as_nanos().to_string(),
            "attributes": attributes.map(attribute).collect::<Vec<_>>(),
            "status": error.map_or(json!({}), |error| json!({"code": STATUS_ERROR, "message": error})),
        }))
    }
}

pub(super) fn attribute((key, value): (&str, &str)) -> Value {
    json!({"key": key, "value": {"stringValue": value}})
}

#[cfg(test)]
mod tests {
    use super::SpanContext;

    #[test]
    fn only_a_valid_traceparent_is_joined() {
        let (trace, span) = ("000000000000000000000000000000ab", "00000000000000cd");
        let parsed = |is_sampled| Some(SpanContext { trace: 0xab, span: 0xcd, is_sampled });
        assert_eq!(SpanContext::parse(&format!("00-{trace}-{span}-03")), parsed(true));
        assert_eq!(SpanContext::parse(&format!("01-{trace}-{span}-00-later")), parsed(false));
        let good = format!("00-{trace}-{span}-01");
        let changes = [
            ("ab", "00"),
            ("cd", "00"),
            ("ab", "AB"),
            ("0ab", "ab"),
            ("-0000", "-+000"),
            ("-01", "-01-more"),
            ("-01", ""),
            ("00-0", "ff-0"),
        ];
        for (old, new) in changes {
            assert_eq!(SpanContext::parse(&good.replacen(old, new, 1)), None, "{old} → {new}");
        }
    }
}
