//! Finds out where a value came from.
//!
//! The gateway keeps the requests, calls and replies of a task as messages. When a call
//! has values that matter, [`find_sources`] reads those messages in order and notes where each value
//! was seen. A `provenance` rule then says which of those places it trusts.

mod cache;
mod fields;
mod hidden;
mod index;
mod message;
mod search;

pub use self::cache::drop_idle_messages;
pub use self::message::{ReplyValue, TaskRecorder};
pub(crate) use self::search::find_sources;
