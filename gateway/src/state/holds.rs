//! Holds, which a call takes in a rule's cell while it is in flight, and the leases that show
//! whether its replica is still alive. These holds are unrelated to holding a call for approval.

use serde::{Deserialize, Serialize};

use super::{Change, Key, Namespace, State};
use crate::config::Name;
use crate::id::{CallId, ReplicaId, Time};
use crate::keys::Digest;

/// All the holds under one key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Holds(pub(crate) Vec<Hold>);

/// One call's place in a cell, such as a slot of a `concurrency` rule.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Hold {
    pub(crate) call: CallId,
    /// The replica that is forwarding the call.
    pub(crate) carrier: ReplicaId,
    /// When the call stops counting as in flight.
    pub(crate) until: Time,
    /// Set on a hold that can outlast its call, so that an operator can see where it came from.
    pub(crate) origins: Option<Box<HoldSource>>,
}

/// Where a hold came from.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HoldSource {
    pub(crate) rule: Name,
    pub(crate) capability: Name,
    pub(crate) task: String,
    pub(crate) time: Time,
    /// A digest of the write's `by` values, exactly as spelled. Only a read with the same spelling
    /// clears the hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) exactly: Option<Digest>,
}

/// Shows that a replica is alive, until it expires.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub(super) until: Time,
}

impl Holds {
    pub(crate) fn release(&mut self, calls: &[CallId]) {
        self.0.retain(|hold| !calls.contains(&hold.call));
    }

    /// Notes that the call is no longer in flight. A hold that can outlast its call stays, with an
    /// unknown outcome. Any other is released.
    pub(crate) fn mark_ended(&mut self, call: CallId) {
        self.0.retain(|hold| hold.call != call || hold.origins.is_some());
        for hold in self.0.iter_mut().filter(|hold| hold.call == call) {
            hold.until = Time(0);
        }
    }

    pub(super) fn last_expiry(&self) -> Time {
        let expiry = |hold: &Hold| if hold.origins.is_some() { Time::NEVER } else { hold.until };
        self.0.iter().map(expiry).max().unwrap_or_default()
    }
}

impl State {
    pub(crate) fn holds(&self, key: Key, now: Time) -> &[Hold] {
        self.get::<Holds>(key, now).map_or(&[], |holds| &holds.0)
    }

    pub(crate) fn is_in_flight(&self, hold: &Hold, now: Time) -> bool {
        now < hold.until && self.is_alive(hold.carrier, now)
    }

    pub(super) fn is_alive(&self, replica: ReplicaId, now: Time) -> bool {
        replica == self.replica || self.get::<Lease>(Namespace::Lease.key(replica.0), now).is_some()
    }
}

impl Change {
    pub(crate) fn hold(key: Key, origin: &Name, hold: Hold) -> Self {
        Self::edit(key, origin, move |holds: &mut Option<Holds>, _| {
            holds.get_or_insert_default().0.push(hold.clone());
        })
    }

    pub(crate) fn release(key: Key, calls: Vec<CallId>) -> Self {
        Self::amend(key, move |holds: &mut Holds, _| holds.release(&calls))
    }

    pub(crate) fn drop_ended_holds(key: Key) -> Self {
        Self::amend(key, |holds: &mut Holds, now| holds.0.retain(|hold| now < hold.until))
    }

    pub(crate) fn lease(replica: ReplicaId, length: std::time::Duration) -> Self {
        Self::edit(Namespace::Lease.key(replica.0), &Name::default(), move |lease, now| {
            *lease = Some(Lease { until: now + length });
        })
    }
}
