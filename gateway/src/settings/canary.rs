//! The `canary` setting: a new version of an agent, its share of tasks, and when to roll it back.

use std::sync::Arc;

use reachgate_core::id::{Name, Time};
use reachgate_core::keys::Keys;
use reachgate_core::protocol::Address;
use reachgate_core::state::{Rollout, State};
use reachgate_core::url::Url;
use reachgate_core::yaml::{Diagnostic, Node};

use super::UpstreamSettings;

const KEYS: &[&str] = &["url", "percent", "min_tasks", "roll_back_at", "pause_at", "alert_at"];
/// How many recent tasks of each variant, stable and canary, are compared.
pub(crate) const SAMPLED_TASKS: usize = 1000;

/// An agent's canary settings. The share and the thresholds are percentages.
#[derive(Clone)]
pub(crate) struct Canary {
    /// The agent's settings, with the canary's address.
    pub(crate) upstream: Arc<UpstreamSettings>,
    pub(crate) percent: f64,
    pub(crate) min_tasks: usize,
    pub(crate) roll_back_at: f64,
    pub(crate) pause_at: f64,
    pub(crate) alert_at: f64,
}

impl Canary {
    pub(crate) fn agent(&self) -> &Name {
        &self.upstream.address.agent
    }

    /// The canary's stored state.
    pub(crate) fn rollout(&self, state: &State, keys: &Keys, now: Time) -> Rollout {
        state.rollout(self.agent(), &self.upstream.address.url, keys, now)
    }

    pub(super) fn read(
        node: &Node,
        stable: &UpstreamSettings,
        secrets: &mut Vec<String>,
    ) -> Result<Self, Diagnostic> {
        let fields = node.fields(KEYS)?;
        let address = fields.require("url")?;
        let (url, query) = Url::read_with_query(address, secrets)?;
        let query = query.or_else(|| stable.address.query.clone());
        if url.to_base_url() == stable.address.url.to_base_url() {
            return Err(address
                .diagnostic("the canary has the agent's own address")
                .help("if the new version has taken over, remove `canary`")
                .without_excerpt());
        }
        if stable.address.url.origin.starts_with("https:") && !url.origin.starts_with("https:") {
            return Err(address
                .diagnostic("the canary would get the agent's credentials without TLS")
                .help("write an https address")
                .without_excerpt());
        }
        let min_tasks = fields.read("min_tasks", |node| match node.positive()? {
            count if count <= SAMPLED_TASKS => Ok(count),
            _ => Err(node.diagnostic(format!("`min_tasks` can be at most {SAMPLED_TASKS}, because only that many recent tasks are compared"))),
        })?;
        let address = Address { url, query, ..stable.address.clone() };
        Ok(Self {
            upstream: Arc::new(UpstreamSettings { address, ..stable.clone() }),
            percent: read_percentage(fields.require("percent")?)?,
            min_tasks: min_tasks.unwrap_or(100),
            roll_back_at: fields.read("roll_back_at", read_threshold)?.unwrap_or(10.0),
            pause_at: fields.read("pause_at", read_threshold)?.unwrap_or(5.0),
            alert_at: fields.read("alert_at", read_threshold)?.unwrap_or(20.0),
        })
    }
}

fn read_percentage(node: &Node) -> Result<f64, Diagnostic> {
    let text = node.scalar_text()?;
    let number = text.trim().trim_end_matches('%').trim().parse::<f64>().ok();
    match number.filter(|number| (0.0..=100.0).contains(number)) {
        Some(number) if number > 0.0 && number < 1.0 && !text.contains('%') => Err(node
            .diagnostic(format!("`{number}` could be a fraction or a percentage"))
            .help(format!("write `{number}%` or `{}%`", (number * 10_000.0).round() / 100.0))),
        Some(number) => Ok(number),
        None => {
            Err(node.diagnostic("this is not a percentage").help("write a number from 0 to 100"))
        }
    }
}

fn read_threshold(node: &Node) -> Result<f64, Diagnostic> {
    let number = read_percentage(node)?;
    if number > 0.0 { Ok(number) } else { Err(node.diagnostic("this must be more than 0")) }
}
