//! `fresh`: a write must name the newest version that a read has shown, and uses it up.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::by::{IdMatching, exact_id};
use super::{Argument, RuleContext, RuleResult};
use crate::audit::Outcome;
use crate::id::{CallId, Time};
use crate::keys::Digest;
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Hold};
use crate::text;

pub(crate) struct Fresh {
    pub(crate) within: Duration,
    /// A JSON pointer to the version in a read's result.
    pub(crate) seen: Arc<str>,
    /// The argument in which a write names its version.
    pub(crate) sent: Argument,
}

/// What a `fresh` rule remembers about one resource.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct VersionState {
    /// A digest of the version that was last read, or `None` once a write has used it up.
    seen: Option<Digest>,
    /// When that read was admitted. The version may be as old as this.
    read_at: Time,
    /// The last write. Its hold ends when it is no longer in flight.
    write: Option<Hold>,
    pub(crate) kept_until: Time,
}

impl VersionState {
    fn writer(&self) -> Option<CallId> {
        self.write.as_ref().map(|write| write.call)
    }
}

impl Fresh {
    pub(super) fn check(&self, context: &RuleContext<'_>) -> Result<RuleResult, Refusal> {
        // A write uses up the version for every spelling of its id, but needs a read with exactly
        // its own spelling.
        let resource =
            context.rule.key_parts(&context.rule.by, context.facts, IdMatching::Exact)?;
        let sent = context.keys.digest(
            resource.iter().chain([&self.sent.key_text(context.facts, IdMatching::Exact)?]),
        );
        let before = context.cell::<VersionState>().cloned().unwrap_or_default();
        let seen = before.seen.filter(|_| context.now < before.read_at + self.within);
        let (key, call, write, within) =
            (context.key, context.call, context.new_hold(), self.within);
        let consume = Change::edit(key, context.origin(), move |version, now| {
            let kept_until = write.until.max(now + within);
            *version = Some(VersionState {
                seen: None,
                read_at: now,
                write: Some(write.clone()),
                kept_until,
            });
        });
        let result = RuleResult::new(Some(consume), move |completion| {
            let earlier = (completion.outcome == Outcome::NotDispatched).then(|| before.clone());
            Some(Change::amend(key, move |version: &mut VersionState, now| {
                match (version.write.as_mut().filter(|write| write.call == call), &earlier) {
                    (None, _) => {}
                    (Some(_), Some(earlier)) => *version = earlier.clone(),
                    (Some(write), None) => {
                        (write.until, version.kept_until) = (Time(0), now + within)
                    }
                }
            }))
        });
        Ok(result.deny_if(seen != Some(sent), || {
            let after = context.rule.format_after();
            let cause = match seen {
                Some(_) => {
                    format!("{} is not the newest version that {after} has returned", self.sent)
                }
                None => format!(
                    "this write needs a fresh version from {after}: none was read in the last {}, \
                     or another write has used it up",
                    text::format_duration(self.within)
                ),
            };
            Refusal::new(Code::StaleState, cause)
        }))
    }

    /// Records the version that a read returns. A read that overlaps a write is ignored, because it
    /// may return the version from before the write.
    pub(super) fn record_prior(&self, context: &RuleContext<'_>) -> RuleResult {
        let write = context.cell::<VersionState>().and_then(|version| version.write.as_ref());
        if write.is_some_and(|write| context.state.is_in_flight(write, context.now)) {
            return RuleResult::default();
        }
        let (writer, call, read_at, within) =
            (write.map(|write| write.call), context.call, context.now, self.within);
        let (key, origin, keys, pointer) =
            (context.key, context.origin().clone(), Arc::clone(context.keys), self.seen.clone());
        let resource = context
            .rule
            .key_parts(&context.rule.by, context.facts, IdMatching::Exact)
            .unwrap_or_default();
        RuleResult::new(None, move |completion| {
            let shown: Option<&Value> =
                completion.result.filter(|_| completion.is_success)?.pointer(&pointer);
            let seen = Some(keys.digest(resource.iter().chain([&exact_id(shown?)?])));
            Some(Change::edit(key, &origin, move |version: &mut Option<VersionState>, _| {
                let version = version.get_or_insert_default();
                // A write that is in `after` too shows the version that it made.
                let is_undisturbed = [None, writer, Some(call)].contains(&version.writer());
                if is_undisturbed && version.read_at <= read_at {
                    (version.seen, version.read_at) = (seen, read_at);
                    version.kept_until = version.kept_until.max(read_at + within);
                }
            }))
        })
    }
}
