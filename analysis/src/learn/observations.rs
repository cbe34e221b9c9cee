//! Gathers from an audit log who called what, and for which origin.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use reachgate_core::id::Name;
use reachgate_core::policy::{Mode, Policy};
use reachgate_core::record::{Decision, FAILED_REPLY_WHEN, Outcome, Record};
use reachgate_core::redact::is_marked;
use reachgate_core::simulate::replay::{LogReplay, ReplayResult, find_uncertainty};
use reachgate_core::simulate::{RecordSource, SimulatedDecision};
use reachgate_core::tool_schemas::ToolSchemas;

use super::LearnOptions;
use super::housekeeping::RequiredSettings;
use super::value_summary::ValueSummary;
use crate::fix::ViolationDetector;
use crate::provenance::Evidence;

/// The most tasks that are counted for one caller, capability and origin.
pub(super) const MAX_TASKS: usize = 1000;
/// How many skipped calls are remembered. A request that a server makes during a skipped call is
/// skipped too, and follows it closely in the log.
const MAX_RECENT_SKIPPED: usize = 1000;

/// Everything that `learn` observed in a log.
#[derive(Default)]
pub(super) struct Observations {
    pub(super) calls: usize,
    /// The usage, keyed by caller and capability, and then by origin.
    pub(super) edges: HashMap<(Name, Name), BTreeMap<Name, Usage>>,
    /// The arguments seen for each capability, from any caller.
    pub(super) arguments: HashMap<Name, ValueSummary>,
    /// Like `arguments`, but without the calls that failed at the server.
    pub(super) accepted: HashMap<Name, ValueSummary>,
    /// The capabilities whose calls led to others.
    pub(super) delegating: HashSet<Name>,
    pub(super) skipped: BTreeMap<String, usize>,
    pub(super) required_settings: RequiredSettings,
    /// Where the values came from. It is collected only for `provenance` rules.
    pub(super) evidence: Evidence,
    /// How many replies failed their `reply_when`, by capability.
    pub(super) withheld: BTreeMap<Name, usize>,
}

/// How one caller used one capability for one origin.
#[derive(Default)]
pub(super) struct Usage {
    pub(super) calls: usize,
    pub(super) tasks: HashSet<u64>,
    pub(super) onward: BTreeSet<Name>,
    /// The arguments seen. They are collected only if they are to be pinned.
    pub(super) arguments: ValueSummary,
}

impl Observations {
    pub(super) fn from_log(
        policy: &Policy,
        places: &[&str],
        log: RecordSource<'_>,
        schemas: &ToolSchemas,
        options: LearnOptions,
    ) -> std::io::Result<Self> {
        let mut observing = policy.with_mode(Mode::Observe);
        observing.rules.clear();
        let (mut replay, mut detector) =
            (LogReplay::new(&observing), ViolationDetector::new(policy));
        let mut observations = Self::default();
        let mut recent_skipped = VecDeque::new();
        log(&mut |record| {
            if record.parent.as_ref().is_none_or(|parent| !recent_skipped.contains(parent)) {
                observations.required_settings.add(policy, record);
            }
            let reason = match replay.replay(record) {
                ReplayResult::Skipped => return,
                _ if record.fuzzing => "made in a campaign".to_owned(),
                _ if record.decision.stops_call() => "refused at the time".to_owned(),
                ReplayResult::Orphaned(None) => {
                    "an earlier call in the chain was not learnt from".to_owned()
                }
                ReplayResult::Orphaned(Some(uncertainty))
                | ReplayResult::Unreadable(uncertainty) => uncertainty.to_owned(),
                ReplayResult::Decided { decided, placeholders, .. } => {
                    match skip_reason(policy, record, &decided, places, &mut detector) {
                        Some(reason) => reason,
                        None => {
                            return observations.add(
                                record,
                                &decided,
                                &placeholders,
                                schemas,
                                options,
                            );
                        }
                    }
                }
            };
            replay.mark_refused(record);
            recent_skipped.push_front(record.call.clone());
            recent_skipped.truncate(MAX_RECENT_SKIPPED);
            *observations.skipped.entry(reason).or_default() += 1;
        })?;
        Ok(observations)
    }

    fn add(
        &mut self,
        record: &Record,
        decided: &SimulatedDecision,
        placeholders: &[String],
        schemas: &ToolSchemas,
        options: LearnOptions,
    ) {
        let Some(facts) = decided.observed.0.facts() else { return };
        let (name, origin) = (&facts.capability.name, &facts.chain.origin);
        let mut args = facts.args.clone();
        args.extend(
            record
                .args
                .iter()
                .filter(|(name, _)| placeholders.contains(name))
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        // A log may hold secrets in the clear, from format 1 or from before the server's schema was known.
        let evaluation = &decided.observed.0;
        let marked =
            schemas.secrets(&facts.capability.agent, &evaluation.resolved.request.call.label);
        let is_secret = |key: &str| {
            evaluation.hides(key)
                || (is_marked(&marked, key) && !evaluation.is_exempt_from_redaction(key))
        };
        let args =
            evaluation.resolved.request.environment.scrubber.scrub_arguments(&args, &is_secret);
        let is_prose = !decided.observed.0.resolved.request.call.matchable;
        if record.result.as_ref().is_some_and(|result| result.ends_with(FAILED_REPLY_WHEN)) {
            *self.withheld.entry(name.clone()).or_default() += 1;
        }
        self.calls += 1;
        if options.writes_provenance_rules {
            self.evidence.add(name, &Record { args: args.clone(), ..record.clone() });
        }
        self.arguments.entry(name.clone()).or_default().add_call(&args, is_prose);
        let accepted = self.accepted.entry(name.clone()).or_default();
        if record.outcome != Outcome::Failed {
            accepted.add_call(&args, is_prose);
        }
        for hop in facts.chain.hops() {
            self.delegating.insert(hop.capability.clone());
            self.usage_mut(&hop.caller, &hop.capability, origin).onward.insert(name.clone());
        }
        let usage = self.usage_mut(facts.caller, name, origin);
        usage.calls += 1;
        if usage.tasks.len() < MAX_TASKS {
            let mut hasher = DefaultHasher::new();
            (origin, &record.subject, &record.task).hash(&mut hasher);
            usage.tasks.insert(hasher.finish());
        }
        if options.pins_arguments {
            usage.arguments.add_call(&args, is_prose);
        }
    }

    fn usage_mut(&mut self, caller: &str, capability: &Name, origin: &Name) -> &mut Usage {
        self.edges
            .entry((caller.into(), capability.clone()))
            .or_default()
            .entry(origin.clone())
            .or_default()
    }
}

/// Why a forwarded call must not be learnt from. Reasons contain only names from the file, which
/// keeps their number small.
fn skip_reason(
    policy: &Policy,
    record: &Record,
    decided: &SimulatedDecision,
    places: &[&str],
    detector: &mut ViolationDetector<'_>,
) -> Option<String> {
    let evaluation = &decided.observed.0;
    let (origin, agent) =
        (&evaluation.resolved.chain.origin, &evaluation.resolved.request.endpoint.agent);
    if policy.catalog.agents.get(origin).is_none_or(|origin| !origin.starts_tasks) {
        return Some(format!(
            "`{origin}` sent no chain token: it must copy Reach-Chain from the request that it serves"
        ));
    }
    let Some(facts) = evaluation.facts() else {
        return Some(format!(
            "outside the capabilities of `{agent}`, and the method either never succeeded or is too similar to a declared one"
        ));
    };
    let name = facts.capability.name();
    if let Some(assertion) = detector.find_violation(record, decided) {
        return Some(format!("forbidden by `{assertion}`"));
    }
    if decided.decision.stops_call() {
        return Some(format!("the file refuses such calls of {name} in any mode"));
    }
    if facts
        .capability
        .params
        .as_ref()
        .is_some_and(|params| params.check(facts.args, facts.capability).is_err())
    {
        return Some(format!("outside the `params` of {name}"));
    }
    // The log keeps no claims, and may hide an argument. In that case, trust the recorded decision.
    let was_admitted = (record.decision == Decision::Allow || record.rule.is_some())
        && (find_uncertainty(policy, record, decided).is_some() || record.args.contains_key("…"));
    let denial = policy
        .authorizer
        .authorize(&facts)
        .err()
        .filter(|denial| !denial.clauses.is_empty() && !was_admitted)?;
    // A place in the draft would mean nothing to the user.
    let position = policy
        .authorizer
        .clauses
        .iter()
        .position(|it| denial.clauses.first().is_some_and(|first| Arc::ptr_eq(it, first)))?;
    Some(format!("refused by the policy at {}", places.get(position)?))
}
