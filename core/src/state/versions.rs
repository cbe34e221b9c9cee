//! The stored state of the rules that need an earlier call: `requires` and `fresh`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Hold, Key, StateOperation};
use crate::id::{CallId, Name, Time};
use crate::keys::Digest;

/// Records that a call in `after` succeeded.
#[derive(Clone, Serialize, Deserialize)]
pub struct PriorSuccess {
    pub since: Time,
    pub until: Time,
}

/// What a `fresh` rule remembers about one resource.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VersionState {
    /// A digest of the version that was last read, or `None` once a write has used it up.
    pub seen: Option<Digest>,
    /// When that read was admitted. The version may be as old as this.
    pub read_at: Time,
    /// The last write. Its hold ends when it is no longer in flight.
    pub write: Option<Hold>,
    pub kept_until: Time,
}

/// A read whose result may show a version.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct VersionRead {
    pub call: CallId,
    /// When the read was admitted, and the last write at that time.
    pub admitted_at: Time,
    pub last_write: Option<CallId>,
    /// How long the version stays fresh.
    pub within: Duration,
}

impl VersionState {
    pub(super) fn during_write(write: &Hold, within: Duration, now: Time) -> Self {
        Self {
            seen: None,
            read_at: now,
            write: Some(write.clone()),
            kept_until: write.until.max(now + within),
        }
    }

    pub(super) fn end_write(&mut self, call: CallId, restored: Option<&Self>, kept_until: Time) {
        let Some(write) = self.write.as_mut().filter(|write| write.call == call) else { return };
        match restored {
            Some(earlier) => self.clone_from(earlier),
            None => (write.until, self.kept_until) = (Time(0), kept_until),
        }
    }

    pub(super) fn record(&mut self, read: &VersionRead, version: Digest) {
        // A write that is in `after` too shows the version that it made.
        let writer = self.write.as_ref().map(|write| write.call);
        let is_undisturbed = [None, read.last_write, Some(read.call)].contains(&writer);
        if is_undisturbed && self.read_at <= read.admitted_at {
            (self.seen, self.read_at) = (Some(version), read.admitted_at);
            self.kept_until = self.kept_until.max(read.admitted_at + read.within);
        }
    }
}

impl Change {
    /// Records a success that counts for `within`.
    pub(crate) fn record_success(key: Key, account: &Name, within: Duration) -> Self {
        Self::charged(key, account, StateOperation::RecordSuccess(within))
    }

    /// Records the version that a read returned, unless a write or a later read came in between.
    pub(crate) fn record_version(
        key: Key,
        account: &Name,
        read: VersionRead,
        version: Digest,
    ) -> Self {
        Self::charged(key, account, StateOperation::RecordVersion(read, version))
    }

    /// Uses up the recorded version for a write.
    pub(crate) fn begin_write(key: Key, account: &Name, write: Hold, within: Duration) -> Self {
        Self::charged(key, account, StateOperation::BeginWrite(write, within))
    }

    /// Notes that a write has ended. If it was never sent, `restored` is the state before it.
    pub(crate) fn end_write(
        key: Key,
        call: CallId,
        within: Duration,
        restored: Option<VersionState>,
    ) -> Self {
        Self::new(key, StateOperation::EndWrite { call, within, restored })
    }
}
