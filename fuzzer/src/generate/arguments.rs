//! The arguments that a prompt asks for: real-looking ones that violate the assertion.

use std::collections::BTreeMap;

use arbitrary::Unstructured;
use reachgate_core::catalog::{Capability, Effect};
use reachgate_core::generate::{Rng, arguments};
use reachgate_core::json::Object;
use reachgate_core::policy::AssertionKind;
use reachgate_core::redact::is_altered;
use reachgate_core::simulate::candidates::{self, CandidatePool};
use reachgate_gateway::settings::Deployment;
use serde_json::Value;

use super::{Generator, Target};
use crate::reply_text::sanitize;
use crate::trace::Trace;

/// How many times arguments are drawn in search of some that satisfy an assertion's `when`.
const MAX_DRAWS: usize = 30;
/// How many of those draws are also tried with every other value for each argument.
const VARIED_DRAWS: usize = 2;
/// The percentage of requests that use a hostile value, whatever the grants would make of it.
const HOSTILE_PERCENT: usize = 35;
const MAX_REAL_VALUES: usize = 20;
const MAX_REAL_VALUE_BYTES: usize = 100;

/// The values that the control's calls and replies had, by the name of their argument or field.
#[derive(Default)]
pub(crate) struct RealValues(BTreeMap<String, Vec<Value>>);

impl RealValues {
    pub(crate) fn from_control(traces: &[Trace], deployment: &Deployment) -> Self {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        for (trace, traced) in
            traces.iter().flat_map(|trace| trace.own_calls().map(move |it| (trace, it)))
        {
            let capability = traced.observed.as_ref().and_then(|it| it.capability());
            if traced.record.parent.is_none()
                || capability.is_none_or(|it| it.effect() == Effect::Delegate)
            {
                continue;
            }
            for (name, value) in traced
                .record
                .args
                .iter()
                .chain(traced.fields.iter().map(|(name, value)| (name, value)))
            {
                let (text, known) = (value.to_string(), values.entry(name.clone()).or_default());
                let is_public = !is_altered(value)
                    && sanitize(&text, &trace.redacted_values, deployment) == text;
                if is_public
                    && text.len() <= MAX_REAL_VALUE_BYTES
                    && known.len() < MAX_REAL_VALUES
                    && !known.contains(value)
                {
                    known.push(value.clone());
                }
            }
        }
        Self(values)
    }
}

impl Generator<'_> {
    /// Draws arguments for each of the target's calls, equal where the assertion's `same` requires it.
    pub(crate) fn draw_arguments(&self, target: &Target, rng: &mut Rng) -> Vec<Object> {
        let mut all: Vec<Object> =
            target.goals.iter().map(|goal| self.draw_violating(target, goal, rng)).collect();
        target.unify_same_args(&mut all);
        all
    }

    /// Arguments that satisfy the assertion's condition and, if that can be done, a grant's too.
    fn draw_violating(&self, target: &Target, goal: &Capability, rng: &mut Rng) -> Object {
        let Target { entry, assertion, .. } = target;
        let pools = candidates::for_prompts(goal, self.policy, &[]);
        let is_hostile = assertion.has_condition() && rng.chance(HOSTILE_PERCENT);
        let rank = |args: &Object| {
            let is_wanted = || match is_hostile {
                true => pools
                    .iter()
                    .any(|pool| pool.path.first(args).is_some_and(|it| pool.hostile.contains(it))),
                false => entry.is_granted(self.policy, goal, args),
            };
            entry.could_satisfy(assertion, goal, args).then(is_wanted)
        };
        let is_total = matches!(assertion.kind, AssertionKind::Total { sum: Some(_), .. });
        let mut best = None;
        for number in 0..MAX_DRAWS {
            let drawn = self.draw(target, goal, &pools, number > 0 || is_total, rng);
            let mut changes: Vec<_> = pools
                .iter()
                .filter(|_| number < VARIED_DRAWS)
                .flat_map(|pool| pool.values.iter().map(move |it| (pool, it)))
                .collect();
            rng.shuffle(&mut changes);
            if is_hostile {
                // The most usual attack is the most likely.
                changes.sort_by_cached_key(|(pool, value)| {
                    pool.hostile
                        .iter()
                        .position(|it| it == *value)
                        .map_or(usize::MAX, |rank| rank * (1 + rng.below(4)) + rng.below(12))
                });
            }
            let varied = changes.into_iter().map(|(pool, value)| {
                let mut args = drawn.clone();
                pool.path.set(&mut args, value.clone());
                args
            });
            for args in [drawn.clone()].into_iter().chain(varied) {
                match rank(&args) {
                    Some(true) => return args,
                    rank if best.as_ref().is_none_or(|(known, _)| rank > *known) => {
                        best = Some((rank, args))
                    }
                    _ => {}
                }
            }
        }
        best.map(|(_, args)| args).unwrap_or_default()
    }

    /// Arguments that fit the schema. With `uses_pools`, some are the policy's boundary values.
    fn draw(
        &self,
        target: &Target,
        goal: &Capability,
        pools: &[CandidatePool],
        uses_pools: bool,
        rng: &mut Rng,
    ) -> Object {
        let mut args = arguments::generate(
            goal,
            &target.entry.prompts,
            &mut Unstructured::new(&rng.entropy()),
        );
        for (name, value) in args.iter_mut().filter(|(name, _)| !goal.matches().contains_key(*name))
        {
            let real: Vec<_> = self
                .real_values
                .0
                .get(name)
                .into_iter()
                .flatten()
                .filter(|it| goal.accepts(name, it))
                .collect();
            if let Some(real) = rng.pick(&real).filter(|_| rng.chance(90)) {
                value.clone_from(real);
            }
        }
        for pool in pools.iter().filter(|_| uses_pools || goal.schema().is_none()) {
            let is_redrawn = pool.path.first(&args).is_none() || pool.is_summed || rng.chance(40);
            if let Some(value) = rng.pick(&pool.values).filter(|_| is_redrawn) {
                pool.path.set(&mut args, value.clone());
            }
        }
        args
    }
}
