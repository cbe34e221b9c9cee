//! Runs the same decision code as `serve`, with no network and a simulated clock.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{EndUser, Sighting};
use crate::approval::Approval;
use crate::audit::{Decision, Outcome, Record};
use crate::call::{Ask, Call};
use crate::chain::carrier::Presented;
use crate::chain::{OpenCall, token};
use crate::config::{Capability, Config, Name};
use crate::decide::{Admitted, Case, Held, Review, Traced, Verdict};
use crate::id::{CallId, Time};
use crate::identity::{Caller, User};
use crate::json::Object;
use crate::keys::Keys;
use crate::refusal::{Code, Refusal};
use crate::rules::{self, Kind};
use crate::state::{Change, State};

/// The simulated clock starts at midnight on 2030-01-01.
const DAWN: Time = Time(1_893_456_000_000);

/// Evaluates calls against a policy, and keeps the rules' state between them.
pub struct Rehearsal {
    config: Arc<Config>,
    keys: Arc<Keys>,
    state: State,
    user: User,
    now: Time,
    calls: u64,
}

/// A call for the simulator to evaluate.
pub struct Cue<'a> {
    pub caller: &'a str,
    pub capability: &'a Capability,
    pub args: &'a Object,
    pub task: &'a str,
    /// The open call whose chain token this call presents.
    pub parent: Option<&'a Ticket>,
    /// Whether an operator approves the call if it is held.
    pub is_approved: bool,
}

/// A call and the agent that it goes to, without its caller.
#[derive(Clone)]
pub(crate) struct Step {
    pub(crate) agent: Name,
    pub(crate) call: Call,
}

impl Step {
    pub(crate) fn of(capability: &Capability, args: Object) -> Self {
        let call = Call::new(Ask::Invoke(capability.method.clone()), capability.method());
        // A GET has nothing but its address, where every value is text.
        let is_address = capability.method().starts_with("GET /");
        let textual = args.keys().filter(|_| is_address).cloned().collect();
        Self { agent: capability.agent.clone(), call: Call { args, textual, ..call } }
    }
}

/// The result of evaluating one call.
pub struct Decided {
    pub sighting: Sighting,
    pub decision: Decision,
    pub is_approved: bool,
    /// The admitted call, or `None` if it was refused or held.
    pub ticket: Option<Ticket>,
    pub(crate) refusal: Option<Refusal>,
    time: Time,
}

/// An admitted call that has not ended.
pub struct Ticket(pub(crate) Box<Admitted>);

/// How a simulated call ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Succeeded,
    Failed,
    /// The call was sent, and no reply came.
    Lost,
    Unsent,
}

impl Rehearsal {
    pub fn new(config: Arc<Config>) -> Self {
        let keys = Arc::new(Keys::derive("rehearsal"));
        Self { config, keys, state: State::default(), user: User::default(), now: DAWN, calls: 0 }
    }

    /// Resets the state and the clock. New chains act for `user`.
    pub fn begin(&mut self, user: &EndUser) {
        (self.state, self.user, self.now) = (State::default(), user.into(), DAWN);
    }

    /// How many calls have been evaluated.
    pub fn decisions(&self) -> u64 {
        self.calls
    }

    pub fn elapsed(&self) -> Duration {
        self.now.since(DAWN)
    }

    /// Advances the clock, and drops expired state.
    pub fn wait(&mut self, length: Duration) {
        self.now = self.now + length;
        self.state.sweep(self.now);
    }

    /// Evaluates a call, with every risk score taken as 0. `None` if the capability's agent is not
    /// in the configuration.
    pub fn call(&mut self, cue: &Cue<'_>) -> Option<Decided> {
        let token = cue.parent.and_then(|parent| parent.0.token()).map(str::to_owned);
        let case =
            self.case(cue.caller, Step::of(cue.capability, cue.args.clone()), cue.task, token)?;
        let lineage = case.lineage(&self.state, self.now);
        Some(self.decide(Box::new(case).traced(lineage), cue.is_approved))
    }

    /// Like [`Simulator::call`], but continues the chain of `parent` even if that call has ended.
    pub(crate) fn put(
        &mut self,
        caller: &str,
        step: Step,
        task: &str,
        parent: Option<&Arc<OpenCall>>,
        is_approved: bool,
    ) -> Option<Decided> {
        let token = parent.map(|parent| token::mint(&self.keys.chain, parent.id));
        let (case, mut chains) = (self.case(caller, step, task, token)?, State::default());
        let opening = parent.map(|parent| Change::open(Arc::clone(parent), chains.replica));
        chains.apply(opening.as_slice(), self.now);
        let lineage = case.lineage(&chains, self.now);
        Some(self.decide(Box::new(case).traced(lineage), is_approved))
    }

    /// Makes new chains act for `user`, and keeps the rules' state.
    pub(crate) fn act_for(&mut self, user: &EndUser) {
        self.user = user.into();
    }

    pub(crate) fn set_clock(&mut self, now: Time) {
        const SWEPT_EVERY: u64 = 1024;
        self.now = now;
        if self.calls.is_multiple_of(SWEPT_EVERY) {
            self.state.sweep(now);
        }
    }

    fn case(
        &mut self,
        caller: &str,
        step: Step,
        task: &str,
        token: Option<String>,
    ) -> Option<Case> {
        self.calls += 1;
        Some(Case {
            config: Arc::clone(&self.config),
            keys: Arc::clone(&self.keys),
            id: CallId(self.calls),
            caller: Caller { agent: caller.into(), user: self.user.clone() },
            endpoint: Arc::clone(self.config.endpoint(&step.agent)?),
            presented: Presented {
                tokens: token.into_iter().collect(),
                task: Some(task.to_owned()),
                ..Presented::default()
            },
            call: step.call,
        })
    }

    fn decide(&mut self, traced: Traced, is_approved: bool) -> Decided {
        let mut review = traced.review();
        review.scores = review.risks().map(|(rule, _)| (rule.clone(), Some(0.0))).collect();
        let mut verdict = self.conclude(&review);
        if let Verdict::Held(held) = &verdict
            && is_approved
        {
            self.approve(held);
            verdict = self.conclude(&review);
        }
        let (decision, refusal, ticket) = match verdict {
            Verdict::Admitted(admitted) if admitted.would_deny.is_some() => {
                (Decision::WouldDeny, admitted.would_deny.clone(), Some(Ticket(admitted)))
            }
            Verdict::Admitted(admitted) => (Decision::Allow, None, Some(Ticket(admitted))),
            Verdict::Held(held) => (Decision::Hold, Some(held.refusal), None),
            Verdict::Refused(refusal) => (Decision::Deny, Some(refusal), None),
        };
        let is_approved = ticket.as_ref().is_some_and(|ticket| ticket.0.approval.is_some());
        Decided {
            sighting: Sighting(Arc::new(review)),
            decision,
            is_approved,
            ticket,
            refusal,
            time: self.now,
        }
    }

    /// Completes an admitted call. A success satisfies any `reply_when`, and its result has the
    /// version that the arguments in `next` will send.
    pub fn end(&mut self, ticket: Ticket, ending: Ending, next: Option<&Object>) {
        let (outcome, error) = match ending {
            Ending::Succeeded => (Outcome::Succeeded, None),
            Ending::Failed => (Outcome::Failed, Some("failed")),
            Ending::Lost => (Outcome::Unknown, Some("lost")),
            Ending::Unsent => (Outcome::NotDispatched, Some("unsent")),
        };
        let result = next.filter(|_| ticket.0.duties.need_result).map(|next| self.result_for(next));
        let is_success = ending == Ending::Succeeded;
        let ending = rules::Ending {
            outcome,
            is_success,
            is_in_doubt: outcome == Outcome::Unknown,
            is_unfinished: false,
            error,
            result: result.as_ref(),
        };
        self.state.apply(&ticket.0.settle(&ending), self.now);
    }

    fn conclude(&mut self, review: &Review) -> Verdict {
        let (verdict, changes) = review.conclude(&self.state, self.now);
        self.state.apply(&changes, self.now);
        verdict
    }

    fn approve(&mut self, held: &Held) {
        let agree = Change::amend(held.key, |approval: &mut Approval, _| {
            approval.votes.iter_mut().for_each(|vote| vote.by = Some("operator".into()));
        });
        self.state.apply(&[agree], self.now);
    }

    /// A result in which each `fresh` rule sees the version that `next` sends.
    fn result_for(&self, next: &Object) -> Value {
        let mut result = Value::Null;
        for rule in &self.config.rules {
            let Kind::Fresh(fresh) = &rule.kind else { continue };
            let Some(version) = fresh.sent.0.iter().find_map(|name| next.get(name)) else {
                continue;
            };
            let mut steps = fresh
                .seen
                .split('/')
                .skip(1)
                .map(|step| step.replace("~1", "/").replace("~0", "~"));
            let place = steps.try_fold(&mut result, |place, step| {
                if !place.is_object() {
                    *place = Object::new().into();
                }
                Some(place.as_object_mut()?.entry(step).or_insert(Value::Null))
            });
            if let Some(place) = place {
                place.clone_from(version);
            }
        }
        result
    }
}

impl Ticket {
    /// Whether every hop so far has the capability in its `onward`.
    pub fn may_lead_to(&self, capability: &Capability) -> bool {
        let mut hops = self.0.open.iter().flat_map(|open| open.chain.hops());
        hops.all(|hop| hop.onward.iter().any(|names| names.contains(&capability.name)))
    }
}

impl Decided {
    pub fn code(&self) -> Option<Code> {
        self.refusal.as_ref().map(|refusal| refusal.code)
    }

    pub fn rule(&self) -> Option<&str> {
        self.refusal.as_ref()?.rule.as_deref()
    }

    /// The record that the audit log would hold for this decision.
    pub fn record(&self) -> Record {
        let review = &self.sighting.0;
        let mut record =
            Record { time: self.time.rfc3339(), call: self.sighting.call(), ..Record::default() };
        review.traced.describe(&mut record);
        review.describe(&mut record);
        record.decide(self.decision, self.refusal.as_ref(), &review.traced.case.config);
        record
    }
}
