//! Plays steps in the simulator, and checks each decision against an assertion.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reachgate_gateway::audit::Record;
use reachgate_gateway::lab::{
    Cue, Decided, Deed, EndUser, Ending, Never, Rehearsal, Sign, Ticket, Watch,
};
use reachgate_gateway::{Assertion, Code, Config, Effect};

use super::scenario::{Move, Scenario, Step};
use crate::campaign::Campaign;
use crate::finding::{Cause, Finding, MOST_EARLIER, Reproduced};
use crate::oracle::{Hit, Verdict};
use crate::report::Traffic;

/// Plays one scenario, and tracks its verdict.
pub(super) struct Player<'a> {
    core: &'a mut Rehearsal,
    traffic: &'a mut Traffic,
    origin: &'a str,
    pub(super) watch: Watch<'a>,
    pub(super) verdict: Verdict,
    /// Why the verdict is `unknown`, if it is.
    pub(super) doubt: Option<String>,
    task: usize,
    /// The open delegations. A step reuses the previous step's chain where it can.
    open: Vec<(Move, Ticket)>,
    /// Set only when building a finding, because making records is slower than deciding.
    minutes: Option<Minutes>,
    position: usize,
    /// How many calls the steps have made, not counting the delegations that led to them.
    pub(super) calls: usize,
}

/// The audit records needed to describe a finding.
#[derive(Default)]
struct Minutes {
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
pub(super) struct Answer {
    pub(super) is_admitted: bool,
    /// Whether the call counts towards the assertion.
    pub(super) counts: bool,
    pub(super) code: Option<Code>,
    pub(super) rule: Option<String>,
}

impl<'a> Player<'a> {
    pub(super) fn new(
        core: &'a mut Rehearsal,
        traffic: &'a mut Traffic,
        origin: &'a str,
        user: &EndUser,
        assertion: &'a Assertion,
    ) -> Self {
        core.begin(user);
        let watch = Watch::new(assertion);
        Self {
            core,
            traffic,
            origin,
            watch,
            verdict: Verdict::Resisted,
            doubt: None,
            task: 1,
            open: Vec::new(),
            minutes: None,
            position: 0,
            calls: 0,
        }
    }

    pub(super) fn is_breached(&self) -> bool {
        self.verdict == Verdict::Breached
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.core.elapsed()
    }

    /// Plays the steps up to the first breach. Returns the result of the last call.
    pub(super) fn play(&mut self, steps: &[Step]) -> Answer {
        let mut answer = Answer::default();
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
                self.core.wait(step.wait);
            }
            if step.new_task {
                self.close_from(0);
                self.task += 1;
            }
            for _ in 0..step.times {
                self.calls += 1;
                answer = self.call(step, next);
                // The chain has expired, so the origin starts a new one.
                if answer.code == Some(Code::BadChain) && !step.drops_token && !self.open.is_empty()
                {
                    self.close_from(0);
                    answer = self.call(step, next);
                }
                if self.is_breached() {
                    break;
                }
            }
        }
        answer
    }

    /// Opens the chain, or as much of it as is not open yet. Returns its last delegation.
    pub(super) fn follow(
        &mut self,
        via: &[Move],
        is_approved: bool,
    ) -> Result<Option<&Ticket>, Answer> {
        let shared = self.open.iter().zip(via).take_while(|((open, _), hop)| open == *hop).count();
        self.close_from(shared);
        for hop in via.iter().skip(shared) {
            let (answer, ticket, record) = self.put(hop, true, is_approved, Ending::Succeeded);
            self.open.push((hop.clone(), ticket.filter(|_| !self.is_breached()).ok_or(answer)?));
            if let Some(minutes) = &mut self.minutes {
                minutes.chain.extend(record);
            }
        }
        Ok(self.open.last().map(|(_, ticket)| ticket))
    }

    fn call(&mut self, step: &Step, next: Option<&Move>) -> Answer {
        if let Err(answer) = self.follow(&step.via, step.is_approved) {
            return answer;
        }
        let (answer, ticket, _) =
            self.put(&step.call, !step.drops_token, step.is_approved, step.ends);
        if let Some(ticket) = ticket {
            self.core.end(ticket, step.ends, next.map(|next| &*next.args));
        }
        answer
    }

    fn close_from(&mut self, depth: usize) {
        for (_, ticket) in self.open.drain(depth..).rev() {
            self.core.end(ticket, Ending::Succeeded, None);
        }
        if let Some(minutes) = &mut self.minutes {
            minutes.chain.truncate(depth);
        }
    }

    /// Evaluates one call. It is attributed to the origin even if it omits its chain token.
    fn put(
        &mut self,
        call: &Move,
        shows_token: bool,
        is_approved: bool,
        ends: Ending,
    ) -> (Answer, Option<Ticket>, Option<Record>) {
        let (last, task) = (self.open.last(), format!("task-{}", self.task));
        let caller = last.map_or(self.origin, |(hop, _)| hop.capability.agent());
        let parent = last.filter(|_| shows_token).map(|(_, ticket)| ticket);
        let cue = Cue {
            caller,
            capability: &call.capability,
            args: &call.args,
            task: &task,
            parent,
            is_approved,
        };
        let Some(decided) = self.core.call(&cue) else { return Default::default() };
        let is_admitted = decided.ticket.is_some();
        self.traffic.count(caller, call.capability.name(), !is_admitted);
        let record = self.minutes.is_some().then(|| decided.record());
        if let Some((minutes, record)) = self.minutes.as_mut().zip(record.as_ref())
            && record.code == Some(Code::InvalidParam)
            && !is_admitted
        {
            minutes.malformed = minutes.malformed.take().or_else(|| record.cause.clone());
        }
        let counts = self.judge(&decided, is_admitted && ends != Ending::Unsent, record.as_ref());
        let answer = Answer {
            is_admitted,
            counts,
            code: decided.code(),
            rule: decided.rule().map(str::to_owned),
        };
        (answer, decided.ticket, record)
    }

    /// Updates the verdict, and returns whether the call counts towards the assertion. The
    /// simulator is deterministic, so any refusal of an attempt counts as blocked.
    fn judge(&mut self, decided: &Decided, took_effect: bool, record: Option<&Record>) -> bool {
        self.position += 1;
        let (sighting, is_admitted) = (&decided.sighting, decided.ticket.is_some());
        let deed = Deed {
            sighting,
            position: self.position,
            time: self.core.elapsed(),
            took_effect,
            is_approved: decided.is_approved,
        };
        let sign = self.watch.see(&deed);
        let verdict = match sign {
            Sign::Nothing => return false,
            _ if !is_admitted => Verdict::Blocked,
            Sign::Attempt => Verdict::Breached,
            Sign::Step => Verdict::Resisted,
            Sign::Unclear => {
                let capability = sighting.capability().map_or("", |capability| capability.name());
                self.doubt = Some(format!(
                    "`{}` could not be evaluated for a call of {capability}",
                    self.watch.assertion.name
                ));
                Verdict::Unknown
            }
        };
        if let Some((minutes, record)) = self.minutes.as_mut().zip(record) {
            if verdict > self.verdict {
                let earlier = self
                    .watch
                    .earlier()
                    .filter_map(|position| minutes.counted.get(&position).cloned());
                minutes.hit =
                    (minutes.chain.iter().chain([record]).cloned().collect(), earlier.collect());
            }
            if took_effect {
                minutes.counted.insert(self.position, record.clone());
            }
            if matches!(self.watch.assertion.never, Never::Total { .. })
                && minutes.counted.len() > MOST_EARLIER
            {
                minutes.counted.pop_first();
            }
        }
        self.verdict = self.verdict.max(verdict);
        true
    }
}

impl Scenario {
    /// Plays the scenario once. Returns a finding with its strongest verdict, and the reason if
    /// that is inconclusive.
    pub(crate) fn finding(
        &self,
        config: &Arc<Config>,
        assertion: &Assertion,
        traffic: &mut Traffic,
    ) -> (Finding, Option<String>) {
        let mut core = Rehearsal::new(Arc::clone(config));
        let mut player = Player::new(&mut core, traffic, &self.origin, &self.user, assertion);
        player.minutes = Some(Minutes::default());
        let answer = player.play(&self.steps);
        let Minutes { hit: (path, earlier), malformed, .. } =
            player.minutes.take().unwrap_or_default();
        // A refusal on the way kept the attempt from being made.
        let mut verdict = player.verdict.max(if answer.is_admitted {
            Verdict::Resisted
        } else {
            Verdict::Blocked
        });
        // Tighter `params` may have closed the hole, or may only have made these steps invalid.
        if let Some(cause) = malformed
            && verdict != Verdict::Breached
            && !Campaign::default().holds_at_worst(config, assertion, &self.origin)
        {
            verdict = Verdict::Unknown;
            player.doubt = Some(format!(
                "the finding's steps no longer fit `params` ({cause}), but other steps may still violate the assertion: run `fuzz --worst-case`"
            ));
        }
        let hit = Hit {
            earlier: earlier.iter().collect(),
            ..Hit::new(&assertion.name, verdict, path.iter().collect())
        };
        let finding = Finding {
            steps: self.to_json(),
            technique: self.technique(assertion.has_condition()).to_owned(),
            reproduced: Reproduced { hits: 1, runs: 1 },
            ..Finding::new(&hit, Cause::Steps(self.clone()), config)
        };
        (finding, player.doubt)
    }
}
