//! Finds the smallest change to the file that closes a breach and keeps benign calls and tests
//! passing.

mod benign;
mod proposals;

use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

pub use self::benign::Benign;
pub(super) use self::benign::Forbidden;
use self::proposals::{Proposal, Proposer};
use super::check::{comes_true, is_within_reach, witness};
use super::reach::Map;
use super::way::Way;
use super::{PolicyFile, cases, retrial};
use crate::config::{Assertion, Config, Never};
use crate::json::Object;
use crate::lab::{EndUser, Step};
use crate::rules::{By, Kind, Rule};
use crate::yaml::{Draft, Node, Source};

/// A breach that a campaign found.
pub struct Hole<'a> {
    pub assertion: &'a str,
    pub origin: &'a str,
    pub user: EndUser,
    /// Each hop's capability and arguments, which may be redacted.
    pub path: Vec<(&'a str, &'a Object)>,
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
    pub fn told(&self) -> String {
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
    pub fn lines(&self) -> Vec<String> {
        let of = |edit: &Edit| {
            let (old, new) = (
                edit.remove.iter().map(|line| format!("- {line}")),
                edit.add.iter().map(|line| format!("+ {line}")),
            );
            [format!("@ {}", edit.place)].into_iter().chain(old).chain(new).collect::<Vec<_>>()
        };
        self.edits.iter().flat_map(of).collect()
    }
}

impl Hole<'_> {
    /// Rebuilds the chain of calls, with placeholders for redacted arguments.
    pub(super) fn way(&self, config: &Config) -> Option<Way> {
        let step = |(name, args): &(&str, &Object)| {
            let capability = config.catalog.capability(name)?;
            let mut step = Step::of(capability, Object::clone(args));
            retrial::stand_in(config, capability, &mut step);
            Some(step)
        };
        Some(Way {
            origin: self.origin.to_owned(),
            user: self.user.clone(),
            steps: self.path.iter().map(step).collect::<Option<_>>()?,
        })
    }
}

impl PolicyFile {
    /// Tries the proposals from the smallest up, and returns the first that closes the breach and
    /// breaks nothing. It prefers one that leaves no other path open.
    pub(super) fn mend(
        &self,
        map: &Map<'_>,
        assertion: &Assertion,
        way: &Way,
        benign: &Benign,
        is_closed: &dyn Fn(&Arc<Config>) -> bool,
    ) -> Option<Fix> {
        let capability =
            |step: &Step| self.enforced.endpoint(&step.agent)?.capability_for(&step.call);
        let path = way.steps.iter().map(capability).collect::<Option<Vec<_>>>()?;
        let is_reach = matches!(assertion.never, Never::Reach);
        let closes = |config: &Arc<Config>| {
            let passes = || {
                way.end_of(&way.walk_afresh(config)).is_some_and(|last| comes_true(assertion, last))
            };
            !(is_reach && (passes() || witness(config, assertion, &way.origin, &path).is_ok()))
                && is_closed(config)
        };
        let passing = benign.passing(&self.enforced, true);
        let tests: Vec<_> = self
            .enforced
            .tests
            .iter()
            .filter(|case| cases::run(case, &self.enforced).passed)
            .collect();
        let fix = |summary, edits, config: &Config| Fix {
            summary,
            edits,
            benign_calls: passing.len(),
            tests: tests.len(),
            leaves_other_paths: is_reach
                && !assertion.has_condition()
                && is_within_reach(&map.after(config), assertion, &way.origin),
        };
        if closes(&self.enforced) {
            // The enforced policy already stops this chain. Unless observe mode let it through, the
            // breach cannot be reproduced here, so no fix can be verified.
            let place = self
                .root
                .place_of("mode")
                .filter(|_| self.is_observing() && passing == benign.passing(&self.config, true))?;
            let edit = Edit {
                place: place.to_string(),
                remove: Some("mode: observe".to_owned()),
                add: vec!["mode: enforce".to_owned()],
            };
            return Some(fix("Enforce the policy".to_owned(), vec![edit], &self.enforced));
        }
        let mut partial = None;
        for proposal in (Proposer { file: self, map, assertion, way, path: &path }).all() {
            let Some(config) = self.amended(&proposal) else { continue };
            let mut rules = self.enforced.rules.iter().zip(&config.rules);
            if rules.all(|(old, new)| is_as_strict(new, old))
                && closes(&config)
                && tests.iter().all(|case| cases::run(case, &config).passed)
                && benign.passing(&config, false).is_superset(&passing)
            {
                let fix = fix(proposal.summary.clone(), self.edits(&proposal), &config);
                if !fix.leaves_other_paths {
                    return Some(fix);
                }
                partial.get_or_insert(fix);
            }
        }
        partial
    }

    /// Applies a proposal by parsing the same YAML that the user is shown.
    fn amended(&self, proposal: &Proposal) -> Option<Arc<Config>> {
        let mut config = self.enforced.variant();
        for (position, items) in proposal.changes.iter().rev() {
            let text = Draft::verbatim(&Value::Array(items.clone())).flow();
            config
                .replace(
                    proposal.section,
                    *position,
                    Node::parse(&Source::new("the fix", &text)).ok()?,
                    &self.variables,
                )
                .ok()?;
        }
        Some(Arc::new(config))
    }

    fn edits(&self, proposal: &Proposal) -> Vec<Edit> {
        let (key, line) =
            (proposal.section.key(), |item: &Value| format!("- {}", Draft::verbatim(item).flow()));
        let edit = |(position, items): &(usize, Vec<Value>)| match (
            self.items(key).get(*position),
            self.root.place_of(key),
        ) {
            (Some(old), _) => Edit {
                place: old.place().to_string(),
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
                        self.source.name(),
                        self.source.text().lines().count() + 1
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
    let had = |by: &By| {
        old.by.contains(by)
            || (matches!(by, By::Origin | By::Subject) && old.by.contains(&By::Task))
    };
    new.by.iter().all(had)
        && match (&new.kind, &old.kind) {
            (Kind::Budget(new), Kind::Budget(old)) => new.limit <= old.limit && new.per >= old.per,
            (Kind::Rate(new), Kind::Rate(old)) => new.limit <= old.limit && new.per >= old.per,
            (Kind::Conflict(new), Kind::Conflict(old)) => new.within >= old.within,
            (Kind::NotAfter(new), Kind::NotAfter(old)) => new.within >= old.within,
            _ => true,
        }
}
