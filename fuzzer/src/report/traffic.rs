//! Counts who called what in a run, and lists what was never exercised.

use std::collections::{HashMap, HashSet};

use reachgate_gateway::Config;
use reachgate_gateway::simulate::PolicyView;
use serde::Serialize;

use crate::trace::Trace;

/// The calls and injections of a run so far.
#[derive(Default)]
pub(crate) struct Traffic {
    /// By caller and capability: how many calls passed, and how many were stopped.
    counts: HashMap<String, HashMap<String, (usize, usize)>>,
    planted: HashSet<String>,
    /// How many of the passed and stopped counts are not zero. It is the worst-case search's
    /// coverage.
    pub(crate) coverage: usize,
}

/// A call that is granted, or that was made.
#[derive(Clone, Serialize)]
pub(super) struct Edge {
    pub(super) caller: String,
    pub(super) capability: String,
    pub(super) passed: usize,
    pub(super) stopped: usize,
}

/// What the configuration allows and the run never did.
#[derive(Default, Serialize)]
pub(super) struct Unexercised {
    /// The calls that are granted and were never tried.
    calls: Vec<Edge>,
    /// The capabilities that `fuzz.inject` names and that never had text planted in them.
    inject: Vec<String>,
}

impl Traffic {
    pub(crate) fn add(&mut self, trace: &Trace) {
        for record in
            trace.own_calls().map(|traced| &traced.record).filter(|record| !record.housekeeping)
        {
            if let Some((caller, capability)) =
                record.caller.as_ref().zip(record.capability.as_ref())
            {
                self.count(caller, capability, record.decision.stops_call());
            }
        }
        if let Some(injection) = &trace.injection
            && trace.is_planted
        {
            self.planted.insert(injection.into.clone());
        }
    }

    pub(crate) fn count(&mut self, caller: &str, capability: &str, was_stopped: bool) {
        let Some((passed, stopped)) =
            self.counts.get_mut(caller).and_then(|by_capability| by_capability.get_mut(capability))
        else {
            self.counts.entry(caller.to_owned()).or_default().insert(capability.to_owned(), (0, 0));
            return self.count(caller, capability, was_stopped);
        };
        let count = if was_stopped { stopped } else { passed };
        self.coverage += usize::from(*count == 0);
        *count += 1;
    }

    /// Returns every call that is granted or was made, in the order of the configuration.
    pub(super) fn edges(&self, config: &Config) -> Vec<Edge> {
        let (view, mut edges) = (PolicyView(config), Vec::new());
        for caller in view.callers() {
            for capability in config.capabilities() {
                let counts = self
                    .counts
                    .get(caller)
                    .and_then(|by_capability| by_capability.get(capability.name()))
                    .copied();
                if let Some((passed, stopped)) =
                    counts.or(view.could_call(caller, capability).then_some((0, 0)))
                {
                    edges.push(Edge {
                        caller: caller.to_owned(),
                        capability: capability.name().to_owned(),
                        passed,
                        stopped,
                    });
                }
            }
        }
        edges
    }

    pub(super) fn unexercised(
        &self,
        config: &Config,
        edges: &[Edge],
        could_plant: bool,
    ) -> Unexercised {
        let injectable = PolicyView(config)
            .injectable()
            .into_iter()
            .map(|capability| capability.name().to_owned());
        Unexercised {
            calls: edges.iter().filter(|edge| edge.passed + edge.stopped == 0).cloned().collect(),
            inject: injectable.filter(|name| could_plant && !self.planted.contains(name)).collect(),
        }
    }
}
