//! A test harness that runs the decision core alone, with a clock that the test sets.

use std::sync::Arc;

use serde_json::Value;

use super::{Admitted, CallDecision, CallRequest, Evaluation};
use crate::call::Call;
use crate::chain::headers::ChainHeaders;
use crate::config::Config;
use crate::id::{CallId, Time};
use crate::identity::Caller;
use crate::keys::Keys;
use crate::refusal::{Code, Refusal};
use crate::rules::Completion;
use crate::state::State;

pub(crate) struct Core {
    pub(crate) config: Arc<Config>,
    keys: Arc<Keys>,
    pub(crate) state: State,
    pub(crate) now: Time,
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
    pub(crate) fn new(config: Config) -> Self {
        let keys = Arc::new(Keys::derive("test"));
        Self {
            config: Arc::new(config),
            keys,
            state: State::default(),
            now: Time(1_000_000),
            calls: 0,
        }
    }

    pub(crate) fn evaluate(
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
            config: Arc::clone(&self.config),
            keys: Arc::clone(&self.keys),
            id: CallId(self.calls),
            caller: Caller::from(Arc::from(caller)),
            endpoint: Arc::clone(self.config.endpoint(agent).unwrap()),
            chain_headers: ChainHeaders { tokens, ..ChainHeaders::default() },
            call: Call::invoke(method, args.as_object().unwrap().clone()),
        };
        let lookup = request.look_up_chain(&self.state, self.now);
        Box::new(request).into_resolved(lookup).evaluate()
    }

    pub(crate) fn conclude(&mut self, evaluation: &Evaluation) -> Result<Admitted, Refusal> {
        self.state.sweep(self.now);
        let (decision, changes) = evaluation.conclude(&self.state, self.now);
        self.state.apply(&changes, self.now);
        match decision {
            CallDecision::Admitted(admitted) => Ok(*admitted),
            CallDecision::Held(held) => Err(held.refusal),
            CallDecision::Refused(refusal) => Err(refusal),
        }
    }

    pub(crate) fn call(
        &mut self,
        caller: &str,
        target: &str,
        args: Value,
        parent: Option<&Admitted>,
    ) -> Result<Admitted, Refusal> {
        let evaluation = self.evaluate(caller, target, args, parent);
        self.conclude(&evaluation)
    }

    pub(crate) fn complete(&mut self, call: &Admitted, completion: &Completion<'_>) {
        self.state.apply(&call.completion_changes(completion), self.now);
    }

    /// The code of the refusal, for a call by `user` to `bank`.
    pub(crate) fn refusal_code(&mut self, method: &str, args: Value) -> Option<Code> {
        self.call("user", &format!("bank/{method}"), args, None).err().map(|refusal| refusal.code)
    }
}
