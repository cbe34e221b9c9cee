//! `diff`: what a change of the file does to each origin, and to the calls of a log.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use serde_json::Value;

use super::reach::Map;
use super::retrial::{Doubt, Retrial, Retried, UNKNOWN_AGENT};
use super::{Log, OriginReach, PolicyFile};
use crate::audit::{Decision, Record};
use crate::config::Config;
use crate::policy::Applies;
use crate::refusal::Code;

/// Past this many kinds of call, more are counted and not told apart.
const MOST_KINDS: usize = 1000;
const EXAMPLES: usize = 5;

#[derive(Serialize)]
pub struct Comparison {
    version: u32,
    /// Those whose reach differs.
    pub origins: Vec<Difference>,
    /// To the mode, capabilities, rules and assertions, in words.
    pub other_changes: Vec<String>,
    pub audit: Option<Recorded>,
}

#[derive(Serialize)]
pub struct Difference {
    pub origin: String,
    pub gained: Vec<String>,
    pub lost: Vec<String>,
    /// Reached under both files, on other terms.
    pub changed: Vec<Changed>,
    /// Those of `gained` that depend on conditions.
    pub on_conditions: Vec<String>,
}

#[derive(Serialize)]
pub struct Changed {
    pub capability: String,
    pub how: &'static str,
}

#[derive(Default, Serialize)]
pub struct Recorded {
    pub calls: usize,
    pub different: usize,
    pub shifts: Vec<Shift>,
    /// How many calls could not be decided again, by reason.
    pub unsure: BTreeMap<Doubt, usize>,
}

/// Calls of one chain and capability that change in one way.
#[derive(Serialize)]
pub struct Shift {
    pub chain: Vec<String>,
    pub capability: String,
    pub before: Decision,
    pub after: Decision,
    /// Of whichever of the two is a refusal, and of the later if both are.
    pub code: Option<Code>,
    pub cause: Option<String>,
    pub count: usize,
    /// The ids of the first few.
    pub calls: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Sure,
    Conditional,
    Undecided,
}

impl PolicyFile {
    pub fn compare(&self, new: &Self, log: Option<Log<'_>>) -> std::io::Result<Comparison> {
        let [before, after] = [self, new].map(|file| file.reach(&Map::of(&file.enforced)));
        let mut names: Vec<&str> = after.iter().map(|reach| reach.origin.as_str()).collect();
        names.extend(
            before
                .iter()
                .map(|reach| reach.origin.as_str())
                .filter(|name| after.iter().all(|reach| reach.origin != *name)),
        );
        let [old_terms, new_terms] = [self, new].map(|file| terms(&file.enforced));
        let difference = |origin: &str| {
            let [before, after] = [&before, &after]
                .map(|all| by_capability(all.iter().find(|reach| reach.origin == origin)));
            let only =
                |one: &BTreeMap<&str, Reach>, other: &BTreeMap<&str, Reach>| -> Vec<String> {
                    one.keys()
                        .filter(|name| !other.contains_key(*name))
                        .map(|name| (*name).to_owned())
                        .collect()
                };
            let changed = before.iter().filter_map(|(name, was)| {
                let conditions = |terms: &Terms<'_>| -> BTreeSet<String> {
                    let own = terms
                        .get(name)
                        .into_iter()
                        .flatten()
                        .filter(|clause| clause.applies_for(origin) != Applies::Never);
                    own.map(|clause| {
                        format!(
                            "{:?} {:?}",
                            clause.callers,
                            clause
                                .condition()
                                .map(|text| text.split_whitespace().collect::<Vec<_>>())
                        )
                    })
                    .collect()
                };
                let how = match (was, after.get(name)?) {
                    (Reach::Undecided, _) | (_, Reach::Undecided) => "too many chains to tell",
                    (Reach::Sure, Reach::Conditional) => "now only on conditions",
                    (Reach::Conditional, Reach::Sure) => "now without conditions",
                    (Reach::Conditional, _) if conditions(&old_terms) != conditions(&new_terms) => {
                        "on other conditions"
                    }
                    _ => return None,
                };
                Some(Changed { capability: (*name).to_owned(), how })
            });
            let (gained, lost, changed) =
                (only(&after, &before), only(&before, &after), changed.collect::<Vec<_>>());
            let on_conditions = gained
                .iter()
                .filter(|name| after.get(name.as_str()) != Some(&Reach::Sure))
                .cloned()
                .collect();
            (gained.len() + lost.len() + changed.len() > 0).then(|| Difference {
                origin: origin.to_owned(),
                gained,
                lost,
                changed,
                on_conditions,
            })
        };
        Ok(Comparison {
            version: 1,
            origins: names.into_iter().filter_map(difference).collect(),
            other_changes: self.other_changes(new),
            audit: log.map(|log| decide_again(Some(&self.config), &new.config, log)).transpose()?,
        })
    }

    fn other_changes(&self, new: &Self) -> Vec<String> {
        let mode = |file: &Self| if file.is_observing() { "observe" } else { "enforce" };
        let mut changes: Vec<String> = (mode(self) != mode(new))
            .then(|| format!("the mode was `{}`, and is `{}`", mode(self), mode(new)))
            .into_iter()
            .collect();
        let named = |file: &Self| -> BTreeMap<String, Value> {
            let capabilities = file.config.capabilities().iter().map(|capability| {
                let reply_when = capability.reply_when.as_ref().map(|when| when.to_json());
                let meaning = serde_json::json!([
                    capability.method(),
                    capability.matches,
                    capability.effect.as_str(),
                    capability.schema(),
                    reply_when
                ]);
                (format!("the capability `{}`", capability.name), meaning)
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
                .map(|name| format!("{name} is gone")),
        );
        changes.extend(after.iter().filter_map(|(name, now)| match before.get(name) {
            None => Some(format!("{name} is new")),
            Some(was) => (was != now).then(|| format!("{name} has changed")),
        }));
        changes
    }
}

type Terms<'a> = HashMap<&'a str, Vec<&'a crate::policy::Clause>>;

/// The clauses with conditions, by capability.
fn terms(config: &Config) -> Terms<'_> {
    let mut terms = Terms::new();
    for clause in config.policy.clauses.iter().filter(|clause| clause.is_conditional()) {
        clause.capabilities.iter().for_each(|name| terms.entry(name).or_default().push(clause));
    }
    terms
}

fn by_capability(reach: Option<&OriginReach>) -> BTreeMap<&str, Reach> {
    let lists = reach.into_iter().flat_map(|reach| {
        [
            (&reach.reaches, Reach::Sure),
            (&reach.on_conditions, Reach::Conditional),
            (&reach.undecided, Reach::Undecided),
        ]
    });
    lists.flat_map(|(names, reach)| names.iter().map(move |name| (name.as_str(), reach))).collect()
}

struct Ruled {
    decision: Decision,
    refusal: Option<(Code, String)>,
    capability: Option<String>,
}

/// `Ok(None)` for a record that no policy decides.
fn ruled(retried: Retried) -> Result<Option<Ruled>, Doubt> {
    let refused = |cause: &str| {
        Ok(Some(Ruled {
            decision: Decision::Deny,
            refusal: Some((Code::NotAllowed, cause.to_owned())),
            capability: None,
        }))
    };
    match retried {
        Retried::Beside => Ok(None),
        Retried::Unreadable(UNKNOWN_AGENT) => refused("the file does not have this agent"),
        Retried::Orphaned(None) => refused("a call that led to it is refused"),
        Retried::Orphaned(Some(doubt))
        | Retried::Unreadable(doubt)
        | Retried::Decided { doubt: Some(doubt), .. } => Err(doubt),
        Retried::Decided { decided, .. } => Ok(Some(Ruled {
            decision: decided.decision,
            capability: decided
                .sighting
                .capability()
                .map(|capability| capability.name().to_owned()),
            refusal: decided.refusal.as_ref().map(|refusal| {
                let rule = refusal.rule.as_ref().map(|rule| format!(" (rule `{rule}`)"));
                (refusal.code, format!("{}{}", refusal.cause, rule.unwrap_or_default()))
            }),
        })),
    }
}

/// Without `old`, each call of real use that was forwarded counts as allowed before.
pub(super) fn decide_again(
    old: Option<&Config>,
    new: &Config,
    log: Log<'_>,
) -> std::io::Result<Recorded> {
    let (mut old, mut new) = (old.map(Retrial::new), Retrial::new(new));
    let (mut recorded, mut kinds) = (Recorded::default(), HashMap::new());
    log(&mut |record: &Record| {
        let forwarded = || Ruled { decision: Decision::Allow, refusal: None, capability: None };
        let before = match &mut old {
            Some(old) => ruled(old.next(record)),
            None if record.fuzzing || record.decision.stops() => return,
            None => Ok(Some(forwarded())),
        };
        let (before, after) = match (before, ruled(new.next(record))) {
            (Ok(Some(before)), Ok(Some(after))) => (before, after),
            (Ok(None), _) | (_, Ok(None)) => return,
            (Err(doubt), _) | (_, Err(doubt)) => {
                recorded.calls += 1;
                return *recorded.unsure.entry(doubt).or_default() += 1;
            }
        };
        recorded.calls += 1;
        if before.decision == after.decision {
            return;
        }
        recorded.different += 1;
        let capability = after.capability.or(before.capability).unwrap_or_else(|| record.target());
        let (code, cause) = after.refusal.or(before.refusal).unzip();
        let kind = (
            record.chain.clone(),
            capability.clone(),
            before.decision.as_str(),
            after.decision.as_str(),
            code.map(Code::as_str),
        );
        if !kinds.contains_key(&kind) && kinds.len() < MOST_KINDS {
            kinds.insert(kind.clone(), recorded.shifts.len());
            let (chain, before, after) = (record.chain.clone(), before.decision, after.decision);
            recorded.shifts.push(Shift {
                chain,
                capability,
                before,
                after,
                code,
                cause,
                count: 0,
                calls: Vec::new(),
            });
        }
        if let Some(shift) =
            kinds.get(&kind).and_then(|position| recorded.shifts.get_mut(*position))
        {
            shift.count += 1;
            shift.calls.extend((shift.count <= EXAMPLES).then(|| record.call.clone()));
        }
    })?;
    recorded.shifts.sort_by_key(|shift| (!shift.after.stops(), std::cmp::Reverse(shift.count)));
    Ok(recorded)
}
