//! Replays the calls of an audit log against a policy, in their original order and at their times.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::call::{EndUser, ValueTracing};
use crate::catalog::{Capability, Protocol};
use crate::id::Time;
use crate::policy::Policy;
use crate::protocol::rebuild;
use crate::protocol::signal::is_effect_unknown;
use crate::record::{Outcome, Record};
use crate::redact::is_altered;
use crate::refusal::Code;
use crate::simulate::{
    AddressedCall, CallHandle, SimulatedDecision, SimulatedOutcome, Simulator, candidates,
};
use crate::state::OpenCall;

/// The most calls that are remembered as possible parents. Past this, the oldest are forgotten.
const MAX_PARENTS: usize = 200_000;
/// How many are remembered even after they have ended, since the policy of the time may have let them
/// linger.
const MIN_PARENTS: usize = 10_000;
const CLOCK_SKEW: Duration = Duration::from_secs(1);

/// Evaluates logged calls in a [`Simulator`], and keeps track of their chains and completions.
pub struct LogReplay {
    policy: Arc<Policy>,
    simulator: Simulator,
    now: Time,
    /// Possible parents by call id. The open call is `None` if the replay gave it no chain to pass
    /// on.
    parents: HashMap<String, (Option<Arc<OpenCall>>, Option<Uncertainty>)>,
    /// The parents, by the time after which they can have led to no call.
    by_expiry: BTreeSet<(Time, String)>,
    max_chain_ttl: Duration,
    /// Admitted calls, ordered by the time at which they complete.
    running: BTreeMap<(Time, u64), (CallHandle, SimulatedOutcome)>,
    /// Calls whose completion has not been reported yet, by id, each with its sequence number.
    /// `None` when replaying a log, whose records include the outcome.
    open: Option<HashMap<String, (u64, CallHandle)>>,
}

/// Why the log holds too little to decide a call again.
pub type Uncertainty = &'static str;

pub(crate) const UNKNOWN_AGENT: Uncertainty = "the file no longer defines the caller or the callee";

pub const UNKNOWN_SOURCES: Uncertainty = "the decision depends on where a value came from, which the gateway records in full only in observe mode";

/// The result of replaying one record.
pub enum ReplayResult {
    /// The record is not an agent's call to a capability, or was refused before the policy ran.
    Skipped,
    /// An earlier call in its chain did not pass.
    Orphaned(Option<Uncertainty>),
    /// The call cannot be rebuilt from the record.
    Unreadable(Uncertainty),
    /// The call was evaluated. `placeholders` names the redacted arguments that got generated
    /// values.
    Decided {
        decided: Box<SimulatedDecision>,
        uncertainty: Option<Uncertainty>,
        placeholders: Vec<String>,
    },
}

impl LogReplay {
    pub fn new(policy: &Policy) -> Self {
        let mut policy = policy.clone();
        // Nobody answers approval requests in a replay, so they would soon reach the limit.
        policy.limits.approvals_per_origin = usize::MAX;
        let policy = Arc::new(policy);
        Self {
            simulator: Simulator::new(Arc::clone(&policy)),
            now: Time(0),
            parents: HashMap::new(),
            by_expiry: BTreeSet::new(),
            max_chain_ttl: policy.longest_chain_ttl(),
            running: BTreeMap::new(),
            open: None,
            policy,
        }
    }

    /// Switches to live records, which arrive when a call is decided and have no outcome yet.
    pub(crate) fn into_live(self) -> Self {
        Self { open: Some(HashMap::new()), ..self }
    }

    /// Reports how a live call ended.
    pub fn end(&mut self, call: &str, outcome: Outcome, summary: &str, time: Time) {
        if let Some((sequence, handle)) = self.open.as_mut().and_then(|open| open.remove(call)) {
            self.now = self.now.max(time);
            self.running.insert((self.now, sequence), (handle, to_completion(outcome, summary)));
        }
    }

    /// Replays the next record.
    pub fn replay(&mut self, record: &Record) -> ReplayResult {
        let Some(caller) = record.caller.as_deref().filter(|_| reached_policy(record)) else {
            return ReplayResult::Skipped;
        };
        self.advance(record);
        let result = self.decide(record, caller);
        let uncertainty = match &result {
            ReplayResult::Decided { uncertainty, .. } | ReplayResult::Orphaned(uncertainty) => {
                *uncertainty
            }
            ReplayResult::Unreadable(uncertainty) => {
                Some(*uncertainty).filter(|uncertainty| *uncertainty != UNKNOWN_AGENT)
            }
            ReplayResult::Skipped => None,
        };
        if record
            .agent
            .as_deref()
            .and_then(|agent| self.policy.endpoint(agent))
            .is_none_or(|callee| callee.calls_onward)
        {
            self.parents.insert(record.call.clone(), (None, uncertainty));
            self.by_expiry.insert((self.now + self.time_open(record), record.call.clone()));
        }
        let ReplayResult::Decided { mut decided, uncertainty, placeholders } = result else {
            return result;
        };
        if let Some(handle) = decided.handle.take() {
            if let Some((open, _)) = self.parents.get_mut(&record.call) {
                open.clone_from(&handle.0.open);
            }
            let (sequence, was_sent) = (self.simulator.call_count(), !record.decision.stops_call());
            if let Some(open) =
                self.open.as_mut().filter(|open| was_sent && open.len() < MAX_PARENTS)
            {
                open.insert(record.call.clone(), (sequence, handle));
            } else {
                let summary = record.result.as_deref().unwrap_or("");
                let completion = if was_sent {
                    to_completion(record.outcome, summary)
                } else {
                    SimulatedOutcome::Succeeded
                };
                let end = self.now + Duration::from_millis(record.duration_ms.unwrap_or(0));
                self.running.insert((end, sequence), (handle, completion));
            }
        }
        ReplayResult::Decided { decided, uncertainty, placeholders }
    }

    /// Treats the call as refused, so that the calls it led to become [`ReplayResult::Orphaned`].
    pub fn mark_refused(&mut self, record: &Record) {
        if let Some(parent) = self.parents.get_mut(&record.call) {
            *parent = (None, None);
        }
    }

    /// The longest time for which the call's chain token can have been valid.
    fn time_open(&self, record: &Record) -> Duration {
        let callee = record.agent.as_deref().and_then(|agent| self.policy.endpoint(agent));
        // A log of format 1 does not say which calls began tasks.
        let is_silent_on_tasks = record.policy_files.is_none()
            && !record.policies.is_empty()
            && callee.is_none_or(|it| matches!(it.protocol, Protocol::A2a | Protocol::Mcp));
        let has_ended =
            record.outcome != Outcome::Unknown && !record.outlives_reply && !is_silent_on_tasks;
        let linger = callee.iter().flat_map(|it| &it.capabilities).map(|it| it.linger).max();
        match record.duration_ms.filter(|_| has_ended) {
            Some(length) => Duration::from_millis(length) + linger.unwrap_or_default() + CLOCK_SKEW,
            None => self.max_chain_ttl,
        }
    }

    /// Moves the clock to the record's time, completes the calls that are due, and drops old
    /// parents.
    fn advance(&mut self, record: &Record) {
        self.now = self.now.max(record.timestamp());
        while let Some(first) = self.running.first_entry().filter(|first| first.key().0 <= self.now)
        {
            let ((end, _), (handle, completion)) = first.remove_entry();
            self.simulator.set_clock(end);
            self.simulator.complete(handle, completion, None);
        }
        self.simulator.set_clock(self.now);
        while let Some((expires, _)) = self.by_expiry.first()
            && self.by_expiry.len() > if *expires < self.now { MIN_PARENTS } else { MAX_PARENTS }
            && let Some((_, call)) = self.by_expiry.pop_first()
        {
            self.parents.remove(&call);
        }
    }

    fn decide(&mut self, record: &Record, caller: &str) -> ReplayResult {
        let (parent, inherited) =
            match record.parent.as_ref().map(|parent| self.parents.get(parent)) {
                None => (None, None),
                Some(None) => {
                    return ReplayResult::Unreadable(
                        "the first call of the chain is not in the log",
                    );
                }
                Some(Some((None, uncertainty))) => return ReplayResult::Orphaned(*uncertainty),
                Some(Some((open, uncertainty))) => (open.clone(), *uncertainty),
            };
        let (step, placeholders) = match rebuild_call(&self.policy, record) {
            Ok(rebuilt) => rebuilt,
            Err(uncertainty) => return ReplayResult::Unreadable(uncertainty),
        };
        self.simulator.set_user(&EndUser { subject: record.subject.clone(), ..EndUser::default() });
        let task = record.task.as_deref().unwrap_or(&record.call);
        match self.simulator.call_in_chain(
            caller,
            step,
            task,
            parent.as_ref(),
            !record.approved_by.is_empty(),
        ) {
            Some(decided) => ReplayResult::Decided {
                uncertainty: inherited.or_else(|| find_uncertainty(&self.policy, record, &decided)),
                decided: Box::new(decided),
                placeholders,
            },
            None => ReplayResult::Unreadable(UNKNOWN_AGENT),
        }
    }
}

fn to_completion(outcome: Outcome, summary: &str) -> SimulatedOutcome {
    match outcome {
        _ if is_effect_unknown(outcome, summary) => SimulatedOutcome::Lost,
        Outcome::Succeeded => SimulatedOutcome::Succeeded,
        Outcome::Failed => SimulatedOutcome::Failed,
        Outcome::NotDispatched => SimulatedOutcome::Unsent,
        Outcome::Unknown => SimulatedOutcome::Lost,
    }
}

/// Whether the record is of a call that got as far as the grants and rules.
pub fn reached_policy(record: &Record) -> bool {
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
        && !(is_before_policy && record.decision.stops_call())
}

/// Rebuilds the call from its record. Also returns the names of the redacted arguments, which get
/// placeholder values.
pub fn rebuild_call(
    policy: &Policy,
    record: &Record,
) -> Result<(AddressedCall, Vec<String>), Uncertainty> {
    let knows_caller = record.caller.as_deref().is_some_and(|caller| {
        policy.catalog.agents.get(caller).is_some_and(|agent| agent.can_call)
    });
    let endpoint = record
        .agent
        .as_deref()
        .and_then(|agent| policy.endpoint(agent))
        .filter(|_| knows_caller)
        .ok_or(UNKNOWN_AGENT)?;
    let call = rebuild::rebuild_call(
        endpoint,
        record.method.as_deref().unwrap_or(""),
        record.args.clone(),
    );
    let mut step = AddressedCall {
        agent: endpoint.agent.clone(),
        call: call.ok_or(
            "the file refuses the path or URI as ambiguous, or declares it with a different spelling",
        )?,
    };
    step.call.value_tracing = ValueTracing::Recorded(record.sources.clone());
    let capability = endpoint.capability_for(&step.call).cloned();
    let placeholders = capability
        .map(|capability| fill_placeholders(policy, &capability, &mut step))
        .unwrap_or_default();
    Ok((step, placeholders))
}

/// Replaces redacted arguments that do not fit `params` with values that do. Returns their names.
pub fn fill_placeholders(
    policy: &Policy,
    capability: &Capability,
    step: &mut AddressedCall,
) -> Vec<String> {
    let is_hidden = |(name, value): &(&String, &serde_json::Value)| {
        is_altered(value) && !capability.accepts(name, value)
    };
    let hidden: Vec<String> =
        step.call.args.iter().filter(is_hidden).map(|(name, _)| name.clone()).collect();
    if !hidden.is_empty() {
        let pools = candidates::for_capability(capability, policy, &[])
            .into_iter()
            .filter(|pool| hidden.iter().any(|name| name == pool.path.as_str()));
        step.call.args.extend(
            pools.filter_map(|pool| Some((pool.path.to_string(), pool.values.into_iter().next()?))),
        );
    }
    hidden
}

/// Why the replayed decision may differ from the real one, if it needs data that the log lacks.
pub fn find_uncertainty(
    policy: &Policy,
    record: &Record,
    decided: &SimulatedDecision,
) -> Option<Uncertainty> {
    let facts = decided.observed.0.facts()?;
    let name = facts.capability.name();
    let stopped_before_conditions = decided.code().is_some()
        && decided.rule().is_none()
        && decided.observed.0.clauses.is_empty();
    let is_read = |word: &str| {
        let mut conditions = policy
            .rules
            .iter()
            .filter(|rule| rule.calls.contains(name))
            .flat_map(|rule| &rule.when);
        let counted = || {
            policy
                .counted_arguments(facts.capability)
                .into_iter()
                .flat_map(|(names, _)| names)
                .any(|path| [path.as_str(), path.root()].contains(&word))
        };
        !stopped_before_conditions
            && (policy.authorizer.reads(facts.caller, name, word)
                || conditions.any(|when| when.mentions(word))
                || counted())
    };
    let is_truncated = record.args.contains_key("…") && decided.code() == Some(Code::InvalidParam);
    let has_other_score = || {
        record.scores.values().any(|score| score.is_none_or(|score| score > 0.0))
            && decided.observed.0.risk_rules().next().is_some()
    };
    if is_truncated || record.args.iter().any(|(name, value)| is_altered(value) && is_read(name)) {
        Some("the decision depends on an argument that the log hides")
    } else if record.subject.is_some() && is_read("claims") {
        Some("the decision depends on the end user's claims, which the log does not keep")
    } else if decided.observed.0.lacks_sources() {
        Some(UNKNOWN_SOURCES)
    } else if decided.code() == Some(Code::StaleState) || has_other_score() {
        Some("the decision depends on a reply or a risk score, which cannot be reproduced")
    } else {
        None
    }
}
