//! `diff`: how a policy change affects what each origin reaches, and the calls in an audit log.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use reachgate_core::cedar::{Applicability, Clause};
use reachgate_core::policy::Policy;
use reachgate_core::simulate::{RecordSource, ReplayReport, replay_log};
use serde::Serialize;
use serde_json::Value;

use super::reach::GrantIndex;
use super::{OriginReach, PolicyFile};

/// The result of `diff`.
#[derive(Serialize)]
pub struct DiffReport {
    version: u32,
    /// The origins whose reach differs.
    pub origins: Vec<ReachChange>,
    /// Descriptions of changes to the mode, capabilities, rules and assertions.
    pub other_changes: Vec<String>,
    pub audit: Option<ReplayReport>,
    /// Cedar files that both policies read. Changes to them cannot show in the comparison.
    pub shared_files: Vec<String>,
}

/// How the reach of one origin changes.
#[derive(Serialize)]
pub struct ReachChange {
    pub origin: String,
    pub gained: Vec<String>,
    pub lost: Vec<String>,
    /// Capabilities that are reached under both policies, but on different conditions.
    pub changed: Vec<ConditionChange>,
    /// The capabilities in `gained` that depend on conditions.
    pub on_conditions: Vec<String>,
}

/// A capability whose conditions change for an origin.
#[derive(Serialize)]
pub struct ConditionChange {
    pub capability: String,
    pub how: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
enum Reachability {
    Unconditional,
    Conditional,
    Undecided,
}

impl PolicyFile {
    /// Compares this policy with `new`. If there is a log, its calls are replayed against both.
    pub fn compare(
        &self,
        new: &Self,
        log: Option<RecordSource<'_>>,
    ) -> std::io::Result<DiffReport> {
        let [before, after] =
            [self, new].map(|file| file.compute_reach(&GrantIndex::new(&file.enforced)));
        let mut names: Vec<&str> = after.iter().map(|reach| reach.origin.as_str()).collect();
        names.extend(
            before
                .iter()
                .map(|reach| reach.origin.as_str())
                .filter(|name| after.iter().all(|reach| reach.origin != *name)),
        );
        let [old_index, new_index] = [self, new].map(|file| index_conditions(&file.enforced));
        let difference = |origin: &str| {
            let [before, after] = [&before, &after]
                .map(|all| reach_by_capability(all.iter().find(|reach| reach.origin == origin)));
            let only = |one: &BTreeMap<&str, Reachability>,
                        other: &BTreeMap<&str, Reachability>|
             -> Vec<String> {
                one.keys()
                    .filter(|name| !other.contains_key(*name))
                    .map(|name| (*name).to_owned())
                    .collect()
            };
            let is_reached_caller = |caller: &str| {
                caller == origin || before.keys().any(|name| name.split('/').next() == Some(caller))
            };
            let is_usable = |clause: &&&Clause| {
                clause.applies_for(origin) != Applicability::Never
                    && clause.capabilities.iter().any(|own| before.contains_key(&**own))
                    && (clause.callers.as_ref()).is_none_or(|callers| {
                        callers.iter().any(|caller| is_reached_caller(caller))
                    })
            };
            let changed = before.iter().filter_map(|(name, was)| {
                let conditions = |index: &ConditionIndex<'_>| -> BTreeSet<String> {
                    let own = index.get(name).into_iter().flatten().filter(is_usable);
                    own.map(|clause| {
                        format!("{:?} {}", clause.callers, clause.describe_conditions())
                    })
                    .collect()
                };
                let how = match (was, after.get(name)?) {
                    (Reachability::Undecided, _) | (_, Reachability::Undecided) => {
                        "too many chains to tell"
                    }
                    (Reachability::Unconditional, Reachability::Conditional) => {
                        "it now has conditions"
                    }
                    (Reachability::Conditional, Reachability::Unconditional) => {
                        "it no longer has conditions"
                    }
                    (Reachability::Conditional, _)
                        if conditions(&old_index) != conditions(&new_index) =>
                    {
                        "the conditions have changed"
                    }
                    _ => return None,
                };
                Some(ConditionChange { capability: (*name).to_owned(), how })
            });
            let (gained, lost, changed) =
                (only(&after, &before), only(&before, &after), changed.collect::<Vec<_>>());
            let on_conditions = gained
                .iter()
                .filter(|name| after.get(name.as_str()) != Some(&Reachability::Unconditional))
                .cloned()
                .collect();
            (gained.len() + lost.len() + changed.len() > 0).then(|| ReachChange {
                origin: origin.to_owned(),
                gained,
                lost,
                changed,
                on_conditions,
            })
        };
        Ok(DiffReport {
            version: 1,
            origins: names.into_iter().filter_map(difference).collect(),
            other_changes: self.other_changes(new),
            audit: log.map(|log| replay_log(Some(&self.policy), &new.policy, log)).transpose()?,
            shared_files: self.shared_files(new),
        })
    }

    fn shared_files(&self, new: &Self) -> Vec<String> {
        let canonical = |path: &std::path::PathBuf| path.canonicalize().ok();
        let old: Vec<_> = self.policy.cedar_files.iter().filter_map(canonical).collect();
        let shared = new
            .policy
            .cedar_files
            .iter()
            .filter(|path| canonical(path).is_some_and(|path| old.contains(&path)));
        shared.map(|path| path.display().to_string()).collect()
    }

    fn other_changes(&self, new: &Self) -> Vec<String> {
        let mode = |file: &Self| if file.is_observing() { "observe" } else { "enforce" };
        let mut changes = Vec::new();
        if mode(self) != mode(new) {
            changes.push(format!("the mode changed from `{}` to `{}`", mode(self), mode(new)));
        }
        let named = |file: &Self| -> BTreeMap<String, Value> {
            let capabilities = file.policy.capabilities().iter().map(|capability| {
                let reply_when = capability.reply_when.as_ref().map(|when| when.to_json());
                let definition = serde_json::json!([
                    capability.method(),
                    capability.matches,
                    capability.effect.as_str(),
                    capability.schema(),
                    reply_when,
                    capability.redact,
                    capability.linger,
                    capability.stub
                ]);
                (format!("the capability `{}`", capability.name), definition)
            });
            let items = [("rules", "rule"), ("assert_never", "assertion")].into_iter().flat_map(
                |(key, noun)| {
                    file.items(key).iter().filter_map(move |item| {
                        Some((
                            format!("the {noun} `{}`", item.get("name")?.text().ok()?),
                            item.to_json(),
                        ))
                    })
                },
            );
            capabilities.chain(items).collect()
        };
        let (before, after) = (named(self), named(new));
        changes.extend(
            before
                .keys()
                .filter(|name| !after.contains_key(*name))
                .map(|name| format!("{name} was removed")),
        );
        changes.extend(after.iter().filter_map(|(name, now)| match before.get(name) {
            None => Some(format!("{name} is new")),
            Some(was) => (was != now).then(|| format!("{name} has changed")),
        }));
        changes
    }
}

type ConditionIndex<'a> = HashMap<&'a str, Vec<&'a Clause>>;

/// Indexes the conditional clauses by each capability that they allow or have in `onward`.
fn index_conditions(policy: &Policy) -> ConditionIndex<'_> {
    let mut index = ConditionIndex::new();
    for clause in policy.authorizer.clauses.iter().filter(|clause| clause.is_conditional()) {
        let names = clause.capabilities.iter().chain(clause.onward.iter());
        for name in names {
            index.entry(name).or_default().push(clause);
        }
    }
    index
}

fn reach_by_capability(reach: Option<&OriginReach>) -> BTreeMap<&str, Reachability> {
    let lists = reach.into_iter().flat_map(|reach| {
        [
            (&reach.reaches, Reachability::Unconditional),
            (&reach.on_conditions, Reachability::Conditional),
            (&reach.undecided, Reachability::Undecided),
        ]
    });
    lists.flat_map(|(names, reach)| names.iter().map(move |name| (name.as_str(), reach))).collect()
}
