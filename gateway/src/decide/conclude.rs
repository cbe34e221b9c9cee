//! Step three: ownership and rules, checked and counted together.

use std::sync::Arc;

use super::{Ownership, Review, Traced};
use crate::call::Ask;
use crate::chain::{Hop, OpenCall, token};
use crate::config::{Mode, Name};
use crate::id::Time;
use crate::refusal::{Code, Refusal};
use crate::rules::{Rule, Then};
use crate::state::{Change, State};

/// Leave to forward one call. Only this module can make one, and forwarding uses it up.
pub(crate) struct Admitted {
    /// What enforce mode would have answered.
    pub(crate) would_deny: Option<Refusal>,
    /// The `then: log` rules that the call broke.
    pub(crate) flagged: Vec<Name>,
    pub(crate) ownership: Ownership,
    /// The call's record, if it has a token.
    pub(crate) open: Option<Arc<OpenCall>>,
    /// Takes back what rules counted, for a call that is never sent.
    pub(crate) undo: Vec<Change>,
    token: Option<String>,
}

impl Admitted {
    pub(crate) fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }
}

impl Review<'_> {
    /// A call that is denied changes nothing.
    pub(crate) fn conclude(
        &self,
        state: &State,
        now: Time,
    ) -> (Result<Admitted, Refusal>, Vec<Change>) {
        match self.admit(state, now) {
            Ok((admitted, changes)) => (Ok(admitted), changes),
            Err(refusal) => (Err(refusal), Vec::new()),
        }
    }

    fn admit(&self, state: &State, now: Time) -> Result<(Admitted, Vec<Change>), Refusal> {
        let Traced { case, chain, .. } = &self.traced;
        let enforce = |objection: Option<Refusal>| match objection {
            Some(refusal) if case.config.mode == Mode::Enforce => Err(refusal),
            observed => Ok(observed),
        };
        let objection = enforce(self.objection.clone())?;
        if let Some(refusal) = &self.bar {
            return Err(refusal.clone());
        }
        let mut ownership = Ownership::of(case, chain, now);
        let first_round = ownership.first_round(&case.call.handles, state);
        ownership.since = first_round.unwrap_or(now);
        let claims = case.call.handles.iter().map(|handle| ownership.check(handle, state));
        let mut changes = claims.collect::<Result<Vec<_>, _>>()?;

        let tally = self.apply_rules(state, now, first_round);
        let would_deny = enforce(objection.or(tally.refusal))?;
        // What enforce mode would refuse uses up nothing, so that observing predicts enforcing.
        let counts = if would_deny.is_none() { tally.counts } else { Vec::new() };
        let open = matches!(case.call.ask, Ask::Invoke(_)).then(|| self.open_call());

        let room = case.config.limits.state_per_origin;
        let origin = &chain.origin;
        if (!counts.is_empty() && state.windows.used_by(origin) + counts.len() > room)
            || (open.is_some() && state.calls.used_by(origin) >= room)
        {
            let cause = format!("the state kept for `{origin}` has reached its limit of {room}");
            return Err(Refusal::new(Code::Unavailable, cause));
        }
        let undo = counts.iter().filter_map(Change::inverse).collect();
        changes.extend(counts);
        changes.extend(open.clone().map(Change::Open));
        let token = open.as_ref().map(|open| token::mint(&case.keys.chain, open.id));
        Ok((Admitted { would_deny, flagged: tally.flagged, ownership, open, undo, token }, changes))
    }

    fn apply_rules(&self, state: &State, now: Time, first_round: Option<Time>) -> Tally {
        let mut tally = Tally::default();
        let Some(capability) = &self.capability else { return tally };
        // A later round is free only while the first still counts, or rounds could be saved up.
        let has_counted =
            |rule: &Rule| first_round.is_some_and(|first| now < first + rule.window());
        for (rule, key) in self.rules.iter().filter(|(rule, _)| !has_counted(rule)) {
            let checked = key.clone().and_then(|key| {
                let mark = rule.check(state.windows.window(key, now), &capability.name, now)?;
                Ok(Change::Count { key, mark, origin: self.traced.chain.origin.clone() })
            });
            match (checked, rule.then) {
                (Ok(count), _) => tally.counts.push(count),
                (Err(_), Then::Log) => tally.flagged.push(rule.name.clone()),
                (Err(refusal), Then::Deny) => tally.object(refusal),
            }
        }
        tally
    }

    /// INVARIANT (authority only narrows): the callee gets the caller's chain and one more hop.
    fn open_call(&self) -> Arc<OpenCall> {
        let Traced { case, chain, .. } = &self.traced;
        let permits = self.clauses.iter().filter(|_| self.objection.is_none());
        let onward = permits.map(|clause| Arc::clone(&clause.onward)).collect();
        let hop = Hop {
            caller: case.caller.agent.clone(),
            onward,
            config: Arc::clone(case.config),
            capability: self.capability.as_ref().map(|c| c.name.clone()).unwrap_or_default(),
            args: self.kept_args.clone(),
            args_are_whole: self.kept_args.len() == case.call.args.len(),
        };
        Arc::new(OpenCall {
            id: case.id,
            callee: case.endpoint.agent.clone(),
            chain: chain.extended(hop),
            linger: self.capability.as_ref().map(|c| c.linger).unwrap_or_default(),
        })
    }
}

#[derive(Default)]
struct Tally {
    counts: Vec<Change>,
    flagged: Vec<Name>,
    refusal: Option<Refusal>,
}

impl Tally {
    /// Keeps the refusal that lasts longest, so that nobody is told to retry in vain.
    fn object(&mut self, refusal: Refusal) {
        let lasts = |refusal: &Refusal| (!refusal.retryable, refusal.retry_after);
        if self.refusal.as_ref().is_none_or(|kept| lasts(&refusal) > lasts(kept)) {
            self.refusal = Some(refusal);
        }
    }
}
