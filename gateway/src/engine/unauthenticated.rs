//! Requests without a credential. Anyone can send them, so they must not be able to fill the
//! audit log: the first few are recorded, and the rest are counted in summary records.

use std::time::Duration;

use reachgate_core::id::Time;
use reachgate_core::record::{Decision, Outcome, Record};

use super::Engine;
use crate::settings::Deployment;

/// The number of requests in a row that get their own records.
const BURST: u64 = 50;
/// The time that it takes to earn one more record.
const REFILL_INTERVAL_MILLIS: u64 = 10 * 60 * 1000;
/// The wait for a summary doubles for as long as the requests go on.
const FIRST_WAIT: Duration = Duration::from_secs(2);
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// A rate limiter for the audit records of unauthenticated requests.
#[derive(Default)]
pub(super) struct UnauthenticatedRequests {
    /// The time at which a whole burst will be allowed again.
    refilled_at: Time,
    wait: Duration,
    /// The time after which a new run of requests starts at `FIRST_WAIT` again.
    backoff_resets_at: Time,
    /// The requests that are not yet in a summary: the time of the first, their number, and the
    /// last one's record.
    pending: Option<(Time, u64, Record)>,
}

impl UnauthenticatedRequests {
    /// Counts the request for a summary if it is past the limit, and returns whether it did.
    pub(super) fn count_if_over_limit(&mut self, record: &Record, now: Time) -> bool {
        let is_over_limit = !self.try_acquire(now);
        if is_over_limit {
            self.count(record.clone(), now);
        }
        is_over_limit
    }

    fn try_acquire(&mut self, now: Time) -> bool {
        let refilled_at = Time(self.refilled_at.max(now).0 + REFILL_INTERVAL_MILLIS);
        let is_allowed = refilled_at.0 <= now.0 + BURST * REFILL_INTERVAL_MILLIS;
        if is_allowed {
            self.refilled_at = refilled_at;
        }
        is_allowed
    }

    fn count(&mut self, record: Record, now: Time) {
        if self.pending.is_none() && now >= self.backoff_resets_at {
            self.wait = FIRST_WAIT;
        }
        let (since, count, _) = self.pending.take().unwrap_or((now, 0, Record::default()));
        self.pending = Some((since, count + 1, record));
    }

    fn take_due(&mut self, now: Time, is_last: bool) -> Option<(Time, u64, Record)> {
        let due = self.pending.take_if(|(since, ..)| is_last || now >= *since + self.wait)?;
        // A sender could keep making short pauses, so only a long one counts.
        (self.wait, self.backoff_resets_at) = ((self.wait * 2).min(MAX_WAIT), now + MAX_WAIT);
        Some(due)
    }
}

/// Whether the record is of a refusal or a handshake that someone without a credential caused.
pub(super) fn is_throttled(deployment: &Deployment, record: &Record, is_discovery: bool) -> bool {
    // The anonymous agent is a caller like any other, unless its records could push others out.
    let is_anonymous = |caller: &str| {
        deployment.settings.retention.keep_size.is_some() && deployment.policy.is_anonymous(caller)
    };
    // A chain token is a credential too.
    if record.parent.is_some()
        || !record.caller.as_deref().is_none_or(is_anonymous)
        || deployment.is_test_run()
    {
        return false;
    }
    let is_routine = is_discovery && record.args.is_empty() && record.answers.is_empty();
    record.decision == Decision::Deny || is_routine
}

impl Engine {
    /// Writes the summary of the counted requests, if it is due or this is the last chance.
    pub(crate) fn summarize_unauthenticated(&self, is_last: bool) {
        let now = Time::now();
        let Some((since, count, last)) = self.unauthenticated.lock().take_due(now, is_last) else {
            return;
        };
        let cause = format!(
            "{count} more unauthenticated requests since {} were counted and \
             not recorded. The last: {}",
            since.rfc3339(),
            last.cause.as_deref().or(last.method.as_deref()).unwrap_or("")
        );
        let summary = Record {
            time: now.rfc3339(),
            call: self.ids.next().to_string(),
            method: Some(format!("summary of {count}")),
            count: Some(count),
            decision: last.decision,
            code: last.code,
            cause: Some(cause),
            outcome: Outcome::NotDispatched,
            policy_version: last.policy_version,
            ..Record::default()
        };
        let _ = self.write_line(&self.log.queue_call(&summary), &summary.call);
    }
}
