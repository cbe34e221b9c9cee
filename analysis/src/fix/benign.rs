//! Collects the calls that a fix must keep working: real calls that no assertion forbids.

use std::collections::{HashMap, HashSet, VecDeque};

use reachgate_core::id::Time;
use reachgate_core::policy::{AssertionKind, Policy};
use reachgate_core::record::Record;
use reachgate_core::redact::is_altered;
use reachgate_core::simulate::SimulatedDecision;
use reachgate_core::simulate::replay::{LogReplay, ReplayResult, reached_policy};

use crate::monitor::{AssertionMonitor, CallEvent, MonitorResult};
use crate::provenance::Evidence;

/// Only this many of the newest calls are kept, because each is replayed for every proposal.
const MAX_CALLS: usize = 5000;
/// The most tasks in which a sequence or a total is tracked. Past this, tracking starts afresh.
const MAX_TASKS: usize = 100_000;

/// Recent calls that the gateway forwarded, which show whether a fix breaks ordinary use.
#[derive(Default)]
pub struct BenignCalls(VecDeque<Record>);

impl BenignCalls {
    /// Keeps the record if its call was forwarded. Records must be added in order of time.
    pub fn add(&mut self, record: &Record) {
        if reached_policy(record) && !record.decision.stops_call() {
            self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_CALLS));
            self.0.push_back(record.clone());
        }
    }

    /// Where the values of the calls came from.
    pub(super) fn evidence(&self) -> Evidence {
        let mut evidence = Evidence::default();
        for record in &self.0 {
            evidence.add(&record.target(), record);
        }
        evidence
    }

    /// How many of the calls at these positions `policy` could not really judge, because their records
    /// do not say where their values came from.
    pub(super) fn count_unchecked(&self, policy: &Policy, positions: &HashSet<usize>) -> usize {
        let mut replay = LogReplay::new(policy);
        let lacks_sources = |(position, record): &(usize, &Record)| {
            matches!(replay.replay(record), ReplayResult::Decided { decided, .. } if decided.observed.0.lacks_sources())
                && positions.contains(position)
        };
        self.0.iter().enumerate().filter(lacks_sources).count()
    }

    /// Returns the positions of the calls that `policy` admits. With `skip_forbidden`, it leaves
    /// out calls that violate an assertion.
    pub(super) fn admitted_by(&self, policy: &Policy, skip_forbidden: bool) -> HashSet<usize> {
        let (mut replay, mut detector) = (LogReplay::new(policy), ViolationDetector::new(policy));
        let passes = |(_, record): &(usize, &Record)| {
            let ReplayResult::Decided { decided, .. } = replay.replay(record) else { return false };
            let is_forbidden =
                skip_forbidden && detector.find_violation(record, &decided).is_some();
            if is_forbidden {
                replay.mark_refused(record);
            }
            !is_forbidden && !decided.decision.stops_call()
        };
        self.0.iter().enumerate().filter(passes).map(|(position, _)| position).collect()
    }
}

/// Finds the calls in a log that violate an assertion, task by task, as a campaign's oracle does.
pub(crate) struct ViolationDetector<'a> {
    policy: &'a Policy,
    /// The monitors, keyed by assertion, origin, subject and task.
    monitors: HashMap<(usize, Vec<Option<String>>), AssertionMonitor<'a>>,
}

impl<'a> ViolationDetector<'a> {
    pub(crate) fn new(policy: &'a Policy) -> Self {
        Self { policy, monitors: HashMap::new() }
    }

    /// The name of the first assertion that the call violates, or may violate as far as the log
    /// shows.
    pub(crate) fn find_violation(
        &mut self,
        record: &Record,
        decided: &SimulatedDecision,
    ) -> Option<&'a str> {
        let (origin, capability) = (record.chain.first()?, decided.observed.capability()?);
        let time = record.timestamp().since(Time(0));
        let event = CallEvent {
            observed: &decided.observed,
            position: 0,
            time,
            took_effect: true,
            is_approved: !record.approved_by.is_empty(),
            planted: &[],
        };
        if self.monitors.len() > MAX_TASKS {
            self.monitors.clear();
        }
        let mut first = None;
        for (position, assertion) in self.policy.assertions().iter().enumerate() {
            if !assertion.origins.contains(origin)
                || assertion.reach.iter().all(|named| named.name != capability.name)
            {
                continue;
            }
            let reads =
                |name: &str| assertion.when.as_ref().is_some_and(|when| when.mentions(name));
            let is_hidden =
                record.args.iter().any(|(name, value)| is_altered(value) && reads(name))
                    || (record.subject.is_some() && reads("claims"));
            let observation = match assertion.kind {
                AssertionKind::Reach => AssertionMonitor::new(assertion).observe(&event),
                _ => {
                    let task =
                        vec![Some(origin.clone()), record.subject.clone(), record.task.clone()];
                    self.monitors
                        .entry((position, task))
                        .or_insert_with(|| AssertionMonitor::new(assertion))
                        .observe(&event)
                }
            };
            if is_hidden
                || matches!(observation, MonitorResult::Violation | MonitorResult::Indeterminate)
            {
                first.get_or_insert(assertion.name.as_str());
            }
        }
        first
    }
}
