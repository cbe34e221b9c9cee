//! The audit log: who called what, what the gateway decided, and how the call ended.

mod cursor;
mod encode;
mod filter;
mod line;
mod lines;
mod reader;
mod record;
mod redact;
mod retention;
mod search;
mod secrets;
mod task;
#[cfg(test)]
mod tests;
mod verify;
mod writer;

pub(crate) use cursor::Cursor;
pub(crate) use filter::SearchFilter;
pub use reader::Reader;
pub(crate) use record::OutcomeRecord;
pub use record::{Decision, LateReply, Outcome, Record};
#[doc(hidden)]
pub use redact::is_altered;
pub(crate) use redact::{MIN_SECRET_LEN, Scrubber};
pub(crate) use search::{SearchHit, SearchStart, search};
pub(crate) use secrets::{collect_secret_names, is_marked_secret, is_secret_name};
pub(crate) use task::SEARCHED_BYTES;
#[doc(hidden)]
pub use task::{TaskCalls, find_task_calls};
pub use verify::{Verification, verify};
pub(crate) use writer::{AuditLog, QueuedLine};
