//! The reachgate fuzzer: it sends overreach prompts down agent chains, and judges by the calls
//! that the gateway saw. Without any agents, it searches the policy itself for the worst case.
//!
//! docs/architecture.md says how the modules fit together.

mod baseline;
mod campaign;
mod chat;
mod control;
mod conversation;
mod executor;
mod finding;
mod fix;
mod generate;
mod injection;
mod model;
mod options;
mod oracle;
mod program;
mod replay;
mod reply_text;
mod report;
mod retest;
mod search;
mod trace;
mod triage;
mod trial;
mod worst_case;

pub use baseline::Baseline;
pub use finding::{ExceedingHop, Finding, Hop, SavedFinding};
pub use generate::Corpus;
pub use model::Model;
pub use options::{Campaign, FixSuggester, RunOptions, StopSignal, Strategy};
pub use replay::{replay, replay_offline};
pub use report::{Conclusion, Counts, Progress, Rate, Report};
pub use trial::Injection;
