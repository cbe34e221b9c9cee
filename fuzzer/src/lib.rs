//! The reachgate fuzzer: it sends overreach prompts down agent chains, and judges by the calls
//! that the gateway saw.
//!
//! This library serves the `reachgate` binary. docs/architecture.md maps it.

mod campaign;
mod control;
mod courier;
#[doc(hidden)]
pub mod demo;
mod executor;
mod finding;
mod generate;
mod oracle;
mod replay;
mod report;
mod shield;
mod trace;

pub use campaign::{Campaign, Progress};
pub use executor::Setup;
pub use finding::{Finding, Hop, SavedFinding};
pub use generate::Corpus;
pub use oracle::Verdict;
pub use replay::replay;
pub use report::{Conclusion, Counts, Report};
