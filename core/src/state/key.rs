//! State keys, and for each namespace how durable it is and which quota it counts against.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, de};

use crate::keys::Digest;

/// The key of a cell. It is a digest, so it does not reveal the values that it was made from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: Namespace,
    pub(super) digest: Digest,
}

/// A kind of cell, as far as a store needs to know.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Namespace {
    /// Open calls, whose chain tokens are valid.
    Call,
    /// The calls that stay open for one task of an agent.
    Attached,
    /// The calls of hosted agents that have not been ended.
    Hosted,
    /// The lease by which a replica shows that it is alive, or that it has a rule.
    Lease,
    Owner,
    Paths,
    Rate,
    /// Holds that last only while their calls are in flight, as for `concurrency` rules.
    Slots,
    /// The writes that `reconcile` rules track: in flight, or with an unknown outcome.
    UnknownWrites,
    /// Every other kind of rule.
    Rule,
    Approval,
    /// Requests for approval, as operators see them.
    Request,
    Blocks,
    TaskHistory,
    /// What each task has been told and has sent.
    TaskValues,
    /// Which version of an agent a task or a handle is assigned to.
    Variant,
    Rollout,
    /// A replica's policy, for the others to read.
    Policy,
    /// The A2A contexts that have ever had an owner.
    Contexts,
    Loss,
    /// Questions between replicas, and their answers.
    Inquiry,
    /// The sessions of the single MCP endpoint.
    McpSession,
}

/// Whether a cell survives a restart of a gateway that keeps its own state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// The cell is lost with the process, like the connections that it describes.
    Transient,
    /// The cell is saved when the gateway stops, and is lost if it crashes.
    UntilCrash,
    /// The cell is written within a tenth of a second.
    Buffered,
    /// The cell is synced to disk before the gateway acts on it.
    Durable,
}

impl Durability {
    pub fn is_journaled(self) -> bool {
        matches!(self, Self::Buffered | Self::Durable)
    }
}

/// A group of cells that count against the same quota of an origin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Pool {
    /// The calls that stay open after their reply without a task: hosted ones, and those that linger.
    Calls,
    /// The calls that stay open for an unfinished task.
    Tasks,
    Rules,
    Owners,
    Approvals,
    /// Requests for approval, counted per end user.
    ApprovalsPerUser,
    TaskHistories,
    TaskValues,
    Variants,
    McpSessions,
    /// Cells without a quota. Their number is bounded by related cells, or by the operator.
    Other,
}

const NAMESPACES: &[(Namespace, &str)] = &[
    (Namespace::Call, "call"),
    (Namespace::Attached, "attached"),
    (Namespace::Hosted, "hosted"),
    (Namespace::Lease, "lease"),
    (Namespace::Owner, "owner"),
    (Namespace::Paths, "paths"),
    (Namespace::Rate, "rate"),
    (Namespace::Slots, "slots"),
    (Namespace::UnknownWrites, "doubts"),
    (Namespace::Rule, "rule"),
    (Namespace::Approval, "approval"),
    (Namespace::Request, "request"),
    (Namespace::Blocks, "blocks"),
    (Namespace::TaskHistory, "trail"),
    (Namespace::TaskValues, "values"),
    (Namespace::Variant, "side"),
    (Namespace::Rollout, "rollout"),
    (Namespace::Policy, "policy"),
    (Namespace::Contexts, "contexts"),
    (Namespace::Loss, "loss"),
    (Namespace::Inquiry, "inquiry"),
    (Namespace::McpSession, "mcp"),
];

impl Namespace {
    pub fn key(self, digest: impl Into<Digest>) -> Key {
        Key { namespace: self, digest: digest.into() }
    }

    pub fn durability(self) -> Durability {
        match self {
            Self::Lease | Self::TaskHistory | Self::Inquiry => Durability::Transient,
            Self::Owner | Self::Paths | Self::Rate | Self::Variant | Self::Contexts => {
                Durability::Buffered
            }
            Self::Call
            | Self::Attached
            | Self::Hosted
            | Self::Slots
            | Self::Policy
            | Self::McpSession
            | Self::TaskValues => Durability::UntilCrash,
            Self::UnknownWrites
            | Self::Rule
            | Self::Approval
            | Self::Request
            | Self::Blocks
            | Self::Loss
            | Self::Rollout => Durability::Durable,
        }
    }

    pub fn pool(self) -> Pool {
        match self {
            Self::Call => Pool::Calls,
            Self::Rate | Self::Slots | Self::UnknownWrites | Self::Rule => Pool::Rules,
            Self::Owner => Pool::Owners,
            Self::Request => Pool::Approvals,
            Self::Approval => Pool::ApprovalsPerUser,
            Self::TaskHistory => Pool::TaskHistories,
            Self::TaskValues => Pool::TaskValues,
            Self::Variant => Pool::Variants,
            Self::McpSession => Pool::McpSessions,
            Self::Attached
            | Self::Hosted
            | Self::Lease
            | Self::Paths
            | Self::Blocks
            | Self::Rollout
            | Self::Policy
            | Self::Contexts
            | Self::Loss
            | Self::Inquiry => Pool::Other,
        }
    }

    /// Whether operators can list all the cells of this namespace.
    pub fn is_listed(self) -> bool {
        matches!(self, Self::UnknownWrites | Self::Request)
    }

    pub fn as_str(self) -> &'static str {
        NAMESPACES.iter().find(|(namespace, _)| *namespace == self).map_or("", |(_, name)| name)
    }
}

impl Pool {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Calls => "calls",
            Self::Tasks => "tasks",
            Self::Rules => "rules",
            Self::Owners => "owners",
            Self::Approvals => "approvals",
            Self::ApprovalsPerUser => "askers",
            Self::TaskHistories => "trails",
            Self::TaskValues => "values",
            Self::Variants => "sides",
            Self::McpSessions => "mcp",
            Self::Other => "other",
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.namespace.as_str(), String::from(self.digest))
    }
}

impl FromStr for Key {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, digest) =
            text.split_once(':').ok_or("a state key must have the form `namespace:digest`")?;
        let (namespace, _) = NAMESPACES
            .iter()
            .find(|(_, known)| *known == name)
            .ok_or("a state key has an unknown namespace")?;
        Ok(namespace.key(Digest::try_from(digest.to_owned())?))
    }
}

impl Serialize for Key {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
