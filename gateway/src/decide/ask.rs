//! Handles calls that a rule lets through only with a person's approval.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{Ownership, Review, Traced};
use crate::approval::{Approval, Request, Status, Vote};
use crate::audit::{Decision, Outcome, Record};
use crate::call::HandleKind;
use crate::config::Name;
use crate::id::{ApprovalId, Time};
use crate::refusal::{Code, Refusal};
use crate::rules::Rule;
use crate::state::{Change, Key, Pool, Shelf, State};

/// A call that is waiting for approval.
pub(crate) struct Held {
    pub(crate) refusal: Refusal,
    /// The state key of the approval.
    pub(crate) key: Key,
    /// How long to hold the request open.
    pub(crate) wait: Duration,
    pub(crate) expires_in: Duration,
    /// False if an identical call had already requested this approval.
    pub(crate) is_new: bool,
}

/// Whether a call has the approval that it needs.
pub(super) enum Word {
    Given(Approval),
    Awaited(Held),
}

/// The rules that require approval, each with its reason.
type Asks = [(Arc<Rule>, Refusal)];

/// The refusal that the caller gets, which names the first rule that requires approval.
pub(super) fn refusal(asks: &Asks) -> Option<Refusal> {
    let (_, first) = asks.first()?;
    let cause = match first.code {
        Code::ApprovalRequired => first.cause.clone(),
        _ => format!("{}, so it needs a person's approval", first.cause),
    };
    Some(Refusal { rule: first.rule.clone(), ..Refusal::new(Code::ApprovalRequired, cause) })
}

fn denial(approval: &Approval) -> Refusal {
    let rule = approval.votes.first().map(|vote| vote.rule.clone());
    Refusal {
        rule,
        approval: Some(approval.id),
        ..Refusal::not_allowed("an operator has denied this call")
    }
}

impl Review {
    /// Removes any earlier request for approval of a call that no longer needs one, so that it
    /// cannot be used for a second call. If an operator denied the request, the call is still
    /// refused.
    pub(super) fn close_request(&self, state: &State, now: Time) -> Result<Vec<Change>, Refusal> {
        let known = self.approval_key.and_then(|key| Some((key, state.get::<Approval>(key, now)?)));
        match known {
            Some((_, approval)) if approval.status() == Status::Denied => Err(denial(approval)),
            Some((key, approval)) => Ok(approval.remove(key).into()),
            None => Ok(Vec::new()),
        }
    }

    /// The rules that must approve answers sent to a running task. Those who approved the call that
    /// began the task did not see these answers.
    pub(super) fn asks_about_answers(
        &self,
        ownership: &Ownership,
        state: &State,
        now: Time,
    ) -> Vec<(Arc<Rule>, Refusal)> {
        let case = &self.traced.case;
        let answered = case.call.handles.iter().filter(|handle| {
            handle.kind == HandleKind::Task
                && case.call.changes_a_task
                && !case.call.answers.is_empty()
        });
        let calls: Vec<_> = answered
            .flat_map(|task| {
                state.attached_to(ownership.key(task), ownership.identity(task.kind), now)
            })
            .collect();
        if calls.is_empty() {
            return Vec::new();
        }
        let has_asked = |rule: &&Arc<Rule>| {
            rule.terms().is_some()
                && calls.iter().any(|call| call.approved_under.contains(&rule.name))
        };
        let ask = |rule: &Arc<Rule>| {
            let cause =
                "the call that began this task needed a person's approval, and so do these answers";
            let refusal = Refusal::new(Code::ApprovalRequired, cause);
            (Arc::clone(rule), Refusal { rule: Some(rule.name.clone()), ..refusal })
        };
        case.config.rules.iter().filter(has_asked).map(ask).collect()
    }

    /// Looks up the call's approval. The changes consume it if it was granted, and create a request
    /// if there is none.
    pub(super) fn ask(
        &self,
        asks: &Asks,
        refusal: Refusal,
        state: &State,
        now: Time,
    ) -> Result<(Word, Vec<Change>), Refusal> {
        let key = self.approval_key.ok_or_else(|| refusal.clone())?;
        let terms = || asks.iter().filter_map(|(rule, _)| rule.terms());
        let can_be_answered = self.traced.case.config.has_operators();
        let wait = if can_be_answered {
            terms().map(|terms| terms.wait).max().unwrap_or_default()
        } else {
            Duration::ZERO
        };
        let held = |approval: &Approval, is_new| Held {
            refusal: Refusal { approval: Some(approval.id), ..refusal.clone() },
            key,
            wait,
            expires_in: approval.expires.since(now),
            is_new,
        };
        let known = state.get::<Approval>(key, now);
        // An approval does not cover a rule that the call violated only after it was requested.
        let covers = |approval: &Approval| {
            asks.iter().all(|(rule, _)| approval.votes.iter().any(|vote| vote.rule == rule.name))
        };
        match known.map(|approval| (approval, approval.status())) {
            Some((approval, Status::Denied)) => Err(denial(approval)),
            Some((approval, Status::Approved)) if covers(approval) => {
                Ok((Word::Given(approval.clone()), approval.remove(key).into()))
            }
            Some((approval, _)) if covers(approval) => {
                Ok((Word::Awaited(held(approval, false)), Vec::new()))
            }
            _ => {
                let Traced { case, chain, .. } = &self.traced;
                let asker = self.check_room_to_ask(state)?;
                let approval = Approval {
                    id: ApprovalId(case.id.0),
                    expires: now + terms().map(|terms| terms.expires).min().unwrap_or_default(),
                    votes: asks
                        .iter()
                        .map(|(rule, _)| Vote { rule: rule.name.clone(), by: None })
                        .collect(),
                    denied_by: None,
                };
                let held = held(&approval, true);
                let approval_request = self.request(&held, approval.expires, now);
                let mut changes: Vec<_> =
                    known.into_iter().flat_map(|old| old.remove(key)).collect();
                changes.extend([
                    Change::put(approval.id.request(), &chain.origin, approval_request),
                    Change::put(key, &asker, approval),
                ]);
                Ok((Word::Awaited(held), changes))
            }
        }
    }

    /// Checks the quota of requests for approval, and returns the account to charge. The users of
    /// an origin share its quota, so each may take a tenth.
    fn check_room_to_ask(&self, state: &State) -> Result<Name, Refusal> {
        let Traced { case, chain, .. } = &self.traced;
        let (origin, room) = (&chain.origin, case.config.limits.approvals_per_origin);
        let user = chain
            .user
            .subject
            .as_ref()
            .map(|subject| Name::from(String::from(case.keys.digest([origin, subject]))));
        let shares = user
            .iter()
            .map(|user| (Pool::Askers, user, room.div_ceil(10), "this end user".to_owned()));
        for (pool, account, room, who) in
            shares.chain([(Pool::Approvals, origin, room, format!("`{origin}`"))])
        {
            if state.used_by(pool, account) >= room {
                let cause = format!("{who} has reached the limit of {room} requests for approval");
                return Err(Refusal::new(Code::Unavailable, cause));
            }
        }
        Ok(user.unwrap_or_else(|| origin.clone()))
    }

    /// The approval's state key: a digest of everything that the approval covers. The task is left
    /// out, because a retry may belong to another task.
    pub(super) fn digest_for_approval(&self) -> Key {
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
        let mut answers = Value::Object(case.call.answers.clone());
        answers.sort_all_objects();
        let answers = (!case.call.answers.is_empty()).then(|| answers.to_string());
        let parts = call.into_iter().chain(callers).chain(answers.as_deref());
        Shelf::Approval.key(case.keys.digest(parts))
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
            is_cut: record.args != self.whole_arguments() || record.answers != self.whole_answers(),
            record,
        }
    }
}
