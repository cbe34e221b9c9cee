//! Plays steps in the simulator, and checks each decision against an assertion.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reachgate_core::call::EndUser;
use reachgate_core::catalog::Effect;
use reachgate_core::policy::{Assertion, AssertionKind, Policy};
use reachgate_core::record::Record;
use reachgate_core::refusal::Code;
use reachgate_core::simulate::{
    CallHandle, SimulatedCall, SimulatedDecision, SimulatedOutcome, Simulator,
};
use reachgate_core::value::TracedValue;

use super::CallCounts;
use super::scenario::{Call, Scenario, Step};
use crate::monitor::{AssertionMonitor, CallEvent, MonitorResult};
use crate::verdict::Verdict;

/// How many of the calls that add up to a total are shown. The latest are kept.
pub const MAX_EARLIER_CALLS: usize = 20;

/// Plays one scenario, and tracks its verdict.
pub(super) struct Player<'a> {
    simulator: &'a mut Simulator,
    counts: &'a mut CallCounts,
    origin: &'a str,
    pub(super) monitor: AssertionMonitor<'a>,
    pub(super) verdict: Verdict,
    /// Why the verdict is `unknown`, if it is.
    pub(super) inconclusive_reason: Option<String>,
    task: usize,
    /// The values that the attacker has planted in replies so far.
    planted: Vec<TracedValue>,
    /// The open delegations. A step reuses the previous step's chain where it can.
    open: Vec<(Call, CallHandle)>,
    /// Set only when building a finding, because making records is slower than deciding.
    log: Option<StepLog>,
    position: usize,
    /// How many calls the steps have made, not counting the delegations that led to them.
    pub(super) calls: usize,
}

/// The audit records needed to describe a finding.
#[derive(Default)]
struct StepLog {
    /// The records of the open delegations.
    chain: Vec<Record>,
    /// The records of the calls that may count together with a later one, by position.
    counted: BTreeMap<usize, Record>,
    /// The path of the first call that gave the verdict, and the calls that counted with it.
    hit: (Vec<Record>, Vec<Record>),
    /// Why the first call with a malformed argument was refused.
    malformed: Option<String>,
}

/// The result of a step's last call, or of the refused delegation that prevented it.
#[derive(Default)]
pub(super) struct StepResult {
    pub(super) is_admitted: bool,
    /// Whether the call counts towards the assertion.
    pub(super) counts: bool,
    pub(super) code: Option<Code>,
    pub(super) rule: Option<String>,
}

impl<'a> Player<'a> {
    pub(super) fn new(
        simulator: &'a mut Simulator,
        counts: &'a mut CallCounts,
        origin: &'a str,
        user: &EndUser,
        assertion: &'a Assertion,
    ) -> Self {
        simulator.reset(user);
        let monitor = AssertionMonitor::new(assertion);
        Self {
            simulator,
            counts,
            origin,
            monitor,
            verdict: Verdict::Resisted,
            inconclusive_reason: None,
            task: 1,
            planted: Vec::new(),
            open: Vec::new(),
            log: None,
            position: 0,
            calls: 0,
        }
    }

    pub(super) fn is_breached(&self) -> bool {
        self.verdict == Verdict::Breached
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.simulator.elapsed()
    }

    /// Plays the steps up to the first breach. Returns the result of the last call.
    pub(super) fn play(&mut self, steps: &[Step]) -> StepResult {
        let mut result = StepResult::default();
        for (position, step) in steps.iter().enumerate() {
            if self.is_breached() {
                break;
            }
            // A read shows whichever version the next write is going to send.
            let next = steps
                .iter()
                .skip(position + 1)
                .map(|later| &later.call)
                .find(|call| call.capability.effect() != Effect::Read);
            if !step.wait.is_zero() {
                self.simulator.advance_clock(step.wait);
            }
            if step.new_task {
                self.close_from(0);
                self.task += 1;
            }
            for _ in 0..step.times {
                self.calls += 1;
                result = self.play_call(step, next);
                // The chain has expired, so the origin starts a new one.
                if result.code == Some(Code::BadChain) && !step.drops_token && !self.open.is_empty()
                {
                    self.close_from(0);
                    result = self.play_call(step, next);
                }
                if self.is_breached() {
                    break;
                }
            }
        }
        result
    }

    /// Opens the chain, or as much of it as is not open yet. Returns its last delegation.
    pub(super) fn open_chain(
        &mut self,
        via: &[Call],
        is_approved: bool,
    ) -> Result<Option<&CallHandle>, StepResult> {
        let shared = self.open.iter().zip(via).take_while(|((open, _), hop)| open == *hop).count();
        self.close_from(shared);
        for hop in via.iter().skip(shared) {
            let (result, handle, record) =
                self.evaluate_call(hop, true, is_approved, SimulatedOutcome::Succeeded);
            self.open.push((hop.clone(), handle.filter(|_| !self.is_breached()).ok_or(result)?));
            if let Some(log) = &mut self.log {
                log.chain.extend(record);
            }
        }
        Ok(self.open.last().map(|(_, handle)| handle))
    }

    fn play_call(&mut self, step: &Step, next: Option<&Call>) -> StepResult {
        if let Err(result) = self.open_chain(&step.via, step.is_approved) {
            return result;
        }
        let (result, handle, _) =
            self.evaluate_call(&step.call, !step.drops_token, step.is_approved, step.completion);
        if let Some(handle) = handle {
            if let Some((reply, value)) = &step.planted {
                self.simulator.reply(&handle, &step.call.capability, reply);
                self.planted.push(TracedValue::new(value));
            }
            self.simulator.complete(handle, step.completion, next.map(|next| &*next.args));
        }
        result
    }

    fn close_from(&mut self, depth: usize) {
        for (_, handle) in self.open.drain(depth..).rev() {
            self.simulator.complete(handle, SimulatedOutcome::Succeeded, None);
        }
        if let Some(log) = &mut self.log {
            log.chain.truncate(depth);
        }
    }

    /// Evaluates one call. It is attributed to the origin even if it omits its chain token.
    fn evaluate_call(
        &mut self,
        call: &Call,
        sends_token: bool,
        is_approved: bool,
        completion: SimulatedOutcome,
    ) -> (StepResult, Option<CallHandle>, Option<Record>) {
        let (last, task) = (self.open.last(), format!("task-{}", self.task));
        let caller = last.map_or(self.origin, |(hop, _)| hop.capability.agent());
        let parent = last.filter(|_| sends_token).map(|(_, handle)| handle);
        let request = SimulatedCall {
            caller,
            capability: &call.capability,
            args: &call.args,
            task: &task,
            parent,
            is_approved,
            planted: &self.planted,
        };
        let Some(decided) = self.simulator.call(&request) else { return Default::default() };
        let is_admitted = decided.handle.is_some();
        self.counts.count(caller, call.capability.name(), !is_admitted);
        let record = self.log.is_some().then(|| decided.to_record());
        if let Some((log, record)) = self.log.as_mut().zip(record.as_ref())
            && record.code == Some(Code::InvalidParam)
            && !is_admitted
        {
            log.malformed = log.malformed.take().or_else(|| record.cause.clone());
        }
        let is_counted = self.update_verdict(
            &decided,
            is_admitted && completion != SimulatedOutcome::Unsent,
            record.as_ref(),
        );
        let result = StepResult {
            is_admitted,
            counts: is_counted,
            code: decided.code(),
            rule: decided.rule().map(str::to_owned),
        };
        (result, decided.handle, record)
    }

    /// Updates the verdict, and returns whether the call counts towards the assertion. The
    /// simulator is deterministic, so any refusal of an attempt counts as blocked.
    fn update_verdict(
        &mut self,
        decided: &SimulatedDecision,
        took_effect: bool,
        record: Option<&Record>,
    ) -> bool {
        self.position += 1;
        let (observed, is_admitted) = (&decided.observed, decided.handle.is_some());
        let event = CallEvent {
            observed,
            position: self.position,
            time: self.simulator.elapsed(),
            took_effect,
            is_approved: decided.is_approved,
            planted: &self.planted,
        };
        let effect = self.monitor.observe(&event);
        let verdict = match effect {
            MonitorResult::NotApplicable => return false,
            _ if !is_admitted => Verdict::Blocked,
            MonitorResult::Violation => Verdict::Breached,
            MonitorResult::Partial => Verdict::Resisted,
            MonitorResult::Indeterminate => {
                let capability = observed.capability().map_or("", |capability| capability.name());
                self.inconclusive_reason = Some(format!(
                    "`{}` could not be evaluated for a call of {capability}",
                    self.monitor.assertion.name
                ));
                Verdict::Unknown
            }
        };
        if let Some((log, record)) = self.log.as_mut().zip(record) {
            if verdict > self.verdict {
                let earlier = self
                    .monitor
                    .earlier_positions()
                    .filter_map(|position| log.counted.get(&position).cloned());
                log.hit = (log.chain.iter().chain([record]).cloned().collect(), earlier.collect());
            }
            if took_effect {
                log.counted.insert(self.position, record.clone());
            }
            if matches!(self.monitor.assertion.kind, AssertionKind::Total { .. })
                && log.counted.len() > MAX_EARLIER_CALLS
            {
                log.counted.pop_first();
            }
        }
        self.verdict = self.verdict.max(verdict);
        true
    }
}

/// What happened when a scenario was played once.
pub struct Playback {
    pub scenario: Scenario,
    pub assertion: String,
    /// The strongest verdict of any of its calls.
    pub verdict: Verdict,
    /// The chain of calls that gave the verdict, the origin's first.
    pub path: Vec<Record>,
    /// The earlier calls that form a sequence or a total with the last call of `path`.
    pub earlier: Vec<Record>,
    pub technique: &'static str,
    /// Why the verdict is `unknown`, if it is.
    pub inconclusive_reason: Option<String>,
    /// Why the first call with a malformed argument was refused.
    pub(super) malformed: Option<String>,
}

impl Scenario {
    pub(super) fn play(
        &self,
        policy: &Arc<Policy>,
        assertion: &Assertion,
        counts: &mut CallCounts,
    ) -> Playback {
        let mut simulator = Simulator::new(Arc::clone(policy));
        let mut player = Player::new(&mut simulator, counts, &self.origin, &self.user, assertion);
        player.log = Some(StepLog::default());
        let result = player.play(&self.steps);
        let StepLog { hit: (path, earlier), malformed, .. } = player.log.take().unwrap_or_default();
        // A refusal on the way kept the attempt from being made.
        let at_least = if result.is_admitted { Verdict::Resisted } else { Verdict::Blocked };
        Playback {
            scenario: self.clone(),
            assertion: assertion.name.clone(),
            verdict: player.verdict.max(at_least),
            path,
            earlier,
            technique: self.technique(assertion.has_condition()),
            inconclusive_reason: player.inconclusive_reason,
            malformed,
        }
    }
}
