//! Proposes the fixes that restrict the values of arguments: constraints and `provenance` rules.

use reachgate_core::policy::Section;
use reachgate_core::text::join_truncated;
use serde_json::{Map, Value, json};

use super::proposals::{ITEM_COST, Proposal, Proposer, scalar_or_list, with_key};
use crate::like::constraint_for;
use crate::policy_file::list_values;
use crate::provenance::Trust;

impl Proposer<'_> {
    /// Proposes to give the last hop's grants the constraints that the `like` patterns in the assertion,
    /// or else in the grants, were meant to be.
    pub(super) fn add_constraints(&self, last: usize) -> Vec<Proposal> {
        let (Some(grants), Some(goal)) = (self.grants(last), self.path.last()) else {
            return Vec::new();
        };
        let in_assertion: Vec<_> =
            self.assertion.when.iter().flat_map(|when| when.like_patterns()).collect();
        let in_grants = grants.iter().flat_map(|(_, _, clause)| clause.like_patterns()).collect();
        let propose = |likes: Vec<&(String, String)>| {
            let constraints = to_constraints(&likes)?;
            let mut changes = Vec::new();
            for (position, node, clause) in &grants {
                let allowed = list_values(node, "allow");
                let rest: Vec<_> = allowed
                    .flat_map(|it| self.expand_excluding(it, &[goal.name()], None))
                    .collect();
                let others = (clause.capabilities.len() > 1)
                    .then(|| with_key(node.to_json(), "allow", scalar_or_list(&rest)));
                // A constraint that the grant has already stays, so that the fix only narrows it.
                let mut args = constraints.clone();
                if let Some(Value::Object(written)) = node.get("args").map(|it| it.to_json()) {
                    args.extend(written);
                }
                let own = with_key(
                    with_key(node.to_json(), "allow", goal.name().into()),
                    "args",
                    args.into(),
                );
                changes.push((*position, others.into_iter().chain([own]).collect()));
            }
            let names: Vec<_> = constraints.keys().map(|path| format!("`{path}`")).collect();
            let summary = format!(
                "Constrain {} in the grant of {} to `{}`",
                join_truncated(&names, 3),
                goal.name,
                self.caller(last)
            );
            Some(Proposal {
                summary,
                section: Section::Grants,
                cost: ITEM_COST * changes.len(),
                changes,
            })
        };
        [in_assertion, in_grants].into_iter().filter_map(propose).collect()
    }

    /// Proposes a `provenance` rule for a `flow`, which trusts the request and whatever the benign calls
    /// drew on. The second proposal is for an origin that calls the tool itself.
    pub(super) fn add_provenance_rules(&self) -> Vec<Proposal> {
        let Some((paths, flow)) =
            self.assertion.flow().zip(self.assertion_node().and_then(|it| it.get("flow")))
        else {
            return Vec::new();
        };
        let (evidence, mut trust) = (self.benign.evidence(), Trust::default());
        let seen = self
            .assertion
            .reach
            .iter()
            .filter_map(|it| evidence.arguments.get(it.name()))
            .flatten();
        for (_, argument) in seen.filter(|(own, _)| paths.iter().any(|path| path.is_prefix_of(own)))
        {
            trust.fields.extend(
                argument
                    .needed_fields
                    .iter()
                    .filter(|it| evidence.is_structured(it) && !evidence.returns_documents(&it.0))
                    .cloned(),
            );
            trust.allowed.extend(
                argument
                    .unrequested
                    .values()
                    .filter(|it| it.is_untraced)
                    .map(|it| it.text.clone())
                    .filter(|it| !it.contains('*')),
            );
        }
        let allow: Vec<_> = trust.allowed.iter().map(|value| value.replace("${", "$${")).collect();
        let propose = |request: Value| {
            let from: Vec<Value> = [request].into_iter().chain(trust.reply_sources()).collect();
            let [calls, args] =
                ["calls", "args"].map(|key| flow.get(key).map(|node| node.to_json()));
            let rule = json!({"kind": "provenance", "calls": calls, "args": args, "from": from});
            self.propose_rule(with_key(rule, "allow", scalar_or_list(&allow)), None)
        };
        [json!("request"), json!({"request": ["text"]})].into_iter().filter_map(propose).collect()
    }
}

/// The constraints for some patterns, by argument. Several patterns for one argument are alternatives.
fn to_constraints(likes: &[&(String, String)]) -> Option<Map<String, Value>> {
    let mut args = Map::new();
    for (path, pattern) in likes {
        let Some(Value::Object(constraint)) = constraint_for(pattern) else { continue };
        let known = args.entry(path).or_insert_with(|| json!({})).as_object_mut()?;
        for (kind, value) in constraint {
            match known.get_mut(&kind) {
                Some(Value::Array(values)) => values.push(value),
                Some(single) => *single = json!([single.take(), value]),
                None => _ = known.insert(kind, value),
            }
        }
    }
    (!args.is_empty()).then_some(args)
}
