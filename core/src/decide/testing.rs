//! A test harness that runs the decision core alone, with a clock that the test sets.

use std::sync::Arc;

use serde_json::Value;

use super::{Admitted, CallDecision, CallRequest, Evaluation, Obligations};
use crate::call::{Call, Caller};
use crate::chain::headers::ChainHeaders;
use crate::id::{CallId, Time};
use crate::keys::Keys;
use crate::policy::Policy;
use crate::refusal::{Code, Refusal};
use crate::rules::Completion;
use crate::state::{Change, State};

pub struct Core {
    pub policy: Arc<Policy>,
    keys: Arc<Keys>,
    pub state: State,
    pub now: Time,
    calls: u64,
}

impl Evaluation {
    /// Changes the call's rule keys, without the cost of evaluating it in Cedar again.
    pub(crate) fn rekey(&mut self, id: u64) {
        for key in self.matched_rules.iter_mut().flat_map(|matched| &mut matched.key) {
            *key = key.namespace.key(id);
        }
    }
}

impl Core {
    pub fn new(policy: Policy) -> Self {
        let keys = Arc::new(Keys::derive("test"));
        Self {
            policy: Arc::new(policy),
            keys,
            state: State::default(),
            now: Time(1_000_000),
            calls: 0,
        }
    }

    pub fn evaluate(
        &mut self,
        caller: &str,
        target: &str,
        args: Value,
        parent: Option<&Admitted>,
    ) -> Evaluation {
        let (agent, method) = target.split_once('/').unwrap();
        let tokens = parent.iter().map(|parent| parent.token().unwrap().to_owned()).collect();
        self.calls += 1;
        let request = CallRequest {
            policy: Arc::clone(&self.policy),
            environment: Arc::default(),
            keys: Arc::clone(&self.keys),
            id: CallId(self.calls),
            caller: Caller::from(Arc::from(caller)),
            endpoint: Arc::clone(self.policy.endpoint(agent).unwrap()),
            chain_headers: ChainHeaders { tokens, ..ChainHeaders::default() },
            call: Call::invoke(method, args.as_object().unwrap().clone()),
        };
        let lookup = request.look_up_chain(&self.state, self.now);
        let mut resolved = Box::new(request).into_resolved(lookup);
        resolved.trace_in(&self.state, self.now, false);
        resolved.evaluate()
    }

    pub fn conclude(&mut self, evaluation: &Evaluation) -> Result<Admitted, Refusal> {
        self.state.sweep(self.now);
        let (decision, changes) = evaluation.conclude(&self.state, self.now);
        self.state.apply(&changes, self.now);
        match decision {
            CallDecision::Admitted(admitted) => Ok(*admitted),
            CallDecision::Held(held) => Err(held.refusal),
            CallDecision::Refused(refusal) => Err(refusal),
        }
    }

    pub fn call(
        &mut self,
        caller: &str,
        target: &str,
        args: Value,
        parent: Option<&Admitted>,
    ) -> Result<Admitted, Refusal> {
        let evaluation = self.evaluate(caller, target, args, parent);
        self.conclude(&evaluation)
    }

    /// Completes a call from copies that have been through JSON, as another replica would.
    pub fn complete(&mut self, call: &Admitted, completion: &Completion<'_>) {
        let copy = serde_json::to_string(&call.obligations).unwrap();
        let obligations: Obligations = serde_json::from_str(&copy).unwrap();
        let mut changes = obligations.changes(completion, &self.keys);
        changes.extend(call.completion_changes(completion).into_iter().skip(changes.len()));
        let changes: Vec<Change> =
            serde_json::from_str(&serde_json::to_string(&changes).unwrap()).unwrap();
        self.state.apply(&changes, self.now);
    }

    /// The code of the refusal, for a call by `user` to `bank`.
    pub(crate) fn refusal_code(&mut self, method: &str, args: Value) -> Option<Code> {
        self.call("user", &format!("bank/{method}"), args, None).err().map(|refusal| refusal.code)
    }
}
