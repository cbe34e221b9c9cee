//! `fresh`: a write must name the newest version that a read has shown, and uses it up.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::by::{Spelling, exact_text_of};
use super::{Argument, Occasion, Ruling};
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
pub(crate) struct Version {
    /// A digest of the version that was last read, or `None` once a write has used it up.
    seen: Option<Digest>,
    /// When that read was admitted. The version may be as old as this.
    read_at: Time,
    /// The last write. Its hold ends when it is no longer in flight.
    write: Option<Hold>,
    pub(crate) kept_until: Time,
}

impl Version {
    fn writer(&self) -> Option<CallId> {
        self.write.as_ref().map(|write| write.call)
    }
}

impl Fresh {
    pub(super) fn check(&self, at: &Occasion<'_>) -> Result<Ruling, Refusal> {
        // A write uses up the version for every spelling of its id, but needs a read with exactly
        // its own spelling.
        let thing = at.rule.key_parts(&at.rule.by, at.facts, Spelling::Exact)?;
        let sent =
            at.keys.digest(thing.iter().chain([&self.sent.identity(at.facts, Spelling::Exact)?]));
        let before = at.cell::<Version>().cloned().unwrap_or_default();
        let seen = before.seen.filter(|_| at.now < before.read_at + self.within);
        let (key, call, write, within) = (at.key, at.call, at.hold(), self.within);
        let use_up = Change::edit(key, at.origin(), move |version, now| {
            let kept_until = write.until.max(now + within);
            *version =
                Some(Version { seen: None, read_at: now, write: Some(write.clone()), kept_until });
        });
        let ruling = Ruling::new(Some(use_up), move |ending| {
            let earlier = (ending.outcome == Outcome::NotDispatched).then(|| before.clone());
            Some(Change::amend(key, move |version: &mut Version, now| {
                match (version.write.as_mut().filter(|write| write.call == call), &earlier) {
                    (None, _) => {}
                    (Some(_), Some(earlier)) => *version = earlier.clone(),
                    (Some(write), None) => {
                        (write.until, version.kept_until) = (Time(0), now + within)
                    }
                }
            }))
        });
        Ok(ruling.objecting(seen != Some(sent), || {
            let after = at.rule.after_in_words();
            let cause = match seen {
                Some(_) => {
                    format!("{} is not the newest version that {after} has returned", self.sent)
                }
                None => format!(
                    "this write needs a fresh version from {after}: none was read in the last {}, \
                     or another write has used it up",
                    text::duration(self.within)
                ),
            };
            Refusal::new(Code::StaleState, cause)
        }))
    }

    /// Records the version that a read returns. A read that overlaps a write is ignored, because it
    /// may return the version from before the write.
    pub(super) fn learn(&self, at: &Occasion<'_>) -> Ruling {
        let write = at.cell::<Version>().and_then(|version| version.write.as_ref());
        if write.is_some_and(|write| at.state.is_in_flight(write, at.now)) {
            return Ruling::default();
        }
        let (writer, call, read_at, within) =
            (write.map(|write| write.call), at.call, at.now, self.within);
        let (key, origin, keys, pointer) =
            (at.key, at.origin().clone(), Arc::clone(at.keys), self.seen.clone());
        let thing = at.rule.key_parts(&at.rule.by, at.facts, Spelling::Exact).unwrap_or_default();
        Ruling::new(None, move |ending| {
            let shown: Option<&Value> =
                ending.result.filter(|_| ending.is_success)?.pointer(&pointer);
            let seen = Some(keys.digest(thing.iter().chain([&exact_text_of(shown?)?])));
            Some(Change::edit(key, &origin, move |version: &mut Option<Version>, _| {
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
