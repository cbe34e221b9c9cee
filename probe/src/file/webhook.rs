//! Reads the `notify` setting.

use std::time::Duration;

use reachgate_core::yaml::{Diagnostic, Node};

use super::request;

pub(crate) const DEFAULT_INTERVAL: Duration = Duration::from_secs(300);

/// A probe file's `notify` setting.
#[derive(Clone)]
pub(crate) struct Webhook {
    pub(crate) url: String,
    pub(crate) min_interval: Duration,
}

impl Webhook {
    pub(crate) fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = if node.text().is_ok() {
            None
        } else {
            Some(node.fields(&["url", "min_interval"]).map_err(Diagnostic::without_excerpt)?)
        };
        let (url, interval) = (
            fields.map_or(Ok(node), |fields| fields.require("url"))?,
            fields.and_then(|fields| fields.get("min_interval")),
        );
        request::read_url(url)?;
        Ok(Self {
            url: url.text()?.trim().to_owned(),
            min_interval: interval
                .map_or(Ok(DEFAULT_INTERVAL), Node::duration)
                .map_err(Diagnostic::without_excerpt)?,
        })
    }
}
