//! Step three of a decision: checks blocks, ownership, rules and approvals, and collects the
//! changes to the state.

use std::sync::Arc;

use super::ask::{self, Held, Word};
use super::tally::{Duties, Tally};
use super::{Ownership, Review, Traced};
use crate::approval::Approval;
use crate::call::Ask;
use crate::chain::{Hop, OpenCall, token};
use crate::config::{Mode, Name};
use crate::id::Time;
use crate::refusal::{Code, Refusal};
use crate::rules::Ending;
use crate::state::{Change, Key, Pool, State};

/// What the core decided about a call.
pub(crate) enum Verdict {
    Admitted(Box<Admitted>),
    Held(Box<Held>),
    Refused(Refusal),
}

/// Permission to forward one call. Only this module can create it, and forwarding consumes it.
pub(crate) struct Admitted {
    /// What enforce mode would have answered.
    pub(crate) would_deny: Option<Refusal>,
    /// The `then: log` rules that the call broke.
    pub(crate) flagged: Vec<Name>,
    /// The approval that the call used up.
    pub(crate) approval: Option<Approval>,
    pub(crate) ownership: Ownership,
    /// The call's entry in the state, if the callee gets a chain token.
    pub(crate) open: Option<Arc<OpenCall>>,
    pub(crate) duties: Duties,
    token: Option<String>,
}

impl Admitted {
    pub(crate) fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// The changes to apply when the call completes: those of the rules' completion hooks, and one
    /// that closes the call unless its task is still running.
    pub(crate) fn settle(&self, ending: &Ending<'_>) -> Vec<Change> {
        let mut changes: Vec<_> =
            self.duties.lessons.iter().filter_map(|hook| hook(ending)).collect();
        if let Some(open) = &self.open
            && !ending.is_unfinished
        {
            changes.push(Change::close(open.id));
        }
        changes
    }
}

impl Review {
    /// Decides the call against the state, and returns the changes to commit. A refused call counts
    /// against no rule, and a held call only adds its request for approval.
    pub(crate) fn conclude(&self, state: &State, now: Time) -> (Verdict, Vec<Change>) {
        let (verdict, mut changes) = self
            .judge(state, now)
            .unwrap_or_else(|refusal| (Verdict::Refused(refusal), Vec::new()));
        changes.extend(self.note_dropped_token(state, now));
        (verdict, changes)
    }

    /// The refusal, if the call can be refused without reading the state.
    pub(crate) fn foregone(&self) -> Option<&Refusal> {
        let enforces = self.traced.case.config.mode == Mode::Enforce;
        if enforces && self.objection.is_some() {
            self.objection.as_ref()
        } else {
            self.bar.as_ref()
        }
    }

    fn judge(&self, state: &State, now: Time) -> Result<(Verdict, Vec<Change>), Refusal> {
        let Traced { case, chain, .. } = &self.traced;
        if let Some(refusal) = self.foregone() {
            return Err(refusal.clone());
        }
        self.check_blocks(state, now)?;
        let mut ownership = Ownership::of(case, chain, now);
        let first_round = ownership.first_round(&case.call.handles, state, now);
        ownership.since = first_round.unwrap_or(now);
        let claims = case.call.handles.iter().map(|handle| ownership.check(handle, state, now));
        let mut changes = claims.collect::<Result<Vec<_>, _>>()?;

        let mut tally = self.tally(state, now, first_round);
        tally.asks.extend(self.asks_about_answers(&ownership, state, now));
        let (mut would_deny, mut approval) = (None, None);
        let objection = self.objection.clone().or(tally.refusal.take());
        match (objection, ask::refusal(&tally.asks), case.config.mode) {
            (None, None, Mode::Observe) => {}
            (None, None, _) => changes.extend(self.close_request(state, now)?),
            (objection, asked, Mode::Observe) => {
                would_deny = objection.or(asked);
                // A call that enforce mode would refuse counts against no rule, so that observe
                // mode predicts what enforce mode will do.
                tally = Tally { flagged: tally.flagged, ..Tally::default() };
            }
            (Some(refusal), ..) => return Err(refusal),
            (None, Some(asked), _) => match self.ask(&tally.asks, asked, state, now)? {
                (Word::Awaited(held), hold_changes) => {
                    return Ok((Verdict::Held(Box::new(held)), hold_changes));
                }
                (Word::Given(given), using_up) => {
                    approval = Some(given);
                    changes.extend(using_up);
                }
            },
        }
        if case.config.mode == Mode::Observe {
            self.keep_read_only(state, now, &mut tally)?;
        }
        let open = matches!(case.call.ask, Ask::Invoke(_))
            .then(|| self.open_call(tally.holds, &tally.duties, approval.as_ref()));
        self.check_room(state, Pool::Rules, tally.growth)?;
        self.check_room(state, Pool::Calls, open.iter().len())?;
        changes.extend(tally.changes);
        changes.extend(open.clone().map(|open| Change::open(open, state.replica)));
        let token = open.as_ref().map(|open| token::mint(&case.keys.chain, open.id));
        let Tally { flagged, duties, .. } = tally;
        let admitted = Admitted { would_deny, flagged, approval, ownership, open, duties, token };
        Ok((Verdict::Admitted(Box::new(admitted)), changes))
    }

    fn check_blocks(&self, state: &State, now: Time) -> Result<(), Refusal> {
        let Traced { case, chain, .. } = &self.traced;
        // A block on `agent/*` also covers calls that match no capability.
        let is_undeclared = self.capability.is_none() && matches!(case.call.ask, Ask::Invoke(_));
        let undeclared = is_undeclared.then(|| format!("{}/", case.endpoint.agent));
        let capability = self.capability.as_ref().map(|c| &*c.name).or(undeclared.as_deref());
        state.check_blocks(chain, [&case.caller.agent, &case.endpoint.agent], capability, now)?;
        self.topics.iter().try_for_each(|topic| topic.check_blocks(state, now))
    }

    fn check_room(&self, state: &State, pool: Pool, needed: usize) -> Result<(), Refusal> {
        let (origin, room) =
            (&self.traced.chain.origin, self.traced.case.config.limits.state_per_origin);
        if needed > 0 && state.used_by(pool, origin) + needed > room {
            let cause = format!("the state kept for `{origin}` has reached its limit of {room}");
            return Err(Refusal::new(Code::Unavailable, cause));
        }
        Ok(())
    }

    /// INVARIANT (authority only narrows): the callee gets the caller's chain and one more hop.
    fn open_call(
        &self,
        holds: Vec<Key>,
        duties: &Duties,
        approval: Option<&Approval>,
    ) -> Arc<OpenCall> {
        let Traced { case, chain, .. } = &self.traced;
        let permits = if self.objection.is_none() { self.clauses.as_slice() } else { &[] };
        let onward = permits.iter().map(|clause| Arc::clone(&clause.onward)).collect();
        let hop = Hop {
            caller: case.caller.agent.clone(),
            onward,
            version: case.config.version.clone(),
            config: Arc::clone(&case.config).into(),
            capability: self.capability.as_ref().map(|c| c.name.clone()).unwrap_or_default(),
            args: self.kept_args.clone(),
            args_are_whole: self.kept_args.len() == case.call.args.len(),
        };
        Arc::new(OpenCall {
            id: case.id,
            callee: case.endpoint.agent.clone(),
            chain: chain.extended(hop),
            linger: self.capability.as_ref().map(|c| c.linger).unwrap_or_default(),
            holds,
            breakers: duties.breakers.clone(),
            approved_under: approval
                .iter()
                .flat_map(|it| &it.votes)
                .map(|it| it.rule.clone())
                .collect(),
        })
    }
}
