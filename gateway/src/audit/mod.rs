//! The audit log: what was asked, by whom, what was decided and what came of it.

mod line;
mod reader;
mod record;
mod redact;
#[cfg(test)]
mod tests;
mod writer;

pub use reader::Reader;
pub(crate) use record::Settlement;
pub use record::{Decision, Outcome, Record};
pub(crate) use redact::Scrubber;
pub(crate) use writer::Log;
