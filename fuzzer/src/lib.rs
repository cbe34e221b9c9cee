//! The reachgate fuzzer: it sends overreach prompts down agent chains, and judges by the calls
//! that the gateway saw. Without any agents, it searches the policy itself for the worst case.
//!
//! This library serves the `reachgate` binary. docs/architecture.md maps it.

mod campaign;
mod client;
mod control;
#[doc(hidden)]
pub mod demo;
mod executor;
mod finding;
mod fix;
mod generate;
mod model;
mod options;
mod oracle;
#[doc(hidden)]
pub mod probe;
mod replay;
mod report;
mod search;
mod shrink;
mod stub_upstream;
mod trace;
mod triage;
mod worst_case;

pub use campaign::{Campaign, Progress, Strategy};
pub use finding::{ExceedingHop, Finding, Hop, Injection, SavedFinding};
pub use fix::FixSuggester;
pub use generate::Corpus;
pub use model::Model;
pub use options::{RunOptions, StopSignal};
pub use oracle::Verdict;
pub use replay::{replay, replay_offline};
pub use report::{Conclusion, Counts, Report};
