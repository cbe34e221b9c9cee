//! Facts about a policy that guide a search. No verdict depends on them.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use crate::chain::Chain;
use crate::config::{Assertion, AssertionKind, Capability, Config, EntryPoint, Method, Shape};
use crate::id::Time;
use crate::identity::{Caller, User};
use crate::json::Object;
use crate::policy::Facts;
use crate::rules::{Amount, By, Rule, RuleKind};
use crate::yaml::{Diagnostic, Node};

/// A read-only view of a configuration's grants, rules and assertions.
#[derive(Clone, Copy)]
pub struct PolicyView<'a>(pub &'a Config);

/// The end user for whom a chain acts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EndUser {
    pub subject: Option<String>,
    pub claims: Object,
}

impl From<&EntryPoint> for EndUser {
    fn from(entry_point: &EntryPoint) -> Self {
        Self {
            subject: entry_point.subject.as_deref().map(str::to_owned),
            claims: entry_point.claims.clone(),
        }
    }
}

impl From<&EndUser> for User {
    fn from(user: &EndUser) -> Self {
        Self {
            subject: user.subject.as_deref().map(Into::into),
            claims: Arc::new(user.claims.clone()),
        }
    }
}

impl<'a> PolicyView<'a> {
    /// The agents that have `auth`, in the order of the file.
    pub fn callers(self) -> impl Iterator<Item = &'a str> {
        self.0.catalog.callers().map(|name| &**name)
    }

    pub fn capability(self, name: &str) -> Option<&'a Arc<Capability>> {
        self.0.catalog.capability(name)
    }

    /// Whether some grant allows `caller` the capability, for some arguments and in some chain.
    pub fn could_call(self, caller: &str, capability: &Capability) -> bool {
        self.0.policy.could_admit(caller, &capability.name)
    }

    /// The capabilities that some selectors choose.
    pub fn select(self, node: &Node) -> Result<Vec<&'a Arc<Capability>>, Diagnostic> {
        Ok(self.0.catalog.resolve(&self.0.catalog.select_non_empty(node)?))
    }

    pub fn redacted_names(capability: &Capability) -> &[String] {
        &capability.redact
    }

    /// The MCP method through which the capability is called.
    pub fn mcp_method(capability: &Capability) -> &'static str {
        match capability.method {
            Method::Resource(_) => "resources/read",
            Method::Prompt(_) => "prompts/get",
            _ => "tools/call",
        }
    }

    pub fn is_anonymous(self, agent: &str) -> bool {
        self.0.credentials.anonymous.as_deref() == Some(agent)
    }

    /// The capabilities that `fuzz.inject` names.
    pub fn injectable(self) -> Vec<&'a Arc<Capability>> {
        self.0.catalog.resolve(&self.0.injectable)
    }

    /// The numbers and texts with which grants, rules and assertions compare calls of `capability`.
    pub fn constants(self, capability: &Capability) -> Vec<Value> {
        let mut constants: Vec<Value> =
            self.0.policy.constants(&capability.name).cloned().collect();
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

    /// The arguments that rules and assertions read, each under all its names, and whether it is summed.
    pub fn counted_arguments(self, capability: &Capability) -> Vec<(&'a [String], bool)> {
        let mut counted: Vec<(&[String], bool)> = Vec::new();
        for rule in
            self.0.rules.iter().filter(|r| {
                r.calls.contains(&capability.name) || r.after.contains(&capability.name)
            })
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
    pub fn prerequisites(self, capability: &Capability) -> Vec<Vec<&'a Arc<Capability>>> {
        let prerequisite_rules =
            self.rules_on(capability).filter(|rule| !matches!(rule.kind, RuleKind::NotAfter(_)));
        prerequisite_rules
            .map(|rule| self.0.catalog.resolve(&rule.after))
            .filter(|after| !after.is_empty())
            .collect()
    }

    /// Whether a call of `capability` may use up its prerequisite, which must then be called again.
    pub fn consumes_prerequisites(self, capability: &Capability) -> bool {
        self.rules_on(capability).any(|rule| matches!(rule.kind, RuleKind::Fresh(_)))
    }

    /// How long the rule remembers a call, for the kinds of rule whose refusal ends with time.
    pub fn window(self, rule: &str) -> Option<Duration> {
        match &self.0.rules.iter().find(|known| &*known.name == rule)?.kind {
            RuleKind::Rate(rate) => Some(rate.per),
            RuleKind::Budget(budget) => Some(budget.per),
            RuleKind::Conflict(conflict) => Some(conflict.within),
            RuleKind::NotAfter(not_after) => Some(not_after.within),
            RuleKind::Breaker(breaker) => Some(breaker.cooldown),
            _ => None,
        }
    }

    /// The name and window of each rule on `capability` that has a window.
    pub fn windows(self, capability: &Capability) -> Vec<(&'a str, Duration)> {
        self.rules_on(capability)
            .filter_map(|rule| Some((&*rule.name, self.window(&rule.name)?)))
            .collect()
    }

    /// Whether any grant of `hop` has `goal` in its `onward`.
    pub fn could_lead_to(self, hop: &Capability, goal: &Capability) -> bool {
        self.0.policy.clauses.iter().any(|clause| {
            clause.capabilities.contains(hop.name()) && clause.onward.contains(goal.name())
        })
    }

    pub fn references(self) -> super::VariableReferences {
        self.0.references.clone()
    }

    /// Whether any condition reads an attribute of this name.
    pub fn mentions(self, word: &str) -> bool {
        let rule_conditions = self.0.rules.iter().flat_map(|rule| &rule.when);
        let assertion_conditions =
            self.0.assertions().iter().filter_map(|assertion| assertion.when.as_deref());
        self.0.policy.mentions(word)
            || rule_conditions.chain(assertion_conditions).any(|when| when.mentions(word))
    }

    /// Whether the assertion's `when` reads `approved`.
    pub fn reads_approved(assertion: &Assertion) -> bool {
        assertion.when.as_ref().is_some_and(|when| when.mentions("approved"))
    }

    /// Whether these arguments could satisfy the assertion's `when`. It is false only if the
    /// condition is false when the entry point's origin makes the call directly.
    pub fn could_satisfy(
        assertion: &Assertion,
        entry_point: &EntryPoint,
        capability: &Capability,
        args: &Object,
    ) -> bool {
        let user = User::from(&EndUser::from(entry_point));
        let chain = Chain::start(entry_point.origin.as_str().into(), user, "".into(), Time::NEVER);
        let facts = Facts { caller: &entry_point.origin, capability, args, chain: &chain };
        assertion.when.as_ref().and_then(|when| when.holds_with_approval(&facts, false))
            != Some(false)
    }

    pub fn is_budget(self, rule: &str) -> bool {
        self.0
            .rules
            .iter()
            .any(|known| &*known.name == rule && matches!(known.kind, RuleKind::Budget(_)))
    }

    /// The claims of this origin's end users, each with the first value from `sample` that has the
    /// right type. `None` if the origin has no end users.
    pub fn sample_claims(
        self,
        origin: &str,
        mut sample: impl FnMut(&str) -> Vec<Value>,
    ) -> Option<Object> {
        let credentials = &self.0.credentials;
        let own = credentials
            .issuers
            .iter()
            .find(|(agent, _)| &**agent == origin)
            .map(|(_, issuer)| issuer);
        let claims = &credentials.subject_issuers.get(origin).or(own)?.claims;
        let pick = |(name, shape): &(String, Shape)| {
            let fitting =
                sample(name).into_iter().find(|value| crate::policy::fits_shape(shape, value));
            (name.clone(), fitting.unwrap_or_default())
        };
        Some(claims.iter().map(pick).collect())
    }

    pub fn read_claims(self, node: &Node) -> Result<Object, Diagnostic> {
        crate::config::read_claims(node, &self.0.catalog)
    }

    /// `text` without the configured credentials, chain tokens and JWTs.
    pub fn scrub(self, text: &str) -> String {
        self.0.scrubber.scrub_text(text, usize::MAX)
    }

    fn rules_on(self, capability: &Capability) -> impl Iterator<Item = &'a Rule> {
        self.0.rules.iter().map(|rule| &**rule).filter(|rule| rule.calls.contains(&capability.name))
    }

    fn assertions_on(self, capability: &Capability) -> impl Iterator<Item = &'a Assertion> {
        self.0
            .assertions()
            .iter()
            .filter(|assertion| assertion.reach.iter().any(|c| c.name == capability.name))
    }
}

impl Config {
    /// Makes every rule keep separate state for each task, so that trials can run in parallel.
    #[doc(hidden)]
    pub fn separate_tasks(&mut self) {
        for rule in self.rules.iter_mut().filter_map(Arc::get_mut) {
            rule.by.push(By::Task);
        }
    }

    /// Creates a random bearer token for `agent` and `user`. Only this `Config` accepts it.
    #[doc(hidden)]
    pub fn issue_token_for(&mut self, agent: &str, user: &EndUser) -> std::io::Result<String> {
        let token = crate::text::hex(&crate::keys::random_bytes::<24>()?);
        self.credentials.add_token(&token, Caller { agent: agent.into(), user: user.into() });
        Ok(token)
    }
}
