//! The audit log: who called what, what the gateway decided, and how the call ended.

mod criteria;
mod cursor;
mod encode;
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

pub(crate) use criteria::Criteria;
pub(crate) use cursor::Cursor;
pub use reader::Reader;
pub(crate) use record::Settlement;
pub use record::{Decision, Evidence, Outcome, Record};
#[doc(hidden)]
pub use redact::is_altered;
pub(crate) use redact::{SHORTEST_SECRET, Scrubber};
pub(crate) use search::{Found, Start, search};
pub(crate) use secrets::{is_marked, is_secret_name, marked_names};
pub(crate) use task::SEARCHED_BYTES;
#[doc(hidden)]
pub use task::{TaskCalls, calls_of_task};
pub use verify::{Verification, verify};
pub(crate) use writer::{Log, Queued};
