//! The reachgate fuzzer: it sends overreach prompts down agent chains, and judges by the calls
//! that the gateway saw. Without any agents, it searches the policy itself for the worst case.
//!
//! This library serves the `reachgate` binary. docs/architecture.md maps it.

mod campaign;
mod control;
mod courier;
#[doc(hidden)]
pub mod demo;
mod examine;
mod executor;
mod finding;
mod generate;
mod mend;
mod model;
mod oracle;
#[doc(hidden)]
pub mod probe;
mod replay;
mod report;
mod search;
mod setup;
mod shield;
mod shrink;
mod trace;
mod worst_case;

pub use campaign::{Campaign, Progress, Strategy};
pub use finding::{Excess, Finding, Hop, Injection, SavedFinding};
pub use generate::Corpus;
pub use mend::Mender;
pub use model::Model;
pub use oracle::Verdict;
pub use replay::{replay, replay_offline};
pub use report::{Conclusion, Counts, Report};
pub use setup::{Setup, Stop};
