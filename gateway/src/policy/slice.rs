//! Evaluates the clauses that apply to one caller and one capability. Cedar's time grows with the
//! number of policies, so it is given only those clauses, and only if they have a condition.

use std::collections::HashSet;
use std::sync::Arc;

use cedar_policy::{Authorizer, Entities, PolicyId, PolicySet, RestrictedExpression};
use serde_json::Value;

use super::{Clause, Facts, schema};
use crate::config::{Catalog, Shape};
use crate::path_prefix::PathPrefix;
use crate::refusal::Refusal;

/// The clauses that apply to one caller and one capability.
pub(crate) struct Slice {
    pub(crate) clauses: Vec<Arc<Clause>>,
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
pub(super) enum More {
    Nothing,
    Approved(bool),
    Result(RestrictedExpression),
}

/// The result of evaluating a slice, with the clauses that caused it.
pub(super) enum Answer {
    Permitted(Vec<Arc<Clause>>),
    Forbidden(Vec<Arc<Clause>>),
    NotPermitted,
    Failed(Vec<Arc<Clause>>),
}

impl Slice {
    pub(super) fn of(clauses: Vec<Arc<Clause>>, catalog: &Catalog) -> Result<Self, String> {
        let (mut conditional, mut mentioned) = (PolicySet::new(), HashSet::new());
        for (position, clause) in clauses.iter().enumerate() {
            let Some(terms) = &clause.terms else { continue };
            let policy = terms.policy.new_id(PolicyId::new(position.to_string()));
            conditional.add(policy).map_err(|error| error.to_string())?;
            mentioned.extend(terms.words.iter().cloned());
        }
        let claims =
            schema::claims(catalog).filter(|(name, ..)| mentioned.contains(name)).collect();
        let has_permit = clauses.iter().any(|clause| clause.is_permit);
        Ok(Self { clauses, conditional, has_permit, mentioned, claims })
    }

    pub(super) fn constants(&self) -> impl Iterator<Item = &Value> {
        self.clauses.iter().flat_map(|clause| &clause.terms).flat_map(|terms| &terms.constants)
    }

    pub(super) fn evaluate(&self, facts: &Facts<'_>, more: More) -> Result<Answer, Refusal> {
        // An assertion describes a call, and does not admit it.
        let decides = !matches!(more, More::Approved(_));
        let (decisive, failed) = match self.by_shortcut(facts, &more) {
            Some(decisive) => (decisive, Vec::new()),
            None => self.by_cedar(facts, more)?,
        };
        let those = |is_chosen: &dyn Fn(Option<usize>, &Clause) -> bool| -> Vec<_> {
            let chosen = self
                .clauses
                .iter()
                .enumerate()
                .filter(|(position, clause)| is_chosen(Some(*position), clause));
            chosen.map(|(_, clause)| Arc::clone(clause)).collect()
        };
        // Cedar skips a policy that fails, which would let a broken `forbid` allow the call.
        if !failed.is_empty() {
            return Ok(Answer::Failed(those(&|position, _| failed.contains(&position))));
        }
        let mut applying =
            those(&|position, clause| clause.terms.is_none() || decisive.contains(&position));
        for clause in self.clauses.iter().filter(|_| decides) {
            let prefixes = clause.terms.as_ref().map_or(&[][..], |terms| &terms.path_prefixes);
            let Some(name) = PathPrefix::first_left(prefixes, facts.args) else {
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
            Answer::Forbidden(applying)
        } else if applying.is_empty() {
            Answer::NotPermitted
        } else {
            Answer::Permitted(applying)
        })
    }

    /// The conditional clauses that apply, or `None` if Cedar must evaluate them.
    pub(super) fn by_shortcut(&self, facts: &Facts<'_>, more: &More) -> Option<Positions> {
        if self.conditional.is_empty() {
            return Some(Vec::new());
        }
        let (mut given, mut holding) = (facts.given(&self.mentioned, &self.claims)?, Vec::new());
        match more {
            More::Nothing => {}
            More::Approved(is_approved) => given.approved = Some(*is_approved),
            More::Result(_) => return None,
        }
        for (position, clause) in self.clauses.iter().enumerate() {
            if let Some(terms) = &clause.terms
                && terms.shortcut.as_ref()?.holds(&given)?
            {
                holding.push(Some(position));
            }
        }
        Some(holding)
    }

    /// The conditional clauses that decided, and those that failed.
    pub(super) fn by_cedar(
        &self,
        facts: &Facts<'_>,
        more: More,
    ) -> Result<(Positions, Positions), Refusal> {
        if self.conditional.is_empty() {
            return Ok(Default::default());
        }
        let more = match more {
            More::Nothing => Vec::new(),
            More::Approved(flag) => vec![("approved", RestrictedExpression::new_bool(flag))],
            More::Result(result) => vec![("result", result)],
        };
        let request = facts.request(&self.mentioned, &self.claims, more)?;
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
