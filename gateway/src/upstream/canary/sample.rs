//! Compares the latest tasks of a canary and of the stable version, and decides when to act.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;
use reachgate_core::id::Name;
use reachgate_core::keys::Digest;
use reachgate_core::state::{Rollout, Stage};
use serde::Serialize;

use super::assignment::Assignment;
use crate::settings::{Canary, SAMPLED_TASKS};

/// What one call shows about how its task went.
#[derive(Clone, Copy, Default)]
pub(crate) struct CanarySample {
    /// Whether the task completed, or `None` if the call does not show that.
    pub(crate) is_complete: Option<bool>,
    pub(crate) has_error: bool,
    pub(crate) needs_human: bool,
}

/// Something that an operator or the gateway can do about a canary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    RollBack,
    Pause,
    Alert,
    Resume,
}

impl Action {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        [Self::RollBack, Self::Pause, Self::Alert, Self::Resume]
            .into_iter()
            .find(|action| action.as_str() == text)
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::RollBack => "roll-back",
            Self::Pause => "pause",
            Self::Alert => "alert",
            Self::Resume => "resume",
        }
    }
}

/// The counts of how one variant's sampled tasks went.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub(crate) struct TaskCounts {
    /// The tasks that have ended, or that wait for a person.
    tasks: usize,
    ended: usize,
    completed: usize,
    errors: usize,
    needed_a_person: usize,
}

impl TaskCounts {
    fn count(&mut self, task: CanarySample, delta: isize) {
        let counts = [
            (&mut self.tasks, task.is_complete.is_some() || task.needs_human),
            (&mut self.ended, task.is_complete.is_some()),
            (&mut self.completed, task.is_complete == Some(true)),
            (&mut self.errors, task.has_error),
            (&mut self.needed_a_person, task.needs_human),
        ];
        for (count, _) in counts.into_iter().filter(|(_, applies)| *applies) {
            *count = count.saturating_add_signed(delta);
        }
    }
}

/// The latest tasks of one variant: the stable version or the canary.
#[derive(Default)]
struct Variant {
    tasks: HashMap<Digest, CanarySample>,
    by_age: VecDeque<Digest>,
    counts: TaskCounts,
}

impl Variant {
    fn record(&mut self, task: Digest, update: CanarySample) {
        let known = self.tasks.entry(task).or_insert_with(|| {
            self.by_age.push_back(task);
            CanarySample::default()
        });
        self.counts.count(*known, -1);
        known.is_complete = update.is_complete.or(known.is_complete);
        known.has_error |= update.has_error;
        known.needs_human |= update.needs_human;
        self.counts.count(*known, 1);
        if self.by_age.len() > SAMPLED_TASKS
            && let Some(oldest) = self.by_age.pop_front().and_then(|task| self.tasks.remove(&task))
        {
            self.counts.count(oldest, -1);
        }
    }
}

/// The sampled tasks of both variants of one agent.
#[derive(Default)]
struct AgentSamples {
    /// The canary's address, and its round.
    rollout_id: (String, u64),
    stable: Variant,
    canary: Variant,
    /// The actions that were already started, so that calls which end together trigger each only
    /// once.
    started_actions: Vec<Action>,
}

/// The sample of each agent. Each replica judges by the tasks that it has served.
#[derive(Default)]
pub(crate) struct Samples(Mutex<HashMap<Name, AgentSamples>>);

impl Samples {
    /// Adds a call to the sample. Returns the actions that are now due, each with its reason.
    pub(super) fn record(
        &self,
        assignment: &Assignment,
        update: CanarySample,
    ) -> Vec<(Action, String)> {
        let Rollout { url, round, stage, .. } = &assignment.rollout;
        let mut samples = self.0.lock();
        let sample = samples.entry(assignment.canary.agent().clone()).or_default();
        if *stage == Stage::RolledBack
            || (sample.rollout_id.0 == *url && sample.rollout_id.1 > *round)
        {
            return Vec::new();
        }
        if (&sample.rollout_id.0, sample.rollout_id.1) != (url, *round) {
            *sample = AgentSamples { rollout_id: (url.clone(), *round), ..AgentSamples::default() };
        }
        let variant = if assignment.on_canary { &mut sample.canary } else { &mut sample.stable };
        variant.record(assignment.task, update);
        let mut due = due_actions(&assignment.canary, sample.stable.counts, sample.canary.counts);
        due.retain(|(action, _)| {
            !sample.started_actions.contains(action)
                && (*action != Action::Pause || *stage == Stage::Running)
        });
        sample.started_actions.extend(due.iter().map(|(action, _)| *action));
        due
    }

    /// Notes that a call which the agent made, or led to, is held for an operator.
    pub(crate) fn note_hold(&self, agent: &str, task: Digest) {
        let mut samples = self.0.lock();
        let variants =
            samples.get_mut(agent).map(|sample| [&mut sample.stable, &mut sample.canary]);
        for variant in
            variants.into_iter().flatten().filter(|variant| variant.tasks.contains_key(&task))
        {
            variant.record(task, CanarySample { needs_human: true, ..CanarySample::default() });
        }
    }

    /// Lets an action that could not be carried out become due again.
    pub(crate) fn allow_retry(&self, agent: &str, action: Action) {
        if let Some(sample) = self.0.lock().get_mut(agent) {
            sample.started_actions.retain(|taken| *taken != action);
        }
    }

    /// The counts of the stable version and of the canary, in that order.
    pub(crate) fn task_counts(&self, agent: &str, rollout: &Rollout) -> [TaskCounts; 2] {
        let samples = self.0.lock();
        let is_current = |sample: &&AgentSamples| {
            (&sample.rollout_id.0, sample.rollout_id.1) == (&rollout.url, rollout.round)
        };
        let sample = samples.get(agent).filter(is_current);
        sample.map(|sample| [sample.stable.counts, sample.canary.counts]).unwrap_or_default()
    }
}

/// The actions whose thresholds the canary has crossed, each with its reason.
fn due_actions(
    thresholds: &Canary,
    stable: TaskCounts,
    canary: TaskCounts,
) -> Vec<(Action, String)> {
    /// A tolerance, so that a gap of exactly the threshold is not lost to rounding.
    const EPSILON: f64 = 1e-9;
    let share = |part: usize, whole: usize| 100.0 * part as f64 / whole as f64;
    let TaskCounts { tasks, ended, completed, errors, needed_a_person } = canary;
    let mut due = Vec::new();
    if ended.min(stable.ended) >= thresholds.min_tasks
        && share(stable.completed, stable.ended) - share(completed, ended) + EPSILON
            >= thresholds.roll_back_at
    {
        let reason = format!(
            "it completed {completed} of {ended} tasks, and the stable version completed {} of {}",
            stable.completed, stable.ended
        );
        due.push((Action::RollBack, reason));
    } else if tasks >= thresholds.min_tasks && share(errors, tasks) > thresholds.pause_at + EPSILON
    {
        due.push((Action::Pause, format!("{errors} of its {tasks} tasks met an error")));
    }
    if tasks >= thresholds.min_tasks
        && share(needed_a_person, tasks) > thresholds.alert_at + EPSILON
    {
        due.push((
            Action::Alert,
            format!("{needed_a_person} of its {tasks} tasks needed a person"),
        ));
    }
    due
}

#[cfg(test)]
mod tests {
    use reachgate_core::document::{Document, Variables};
    use reachgate_core::yaml::Source;

    use super::*;
    use crate::settings::Deployment;

    fn actions(
        stable: [usize; 2],
        [ended, completed, errors, needed_a_person]: [usize; 4],
    ) -> Vec<Action> {
        let text = "{version: 1, agents: {a: {url: 'http://a', protocol: a2a, canary: {url: 'http://b', percent: 5}}}}";
        let document = Document::parse(Source::new("f", text), "f".as_ref(), Variables::default());
        let settings = Deployment::read(&document.unwrap()).unwrap().settings;
        let stable = TaskCounts { ended: stable[0], completed: stable[1], ..TaskCounts::default() };
        let canary = TaskCounts { tasks: ended, ended, completed, errors, needed_a_person };
        let due = due_actions(settings.canaries()[0], stable, canary);
        due.into_iter().map(|(action, _)| action).collect()
    }

    #[test]
    fn each_threshold_acts_at_its_edge_and_only_on_a_whole_sample() {
        assert_eq!(actions([300, 289], [300, 259, 0, 0]), [Action::RollBack]);
        assert_eq!(actions([100, 95], [100, 86, 5, 20]), []);
        assert_eq!(actions([100, 95], [100, 86, 6, 21]), [Action::Pause, Action::Alert]);
        assert_eq!(actions([100, 100], [99, 0, 99, 99]), []);
        assert_eq!(actions([99, 99], [100, 0, 100, 0]), [Action::Pause]);
    }

    #[test]
    fn a_task_counts_once_by_its_last_ending_and_old_tasks_leave_the_sample() {
        let completed_sample = |is_complete: bool| CanarySample {
            is_complete: Some(is_complete),
            has_error: !is_complete,
            ..CanarySample::default()
        };
        let mut variant = Variant::default();
        [completed_sample(false), completed_sample(true), CanarySample::default()]
            .into_iter()
            .for_each(|update| variant.record(0.into(), update));
        assert_eq!(
            variant.counts,
            TaskCounts { tasks: 1, ended: 1, completed: 1, errors: 1, needed_a_person: 0 }
        );
        (1..=SAMPLED_TASKS as u64)
            .for_each(|task| variant.record(task.into(), completed_sample(true)));
        assert_eq!(
            (variant.counts.tasks, variant.counts.errors, variant.tasks.len()),
            (SAMPLED_TASKS, 0, SAMPLED_TASKS)
        );
    }
}
