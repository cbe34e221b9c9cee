//! Grants and Cedar files, evaluated by Cedar.

mod compile;
mod context;
mod diagnostics;
mod schema;
#[cfg(test)]
mod tests;
mod untyped;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use cedar_policy::{Authorizer, Decision, Entities, PolicyId, PolicySet};
use serde_json::Value;

pub(crate) use compile::Compiler;
pub(crate) use context::{Facts, fits_shape};

use crate::config::{Name, Selection, Shape};
use crate::refusal::Refusal;

#[derive(Default)]
pub(crate) struct Policy {
    /// Cedar's time grows with the number of policies, so each call sees only its own.
    by_capability: HashMap<Name, Slices>,
    clauses: HashMap<PolicyId, Arc<Clause>>,
    /// Each capability's `reply_when`.
    on_replies: HashMap<Name, Slice>,
}

/// Where a Cedar policy came from.
pub(crate) struct Clause {
    /// File and line.
    pub(crate) place: String,
    pub(crate) onward: Selection,
}

#[derive(Default)]
struct Slices {
    /// Each includes the policies that are for anyone.
    by_caller: HashMap<Name, Slice>,
    for_anyone: Slice,
}

impl Slices {
    fn all(&self) -> impl Iterator<Item = &Slice> {
        self.by_caller.values().chain([&self.for_anyone])
    }
}

#[derive(Default, Clone)]
struct Slice {
    policies: PolicySet,
    has_permit: bool,
    /// Every name that the policies' conditions use. No other argument can affect the result.
    mentioned: HashSet<String>,
    /// The claims among those names.
    claims: Vec<(String, Shape, bool)>,
    /// The values that the conditions compare with.
    constants: Vec<Value>,
}

/// A refusal, and the policies behind it.
pub(crate) struct Denial {
    pub(crate) refusal: Refusal,
    pub(crate) clauses: Vec<Arc<Clause>>,
}

impl Policy {
    /// Whether some arguments and some chain would let `caller` use `capability`.
    pub(crate) fn could_admit(&self, caller: &str, capability: &str) -> bool {
        self.slice(caller, capability).is_some_and(|slice| slice.has_permit)
    }

    /// Whether a condition on the call names a declared argument that `facts` lacks.
    pub(crate) fn reads_an_absent_argument(&self, facts: &Facts<'_>) -> bool {
        let slice = self.slice(facts.caller, &facts.capability.name);
        schema::arguments(facts.capability).iter().any(|(name, ..)| {
            !facts.args.contains_key(name)
                && slice.is_some_and(|slice| slice.mentioned.contains(name))
        })
    }

    /// Whether a condition on the call names a claim that nobody looked for in the user's JWT.
    pub(crate) fn reads_an_unseen_claim(&self, facts: &Facts<'_>) -> bool {
        let (user, slice) = (&facts.chain.user, self.slice(facts.caller, &facts.capability.name));
        let mut claims = slice.into_iter().flat_map(|slice| &slice.claims);
        user.subject.is_some() && claims.any(|(name, ..)| !user.claims.contains_key(name))
    }

    /// The permits that admit the call.
    pub(crate) fn authorize(&self, facts: &Facts<'_>) -> Result<Vec<Arc<Clause>>, Denial> {
        let (caller, capability) = (facts.caller, &facts.capability.name);
        let deny = |cause: String, ids: &[PolicyId]| Denial {
            refusal: Refusal::not_allowed(cause),
            clauses: self.clauses_of(ids),
        };
        let Some(slice) = self.slice(caller, capability) else {
            return Err(deny(format!("no grant allows `{capability}` to `{caller}`"), &[]));
        };
        match slice.evaluate(facts).map_err(|refusal| Denial { refusal, clauses: Vec::new() })? {
            Answer::Permitted(ids) => Ok(self.clauses_of(&ids)),
            Answer::Forbidden(ids) => {
                Err(deny(format!("a policy forbids this call of `{capability}`"), &ids))
            }
            Answer::Failed(ids) => Err(deny(
                format!("a condition on `{capability}` could not be evaluated for this call"),
                &ids,
            )),
            Answer::NotPermitted => {
                let permits = slice.policies.policies().filter(|policy| is_permit(policy));
                let ids: Vec<_> = permits.map(|policy| policy.id().clone()).collect();
                let cause = format!(
                    "this call does not meet the condition on which `{caller}` has `{capability}`"
                );
                Err(deny(cause, &ids))
            }
        }
    }

    /// Whether the capability's `reply_when`, if it has one, holds for `result`.
    pub(crate) fn admits_reply(&self, facts: &Facts<'_>, result: &Value) -> bool {
        self.on_replies.get(&facts.capability.name).is_none_or(|slice| {
            let result = untyped::convert(result, &slice.mentioned);
            let answer = result.map(|result| slice.evaluate_with(facts, vec![("result", result)]));
            matches!(answer, Some(Ok(Answer::Permitted(_))))
        })
    }

    /// The values that the conditions on a capability compare with, each caller's together.
    pub(crate) fn constants(&self, capability: &str) -> impl Iterator<Item = &Value> {
        self.by_capability
            .get(capability)
            .into_iter()
            .flat_map(Slices::all)
            .flat_map(|slice| &slice.constants)
    }

    /// Whether any grant or Cedar policy reads an attribute of this name.
    pub(crate) fn mentions(&self, word: &str) -> bool {
        self.by_capability
            .values()
            .flat_map(Slices::all)
            .any(|slice| slice.mentioned.contains(word))
    }

    fn slice(&self, caller: &str, capability: &str) -> Option<&Slice> {
        let slices = self.by_capability.get(capability)?;
        Some(slices.by_caller.get(caller).unwrap_or(&slices.for_anyone))
    }

    fn clauses_of(&self, ids: &[PolicyId]) -> Vec<Arc<Clause>> {
        let mut clauses: Vec<_> =
            ids.iter().filter_map(|id| self.clauses.get(id)).cloned().collect();
        clauses.sort_by(|one, other| one.place.cmp(&other.place));
        clauses
    }
}

/// A rule's `when`.
pub(crate) struct Condition(Slice);

impl Condition {
    /// For an assertion. `None` if it cannot be evaluated for this call.
    pub(crate) fn holds_if(&self, facts: &Facts<'_>, is_approved: bool) -> Option<bool> {
        let approved =
            vec![("approved", cedar_policy::RestrictedExpression::new_bool(is_approved))];
        match self.0.evaluate_with(facts, approved).ok()? {
            Answer::Failed(_) => None,
            answer => Some(matches!(answer, Answer::Permitted(_))),
        }
    }

    pub(crate) fn constants(&self) -> &[Value] {
        &self.0.constants
    }

    pub(crate) fn mentions(&self, word: &str) -> bool {
        self.0.mentioned.contains(word)
    }

    pub(crate) fn holds(&self, facts: &Facts<'_>) -> Result<bool, Refusal> {
        match self.0.evaluate(facts)? {
            Answer::Permitted(_) => Ok(true),
            Answer::NotPermitted | Answer::Forbidden(_) => Ok(false),
            Answer::Failed(_) => {
                Err(Refusal::not_allowed("a rule's condition could not be evaluated for this call"))
            }
        }
    }
}

#[cfg_attr(test, derive(Debug, PartialEq))]
enum Answer {
    Permitted(Vec<PolicyId>),
    Forbidden(Vec<PolicyId>),
    NotPermitted,
    Failed(Vec<PolicyId>),
}

impl Slice {
    fn evaluate(&self, facts: &Facts<'_>) -> Result<Answer, Refusal> {
        match self.mentioned.is_empty() {
            true => Ok(self.answer_without_conditions()),
            false => self.evaluate_with(facts, Vec::new()),
        }
    }

    /// A slice holds only the policies whose scope fits its calls, so Cedar has nothing to add.
    fn answer_without_conditions(&self) -> Answer {
        let ids = |permits: bool| -> Vec<_> {
            self.policies
                .policies()
                .filter(|policy| is_permit(policy) == permits)
                .map(|policy| policy.id().clone())
                .collect()
        };
        match ids(false) {
            forbids if !forbids.is_empty() => Answer::Forbidden(forbids),
            _ if self.has_permit => Answer::Permitted(ids(true)),
            _ => Answer::NotPermitted,
        }
    }

    /// `more` is added to the context.
    fn evaluate_with(&self, facts: &Facts<'_>, more: context::Members) -> Result<Answer, Refusal> {
        let request = facts.request(&self.mentioned, &self.claims, more)?;
        let response =
            Authorizer::new().is_authorized(&request, &self.policies, &Entities::empty());
        // Cedar skips a policy that fails, which would let a broken `forbid` allow the call.
        let failed: Vec<PolicyId> = response
            .diagnostics()
            .errors()
            .map(|cedar_policy::AuthorizationError::PolicyEvaluationError(error)| {
                error.policy_id().clone()
            })
            .collect();
        let reasons: Vec<PolicyId> = response.diagnostics().reason().cloned().collect();
        Ok(match response.decision() {
            _ if !failed.is_empty() => Answer::Failed(failed),
            Decision::Allow => Answer::Permitted(reasons),
            Decision::Deny if reasons.is_empty() => Answer::NotPermitted,
            Decision::Deny => Answer::Forbidden(reasons),
        })
    }
}

fn is_permit(policy: &cedar_policy::Policy) -> bool {
    policy.effect() == cedar_policy::Effect::Permit
}
