//! The audit log: who called what, what the gateway decided, and how the call ended.

mod cursor;
mod durability;
mod filter;
mod line;
mod lines;
mod merge;
mod prune;
mod reader;
mod reserve;
mod retention;
mod search;
mod task;
#[cfg(test)]
mod tests;
mod verify;
mod writer;

pub use cursor::Cursor;
pub use filter::SearchFilter;
pub use reader::Reader;
pub use reserve::{free_disk_bytes, release_reserve_if_full};
pub use retention::Retention;
pub use search::{Page, SearchHit, SearchStart, search};
pub use task::{SEARCHED_BYTES, TaskCalls, find_task_calls};
pub use verify::{Verification, verify};
pub use writer::{AuditLog, QueuedLine};
