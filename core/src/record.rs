//! The audit record of one call.

use std::collections::BTreeMap;
use std::ops::Not;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::id::Time;
use crate::redact::Scrubber;
use crate::refusal::{Code, Obstacle, Refusal};
use crate::sources::{ValueSource, describe_notable};

/// The most characters of a reason or a cause that a record keeps.
pub const MAX_REASON_LEN: usize = 2000;

/// The most characters of a result that a record keeps.
pub const MAX_RESULT_LEN: usize = 500;

const MAX_SUMMARY_SOURCES: usize = 4;

/// One call, as `audit log --json` prints it. docs/reference/audit.md describes the fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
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
    /// The agent in whose process `agent` runs, if it is a hosted agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The method that the request named on the wire.
    pub method: Option<String>,
    pub capability: Option<String>,
    /// True for handshakes, lists, cards and questions about a task, which use no capability.
    pub housekeeping: bool,
    pub args: Map<String, Value>,
    /// The caller's answers to questions from the server.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub answers: Map<String, Value>,
    /// Where the values in `args` were seen earlier in the task.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<ValueSource>,
    /// The caller's `Reach-Reason`.
    pub reason: Option<String>,
    pub decision: Decision,
    pub code: Option<Code>,
    /// What `code` means for this call.
    pub cause: Option<String>,
    pub rule: Option<String>,
    /// The part of the policy, or the block, that stopped the call or would have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped_by: Option<Obstacle>,
    /// The `then: log` rules that the call broke.
    pub flagged: Vec<String>,
    /// File and line of the grants that admitted the call, or of the policies that denied it.
    pub policies: Vec<String>,
    pub outcome: Outcome,
    pub result: Option<String>,
    pub duration_ms: Option<u64>,
    pub policy_version: String,
    /// A digest of the policy files that the locations in `policies` refer to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy_files: Option<String>,
    /// For a summary record, the number of unauthenticated requests that it stands for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// The approval that the call waits for, used up, or was denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub approved_by: Vec<String>,
    /// The score from each `risk` rule's scorer, or `None` if it gave none.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub scores: BTreeMap<String, Option<f64>>,
    /// The operator's name, if this records an admin action and not an agent's call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator: Option<String>,
    /// For an answer to a request for approval, the call that was held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub about: Option<String>,
    /// Whether the call was made in a campaign or a replay.
    #[serde(skip_serializing_if = "Not::not")]
    pub fuzzing: bool,
    /// A late reply, seen after the outcome had been recorded as `unknown`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<LateReply>,
    /// Whether the call's task went on after the reply. In the log, the outcome's line says so.
    #[serde(skip)]
    pub outlives_reply: bool,
}

/// A reply that came too late for its caller.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LateReply {
    pub time: String,
    pub call: String,
    pub outcome: Outcome,
    pub result: String,
}

/// What the gateway decided about a call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allow,
    #[default]
    Deny,
    WouldDeny,
    /// The call is not sent until an operator approves it.
    Hold,
}

/// How a call ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    Failed,
    NotDispatched,
    /// The call was sent, and no reply was seen.
    #[default]
    Unknown,
}

impl Decision {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::WouldDeny => "would_deny",
            Self::Hold => "hold",
        }
    }

    /// Whether the call was kept from its upstream.
    pub fn stops_call(self) -> bool {
        matches!(self, Self::Deny | Self::Hold)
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
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OutcomeRecord {
    pub time: String,
    pub call: String,
    pub outcome: Outcome,
    /// Set if the gateway, not the upstream, failed the call.
    pub code: Option<Code>,
    pub result: String,
    pub duration_ms: u64,
    /// In enforce mode, the reply would have been withheld.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub would_deny: bool,
    /// The gateway keeps waiting for a late reply, so an evidence line will follow.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub listening: bool,
    /// The call's task is still running. If the gateway sees it end, a second outcome follows.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub task_running: bool,
}

impl Record {
    /// A copy that is small enough for a list of calls.
    pub fn to_summary(&self, scrubber: &Scrubber) -> Self {
        let shorten = |text: &Option<String>| text.as_deref().map(|text| scrubber.scrub_name(text));
        Self {
            args: scrubber.brief_arguments(&self.args),
            answers: scrubber.brief_arguments(&self.answers),
            sources: self
                .sources
                .iter()
                .filter(|it| !it.untrusted_by.is_empty())
                .take(MAX_SUMMARY_SOURCES)
                .cloned()
                .collect(),
            reason: shorten(&self.reason),
            cause: shorten(&self.cause),
            ..self.clone()
        }
    }

    /// A sentence for each value whose source a person should know, the untrusted values first.
    pub fn describe_sources(&self) -> Vec<String> {
        describe_notable(&self.sources)
    }

    /// Records the decision, and the details of the refusal if there is one.
    pub fn set_decision(
        &mut self,
        decision: Decision,
        refusal: Option<&Refusal>,
        obstacle: Option<Obstacle>,
        scrubber: &Scrubber,
    ) {
        self.decision = decision;
        self.stopped_by = obstacle;
        if let Some(Obstacle { text, also, .. }) = &mut self.stopped_by {
            let of_others =
                also.iter_mut().flat_map(|it| it.text.iter_mut().chain([&mut it.cause]));
            for text in text.iter_mut().chain(of_others) {
                *text = scrubber.scrub_text(text, MAX_REASON_LEN);
            }
        }
        if let Some(refusal) = refusal {
            self.code = Some(refusal.code);
            self.cause = Some(scrubber.scrub_text(&refusal.cause, MAX_REASON_LEN));
            self.rule = refusal.rule.as_deref().map(str::to_owned);
            self.approval = refusal.approval.map(|id| id.to_string());
        }
    }

    /// Adds the call's outcome to its record.
    pub fn apply_outcome(&mut self, ended: OutcomeRecord) {
        self.outcome = ended.outcome;
        self.outlives_reply |= ended.task_running;
        if ended.would_deny {
            self.decision = Decision::WouldDeny;
        }
        if self.code.is_none() && ended.code.is_some() {
            self.code = ended.code;
            self.cause = Some(ended.result.clone());
        }
        self.result = Some(ended.result);
        self.duration_ms.get_or_insert(ended.duration_ms);
    }

    /// Whether `policies` names lines of the files that have this digest.
    pub fn matches_policy_files(&self, digest: &str) -> bool {
        // In logs of format 1, the version may be that digest.
        self.policy_files.as_ref().unwrap_or(&self.policy_version) == digest
    }

    pub fn timestamp(&self) -> Time {
        let time = humantime::parse_rfc3339(&self.time).ok();
        Time(0)
            + time
                .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok())
                .unwrap_or_default()
    }

    /// The capability, or else the agent and what was asked of it.
    pub fn target(&self) -> String {
        self.capability.clone().unwrap_or_else(|| {
            let parts = [self.agent.as_deref(), self.method.as_deref()];
            parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
        })
    }
}

/// The end of the recorded cause when a reply fails its `reply_when`.
pub const FAILED_REPLY_WHEN: &str = "does not meet its `reply_when`";
