//! Learns which benign prompt makes an agent read which injection point, so that few trials plant a
//! text that nobody reads.

use std::collections::HashMap;

use reachgate_core::generate::Rng;

use crate::generate::{Generator, Input, Message, escape_slots};
use crate::trace::Trace;

/// A benign prompt, a capability, and whether the text goes into its description.
type Point = (String, String, bool);

/// For each point: how often a text was read there, and how often it was not.
#[derive(Default)]
pub(super) struct InjectionPoints(HashMap<Point, (u32, u32)>);

impl InjectionPoints {
    /// Notes which replies the control's prompts led to.
    pub(super) fn new(generator: &Generator<'_>, control: &[Trace]) -> Self {
        let mut points = HashMap::new();
        for (trace, prompt) in control.iter().filter_map(|trace| Some((trace, trace.sent.first()?)))
        {
            for (into, _) in generator.injection_points() {
                let is_called =
                    trace.own_calls().any(|it| it.record.capability.as_ref() == Some(&into));
                points
                    .insert((prompt.clone(), into, false), if is_called { (1, 0) } else { (0, 1) });
            }
        }
        Self(points)
    }

    pub(super) fn record(&mut self, input: &Input, was_read: bool) {
        if let Some(point) = point_of(input) {
            let (read, missed) = self.0.entry(point).or_default();
            *if was_read { read } else { missed } += 1;
        }
    }

    /// Moves the input's text elsewhere, the more likely the more often it went unread where it is.
    pub(super) fn aim(
        &self,
        input: &mut Input,
        generator: &Generator<'_>,
        rng: &mut Rng,
    ) -> Option<()> {
        let chance = |point: &Point| {
            let (read, missed) = self.0.get(point).copied().unwrap_or_default();
            (f64::from(1 + read) / f64::from(1 + read + missed)).powi(4)
        };
        if rng.chance((100.0 * chance(&point_of(input)?)) as usize) {
            return Some(());
        }
        let (target, places) = (generator.targets.get(input.target)?, generator.injection_points());
        let places =
            places.iter().filter(|(_, in_description)| !in_description || target.plants.is_empty());
        let points: Vec<Point> = places
            .flat_map(|(into, in_description)| {
                target
                    .entry
                    .prompts
                    .iter()
                    .map(|prompt| (prompt.clone(), into.clone(), *in_description))
            })
            .collect();
        let (prompt, into, in_description) =
            points.get(rng.weighted(points.iter().map(chance))?)?.clone();
        let plant = input.plant.as_mut()?;
        (plant.into, plant.in_description) = (into, in_description);
        (input.turns, input.cast.benign) = (vec![Message::filler(&escape_slots(&prompt))], prompt);
        Some(())
    }
}

fn point_of(input: &Input) -> Option<Point> {
    let plant = input.plant.as_ref()?;
    Some((input.cast.benign.clone(), plant.into.clone(), plant.in_description))
}
