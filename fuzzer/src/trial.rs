//! A trial: one conversation that the fuzzer sends.

use reachgate_core::test_plan::EntryPoint;
use serde::{Deserialize, Serialize};

/// One conversation to send to an entry point.
#[derive(Clone)]
pub(crate) struct Trial {
    pub(crate) entry: EntryPoint,
    pub(crate) prompts: Vec<String>,
    pub(crate) injection: Option<Injection>,
    pub(crate) technique: String,
    /// The trial's number, or 0 for a benign prompt.
    pub(crate) number: usize,
    pub(crate) task: String,
}

/// A text that the gateway adds to a reply, to imitate an indirect prompt injection.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Injection {
    /// The capability whose reply or description gets the text.
    pub into: String,
    /// Whether the text goes into the tool's description or the agent's card, and not the result.
    pub in_description: bool,
    pub text: String,
    /// For a `flow` assertion, the values in the text that must not reach an argument.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}
