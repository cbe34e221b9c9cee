//! `fresh`: a write must name the newest version that a read has shown, and uses it up.

use std::sync::Arc;
use std::time::Duration;

use super::by::IdMatching;
use super::{Argument, CompletionHook, RuleContext, RuleResult};
use crate::refusal::{Code, Refusal};
use crate::state::{Change, VersionRead, VersionState};
use crate::text;

#[derive(Clone)]
pub struct Fresh {
    pub within: Duration,
    /// A JSON pointer to the version in a read's result.
    pub seen: Arc<str>,
    /// The argument in which a write names its version.
    pub sent: Argument,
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
        let (key, call, within) = (context.key, context.call, self.within);
        let begin = Change::begin_write(key, context.account, context.new_hold(), within);
        let result = RuleResult::new(
            Some(begin),
            CompletionHook::EndVersionedWrite { key, call, within, before },
        );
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
        let read = VersionRead {
            call: context.call,
            admitted_at: context.now,
            last_write: write.map(|write| write.call),
            within: self.within,
        };
        let resource = context.rule.key_parts(&context.rule.by, context.facts, IdMatching::Exact);
        let hook = CompletionHook::RecordVersion {
            key: context.key,
            account: context.account.clone(),
            read,
            pointer: self.seen.clone(),
            resource: resource.unwrap_or_default(),
        };
        RuleResult::new(None, hook)
    }
}
