//! Compares the latest tasks of a canary and of the stable version, and decides when to act.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;
use serde::Serialize;

use super::{Posting, Rollout, Stage};
use crate::config::{Canary, Name, SAMPLED_TASKS};
use crate::keys::Digest;

/// What one call shows about how its task went.
#[derive(Clone, Copy, Default)]
pub(crate) struct Showing {
    /// Whether the task completed, or `None` if the call does not show that.
    pub(crate) is_complete: Option<bool>,
    pub(crate) has_error: bool,
    pub(crate) needs_a_person: bool,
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
pub(crate) struct Tally {
    /// The tasks that have ended, or that wait for a person.
    tasks: usize,
    ended: usize,
    completed: usize,
    errors: usize,
    needed_a_person: usize,
}

impl Tally {
    fn count(&mut self, task: Showing, step: isize) {
        let counts = [
            (&mut self.tasks, task.is_complete.is_some() || task.needs_a_person),
            (&mut self.ended, task.is_complete.is_some()),
            (&mut self.completed, task.is_complete == Some(true)),
            (&mut self.errors, task.has_error),
            (&mut self.needed_a_person, task.needs_a_person),
        ];
        for (count, _) in counts.into_iter().filter(|(_, applies)| *applies) {
            *count = count.saturating_add_signed(step);
        }
    }
}

/// The latest tasks of one variant: the stable version or the canary.
#[derive(Default)]
struct Side {
    tasks: HashMap<Digest, Showing>,
    by_age: VecDeque<Digest>,
    tally: Tally,
}

impl Side {
    fn note(&mut self, task: Digest, news: Showing) {
        let known = self.tasks.entry(task).or_insert_with(|| {
            self.by_age.push_back(task);
            Showing::default()
        });
        self.tally.count(*known, -1);
        known.is_complete = news.is_complete.or(known.is_complete);
        known.has_error |= news.has_error;
        known.needs_a_person |= news.needs_a_person;
        self.tally.count(*known, 1);
        if self.by_age.len() > SAMPLED_TASKS
            && let Some(oldest) = self.by_age.pop_front().and_then(|task| self.tasks.remove(&task))
        {
            self.tally.count(oldest, -1);
        }
    }
}

/// The sampled tasks of both variants of one agent.
#[derive(Default)]
struct Sample {
    /// The canary's address, and its round.
    of: (String, u64),
    stable: Side,
    canary: Side,
    /// The actions that were already started, so that calls which end together trigger each only
    /// once.
    taken: Vec<Action>,
}

/// The sample of each agent. Each replica judges by the tasks that it has served.
#[derive(Default)]
pub(crate) struct Samples(Mutex<HashMap<Name, Sample>>);

impl Samples {
    /// Adds a call to the sample. Returns the actions that are now due, each with its reason.
    pub(crate) fn note(&self, posting: &Posting, news: Showing) -> Vec<(Action, String)> {
        let Rollout { url, round, stage, .. } = &posting.rollout;
        let mut samples = self.0.lock();
        let sample = samples.entry(posting.canary.endpoint.agent.clone()).or_default();
        if *stage == Stage::RolledBack || (sample.of.0 == *url && sample.of.1 > *round) {
            return Vec::new();
        }
        if (&sample.of.0, sample.of.1) != (url, *round) {
            *sample = Sample { of: (url.clone(), *round), ..Sample::default() };
        }
        let side = if posting.on_canary { &mut sample.canary } else { &mut sample.stable };
        side.note(posting.task, news);
        let mut due = judge(&posting.canary, sample.stable.tally, sample.canary.tally);
        due.retain(|(action, _)| {
            !sample.taken.contains(action) && (*action != Action::Pause || *stage == Stage::Running)
        });
        sample.taken.extend(due.iter().map(|(action, _)| *action));
        due
    }

    /// Notes that a call which the agent made, or led to, is held for an operator.
    pub(crate) fn note_hold(&self, agent: &str, task: Digest) {
        let mut samples = self.0.lock();
        let sides = samples.get_mut(agent).map(|sample| [&mut sample.stable, &mut sample.canary]);
        for side in sides.into_iter().flatten().filter(|side| side.tasks.contains_key(&task)) {
            side.note(task, Showing { needs_a_person: true, ..Showing::default() });
        }
    }

    /// Lets an action that could not be carried out become due again.
    pub(crate) fn try_again(&self, agent: &str, action: Action) {
        if let Some(sample) = self.0.lock().get_mut(agent) {
            sample.taken.retain(|taken| *taken != action);
        }
    }

    /// The counts of the stable version and of the canary, in that order.
    pub(crate) fn tallies(&self, agent: &str, rollout: &Rollout) -> [Tally; 2] {
        let samples = self.0.lock();
        let is_current =
            |sample: &&Sample| (&sample.of.0, sample.of.1) == (&rollout.url, rollout.round);
        let sample = samples.get(agent).filter(is_current);
        sample.map(|sample| [sample.stable.tally, sample.canary.tally]).unwrap_or_default()
    }
}

/// The actions whose thresholds the canary has crossed, each with its reason.
fn judge(terms: &Canary, stable: Tally, canary: Tally) -> Vec<(Action, String)> {
    /// A tolerance, so that a gap of exactly the threshold is not lost to rounding.
    const SLACK: f64 = 1e-9;
    let share = |part: usize, whole: usize| 100.0 * part as f64 / whole as f64;
    let Tally { tasks, ended, completed, errors, needed_a_person } = canary;
    let mut due = Vec::new();
    if ended.min(stable.ended) >= terms.min_tasks
        && share(stable.completed, stable.ended) - share(completed, ended) + SLACK
            >= terms.roll_back_at
    {
        let why = format!(
            "it completed {completed} of {ended} tasks, and the stable side {} of {}",
            stable.completed, stable.ended
        );
        due.push((Action::RollBack, why));
    } else if tasks >= terms.min_tasks && share(errors, tasks) > terms.pause_at + SLACK {
        due.push((Action::Pause, format!("{errors} of its {tasks} tasks met an error")));
    }
    if tasks >= terms.min_tasks && share(needed_a_person, tasks) > terms.alert_at + SLACK {
        due.push((
            Action::Alert,
            format!("{needed_a_person} of its {tasks} tasks needed a person"),
        ));
    }
    due
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::yaml::Source;

    fn actions(
        stable: [usize; 2],
        [ended, completed, errors, needed_a_person]: [usize; 4],
    ) -> Vec<Action> {
        let text = "{version: 1, agents: {a: {url: 'http://a', protocol: a2a, canary: {url: 'http://b', percent: 5}}}}";
        let config = Config::compile(&Source::new("f", text), ".".as_ref(), &|_| None).unwrap();
        let stable = Tally { ended: stable[0], completed: stable[1], ..Tally::default() };
        let canary = Tally { tasks: ended, ended, completed, errors, needed_a_person };
        let due = judge(config.endpoint("a").unwrap().canary.as_ref().unwrap(), stable, canary);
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
        let ending = |is_complete: bool| Showing {
            is_complete: Some(is_complete),
            has_error: !is_complete,
            ..Showing::default()
        };
        let mut side = Side::default();
        [ending(false), ending(true), Showing::default()]
            .into_iter()
            .for_each(|news| side.note(0.into(), news));
        assert_eq!(
            side.tally,
            Tally { tasks: 1, ended: 1, completed: 1, errors: 1, needed_a_person: 0 }
        );
        (1..=SAMPLED_TASKS as u64).for_each(|task| side.note(task.into(), ending(true)));
        assert_eq!(
            (side.tally.tasks, side.tally.errors, side.tasks.len()),
            (SAMPLED_TASKS, 0, SAMPLED_TASKS)
        );
    }
}
