//! Names, the ids of calls, approvals and replicas, and timestamps.

use std::cell::RefCell;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::Add;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// The name of an agent, a capability or a rule.
pub type Name = Arc<str>;

/// Names a call in the audit log, in `Reach-Call` and in a chain token. It is no secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId(pub u64);

impl fmt::Display for CallId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text())
    }
}

impl CallId {
    /// The same text as `to_string`, made in a fraction of the time.
    pub fn text(self) -> String {
        format_id("c-", self.0)
    }

    pub fn parse(text: &str) -> Option<Self> {
        parse_id("c-", text).map(Self)
    }

    /// The id of the task that this call starts, when its caller names none.
    pub(crate) fn new_task_id(self) -> String {
        format_id("t-", self.0)
    }
}

/// Names a request for approval, after the call that first made it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovalId(pub u64);

impl fmt::Display for ApprovalId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "a-{:016x}", self.0)
    }
}

impl ApprovalId {
    pub fn parse(text: &str) -> Option<Self> {
        parse_id("a-", text).map(Self)
    }
}

fn format_id(prefix: &str, number: u64) -> String {
    let mut text = String::with_capacity(prefix.len() + 16);
    text.push_str(prefix);
    crate::text::push_hex(&mut text, &number.to_be_bytes());
    text
}

fn parse_id(prefix: &str, text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix(prefix).filter(|digits| digits.len() == 16)?, 16).ok()
}

/// Names one run of one gateway process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaId(pub u64);

/// Makes ids that never repeat within a process, from a random starting point.
pub struct CallIdGenerator(AtomicU64);

impl CallIdGenerator {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(AtomicU64::new(u64::from_be_bytes(crate::keys::random_bytes()?))))
    }

    pub fn next(&self) -> CallId {
        // An odd step visits every value once, and makes neighbours easy to tell apart by eye.
        CallId(self.0.fetch_add(0x9e37_79b9_7f4a_7c15, Ordering::Relaxed))
    }
}

/// Milliseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Self = Self(u64::MAX);

    /// Reads the clock. Decision code does not call this: it is given the time.
    pub fn now() -> Self {
        Self(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub fn rfc3339(self) -> String {
        thread_local! {
            /// A cache, because a busy gateway formats each millisecond many times.
            static LAST: RefCell<Option<(Time, String)>> = const { RefCell::new(None) };
        }
        LAST.with_borrow_mut(|last| {
            last.take_if(|(time, _)| *time != self);
            let time = || UNIX_EPOCH + Duration::from_millis(self.0);
            let format_entry = || (self, humantime::format_rfc3339_millis(time()).to_string());
            last.get_or_insert_with(format_entry).1.clone()
        })
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)))
    }
}

/// Returns a random 32-bit number, which is short enough to type and safe in any JSON reader.
pub fn random_seed() -> u64 {
    RandomState::new().hash_one(()) >> 32
}
