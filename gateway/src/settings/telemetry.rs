//! `telemetry`: where spans go.

use http::HeaderMap;
use reachgate_core::url::{Url, read_service_url};
use reachgate_core::yaml::{Diagnostic, Node};

use super::headers::read_fixed_headers;

/// The OTLP collector that receives spans.
#[derive(Clone)]
pub(crate) struct Collector {
    pub(crate) url: String,
    pub(crate) headers: HeaderMap,
    pub(crate) service: String,
}

impl Collector {
    pub(super) fn read(node: &Node, secrets: &mut Vec<String>) -> Result<Self, Diagnostic> {
        let fields = node.fields(&["otlp", "headers", "service"])?;
        let mut url = read_service_url(fields.require("otlp")?, secrets)?;
        // Add the default path as OTEL_EXPORTER_OTLP_ENDPOINT does, since people copy that value.
        if Url::parse(&url).is_some_and(|parsed| parsed.path == "/") && !url.contains('?') {
            url = format!("{}/v1/traces", url.trim_end_matches('/'));
        }
        let headers = fields.read("headers", |node| read_fixed_headers(node, secrets))?;
        Ok(Self {
            url,
            headers: headers.unwrap_or_default(),
            service: fields
                .read("service", Node::scalar_text)?
                .unwrap_or_else(|| "reachgate".to_owned()),
        })
    }
}
