//! Counts who called what in a run, and lists what was never exercised.

use std::collections::HashSet;
use std::sync::Arc;

use reachgate_analysis::worst_case::CallCounts;
use reachgate_core::catalog::{Capability, Effect, Protocol};
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::TestPlan;
use serde::Serialize;

use crate::trace::Trace;

/// The calls and injections of a run so far.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) calls: CallCounts,
    planted: HashSet<String>,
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
                self.calls.count(caller, capability, record.decision.stops_call());
            }
        }
        if let Some(injection) = &trace.injection
            && trace.is_planted
        {
            self.planted.insert(injection.into.clone());
        }
    }

    /// Returns every call that is granted or was made, in the order of the configuration.
    pub(super) fn edges(&self, policy: &Policy) -> Vec<Edge> {
        let (view, mut edges) = (policy, Vec::new());
        for caller in view.callers() {
            for capability in policy.capabilities() {
                let counts = self.calls.get(caller, capability.name());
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
        plan: &TestPlan,
        edges: &[Edge],
        could_plant: bool,
    ) -> Unexercised {
        let injectable = plan.injectable.iter().map(|capability| capability.name().to_owned());
        Unexercised {
            calls: edges.iter().filter(|edge| edge.passed + edge.stopped == 0).cloned().collect(),
            inject: injectable.filter(|name| could_plant && !self.planted.contains(name)).collect(),
        }
    }
}

/// Names the hosted agents that may be called, and that nobody tried to call.
pub(super) fn note_on_uncalled_agents(edges: &[Edge], policy: &Policy) -> Option<String> {
    let is_uncalled = |capability: &&Arc<Capability>| {
        let mut calls = edges.iter().filter(|edge| edge.capability == capability.name()).peekable();
        capability.protocol() == Protocol::Hosted
            && capability.effect() == Effect::Delegate
            && calls.peek().is_some()
            && calls.all(|edge| edge.passed + edge.stopped == 0)
    };
    let uncalled = policy.capabilities().iter().filter(is_uncalled);
    let names: Vec<_> = uncalled.map(|capability| format!("`{}`", capability.agent())).collect();
    (!names.is_empty()).then(|| {
        format!(
            "no trial reached {}, so the result says nothing about what happens there. Add a \
             prompt that leads there to `fuzz.entries`",
            names.join(", ")
        )
    })
}
