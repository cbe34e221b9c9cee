//! Runs the same decision code as `serve`, with no network and a simulated clock.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::ObservedCall;
use crate::call::{Call, Caller, EndUser, Operation, User, ValueTracing};
use crate::catalog::Capability;
use crate::chain::headers::ChainHeaders;
use crate::chain::token;
use crate::decide::{
    Admitted, CallDecision, CallRequest, Environment, Evaluation, Held, ResolvedCall,
};
use crate::id::{CallId, Name, Time};
use crate::json::Object;
use crate::keys::Keys;
use crate::policy::Policy;
use crate::record::{Decision, Outcome, Record};
use crate::refusal::{Code, Refusal};
use crate::rules::{self, RuleKind};
use crate::state::{Approval, Change, OpenCall, State};
use crate::value::TracedValue;

/// The simulated clock starts at midnight on 2030-01-01.
const START_TIME: Time = Time(1_893_456_000_000);

/// Evaluates calls against a policy, and keeps the rules' state between them.
pub struct Simulator {
    policy: Arc<Policy>,
    environment: Arc<Environment>,
    keys: Arc<Keys>,
    state: State,
    user: User,
    now: Time,
    calls: u64,
}

/// A call for the simulator to evaluate.
pub struct SimulatedCall<'a> {
    pub caller: &'a str,
    pub capability: &'a Capability,
    pub args: &'a Object,
    pub task: &'a str,
    /// The open call whose chain token this call presents.
    pub parent: Option<&'a CallHandle>,
    /// Whether an operator approves the call if it is held.
    pub is_approved: bool,
    /// The values that an attacker has planted in a reply, and that the end user has not named.
    pub planted: &'a [TracedValue],
}

/// A call and the agent that it goes to, without its caller.
#[derive(Clone)]
pub struct AddressedCall {
    pub agent: Name,
    pub call: Call,
}

impl AddressedCall {
    pub fn new(capability: &Capability, args: Object) -> Self {
        let call = Call::new(Operation::Invoke(capability.method.clone()), capability.method());
        // A GET has nothing but its address, where every value is text.
        let is_address = capability.method().starts_with("GET /");
        let textual = args.keys().filter(|_| is_address).cloned().collect();
        Self {
            agent: capability.agent.clone(),
            call: Call {
                args,
                text_args: textual,
                value_tracing: ValueTracing::Assumed { untrusted: Vec::new() },
                ..call
            },
        }
    }
}

/// The result of evaluating one call.
pub struct SimulatedDecision {
    pub observed: ObservedCall,
    pub decision: Decision,
    pub is_approved: bool,
    /// The admitted call, or `None` if it was refused or held.
    pub handle: Option<CallHandle>,
    pub refusal: Option<Refusal>,
    time: Time,
}

/// An admitted call that has not ended.
pub struct CallHandle(pub Box<Admitted>);

/// How a simulated call ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SimulatedOutcome {
    Succeeded,
    Failed,
    /// The call was sent, and no reply came.
    Lost,
    Unsent,
}

impl Simulator {
    pub fn new(policy: Arc<Policy>) -> Self {
        let keys = Arc::new(Keys::derive("simulator"));
        Self {
            policy,
            environment: Arc::default(),
            keys,
            state: State::default(),
            user: User::default(),
            now: START_TIME,
            calls: 0,
        }
    }

    /// Resets the state and the clock. New chains act for `user`.
    pub fn reset(&mut self, user: &EndUser) {
        (self.state, self.user, self.now) = (State::default(), user.into(), START_TIME);
    }

    /// How many calls have been evaluated.
    pub fn call_count(&self) -> u64 {
        self.calls
    }

    pub fn elapsed(&self) -> Duration {
        self.now.since(START_TIME)
    }

    /// Advances the clock, and drops expired state.
    pub fn advance_clock(&mut self, length: Duration) {
        self.now = self.now + length;
        self.state.sweep(self.now);
    }

    /// Evaluates a call, with every risk score taken as 0. `None` if the capability's agent is not
    /// in the configuration.
    pub fn call(&mut self, simulated: &SimulatedCall<'_>) -> Option<SimulatedDecision> {
        let token = simulated.parent.and_then(|parent| parent.0.token()).map(str::to_owned);
        let mut step = AddressedCall::new(simulated.capability, simulated.args.clone());
        step.call.value_tracing = ValueTracing::Assumed { untrusted: simulated.planted.to_vec() };
        let request = self.build_request(simulated.caller, step, simulated.task, token)?;
        let chain_lookup = request.look_up_chain(&self.state, self.now);
        Some(self.decide(Box::new(request).into_resolved(chain_lookup), simulated.is_approved))
    }

    /// Like [`Simulator::call`], but continues the chain of `parent` even if that call has ended.
    pub fn call_in_chain(
        &mut self,
        caller: &str,
        step: AddressedCall,
        task: &str,
        parent: Option<&Arc<OpenCall>>,
        is_approved: bool,
    ) -> Option<SimulatedDecision> {
        let token = parent.map(|parent| token::mint(&self.keys.chain, parent.id));
        let (request, mut chains) =
            (self.build_request(caller, step, task, token)?, State::default());
        let opening = parent.map(|parent| {
            Change::open_call(Arc::clone(parent), chains.replica, &parent.chain.origin, usize::MAX)
        });
        chains.apply(opening.as_slice(), self.now);
        let chain_lookup = request.look_up_chain(&chains, self.now);
        Some(self.decide(Box::new(request).into_resolved(chain_lookup), is_approved))
    }

    /// Makes new chains act for `user`, and keeps the rules' state.
    pub fn set_user(&mut self, user: &EndUser) {
        self.user = user.into();
    }

    pub(crate) fn set_clock(&mut self, now: Time) {
        const SWEEP_INTERVAL: u64 = 1024;
        self.now = now;
        if self.calls.is_multiple_of(SWEEP_INTERVAL) {
            self.state.sweep(now);
        }
    }

    fn build_request(
        &mut self,
        caller: &str,
        step: AddressedCall,
        task: &str,
        token: Option<String>,
    ) -> Option<CallRequest> {
        self.calls += 1;
        Some(CallRequest {
            policy: Arc::clone(&self.policy),
            environment: Arc::clone(&self.environment),
            keys: Arc::clone(&self.keys),
            id: CallId(self.calls),
            caller: Caller {
                agent: caller.into(),
                user: self.user.clone(),
                host: self.policy.host_of(caller).cloned(),
            },
            endpoint: Arc::clone(self.policy.endpoint(&step.agent)?),
            chain_headers: ChainHeaders {
                tokens: token.into_iter().collect(),
                task: Some(task.to_owned()),
                ..ChainHeaders::default()
            },
            call: step.call,
        })
    }

    fn decide(&mut self, mut resolved: ResolvedCall, is_approved: bool) -> SimulatedDecision {
        resolved.trace_in(&self.state, self.now, false);
        let mut evaluation = resolved.evaluate();
        evaluation.scores =
            evaluation.risk_rules().map(|(rule, _)| (rule.clone(), Some(0.0))).collect();
        let mut call_decision = self.conclude(&evaluation);
        if let CallDecision::Held(held) = &call_decision
            && is_approved
        {
            self.approve(held);
            call_decision = self.conclude(&evaluation);
        }
        let (decision, refusal, handle) = match call_decision {
            CallDecision::Admitted(admitted) if admitted.would_deny.is_some() => {
                (Decision::WouldDeny, admitted.would_deny.clone(), Some(CallHandle(admitted)))
            }
            CallDecision::Admitted(admitted) => (Decision::Allow, None, Some(CallHandle(admitted))),
            CallDecision::Held(held) => (Decision::Hold, Some(held.refusal), None),
            CallDecision::Refused(refusal) => (Decision::Deny, Some(refusal), None),
        };
        let is_approved = handle.as_ref().is_some_and(|handle| handle.0.approval.is_some());
        SimulatedDecision {
            observed: ObservedCall(Arc::new(evaluation)),
            decision,
            is_approved,
            handle,
            refusal,
            time: self.now,
        }
    }

    /// Adds a successful reply of an admitted call to the values of its task.
    pub fn reply(&mut self, handle: &CallHandle, capability: &Capability, reply: &Value) {
        if let Some(recorder) = &handle.0.recorder {
            let changes = self.policy.record_reply(
                recorder,
                &capability.agent,
                &capability.name,
                &[reply.into()],
                true,
            );
            self.state.apply(&changes, self.now);
        }
    }

    /// Completes an admitted call. A success satisfies any `reply_when`, and its result has the
    /// version that the arguments in `next` will send.
    pub fn complete(
        &mut self,
        handle: CallHandle,
        completion: SimulatedOutcome,
        next: Option<&Object>,
    ) {
        let (outcome, error) = match completion {
            SimulatedOutcome::Succeeded => (Outcome::Succeeded, None),
            SimulatedOutcome::Failed => (Outcome::Failed, Some("failed")),
            SimulatedOutcome::Lost => (Outcome::Unknown, Some("lost")),
            SimulatedOutcome::Unsent => (Outcome::NotDispatched, Some("unsent")),
        };
        let result =
            next.filter(|_| handle.0.obligations.needs_result).map(|next| self.result_for(next));
        let is_success = completion == SimulatedOutcome::Succeeded;
        let completion = rules::Completion {
            outcome,
            is_success,
            is_in_doubt: outcome == Outcome::Unknown,
            is_unfinished: false,
            error,
            result: result.as_ref(),
        };
        self.state.apply(&handle.0.completion_changes(&completion), self.now);
    }

    fn conclude(&mut self, evaluation: &Evaluation) -> CallDecision {
        let (call_decision, changes) = evaluation.conclude(&self.state, self.now);
        self.state.apply(&changes, self.now);
        call_decision
    }

    fn approve(&mut self, held: &Held) {
        let Some(mut approval) = self.state.get::<Approval>(held.key, self.now).cloned() else {
            return;
        };
        for vote in &mut approval.votes {
            vote.by = Some("operator".into());
        }
        self.state.apply(&[Change::set(held.key, &Name::default(), approval)], self.now);
    }

    /// A result in which each `fresh` rule sees the version that `next` sends.
    fn result_for(&self, next: &Object) -> Value {
        let mut result = Value::Null;
        for rule in &self.policy.rules {
            let RuleKind::Fresh(fresh) = &rule.kind else { continue };
            let Some(version) = fresh.sent.0.iter().find_map(|path| path.first(next)) else {
                continue;
            };
            let mut steps = fresh
                .seen
                .split('/')
                .skip(1)
                .map(|step| step.replace("~1", "/").replace("~0", "~"));
            let slot = steps.try_fold(&mut result, |slot, step| {
                if !slot.is_object() {
                    *slot = Object::new().into();
                }
                Some(slot.as_object_mut()?.entry(step).or_insert(Value::Null))
            });
            if let Some(slot) = slot {
                slot.clone_from(version);
            }
        }
        result
    }
}

impl CallHandle {
    /// Whether every hop so far has the capability in its `onward`.
    pub fn may_lead_to(&self, capability: &Capability) -> bool {
        let mut hops = self.0.open.iter().flat_map(|open| open.chain.hops());
        hops.all(|hop| hop.onward.iter().any(|names| names.contains(&capability.name)))
    }
}

impl SimulatedDecision {
    pub fn code(&self) -> Option<Code> {
        self.refusal.as_ref().map(|refusal| refusal.code)
    }

    pub fn rule(&self) -> Option<&str> {
        self.refusal.as_ref()?.rule.as_deref()
    }

    /// The record that the audit log would hold for this decision.
    pub fn to_record(&self) -> Record {
        let evaluation = &self.observed.0;
        let mut record = Record {
            time: self.time.rfc3339(),
            call: self.observed.call_id(),
            ..Record::default()
        };
        evaluation.resolved.describe(&mut record);
        evaluation.describe(&mut record);
        record.set_decision(
            self.decision,
            self.refusal.as_ref(),
            None,
            &evaluation.resolved.request.environment.scrubber,
        );
        record
    }
}
