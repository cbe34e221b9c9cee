//! Evaluates the clauses that apply to one caller and one capability. Cedar's time grows with the
//! number of policies, so it is given only those clauses, and only if they have a condition.

use std::collections::HashSet;
use std::sync::Arc;

use cedar_policy::{Authorizer, Entities, PolicyId, PolicySet, RestrictedExpression};
use serde_json::Value;

use super::{Clause, Facts, schema};
use crate::catalog::{Catalog, Shape};
use crate::field_path::FieldPath;
use crate::path_prefix::PathPrefix;
use crate::refusal::Refusal;

/// The clauses that apply to one caller and one capability.
pub struct Slice {
    pub clauses: Vec<Arc<Clause>>,
    /// The clauses that have a condition, as Cedar policies. Each one's id is its index in
    /// `clauses`.
    conditional: PolicySet,
    pub(super) has_permit: bool,
    /// Every name that the conditions use. No other argument can affect the result.
    pub(super) mentioned: HashSet<String>,
    /// The claims among those names.
    pub(super) claims: Vec<(String, Shape, bool)>,
}

/// Indexes of clauses in a slice. `None` stands for a policy id from Cedar that the slice does not
/// know.
type Positions = Vec<Option<usize>>;

/// Extra context that assertions and `reply_when` conditions can read.
pub(super) enum ExtraContext {
    Nothing,
    Approved(bool),
    Result(RestrictedExpression),
}

/// The result of evaluating a slice, with the clauses that caused it.
pub(super) enum SliceResult {
    Permitted(Vec<Arc<Clause>>),
    Forbidden(Vec<Arc<Clause>>),
    NotPermitted,
    Failed(Vec<Arc<Clause>>),
}

impl Slice {
    pub(super) fn new(clauses: Vec<Arc<Clause>>, catalog: &Catalog) -> Result<Self, String> {
        let (mut conditional, mut mentioned) = (PolicySet::new(), HashSet::new());
        for (position, clause) in clauses.iter().enumerate() {
            let Some(conditions) = &clause.conditions else { continue };
            let policy = conditions.policy.new_id(PolicyId::new(position.to_string()));
            conditional.add(policy).map_err(|error| error.to_string())?;
            mentioned.extend(conditions.mentioned.iter().cloned());
        }
        let claims =
            schema::claims(catalog).filter(|(name, ..)| mentioned.contains(name)).collect();
        let has_permit = clauses.iter().any(|clause| clause.is_permit);
        Ok(Self { clauses, conditional, has_permit, mentioned, claims })
    }

    /// The paths of the arguments that the clauses constrain.
    pub(super) fn constrained(&self) -> impl Iterator<Item = &FieldPath> {
        self.clauses
            .iter()
            .flat_map(|clause| &clause.constraints)
            .map(|constraint| &constraint.path)
    }

    pub(super) fn constants(&self) -> impl Iterator<Item = &Value> {
        self.clauses
            .iter()
            .flat_map(|clause| &clause.conditions)
            .flat_map(|conditions| &conditions.constants)
    }

    pub(super) fn evaluate(
        &self,
        facts: &Facts<'_>,
        extra: ExtraContext,
    ) -> Result<SliceResult, Refusal> {
        // An assertion describes a call, and does not admit it.
        let decides = !matches!(extra, ExtraContext::Approved(_));
        let (decisive, failed) = match self.evaluate_fast_path(facts, &extra) {
            Some(decisive) => (decisive, Vec::new()),
            None => self.evaluate_with_cedar(facts, extra)?,
        };
        let select_clauses = |is_chosen: &dyn Fn(Option<usize>, &Clause) -> bool| -> Vec<_> {
            let chosen = self
                .clauses
                .iter()
                .enumerate()
                .filter(|(position, clause)| is_chosen(Some(*position), clause));
            chosen.map(|(_, clause)| Arc::clone(clause)).collect()
        };
        // Cedar skips a policy that fails, which would let a broken `forbid` allow the call.
        if !failed.is_empty() {
            return Ok(SliceResult::Failed(select_clauses(&|position, _| {
                failed.contains(&position)
            })));
        }
        let mut applying = select_clauses(&|position, clause| {
            (clause.conditions.is_none() || decisive.contains(&position))
                && clause.unmet_constraint(facts).is_none()
        });
        for clause in self.clauses.iter().filter(|_| decides) {
            let prefixes =
                clause.conditions.as_ref().map_or(&[][..], |conditions| &conditions.path_prefixes);
            let Some(name) = PathPrefix::find_traversal(prefixes, facts.args) else {
                continue;
            };
            // The server may resolve the path to another, for which the condition may not hold.
            applying.retain(|other| !Arc::ptr_eq(other, clause));
            if !clause.is_permit || applying.is_empty() {
                return Err(Refusal::not_allowed(format!(
                    "a condition compares `{name}` with the start of a path, so it must be \
                     written plainly, without `.` or `..` as a segment"
                )));
            }
        }
        Ok(if applying.iter().any(|clause| !clause.is_permit) {
            applying.retain(|clause| !clause.is_permit);
            SliceResult::Forbidden(applying)
        } else if applying.is_empty() {
            SliceResult::NotPermitted
        } else {
            SliceResult::Permitted(applying)
        })
    }

    /// The conditional clauses that apply, or `None` if Cedar must evaluate them.
    pub(super) fn evaluate_fast_path(
        &self,
        facts: &Facts<'_>,
        extra: &ExtraContext,
    ) -> Option<Positions> {
        if self.conditional.is_empty() {
            return Some(Vec::new());
        }
        let (mut inputs, mut holding) =
            (facts.fast_path_inputs(&self.mentioned, &self.claims)?, Vec::new());
        match extra {
            ExtraContext::Nothing => {}
            ExtraContext::Approved(is_approved) => inputs.approved = Some(*is_approved),
            ExtraContext::Result(_) => return None,
        }
        for (position, clause) in self.clauses.iter().enumerate() {
            if let Some(conditions) = &clause.conditions
                && conditions.fast_path.as_ref()?.holds(&inputs)?
            {
                holding.push(Some(position));
            }
        }
        Some(holding)
    }

    /// The conditional clauses that decided, and those that failed.
    pub(super) fn evaluate_with_cedar(
        &self,
        facts: &Facts<'_>,
        extra: ExtraContext,
    ) -> Result<(Positions, Positions), Refusal> {
        if self.conditional.is_empty() {
            return Ok(Default::default());
        }
        let extra = match extra {
            ExtraContext::Nothing => Vec::new(),
            ExtraContext::Approved(flag) => {
                vec![("approved", RestrictedExpression::new_bool(flag))]
            }
            ExtraContext::Result(result) => vec![("result", result)],
        };
        let request = facts.request(&self.mentioned, &self.claims, extra)?;
        let response =
            Authorizer::new().is_authorized(&request, &self.conditional, &Entities::empty());
        let position = |id: &PolicyId| AsRef::<str>::as_ref(id).parse::<usize>().ok();
        let failed = response.diagnostics().errors().map(
            |cedar_policy::AuthorizationError::PolicyEvaluationError(error)| {
                position(error.policy_id())
            },
        );
        Ok((response.diagnostics().reason().map(position).collect(), failed.collect()))
    }
}
