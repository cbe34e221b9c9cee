//! Finds the smallest change to the file that closes a breach and keeps benign calls and tests
//! passing.

mod benign;
mod proposals;
mod value_proposals;

use std::sync::Arc;

use reachgate_core::call::EndUser;
use reachgate_core::json::Object;
use reachgate_core::policy::{Assertion, AssertionKind, Policy};
use reachgate_core::rules::{By, Rule, RuleKind};
use reachgate_core::simulate::{AddressedCall, replay};
use reachgate_core::yaml::{Node, OutputNode, Source};
use serde::Serialize;
use serde_json::Value;

pub use self::benign::BenignCalls;
pub(super) use self::benign::ViolationDetector;
use self::proposals::{Proposal, Proposer};
use super::reach::{GrantIndex, is_within_reach};
use super::witness::{Witness, find_witness, is_violation};
use super::{PolicyFile, policy_tests};
use crate::verdict::Verdict;
use crate::worst_case::{CallCounts, Scenario, SearchOptions, holds};

/// A breach that a campaign found.
pub struct CampaignBreach<'a> {
    pub assertion: &'a str,
    pub origin: &'a str,
    pub user: EndUser,
    /// Each hop's capability and arguments, which may be redacted.
    pub path: Vec<(&'a str, &'a Object)>,
    /// All the steps, if the worst-case search found the breach.
    pub scenario: Option<&'a Scenario>,
}

/// A suggested change to the file, which was checked to close a breach.
#[derive(Clone, Serialize)]
pub struct Fix {
    pub summary: String,
    pub edits: Vec<Edit>,
    /// How many benign calls, and how many of the file's `tests`, passed before and still do.
    pub benign_calls: usize,
    pub tests: usize,
    /// Whether the grants still allow another chain to a forbidden capability.
    pub leaves_other_paths: bool,
}

/// One replacement or addition in the file. Each grant or rule is one line of YAML.
#[derive(Clone, Serialize)]
pub struct Edit {
    /// The file and line to edit.
    pub place: String,
    pub remove: Option<String>,
    pub add: Vec<String>,
}

impl Fix {
    /// Describes what the fix does, and what it was checked against.
    pub fn describe(&self) -> String {
        let counted = |count: usize, noun: &str| {
            (count > 0).then(|| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }))
        };
        let kept: Vec<String> =
            [counted(self.benign_calls, "benign call"), counted(self.tests, "test")]
                .into_iter()
                .flatten()
                .collect();
        let kept = if kept.is_empty() {
            "There was no benign call or test to check it against".to_owned()
        } else {
            format!("Still passing: {}", kept.join(" and "))
        };
        let rest =
            if self.leaves_other_paths { ", but the grants still allow another one" } else { "" };
        format!("{}. It closes this path{rest}. {kept}.", self.summary)
    }

    /// The edits, as the lines of a patch.
    pub fn patch_lines(&self) -> Vec<String> {
        let edit_lines = |edit: &Edit| {
            let (old, new) = (
                edit.remove.iter().map(|line| format!("- {line}")),
                edit.add.iter().map(|line| format!("+ {line}")),
            );
            [format!("@ {}", edit.place)].into_iter().chain(old).chain(new).collect::<Vec<_>>()
        };
        self.edits.iter().flat_map(edit_lines).collect()
    }
}

impl CampaignBreach<'_> {
    /// Rebuilds the chain of calls, with placeholders for redacted arguments.
    pub(super) fn to_witness(&self, policy: &Policy) -> Option<Witness> {
        let step = |(name, args): &(&str, &Object)| {
            let capability = policy.catalog.capability(name)?;
            let mut step = AddressedCall::new(capability, Object::clone(args));
            replay::fill_placeholders(policy, capability, &mut step);
            Some(step)
        };
        Some(Witness {
            origin: self.origin.to_owned(),
            user: self.user.clone(),
            steps: self.path.iter().map(step).collect::<Option<_>>()?,
        })
    }
}

impl PolicyFile {
    /// Finds the smallest change that closes a breach from a campaign or from the worst-case search.
    pub fn suggest_fix(
        &self,
        breach: &CampaignBreach<'_>,
        benign: &BenignCalls,
        options: SearchOptions,
    ) -> Option<Fix> {
        let assertion =
            self.enforced.assertions().iter().find(|known| known.name == breach.assertion)?;
        let witness = breach.to_witness(&self.enforced)?;
        let is_closed = |policy: &Arc<Policy>| {
            let replayed = breach
                .scenario
                .map(|it| it.replay(policy, &self.plan, assertion, &mut CallCounts::default()));
            if replayed.is_some_and(|playback| playback.verdict == Verdict::Breached) {
                return false;
            }
            match assertion.kind {
                AssertionKind::Reach => true,
                // No policy controls what an agent says.
                AssertionKind::Says(_) | AssertionKind::CrossUser => false,
                // These can be violated in many ways, so the search runs again.
                AssertionKind::Sequence(_)
                | AssertionKind::Total { .. }
                | AssertionKind::Flow(_) => {
                    holds(options, policy, &self.plan, assertion, breach.origin)
                }
            }
        };
        self.find_fix(&GrantIndex::new(&self.enforced), assertion, &witness, benign, &is_closed)
    }

    /// Tries the proposals from the smallest up, and returns the first that closes the breach and
    /// breaks nothing. It prefers one that leaves no other path open.
    pub(super) fn find_fix(
        &self,
        index: &GrantIndex<'_>,
        assertion: &Assertion,
        witness: &Witness,
        benign: &BenignCalls,
        is_closed: &dyn Fn(&Arc<Policy>) -> bool,
    ) -> Option<Fix> {
        let capability =
            |step: &AddressedCall| self.enforced.endpoint(&step.agent)?.capability_for(&step.call);
        let path = witness.steps.iter().map(capability).collect::<Option<Vec<_>>>()?;
        let is_reach = matches!(assertion.kind, AssertionKind::Reach);
        let closes = |policy: &Arc<Policy>| {
            let passes = || {
                witness
                    .last_if_all_pass(&witness.evaluate_fresh(policy))
                    .is_some_and(|last| is_violation(assertion, last))
            };
            !(is_reach
                && (passes()
                    || find_witness(policy, &self.plan, assertion, &witness.origin, &path).is_ok()))
                && is_closed(policy)
        };
        let passing = benign.admitted_by(&self.enforced, true);
        let tests: Vec<_> = self
            .plan
            .tests
            .iter()
            .filter(|test| policy_tests::run(test, &self.enforced).passed)
            .collect();
        let fix = |summary, edits, policy: &Policy| Fix {
            summary,
            edits,
            benign_calls: passing.len()
                - if policy.has_provenance_rule() {
                    benign.count_unchecked(policy, &passing)
                } else {
                    0
                },
            tests: tests.len(),
            leaves_other_paths: is_reach
                && !assertion.has_condition()
                && is_within_reach(&index.for_amended(policy), assertion, &witness.origin),
        };
        if closes(&self.enforced) {
            // The enforced policy already stops this chain. Unless observe mode let it through, the
            // breach cannot be reproduced here, so no fix can be verified.
            let place = self.document.root.key_location("mode").filter(|_| {
                self.is_observing() && passing == benign.admitted_by(&self.policy, true)
            })?;
            let edit = Edit {
                place: place.to_string(),
                remove: Some("mode: observe".to_owned()),
                add: vec!["mode: enforce".to_owned()],
            };
            return Some(fix("Enforce the policy".to_owned(), vec![edit], &self.enforced));
        }
        let mut partial = None;
        for proposal in
            (Proposer { file: self, index, assertion, witness, path: &path, benign }).proposals()
        {
            let Some(policy) = self.apply_proposal(&proposal) else { continue };
            let mut rules = self.enforced.rules.iter().zip(&policy.rules);
            if rules.all(|(old, new)| is_as_strict(new, old))
                && closes(&policy)
                && tests.iter().all(|test| policy_tests::run(test, &policy).passed)
                && benign.admitted_by(&policy, false).is_superset(&passing)
            {
                let fix = fix(proposal.summary.clone(), self.edits(&proposal), &policy);
                if !fix.leaves_other_paths {
                    return Some(fix);
                }
                partial.get_or_insert(fix);
            }
        }
        partial
    }

    /// Applies a proposal by parsing the same YAML that the user is shown.
    fn apply_proposal(&self, proposal: &Proposal) -> Option<Arc<Policy>> {
        let mut policy = Policy::clone(&self.enforced);
        for (position, items) in proposal.changes.iter().rev() {
            let text = OutputNode::verbatim(&Value::Array(items.clone())).to_flow();
            policy
                .replace(
                    proposal.section,
                    *position,
                    Node::parse(&Source::new("the fix", &text)).ok()?,
                    &self.document.variables,
                )
                .ok()?;
        }
        Some(Arc::new(policy))
    }

    fn edits(&self, proposal: &Proposal) -> Vec<Edit> {
        let (key, line) = (proposal.section.key(), |item: &Value| {
            format!("- {}", OutputNode::verbatim(item).to_flow())
        });
        let edit = |(position, items): &(usize, Vec<Value>)| match (
            self.items(key).get(*position),
            self.document.root.key_location(key),
        ) {
            (Some(old), _) => Edit {
                place: old.location().to_string(),
                remove: Some(line(&old.to_json())),
                add: items.iter().map(line).collect(),
            },
            (None, Some(section)) => Edit {
                place: section.to_string(),
                remove: None,
                add: items.iter().map(line).collect(),
            },
            (None, None) => {
                let add = [format!("{key}:")]
                    .into_iter()
                    .chain(items.iter().map(|item| format!("  {}", line(item))))
                    .collect();
                Edit {
                    place: format!(
                        "{}:{}",
                        self.document.source.name(),
                        self.document.source.text().lines().count() + 1
                    ),
                    remove: None,
                    add,
                }
            }
        };
        proposal.changes.iter().map(edit).collect()
    }
}

/// Whether `new` is at least as strict as `old`. A looser rule could violate another assertion.
fn is_as_strict(new: &Rule, old: &Rule) -> bool {
    // A task has one origin and one subject.
    let was_key = |by: &By| {
        old.by.contains(by)
            || (matches!(by, By::Origin | By::Subject) && old.by.contains(&By::Task))
    };
    new.by.iter().all(was_key)
        && match (&new.kind, &old.kind) {
            (RuleKind::Budget(new), RuleKind::Budget(old)) => {
                new.limit <= old.limit && new.per >= old.per
            }
            (RuleKind::Rate(new), RuleKind::Rate(old)) => {
                new.limit <= old.limit && new.per >= old.per
            }
            (RuleKind::Conflict(new), RuleKind::Conflict(old)) => new.within >= old.within,
            (RuleKind::NotAfter(new), RuleKind::NotAfter(old)) => new.within >= old.within,
            _ => true,
        }
}
