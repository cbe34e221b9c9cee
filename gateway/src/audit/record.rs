//! What the log says about one call.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::refusal::Code;

/// One call, as `audit log --json` prints it. docs/audit.md describes the fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Record {
    pub time: String,
    pub task: Option<String>,
    pub call: String,
    pub parent: Option<String>,
    /// The callers, origin first.
    pub chain: Vec<String>,
    pub caller: Option<String>,
    pub subject: Option<String>,
    /// The agent that was called.
    pub agent: Option<String>,
    /// What the request named on the wire.
    pub method: Option<String>,
    pub capability: Option<String>,
    /// True for handshakes, lists, cards and questions about a task, which use no capability.
    pub housekeeping: bool,
    pub args: Map<String, Value>,
    /// The caller's `Reach-Reason`.
    pub reason: Option<String>,
    pub decision: Decision,
    pub code: Option<Code>,
    /// What `code` means for this call.
    pub cause: Option<String>,
    pub rule: Option<String>,
    /// The `then: log` rules that the call broke.
    pub flagged: Vec<String>,
    /// File and line of the grants that admitted the call, or of the policies that denied it.
    pub policies: Vec<String>,
    pub outcome: Outcome,
    pub result: Option<String>,
    pub duration_ms: Option<u64>,
    pub policy_version: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decision {
    Allow,
    #[default]
    Deny,
    WouldDeny,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    Failed,
    NotDispatched,
    /// Sent, with no answer seen.
    #[default]
    Unknown,
}

impl Decision {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::WouldDeny => "would_deny",
        }
    }
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::NotDispatched => "not_dispatched",
            Self::Unknown => "unknown",
        }
    }
}

/// How a forwarded call ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Settlement {
    pub(crate) time: String,
    pub(crate) call: String,
    pub(crate) outcome: Outcome,
    /// Set if the gateway, not the upstream, failed the call.
    pub(crate) code: Option<Code>,
    pub(crate) result: String,
    pub(crate) duration_ms: u64,
}

impl Record {
    pub(crate) fn settle(&mut self, settlement: Settlement) {
        self.outcome = settlement.outcome;
        if self.code.is_none() && settlement.code.is_some() {
            self.code = settlement.code;
            self.cause = Some(settlement.result.clone());
        }
        self.result = Some(settlement.result);
        self.duration_ms = Some(settlement.duration_ms);
    }

    /// The capability, or else the agent and what was asked of it.
    pub fn target(&self) -> String {
        self.capability.clone().unwrap_or_else(|| {
            let parts = [self.agent.as_deref(), self.method.as_deref()];
            parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
        })
    }
}
