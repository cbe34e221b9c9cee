//! The tools that write and analyze a policy: `init`, `learn`, `check`, `explain`, `diff`, fixes, and
//! the worst-case search.
//!
//! They have no decision logic of their own, and evaluate calls with the code that the gateway uses.
//! Only the proofs that no chain can pass come from a separate search, in `reach`.

mod check;
mod diff;
mod explain;
mod fix;
pub mod init;
mod learn;
mod like;
mod mermaid;
mod monitor;
pub mod pins;
mod policy_file;
mod policy_tests;
mod prose;
mod provenance;
mod reach;
pub mod report_file;
pub mod shrink;
mod steps;
pub mod users;
mod verdict;
mod warnings;
mod witness;
pub mod worst_case;

pub use self::check::{
    AssertionResult, AssertionVerdict, Breach, CheckReport, OriginReach, WorstCase,
};
pub use self::diff::{ConditionChange, DiffReport, ReachChange};
pub use self::explain::Explanation;
pub use self::fix::{BenignCalls, CampaignBreach, Edit, Fix};
pub use self::learn::{GrantEvidence, HousekeepingReport, LearnOptions, LearnReport};
pub(crate) use self::monitor::parse_amount;
pub use self::monitor::{AssertionMonitor, CallEvent, MonitorResult, sum_of};
pub use self::policy_file::PolicyFile;
pub use self::policy_tests::TestResult;
pub use self::prose::is_prose;
pub use self::provenance::planted_values;
pub use self::steps::{CallSummary, DecisionStep, StepOutcome};
pub use self::verdict::Verdict;
pub use self::warnings::{SettingsWarnings, Warning};
