//! Questions about what a policy reads and allows, for the decision and for searches.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{Assertion, AssertionKind, Policy};
use crate::catalog::{Capability, Shape};
use crate::field_path::FieldPath;
use crate::json::Object;
use crate::rules::{Amount, By, Rule, RuleKind};
use crate::yaml::{Diagnostic, Node};

impl Policy {
    /// The agents that have `auth`, in the order of the file.
    pub fn callers(&self) -> impl Iterator<Item = &str> {
        self.catalog.callers().map(|name| &**name)
    }

    pub fn capability(&self, name: &str) -> Option<&Arc<Capability>> {
        self.catalog.capability(name)
    }

    /// Whether some grant allows `caller` the capability, for some arguments and in some chain.
    pub fn could_call(&self, caller: &str, capability: &Capability) -> bool {
        self.authorizer.could_admit(caller, &capability.name)
    }

    /// The capabilities that some selectors choose.
    pub fn select(&self, node: &Node) -> Result<Vec<&Arc<Capability>>, Diagnostic> {
        Ok(self.catalog.resolve(&self.catalog.select_non_empty(node)?))
    }

    pub fn is_anonymous(&self, agent: &str) -> bool {
        self.agent(agent).is_some_and(|agent| agent.is_anonymous)
    }

    /// The numbers and texts with which grants, rules and assertions compare calls of `capability`.
    pub fn constants(&self, capability: &Capability) -> Vec<Value> {
        let mut constants: Vec<Value> =
            self.authorizer.constants(&capability.name).cloned().collect();
        for rule in self.rules_on(capability) {
            constants.extend(rule.when.iter().flat_map(|when| when.constants()).cloned());
            if let RuleKind::Budget(budget) = &rule.kind {
                constants.extend(Amount::to_string(&budget.limit).parse::<Value>());
            }
        }
        for assertion in self.assertions_on(capability) {
            constants.extend(assertion.when.iter().flat_map(|when| when.constants()).cloned());
            if let AssertionKind::Total { sum: Some(_), above } = assertion.kind {
                constants.push(above.into());
            }
        }
        // Callers' policies come in no fixed order, and a seed must repeat.
        constants.sort_by_key(Value::to_string);
        constants.dedup();
        constants
    }

    /// The `like` patterns that conditions hold the capability's arguments to, each with its argument's
    /// path. Those of assertions come first.
    pub(crate) fn like_patterns(&self, capability: &Capability) -> Vec<&(String, String)> {
        let clauses =
            self.authorizer.clauses.iter().filter(|it| it.capabilities.contains(&capability.name));
        let in_rules = self
            .rules_on(capability)
            .flat_map(|rule| &rule.when)
            .flat_map(|when| when.like_patterns());
        let in_assertions = self
            .assertions_on(capability)
            .flat_map(|it| &it.when)
            .flat_map(|when| when.like_patterns());
        let all =
            in_assertions.chain(clauses.flat_map(|clause| clause.like_patterns())).chain(in_rules);
        let mut seen = BTreeSet::new();
        all.filter(|like| seen.insert(*like)).collect()
    }

    /// The arguments that rules and assertions read, each under all its names, and whether it is summed.
    pub fn counted_arguments(&self, capability: &Capability) -> Vec<(&[FieldPath], bool)> {
        let mut counted: Vec<(&[FieldPath], bool)> = Vec::new();
        for rule in self
            .rules
            .iter()
            .filter(|r| r.calls.contains(&capability.name) || r.after.contains(&capability.name))
        {
            counted.extend(rule.by.iter().filter_map(|by| {
                if let By::Argument(names) = by { Some((&names.0[..], false)) } else { None }
            }));
            match &rule.kind {
                RuleKind::Budget(budget) => counted.push((&budget.sum.0, true)),
                RuleKind::Fresh(fresh) if rule.calls.contains(&capability.name) => {
                    counted.push((&fresh.sent.0, false))
                }
                _ => {}
            }
        }
        for assertion in self.assertions_on(capability) {
            counted.extend(assertion.same.iter().map(|names| (&names[..], false)));
            if let AssertionKind::Total { sum: Some(sum), .. } = &assertion.kind {
                counted.push((sum, true));
            }
        }
        counted
    }

    /// For each rule on `capability` that needs an earlier call, the capabilities that satisfy it.
    pub fn prerequisites(&self, capability: &Capability) -> Vec<Vec<&Arc<Capability>>> {
        let prerequisite_rules =
            self.rules_on(capability).filter(|rule| !matches!(rule.kind, RuleKind::NotAfter(_)));
        prerequisite_rules
            .map(|rule| self.catalog.resolve(&rule.after))
            .filter(|after| !after.is_empty())
            .collect()
    }

    /// Whether a call of `capability` may use up its prerequisite, which must then be called again.
    pub fn consumes_prerequisites(&self, capability: &Capability) -> bool {
        self.rules_on(capability).any(|rule| matches!(rule.kind, RuleKind::Fresh(_)))
    }

    /// How long the rule remembers a call, for the kinds of rule whose refusal ends with time.
    pub fn window(&self, rule: &str) -> Option<Duration> {
        match &self.rules.iter().find(|known| &*known.name == rule)?.kind {
            RuleKind::Rate(rate) => Some(rate.per),
            RuleKind::Budget(budget) => Some(budget.per),
            RuleKind::Conflict(conflict) => Some(conflict.within),
            RuleKind::NotAfter(not_after) => Some(not_after.within),
            RuleKind::Breaker(breaker) => Some(breaker.cooldown),
            _ => None,
        }
    }

    /// The name and window of each rule on `capability` that has a window.
    pub fn windows(&self, capability: &Capability) -> Vec<(&str, Duration)> {
        self.rules_on(capability)
            .filter_map(|rule| Some((&*rule.name, self.window(&rule.name)?)))
            .collect()
    }

    /// Whether any grant of `hop` has `goal` in its `onward`.
    pub fn could_lead_to(&self, hop: &Capability, goal: &Capability) -> bool {
        self.authorizer.clauses.iter().any(|clause| {
            clause.capabilities.contains(hop.name()) && clause.onward.contains(goal.name())
        })
    }

    /// Whether any condition reads an attribute of this name.
    pub fn mentions(&self, word: &str) -> bool {
        let rule_conditions = self.rules.iter().flat_map(|rule| &rule.when);
        let assertion_conditions =
            self.assertions().iter().filter_map(|assertion| assertion.when.as_ref());
        self.authorizer.mentions(word)
            || rule_conditions.chain(assertion_conditions).any(|when| when.mentions(word))
    }

    pub fn is_budget(&self, rule: &str) -> bool {
        self.rules
            .iter()
            .any(|known| &*known.name == rule && matches!(known.kind, RuleKind::Budget(_)))
    }

    /// The claims of this origin's end users, each with the first value from `sample` that has the
    /// right type. `None` if the origin has no end users.
    pub fn sample_claims(
        &self,
        origin: &str,
        mut sample: impl FnMut(&str) -> Vec<Value>,
    ) -> Option<Object> {
        let claims = self.agent(origin)?.user_claims.as_ref()?;
        let pick = |(name, shape): &(String, Shape)| {
            let fitting =
                sample(name).into_iter().find(|value| crate::cedar::fits_shape(shape, value));
            (name.clone(), fitting.unwrap_or_default())
        };
        Some(claims.iter().map(pick).collect())
    }

    fn rules_on(&self, capability: &Capability) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(|rule| &**rule).filter(|rule| rule.calls.contains(&capability.name))
    }

    fn assertions_on(&self, capability: &Capability) -> impl Iterator<Item = &Assertion> {
        self.assertions()
            .iter()
            .filter(|assertion| assertion.reach.iter().any(|c| c.name == capability.name))
    }
}
