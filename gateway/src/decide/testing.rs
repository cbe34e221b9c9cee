//! A test harness that runs the decision core alone, with a clock that the test sets.

use std::sync::Arc;

use serde_json::Value;

use super::{Admitted, Case, Review, Verdict};
use crate::call::Call;
use crate::chain::carrier::Presented;
use crate::config::Config;
use crate::id::{CallId, Time};
use crate::identity::Caller;
use crate::keys::Keys;
use crate::refusal::{Code, Refusal};
use crate::rules::Ending;
use crate::state::State;

pub(crate) struct Core {
    pub(crate) config: Arc<Config>,
    keys: Arc<Keys>,
    pub(crate) state: State,
    pub(crate) now: Time,
    calls: u64,
}

impl Review {
    /// Changes the call's rule keys, without the cost of evaluating it in Cedar again.
    pub(crate) fn rekey(&mut self, thing: u64) {
        for key in self.stakes.iter_mut().flat_map(|stake| &mut stake.key) {
            *key = key.shelf.key(thing);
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

    pub(crate) fn review(
        &mut self,
        caller: &str,
        target: &str,
        args: Value,
        parent: Option<&Admitted>,
    ) -> Review {
        let (agent, method) = target.split_once('/').unwrap();
        let tokens = parent.iter().map(|parent| parent.token().unwrap().to_owned()).collect();
        self.calls += 1;
        let case = Case {
            config: Arc::clone(&self.config),
            keys: Arc::clone(&self.keys),
            id: CallId(self.calls),
            caller: Caller::from(Arc::from(caller)),
            endpoint: Arc::clone(self.config.endpoint(agent).unwrap()),
            presented: Presented { tokens, ..Presented::default() },
            call: Call::invoke(method, args.as_object().unwrap().clone()),
        };
        let lineage = case.lineage(&self.state, self.now);
        Box::new(case).traced(lineage).review()
    }

    pub(crate) fn conclude(&mut self, review: &Review) -> Result<Admitted, Refusal> {
        self.state.sweep(self.now);
        let (verdict, changes) = review.conclude(&self.state, self.now);
        self.state.apply(&changes, self.now);
        match verdict {
            Verdict::Admitted(admitted) => Ok(*admitted),
            Verdict::Held(held) => Err(held.refusal),
            Verdict::Refused(refusal) => Err(refusal),
        }
    }

    pub(crate) fn call(
        &mut self,
        caller: &str,
        target: &str,
        args: Value,
        parent: Option<&Admitted>,
    ) -> Result<Admitted, Refusal> {
        let review = self.review(caller, target, args, parent);
        self.conclude(&review)
    }

    pub(crate) fn end(&mut self, call: &Admitted, ending: &Ending<'_>) {
        self.state.apply(&call.settle(ending), self.now);
    }

    /// The code of the refusal, for a call by `user` to `bank`.
    pub(crate) fn code(&mut self, method: &str, args: Value) -> Option<Code> {
        self.call("user", &format!("bank/{method}"), args, None).err().map(|refusal| refusal.code)
    }
}
