//! Evaluates calls against the grants and the Cedar files.

mod clause;
mod compile;
mod context;
mod diagnostics;
mod export;
mod fast_path;
mod grant;
mod schema;
mod slice;
#[cfg(test)]
mod tests;
mod untyped;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

pub use self::clause::{Applicability, Clause, ClauseSource};
pub use self::compile::Compiler;
pub use self::context::{Facts, fits_shape, to_cedar_decimal};
pub use self::export::{cedar_string, origin_condition, parenthesize};
pub use self::grant::Grant;
pub(crate) use self::grant::read_grants;
pub use self::schema::arguments as readable_arguments;
pub use self::slice::Slice;
use self::slice::{ExtraContext, SliceResult};
use crate::catalog::Catalog;
use crate::constraint::Constraint;
use crate::fast_hash::FastMap;
use crate::id::Name;
use crate::refusal::Refusal;
use crate::yaml::Diagnostic;

/// The compiled grants and Cedar policies, indexed by capability and caller.
#[derive(Default, Clone)]
pub struct Authorizer {
    /// The grants, in their order, and then the policies of the Cedar files.
    pub clauses: Vec<Arc<Clause>>,
    by_capability: FastMap<Name, Arc<Slices>>,
    /// Each capability's `reply_when`.
    reply_conditions: HashMap<Name, Arc<Slice>>,
}

/// The slices of one capability, by caller. Capabilities with the same clauses share them.
pub struct Slices {
    /// Each caller's slice, which includes the clauses that apply to any caller.
    by_caller: FastMap<Name, Arc<Slice>>,
    for_any_caller: Arc<Slice>,
    /// The constraints of all the clauses, for any caller.
    pub(crate) constraints: Vec<Constraint>,
}

impl Slices {
    pub fn for_caller(&self, caller: &str) -> &Arc<Slice> {
        self.by_caller.get(caller).unwrap_or(&self.for_any_caller)
    }
}

/// A refusal, and the policies behind it.
pub struct Denial {
    pub refusal: Refusal,
    pub clauses: Vec<Arc<Clause>>,
}

impl Authorizer {
    /// A policy with these clauses instead, and the same conditions on replies.
    pub(crate) fn with_clauses(
        &self,
        clauses: Vec<Arc<Clause>>,
        catalog: &Catalog,
    ) -> Result<Self, Diagnostic> {
        let mut relevant: FastMap<&Name, Vec<usize>> = FastMap::default();
        for (position, clause) in clauses.iter().enumerate() {
            for name in clause.capabilities.iter() {
                relevant.entry(name).or_default().push(position);
            }
        }
        // An amended policy keeps most of its slices, and Cedar is slow to build one.
        let addresses = |own: &[Arc<Clause>]| own.iter().map(Arc::as_ptr).collect::<Vec<_>>();
        let groups: FastMap<_, _> =
            self.by_capability.values().map(|group| (Arc::as_ptr(group), group)).collect();
        let earlier = groups.values().flat_map(|group| group.by_caller.values());
        let mut known_slices: FastMap<_, _> =
            earlier.map(|slice| (addresses(&slice.clauses), Arc::clone(slice))).collect();
        let mut slice = |mut positions: Vec<usize>| -> Result<_, Diagnostic> {
            positions.sort_unstable();
            let own: Vec<_> =
                positions.iter().filter_map(|position| clauses.get(*position)).cloned().collect();
            let key = addresses(&own);
            if let Some(slice) = known_slices.get(&key) {
                return Ok(Arc::clone(slice));
            }
            let slice = Arc::new(Slice::new(own, catalog).map_err(Diagnostic::new)?);
            known_slices.insert(key, Arc::clone(&slice));
            Ok(slice)
        };
        let mut by_clauses: FastMap<Vec<usize>, Vec<&Name>> = FastMap::default();
        for (name, positions) in relevant {
            by_clauses.entry(positions).or_default().push(name);
        }
        let mut by_capability = FastMap::default();
        for (positions, names) in by_clauses {
            let (mut own, mut common) = (FastMap::<&Name, Vec<usize>>::default(), Vec::new());
            let with_constraints = positions.iter().filter_map(|position| clauses.get(*position));
            let constraints =
                with_constraints.flat_map(|clause| clause.constraints.clone()).collect();
            for position in positions {
                match clauses.get(position).and_then(|clause| clause.callers.as_ref()) {
                    Some(callers) => {
                        for caller in callers {
                            own.entry(caller).or_default().push(position);
                        }
                    }
                    None => common.push(position),
                }
            }
            let by_caller = own
                .into_iter()
                .map(|(caller, own)| Ok((caller.clone(), slice([own, common.clone()].concat())?)));
            let by_caller = by_caller.collect::<Result<_, Diagnostic>>()?;
            let slices =
                Arc::new(Slices { by_caller, for_any_caller: slice(common)?, constraints });
            by_capability.extend(names.into_iter().map(|name| (name.clone(), Arc::clone(&slices))));
        }
        Ok(Self { clauses, by_capability, reply_conditions: self.reply_conditions.clone() })
    }

    /// Whether some arguments and some chain would let `caller` use `capability`.
    pub fn could_admit(&self, caller: &str, capability: &str) -> bool {
        self.slice(caller, capability).is_some_and(|slice| slice.has_permit)
    }

    /// Whether a `forbid` without conditions keeps `capability` from `caller`.
    pub fn forbids(&self, caller: &str, capability: &str) -> bool {
        let mut clauses = self.slice(caller, capability).into_iter().flat_map(|it| &it.clauses);
        clauses.any(|clause| !clause.is_permit && !clause.is_conditional())
    }

    /// Whether a condition on the call names a declared argument that `facts` lacks.
    pub(crate) fn reads_an_absent_argument(&self, facts: &Facts<'_>) -> bool {
        let slice = self.slice(facts.caller, &facts.capability.name);
        let mut constrained = slice.into_iter().flat_map(|slice| slice.constrained());
        constrained.any(|path| !facts.args.contains_key(path.root()))
            || schema::arguments(facts.capability).iter().any(|(name, ..)| {
                !facts.args.contains_key(name)
                    && slice.is_some_and(|slice| slice.mentioned.contains(name))
            })
    }

    /// Whether a condition on the call reads a claim that was not extracted from the user's JWT.
    pub(crate) fn reads_unextracted_claim(&self, facts: &Facts<'_>) -> bool {
        let (user, slice) = (&facts.chain.user, self.slice(facts.caller, &facts.capability.name));
        let mut claims = slice.into_iter().flat_map(|slice| &slice.claims);
        user.subject.is_some() && claims.any(|(name, ..)| !user.claims.contains_key(name))
    }

    /// Evaluates the call, and returns the permits that admit it or why it is denied.
    pub fn authorize(&self, facts: &Facts<'_>) -> Result<Vec<Arc<Clause>>, Box<Denial>> {
        let (caller, capability) = (facts.caller, &facts.capability.name);
        let deny = |cause: String, clauses| {
            Box::new(Denial { refusal: Refusal::not_allowed(cause), clauses })
        };
        let Some(slice) = self.slice(caller, capability) else {
            return Err(deny(format!("no grant allows `{capability}` to `{caller}`"), Vec::new()));
        };
        match slice
            .evaluate(facts, ExtraContext::Nothing)
            .map_err(|refusal| Denial { refusal, clauses: Vec::new() })?
        {
            SliceResult::Permitted(permits) => Ok(permits),
            SliceResult::Forbidden(forbids) => {
                Err(deny(format!("a policy forbids this call of `{capability}`"), forbids))
            }
            SliceResult::Failed(failed) => Err(deny(
                format!("a condition on `{capability}` could not be evaluated for this call"),
                failed,
            )),
            SliceResult::NotPermitted => {
                let permits: Vec<_> = self.permits(caller, capability).cloned().collect();
                let unmet: Option<Vec<_>> =
                    permits.iter().map(|it| it.unmet_constraint(facts)).collect();
                let cause = match unmet.as_deref() {
                    Some([first, ..]) => format!(
                        "`{caller}` may call `{capability}` only if `{}` is {}",
                        first.path,
                        first.requirement()
                    ),
                    _ => format!(
                        "this call does not meet the condition under which `{caller}` may call `{capability}`"
                    ),
                };
                Err(deny(cause, permits))
            }
        }
    }

    /// The permits that cover `caller` and `capability`, regardless of their conditions.
    pub fn permits(
        &self,
        caller: &str,
        capability: &str,
    ) -> impl Iterator<Item = &Arc<Clause>> + use<'_> {
        let clauses = self.slice(caller, capability).into_iter().flat_map(|slice| &slice.clauses);
        clauses.filter(|clause| clause.is_permit)
    }

    /// Whether a condition on these calls reads an attribute of this name.
    pub fn reads(&self, caller: &str, capability: &str, attribute: &str) -> bool {
        self.slice(caller, capability).is_some_and(|slice| {
            slice.mentioned.contains(attribute)
                || slice.constrained().any(|path| [path.root(), "args"].contains(&attribute))
        })
    }

    /// Whether the capability's `reply_when`, if it has one, holds for `result`.
    pub fn admits_reply(&self, facts: &Facts<'_>, result: &Value) -> bool {
        self.reply_conditions.get(&facts.capability.name).is_none_or(|slice| {
            let result = untyped::convert(result, &slice.mentioned);
            let outcome = result.map(|result| slice.evaluate(facts, ExtraContext::Result(result)));
            matches!(outcome, Some(Ok(SliceResult::Permitted(_))))
        })
    }

    /// The values that the conditions on a capability compare with.
    pub fn constants(&self, capability: &str) -> impl Iterator<Item = &Value> {
        let relevant = self.clauses.iter().filter(move |clause| {
            clause.conditions.is_some() && clause.capabilities.contains(capability)
        });
        relevant.flat_map(|clause| &clause.conditions).flat_map(|conditions| &conditions.constants)
    }

    /// Whether any grant or Cedar policy reads an attribute of this name.
    pub fn mentions(&self, attribute: &str) -> bool {
        self.clauses
            .iter()
            .flat_map(|clause| &clause.conditions)
            .any(|conditions| conditions.mentioned.contains(attribute))
            || self
                .clauses
                .iter()
                .flat_map(|clause| &clause.constraints)
                .any(|it| [it.path.root(), "args"].contains(&attribute))
    }

    pub fn slices(&self, capability: &str) -> Option<&Arc<Slices>> {
        self.by_capability.get(capability)
    }

    pub fn slice(&self, caller: &str, capability: &str) -> Option<&Arc<Slice>> {
        Some(self.slices(capability)?.for_caller(caller))
    }
}

/// A rule's `when`.
pub struct Condition(Slice);

impl Condition {
    /// Evaluates an assertion's condition, with `context.approved` set to `is_approved`. `None` if
    /// it cannot be evaluated for this call.
    pub(crate) fn holds_with_approval(&self, facts: &Facts<'_>, is_approved: bool) -> Option<bool> {
        match self.0.evaluate(facts, ExtraContext::Approved(is_approved)).ok()? {
            SliceResult::Failed(_) => None,
            outcome => Some(matches!(outcome, SliceResult::Permitted(_))),
        }
    }

    pub fn constants(&self) -> impl Iterator<Item = &Value> {
        self.0.constants()
    }

    /// See [`Clause::like_patterns`].
    pub fn like_patterns(&self) -> impl Iterator<Item = &(String, String)> {
        self.0.clauses.iter().flat_map(|clause| clause.like_patterns())
    }

    pub fn mentions(&self, attribute: &str) -> bool {
        self.0.mentioned.contains(attribute)
    }

    pub fn holds(&self, facts: &Facts<'_>) -> Result<bool, Refusal> {
        match self.0.evaluate(facts, ExtraContext::Nothing)? {
            SliceResult::Permitted(_) => Ok(true),
            SliceResult::NotPermitted | SliceResult::Forbidden(_) => Ok(false),
            SliceResult::Failed(_) => {
                Err(Refusal::not_allowed("a rule's condition could not be evaluated for this call"))
            }
        }
    }
}
