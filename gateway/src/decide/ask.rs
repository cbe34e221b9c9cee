//! A call that some rule lets through only on a person's word.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{Review, Traced};
use crate::approval::{Approval, Request, Status, Vote};
use crate::audit::{Decision, Outcome, Record};
use crate::id::{ApprovalId, Time};
use crate::refusal::{Code, Refusal};
use crate::rules::Rule;
use crate::state::{Change, Key, Pool, Shelf, State};

pub(crate) struct Held {
    pub(crate) refusal: Refusal,
    /// Where the approval is kept.
    pub(crate) key: Key,
    /// How long to hold the request open.
    pub(crate) wait: Duration,
    /// False if the same call had asked before.
    pub(crate) is_new: bool,
}

pub(super) enum Word {
    Given(Approval),
    Awaited(Held),
}

type Asks = [(Arc<Rule>, Refusal)];

/// What the caller is told of the first rule that asks.
pub(super) fn refusal(asks: &Asks) -> Option<Refusal> {
    let (_, first) = asks.first()?;
    let cause = match first.code {
        Code::ApprovalRequired => first.cause.clone(),
        _ => format!("{}, so it needs a person's approval", first.cause),
    };
    Some(Refusal { rule: first.rule.clone(), ..Refusal::new(Code::ApprovalRequired, cause) })
}

impl Review {
    /// The changes use the approval up, or else make a request for one.
    pub(super) fn ask(
        &self,
        asks: &Asks,
        refusal: Refusal,
        state: &State,
        now: Time,
    ) -> Result<(Word, Vec<Change>), Refusal> {
        let key = self.approval_key();
        let terms = || asks.iter().filter_map(|(rule, _)| rule.terms());
        let can_be_answered = self.traced.case.config.has_operators();
        let held = |id, is_new| Held {
            refusal: Refusal { approval: Some(id), ..refusal.clone() },
            key,
            wait: terms()
                .map(|terms| terms.wait)
                .max()
                .filter(|_| can_be_answered)
                .unwrap_or_default(),
            is_new,
        };
        let known = state.get::<Approval>(key, now);
        // A rule that has begun to object since was not put to anyone.
        let covers = |approval: &Approval| {
            asks.iter().all(|(rule, _)| approval.votes.iter().any(|vote| vote.rule == rule.name))
        };
        match known.map(|approval| (approval, approval.status())) {
            Some((approval, Status::Denied)) => {
                let denial = Refusal::not_allowed("an operator has denied this call");
                Err(Refusal { rule: refusal.rule, approval: Some(approval.id), ..denial })
            }
            Some((approval, Status::Approved)) if covers(approval) => {
                Ok((Word::Given(approval.clone()), approval.remove(key).into()))
            }
            Some((approval, _)) if covers(approval) => {
                Ok((Word::Awaited(held(approval.id, false)), Vec::new()))
            }
            _ => {
                let Traced { case, chain, .. } = &self.traced;
                let room = case.config.limits.approvals_per_origin;
                if state.used_by(Pool::Approvals, &chain.origin) >= room {
                    let cause = format!(
                        "`{}` has reached its limit of {room} requests for approval",
                        chain.origin
                    );
                    return Err(Refusal::new(Code::Unavailable, cause));
                }
                let approval = Approval {
                    id: ApprovalId(case.id.0),
                    expires: now + terms().map(|terms| terms.expires).min().unwrap_or_default(),
                    votes: asks
                        .iter()
                        .map(|(rule, _)| Vote { rule: rule.name.clone(), by: None })
                        .collect(),
                    denied_by: None,
                };
                let held = held(approval.id, true);
                let request = self.request(&held, approval.expires, now);
                let mut changes: Vec<_> =
                    known.into_iter().flat_map(|old| old.remove(key)).collect();
                changes.extend([
                    Change::put(approval.id.request(), &chain.origin, request),
                    Change::put(key, &chain.origin, approval),
                ]);
                Ok((Word::Awaited(held), changes))
            }
        }
    }

    /// All that an approval covers. The task is not part of it, since a retry may come in another.
    fn approval_key(&self) -> Key {
        let Traced { case, chain, .. } = &self.traced;
        // Clients do not keep the order of an object's members.
        let mut args = Value::Object(case.call.args.clone());
        args.sort_all_objects();
        let (args, upstream) = (args.to_string(), case.endpoint.address());
        let call = [
            self.capability.as_ref().map_or("", |capability| &capability.name),
            &case.call.label,
            &args,
            &case.call.remainder,
            &upstream,
            chain.user.subject.as_deref().unwrap_or(""),
        ];
        let callers = chain.callers().chain([&case.caller.agent]).map(|name| &**name);
        Shelf::Approval.key(case.keys.digest(call.into_iter().chain(callers)))
    }

    fn request(&self, held: &Held, expires: Time, now: Time) -> Request {
        let case = &self.traced.case;
        let mut record = Box::new(Record {
            time: now.rfc3339(),
            call: case.id.to_string(),
            outcome: Outcome::NotDispatched,
            policy_version: case.config.version.clone(),
            ..Record::default()
        });
        self.traced.describe(&mut record);
        self.describe(&mut record);
        record.decide(Decision::Hold, Some(&held.refusal), &case.config);
        Request {
            approval: held.key,
            expires,
            upstream: case.config.scrubber.name(&case.endpoint.address()),
            is_cut: record.args != self.whole_arguments(),
            record,
        }
    }
}
