//! Replays the calls of an audit log against a policy, in their original order and at their times.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::audit::{Outcome, Record, is_altered};
use crate::chain::OpenCall;
use crate::config::{Capability, Config};
use crate::id::Time;
use crate::lab::{Decided, EndUser, Ending, Rehearsal, Step, Survey, Ticket, candidates};
use crate::protocol::recall;
use crate::protocol::signal::leaves_doubt;
use crate::refusal::Code;

/// The most calls that are remembered as possible parents. Past this, the oldest are forgotten.
const MOST_PARENTS: usize = 200_000;

/// Evaluates logged calls in a [`Simulator`], and keeps track of their chains and completions.
pub(super) struct Retrial {
    config: Arc<Config>,
    core: Rehearsal,
    now: Time,
    /// Possible parents by call id. The open call is `None` if the replay gave it no chain to pass
    /// on.
    parents: HashMap<String, (Option<Arc<OpenCall>>, Option<Doubt>)>,
    by_age: VecDeque<(Time, String)>,
    longest_chain: Duration,
    /// Admitted calls, ordered by the time at which they complete.
    running: BTreeMap<(Time, u64), (Ticket, Ending)>,
    /// Calls whose completion has not been reported yet, by id, each with its sequence number.
    /// `None` when replaying a log, whose records include the outcome.
    open: Option<HashMap<String, (u64, Ticket)>>,
}

/// Why the log holds too little to decide a call again.
pub(super) type Doubt = &'static str;

pub(super) const UNKNOWN_AGENT: Doubt = "the file no longer defines the caller or the callee";

/// The result of replaying one record.
pub(super) enum Retried {
    /// The record is not an agent's call to a capability, or was refused before the policy ran.
    Beside,
    /// An earlier call in its chain did not pass.
    Orphaned(Option<Doubt>),
    /// The call cannot be rebuilt from the record.
    Unreadable(Doubt),
    /// The call was evaluated. `placeholders` names the redacted arguments that got generated
    /// values.
    Decided { decided: Box<Decided>, doubt: Option<Doubt>, stand_ins: Vec<String> },
}

impl Retrial {
    pub(super) fn new(config: &Config) -> Self {
        let mut config = config.variant();
        // Nobody answers approval requests in a replay, so they would soon reach the limit.
        config.limits.approvals_per_origin = usize::MAX;
        let config = Arc::new(config);
        Self {
            core: Rehearsal::new(Arc::clone(&config)),
            now: Time(0),
            parents: HashMap::new(),
            by_age: VecDeque::new(),
            longest_chain: config
                .agents
                .values()
                .map(|agent| agent.chain_ttl)
                .max()
                .unwrap_or_default(),
            running: BTreeMap::new(),
            open: None,
            config,
        }
    }

    /// Switches to live records, which arrive when a call is decided and have no outcome yet.
    pub(super) fn live(self) -> Self {
        Self { open: Some(HashMap::new()), ..self }
    }

    /// Reports how a live call ended.
    pub(super) fn end(&mut self, call: &str, outcome: Outcome, summary: &str, time: Time) {
        if let Some((number, ticket)) = self.open.as_mut().and_then(|open| open.remove(call)) {
            self.now = self.now.max(time);
            self.running.insert((self.now, number), (ticket, ending_of(outcome, summary)));
        }
    }

    /// Replays the next record.
    pub(super) fn next(&mut self, record: &Record) -> Retried {
        let Some(caller) = record.caller.as_deref().filter(|_| is_for_the_policy(record)) else {
            return Retried::Beside;
        };
        self.advance(record);
        let retried = self.decide(record, caller);
        let doubt = match &retried {
            Retried::Decided { doubt, .. } | Retried::Orphaned(doubt) => *doubt,
            Retried::Unreadable(doubt) => Some(*doubt).filter(|doubt| *doubt != UNKNOWN_AGENT),
            Retried::Beside => None,
        };
        if record
            .agent
            .as_deref()
            .and_then(|agent| self.config.endpoint(agent))
            .is_none_or(|callee| callee.calls_onward)
        {
            self.parents.insert(record.call.clone(), (None, doubt));
            self.by_age.push_back((self.now, record.call.clone()));
        }
        let Retried::Decided { mut decided, doubt, stand_ins } = retried else { return retried };
        if let Some(ticket) = decided.ticket.take() {
            if let Some((open, _)) = self.parents.get_mut(&record.call) {
                open.clone_from(&ticket.0.open);
            }
            let (number, was_sent) = (self.core.decisions(), !record.decision.stops());
            if let Some(open) =
                self.open.as_mut().filter(|open| was_sent && open.len() < MOST_PARENTS)
            {
                open.insert(record.call.clone(), (number, ticket));
            } else {
                let summary = record.result.as_deref().unwrap_or("");
                let ending =
                    if was_sent { ending_of(record.outcome, summary) } else { Ending::Succeeded };
                let end = self.now + Duration::from_millis(record.duration_ms.unwrap_or(0));
                self.running.insert((end, number), (ticket, ending));
            }
        }
        Retried::Decided { decided, doubt, stand_ins }
    }

    /// Treats the call as refused, so that the calls it led to become [`ReplayResult::Orphaned`].
    pub(super) fn disown(&mut self, record: &Record) {
        if let Some(parent) = self.parents.get_mut(&record.call) {
            *parent = (None, None);
        }
    }

    /// Moves the clock to the record's time, completes the calls that are due, and drops old
    /// parents.
    fn advance(&mut self, record: &Record) {
        self.now = self.now.max(record.moment());
        while let Some(first) = self.running.first_entry().filter(|first| first.key().0 <= self.now)
        {
            let ((end, _), (ticket, ending)) = first.remove_entry();
            self.core.set_clock(end);
            self.core.end(ticket, ending, None);
        }
        self.core.set_clock(self.now);
        let (now, longest) = (self.now, self.longest_chain);
        loop {
            let is_crowded = self.by_age.len() > MOST_PARENTS;
            let Some((_, call)) =
                self.by_age.pop_front_if(|(time, _)| is_crowded || *time + longest < now)
            else {
                return;
            };
            self.parents.remove(&call);
        }
    }

    fn decide(&mut self, record: &Record, caller: &str) -> Retried {
        let (parent, inherited) =
            match record.parent.as_ref().map(|parent| self.parents.get(parent)) {
                None => (None, None),
                Some(None) => {
                    return Retried::Unreadable("the first call of the chain is not in the log");
                }
                Some(Some((None, doubt))) => return Retried::Orphaned(*doubt),
                Some(Some((open, doubt))) => (open.clone(), *doubt),
            };
        let (step, stand_ins) = match recalled(&self.config, record) {
            Ok(recalled) => recalled,
            Err(doubt) => return Retried::Unreadable(doubt),
        };
        self.core.act_for(&EndUser { subject: record.subject.clone(), ..EndUser::default() });
        let task = record.task.as_deref().unwrap_or(&record.call);
        match self.core.put(caller, step, task, parent.as_ref(), !record.approved_by.is_empty()) {
            Some(decided) => Retried::Decided {
                doubt: inherited.or_else(|| doubt(&self.config, record, &decided)),
                decided: Box::new(decided),
                stand_ins,
            },
            None => Retried::Unreadable(UNKNOWN_AGENT),
        }
    }
}

fn ending_of(outcome: Outcome, summary: &str) -> Ending {
    match outcome {
        _ if leaves_doubt(outcome, summary) => Ending::Lost,
        Outcome::Succeeded => Ending::Succeeded,
        Outcome::Failed => Ending::Failed,
        Outcome::NotDispatched => Ending::Unsent,
        Outcome::Unknown => Ending::Lost,
    }
}

/// Whether the record is of a call that got as far as the grants and rules.
pub(super) fn is_for_the_policy(record: &Record) -> bool {
    let is_before_policy = matches!(
        record.code,
        Some(
            Code::Unauthenticated
                | Code::BadRequest
                | Code::TooLarge
                | Code::Unavailable
                | Code::BadChain
        )
    );
    !record.housekeeping
        && record.operator.is_none()
        && record.method.is_some()
        && !(is_before_policy && record.decision.stops())
}

/// Rebuilds the call from its record. Also returns the names of the redacted arguments, which get
/// placeholder values.
pub(super) fn recalled(config: &Config, record: &Record) -> Result<(Step, Vec<String>), Doubt> {
    let knows_caller = record
        .caller
        .as_deref()
        .is_some_and(|caller| config.agents.get(caller).is_some_and(|agent| agent.can_call));
    let endpoint = record
        .agent
        .as_deref()
        .and_then(|agent| config.endpoint(agent))
        .filter(|_| knows_caller)
        .ok_or(UNKNOWN_AGENT)?;
    let call = recall::call(endpoint, record.method.as_deref().unwrap_or(""), record.args.clone());
    let mut step = Step {
        agent: endpoint.agent.clone(),
        call: call.ok_or(
            "the file refuses the path or URI as ambiguous, or declares it with a different spelling",
        )?,
    };
    let capability = endpoint.capability_for(&step.call).cloned();
    let stand_ins =
        capability.map(|capability| stand_in(config, &capability, &mut step)).unwrap_or_default();
    Ok((step, stand_ins))
}

/// Replaces redacted arguments that do not fit `params` with values that do. Returns their names.
pub(super) fn stand_in(config: &Config, capability: &Capability, step: &mut Step) -> Vec<String> {
    let is_hidden = |(name, value): &(&String, &serde_json::Value)| {
        is_altered(value) && !capability.accepts(name, value)
    };
    let hidden: Vec<String> =
        step.call.args.iter().filter(is_hidden).map(|(name, _)| name.clone()).collect();
    if !hidden.is_empty() {
        let pools = candidates::of(capability, Survey(config), &[])
            .into_iter()
            .filter(|pool| hidden.contains(&pool.name));
        step.call
            .args
            .extend(pools.filter_map(|pool| Some((pool.name, pool.values.into_iter().next()?))));
    }
    hidden
}

/// Why the replayed decision may differ from the real one, if it needs data that the log lacks.
pub(super) fn doubt(config: &Config, record: &Record, decided: &Decided) -> Option<Doubt> {
    let facts = decided.sighting.0.facts()?;
    let (name, survey) = (facts.capability.name(), Survey(config));
    let stopped_before_conditions = decided.code().is_some()
        && decided.rule().is_none()
        && decided.sighting.0.clauses.is_empty();
    let is_read = |word: &str| {
        let mut conditions = config
            .rules
            .iter()
            .filter(|rule| rule.calls.contains(name))
            .flat_map(|rule| &rule.when);
        let counted = || {
            survey
                .counted_arguments(facts.capability)
                .into_iter()
                .flat_map(|(names, _)| names)
                .any(|counted| counted == word)
        };
        !stopped_before_conditions
            && (config.policy.reads(facts.caller, name, word)
                || conditions.any(|when| when.mentions(word))
                || counted())
    };
    let is_cut = record.args.contains_key("…") && decided.code() == Some(Code::InvalidParam);
    let has_other_score = || {
        record.scores.values().any(|score| score.is_none_or(|score| score > 0.0))
            && decided.sighting.0.risks().next().is_some()
    };
    if is_cut || record.args.iter().any(|(name, value)| is_altered(value) && is_read(name)) {
        Some("the decision depends on an argument that the log hides")
    } else if record.subject.is_some() && is_read("claims") {
        Some("the decision depends on the end user's claims, which the log does not keep")
    } else if decided.code() == Some(Code::StaleState) || has_other_score() {
        Some("the decision depends on a reply or a risk score, which cannot be reproduced")
    } else {
        None
    }
}
