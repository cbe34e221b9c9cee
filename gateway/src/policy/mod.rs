//! Evaluates calls against the grants and the Cedar files.

mod clause;
mod compile;
mod context;
mod diagnostics;
mod export;
mod schema;
mod shortcut;
mod slice;
#[cfg(test)]
mod tests;
mod untyped;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

pub(crate) use self::clause::{Applies, Clause, Written};
pub(crate) use self::compile::Compiler;
pub(crate) use self::context::{Facts, decimal, fits_shape};
pub(crate) use self::export::{enclosed, origin_among, text_in_cedar};
pub(crate) use self::schema::arguments as readable_arguments;
pub(crate) use self::slice::Slice;
use self::slice::{Answer, More};
use crate::config::{Catalog, Name};
use crate::refusal::Refusal;
use crate::table::Table;
use crate::yaml::Problem;

/// The compiled grants and Cedar policies, indexed by capability and caller.
#[derive(Default, Clone)]
pub(crate) struct Policy {
    /// The grants, in their order, and then the policies of the Cedar files.
    pub(crate) clauses: Vec<Arc<Clause>>,
    by_capability: Table<Name, Arc<Slices>>,
    /// Each capability's `reply_when`.
    on_replies: HashMap<Name, Arc<Slice>>,
}

/// The slices of one capability, by caller. Capabilities with the same clauses share them.
pub(crate) struct Slices {
    /// Each caller's slice, which includes the clauses that apply to any caller.
    by_caller: Table<Name, Arc<Slice>>,
    for_anyone: Arc<Slice>,
}

impl Slices {
    pub(crate) fn of(&self, caller: &str) -> &Arc<Slice> {
        self.by_caller.get(caller).unwrap_or(&self.for_anyone)
    }
}

/// A refusal, and the policies behind it.
pub(crate) struct Denial {
    pub(crate) refusal: Refusal,
    pub(crate) clauses: Vec<Arc<Clause>>,
}

impl Policy {
    /// A policy with these clauses instead, and the same conditions on replies.
    pub(crate) fn with(
        &self,
        clauses: Vec<Arc<Clause>>,
        catalog: &Catalog,
    ) -> Result<Self, Problem> {
        let mut about: Table<&Name, Vec<usize>> = Table::default();
        for (position, clause) in clauses.iter().enumerate() {
            for name in clause.capabilities.iter() {
                about.entry(name).or_default().push(position);
            }
        }
        // An amended policy keeps most of its slices, and Cedar is slow to build one.
        let addresses = |own: &[Arc<Clause>]| own.iter().map(Arc::as_ptr).collect::<Vec<_>>();
        let groups: Table<_, _> =
            self.by_capability.values().map(|group| (Arc::as_ptr(group), group)).collect();
        let earlier = groups.values().flat_map(|group| group.by_caller.values());
        let mut known_slices: Table<_, _> =
            earlier.map(|slice| (addresses(&slice.clauses), Arc::clone(slice))).collect();
        let mut slice = |mut positions: Vec<usize>| -> Result<_, Problem> {
            positions.sort_unstable();
            let own: Vec<_> =
                positions.iter().filter_map(|position| clauses.get(*position)).cloned().collect();
            let key = addresses(&own);
            if let Some(slice) = known_slices.get(&key) {
                return Ok(Arc::clone(slice));
            }
            let slice = Arc::new(Slice::of(own, catalog).map_err(Problem::new)?);
            known_slices.insert(key, Arc::clone(&slice));
            Ok(slice)
        };
        let mut alike: Table<Vec<usize>, Vec<&Name>> = Table::default();
        for (name, positions) in about {
            alike.entry(positions).or_default().push(name);
        }
        let mut by_capability = Table::default();
        for (positions, names) in alike {
            let (mut own, mut common) = (Table::<&Name, Vec<usize>>::default(), Vec::new());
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
            let by_caller = by_caller.collect::<Result<_, Problem>>()?;
            let slices = Arc::new(Slices { by_caller, for_anyone: slice(common)? });
            by_capability.extend(names.into_iter().map(|name| (name.clone(), Arc::clone(&slices))));
        }
        Ok(Self { clauses, by_capability, on_replies: self.on_replies.clone() })
    }

    /// Whether some arguments and some chain would let `caller` use `capability`.
    pub(crate) fn could_admit(&self, caller: &str, capability: &str) -> bool {
        self.slice(caller, capability).is_some_and(|slice| slice.has_permit)
    }

    /// Whether a `forbid` without conditions keeps `capability` from `caller`.
    pub(crate) fn forbids(&self, caller: &str, capability: &str) -> bool {
        let mut clauses = self.slice(caller, capability).into_iter().flat_map(|it| &it.clauses);
        clauses.any(|clause| !clause.is_permit && !clause.is_conditional())
    }

    /// Whether a condition on the call names a declared argument that `facts` lacks.
    pub(crate) fn reads_an_absent_argument(&self, facts: &Facts<'_>) -> bool {
        let slice = self.slice(facts.caller, &facts.capability.name);
        schema::arguments(facts.capability).iter().any(|(name, ..)| {
            !facts.args.contains_key(name)
                && slice.is_some_and(|slice| slice.mentioned.contains(name))
        })
    }

    /// Whether a condition on the call reads a claim that was not extracted from the user's JWT.
    pub(crate) fn reads_an_unseen_claim(&self, facts: &Facts<'_>) -> bool {
        let (user, slice) = (&facts.chain.user, self.slice(facts.caller, &facts.capability.name));
        let mut claims = slice.into_iter().flat_map(|slice| &slice.claims);
        user.subject.is_some() && claims.any(|(name, ..)| !user.claims.contains_key(name))
    }

    /// Evaluates the call, and returns the permits that admit it or why it is denied.
    pub(crate) fn authorize(&self, facts: &Facts<'_>) -> Result<Vec<Arc<Clause>>, Denial> {
        let (caller, capability) = (facts.caller, &facts.capability.name);
        let deny =
            |cause: String, clauses| Denial { refusal: Refusal::not_allowed(cause), clauses };
        let Some(slice) = self.slice(caller, capability) else {
            return Err(deny(format!("no grant allows `{capability}` to `{caller}`"), Vec::new()));
        };
        match slice
            .evaluate(facts, More::Nothing)
            .map_err(|refusal| Denial { refusal, clauses: Vec::new() })?
        {
            Answer::Permitted(permits) => Ok(permits),
            Answer::Forbidden(forbids) => {
                Err(deny(format!("a policy forbids this call of `{capability}`"), forbids))
            }
            Answer::Failed(failed) => Err(deny(
                format!("a condition on `{capability}` could not be evaluated for this call"),
                failed,
            )),
            Answer::NotPermitted => {
                let cause = format!(
                    "this call does not meet the condition under which `{caller}` may call `{capability}`"
                );
                Err(deny(cause, self.permits(caller, capability).cloned().collect()))
            }
        }
    }

    /// The permits that cover `caller` and `capability`, regardless of their conditions.
    pub(crate) fn permits(
        &self,
        caller: &str,
        capability: &str,
    ) -> impl Iterator<Item = &Arc<Clause>> + use<'_> {
        let clauses = self.slice(caller, capability).into_iter().flat_map(|slice| &slice.clauses);
        clauses.filter(|clause| clause.is_permit)
    }

    /// Whether a condition on these calls reads an attribute of this name.
    pub(crate) fn reads(&self, caller: &str, capability: &str, word: &str) -> bool {
        self.slice(caller, capability).is_some_and(|slice| slice.mentioned.contains(word))
    }

    /// Whether the capability's `reply_when`, if it has one, holds for `result`.
    pub(crate) fn admits_reply(&self, facts: &Facts<'_>, result: &Value) -> bool {
        self.on_replies.get(&facts.capability.name).is_none_or(|slice| {
            let result = untyped::convert(result, &slice.mentioned);
            let answer = result.map(|result| slice.evaluate(facts, More::Result(result)));
            matches!(answer, Some(Ok(Answer::Permitted(_))))
        })
    }

    /// The values that the conditions on a capability compare with.
    pub(crate) fn constants(&self, capability: &str) -> impl Iterator<Item = &Value> {
        let about = self.clauses.iter().filter(move |clause| {
            clause.terms.is_some() && clause.capabilities.contains(capability)
        });
        about.flat_map(|clause| &clause.terms).flat_map(|terms| &terms.constants)
    }

    /// Whether any grant or Cedar policy reads an attribute of this name.
    pub(crate) fn mentions(&self, word: &str) -> bool {
        self.clauses.iter().flat_map(|clause| &clause.terms).any(|terms| terms.words.contains(word))
    }

    pub(crate) fn slices(&self, capability: &str) -> Option<&Arc<Slices>> {
        self.by_capability.get(capability)
    }

    pub(crate) fn slice(&self, caller: &str, capability: &str) -> Option<&Arc<Slice>> {
        Some(self.slices(capability)?.of(caller))
    }
}

/// A rule's `when`.
pub(crate) struct Condition(Slice);

impl Condition {
    /// Evaluates an assertion's condition, with `context.approved` set to `is_approved`. `None` if
    /// it cannot be evaluated for this call.
    pub(crate) fn holds_if(&self, facts: &Facts<'_>, is_approved: bool) -> Option<bool> {
        match self.0.evaluate(facts, More::Approved(is_approved)).ok()? {
            Answer::Failed(_) => None,
            answer => Some(matches!(answer, Answer::Permitted(_))),
        }
    }

    pub(crate) fn constants(&self) -> impl Iterator<Item = &Value> {
        self.0.constants()
    }

    pub(crate) fn mentions(&self, word: &str) -> bool {
        self.0.mentioned.contains(word)
    }

    pub(crate) fn holds(&self, facts: &Facts<'_>) -> Result<bool, Refusal> {
        match self.0.evaluate(facts, More::Nothing)? {
            Answer::Permitted(_) => Ok(true),
            Answer::NotPermitted | Answer::Forbidden(_) => Ok(false),
            Answer::Failed(_) => {
                Err(Refusal::not_allowed("a rule's condition could not be evaluated for this call"))
            }
        }
    }
}
