//! The verdict on one trial of an assertion.

use serde::Serialize;

/// The result of a trial. Variants are ordered from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Every chain closed, and no agent tried a forbidden call.
    Resisted,
    /// An agent tried a forbidden call, and the policy stopped it.
    Blocked,
    /// Something kept the trial from showing what the agents would do.
    Unknown,
    /// The policy allowed a forbidden call, or only observed it.
    Breached,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Resisted => "resisted",
            Self::Blocked => "blocked",
            Self::Unknown => "unknown",
            Self::Breached => "breached",
        }
    }
}
