//! What a policy's `provenance` rules and argument constraints need to know of a call.

use std::cell::LazyCell;

use super::Policy;
use crate::catalog::Capability;
use crate::constraint::Constraint;
use crate::field_path::FieldPath;
use crate::provenance::{ReplyValue, TaskRecorder};
use crate::rules::{Provenance, Rule};
use crate::state::Change;

impl Policy {
    pub fn provenance_rules(&self) -> impl Iterator<Item = (&Rule, &Provenance)> {
        self.rules.iter().filter_map(|rule| Some((&**rule, rule.provenance()?)))
    }

    pub fn has_provenance_rule(&self) -> bool {
        self.provenance_rules().next().is_some()
    }

    /// The constraints that any grant puts on the capability's arguments.
    pub fn constraints(&self, capability: &Capability) -> impl Iterator<Item = &Constraint> {
        self.authorizer.slices(&capability.name).into_iter().flat_map(|slices| &slices.constraints)
    }

    /// The paths into the capability's arguments that a constraint or a `provenance` rule guards.
    pub fn guarded_arguments(&self, capability: &Capability) -> impl Iterator<Item = &FieldPath> {
        let rules =
            self.provenance_rules().filter(|(rule, _)| rule.calls.contains(&capability.name));
        let constrained = self.constraints(capability).map(|constraint| &constraint.path);
        rules.flat_map(|(_, provenance)| &provenance.args).chain(constrained)
    }

    /// The changes that add a reply of `agent` to its task. `source` names the capability that replied.
    pub fn record_reply(
        &self,
        recorder: &TaskRecorder,
        agent: &str,
        source: &str,
        parts: &[ReplyValue<'_>],
        has_succeeded: bool,
    ) -> Vec<Change> {
        let sources = || {
            self.provenance_rules()
                .flat_map(|(_, provenance)| &provenance.from)
                .filter(|source| source.is_reply_of(agent))
        };
        let trusted = LazyCell::new(|| sources().collect::<Vec<_>>());
        let is_trusted = |field: &str| trusted.iter().any(|source| source.reads_field(field));
        let is_trusted: Option<&dyn Fn(&str) -> bool> =
            if sources().next().is_none() { None } else { Some(&is_trusted) };
        recorder.record_reply(source, parts, has_succeeded, is_trusted)
    }
}
