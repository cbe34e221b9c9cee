//! Holds, which a call takes in a rule's cell while it is in flight, and the leases that show
//! whether its replica is still alive. These holds are unrelated to holding a call for approval.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Key, Namespace, State, StateOperation};
use crate::id::{CallId, Name, ReplicaId, Time};
use crate::keys::Digest;

/// All the holds under one key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Holds(pub Vec<Hold>);

/// One call's place in a cell, such as a slot of a `concurrency` rule.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hold {
    pub call: CallId,
    /// The replica that is forwarding the call.
    pub carrier: ReplicaId,
    /// When the call stops counting as in flight.
    pub until: Time,
    /// Set on a hold that can outlast its call, so that an operator can see where it came from.
    pub origins: Option<Box<HoldSource>>,
}

/// Where a hold came from.
#[derive(Clone, Serialize, Deserialize)]
pub struct HoldSource {
    pub rule: Name,
    pub capability: Name,
    pub task: String,
    pub time: Time,
    /// A digest of the write's `by` values, exactly as spelled. Only a read with the same spelling
    /// clears the hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exactly: Option<Digest>,
}

/// Shows that a replica is alive, until it expires.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    pub(super) until: Time,
}

impl Holds {
    pub fn release(&mut self, calls: &[CallId]) {
        self.0.retain(|hold| !calls.contains(&hold.call));
    }

    /// Notes that the call is no longer in flight. A hold that can outlast its call stays, with an
    /// unknown outcome. Any other is released.
    pub(crate) fn mark_ended(&mut self, call: CallId) {
        self.0.retain(|hold| hold.call != call || hold.origins.is_some());
        self.end_at(call, Time(0));
    }

    pub(super) fn end_at(&mut self, call: CallId, until: Time) {
        for hold in self.0.iter_mut().filter(|hold| hold.call == call) {
            hold.until = until;
        }
    }

    pub(super) fn last_expiry(&self) -> Time {
        let expiry = |hold: &Hold| if hold.origins.is_some() { Time::NEVER } else { hold.until };
        self.0.iter().map(expiry).max().unwrap_or_default()
    }
}

impl State {
    pub fn holds(&self, key: Key, now: Time) -> &[Hold] {
        self.get::<Holds>(key, now).map_or(&[], |holds| &holds.0)
    }

    pub fn is_in_flight(&self, hold: &Hold, now: Time) -> bool {
        now < hold.until && self.is_alive(hold.carrier, now)
    }

    pub(super) fn is_alive(&self, replica: ReplicaId, now: Time) -> bool {
        replica == self.replica || self.get::<Lease>(Namespace::Lease.key(replica.0), now).is_some()
    }
}

impl Change {
    /// Adds a hold to those under `key`.
    pub fn hold(key: Key, account: &Name, hold: Hold) -> Self {
        Self::charged(key, account, StateOperation::AddHold(hold))
    }

    /// Removes the holds of these calls.
    pub fn release(key: Key, calls: Vec<CallId>) -> Self {
        Self::new(key, StateOperation::Release(calls))
    }

    /// See [`Holds::mark_ended`].
    pub(crate) fn mark_ended(key: Key, call: CallId) -> Self {
        Self::new(key, StateOperation::MarkEnded(call))
    }

    /// Makes the call count as in flight for only `remaining` more.
    pub(crate) fn end_hold_after(key: Key, call: CallId, remaining: Duration) -> Self {
        Self::new(key, StateOperation::EndHoldAfter(call, remaining))
    }

    /// Removes the holds whose time is over.
    pub(crate) fn drop_ended_holds(key: Key) -> Self {
        Self::new(key, StateOperation::DropEndedHolds)
    }

    /// Shows that the replica is alive for `length` from now.
    pub fn lease(replica: ReplicaId, length: Duration) -> Self {
        Self::renew_lease(Namespace::Lease.key(replica.0), length)
    }

    pub fn renew_lease(key: Key, length: Duration) -> Self {
        Self::new(key, StateOperation::RenewLease(length))
    }
}
