//! The account of a decision that the console, `audit task` and `explain` all give: what stopped the
//! call, and then what had allowed each hop.

use serde::Serialize;

use crate::policy::Policy;
use crate::record::{Decision, Record};
use crate::refusal::{Obstacle, ObstacleKind};

/// One point of an account.
#[derive(Debug, Serialize)]
pub struct Ground {
    /// Whether it is what stopped the call. The others allowed a hop.
    pub stops: bool,
    /// A phrase such as "Refused by the rule `stock-rate`".
    pub heading: String,
    /// Each `file:line` that it is written at.
    pub at: Vec<String>,
    /// What is written there, unless the files have changed since and the record does not say.
    pub text: Option<String>,
    /// Whether the files are known to have changed, so that `at` may name other lines now.
    pub is_outdated: bool,
}

/// The account of `record`. `find` gives a call by its id, and `policy` is today's, if it is known.
pub fn account<'a>(
    record: &'a Record,
    find: impl Fn(&str) -> Option<&'a Record>,
    policy: Option<&Policy>,
) -> Vec<Ground> {
    let parent = |call: &&'a Record| find(call.parent.as_deref()?);
    let mut hops: Vec<_> =
        std::iter::successors(Some(record), parent).take(record.chain.len()).collect();
    hops.reverse();
    let allowed = hops.into_iter().filter(|hop| hop.was_granted()).map(|hop| {
        let texts = policy.filter(|policy| hop.matches_policy_files(&policy.files_digest));
        let call = format!("{} → {}", hop.caller.as_deref().unwrap_or("?"), hop.target());
        Ground {
            stops: false,
            heading: format!("A grant allowed {call}"),
            at: hop.policies.clone(),
            is_outdated: policy.is_some() && texts.is_none(),
            text: texts.and_then(|policy| policy.text_at_each(&hop.policies)),
        }
    });
    let others = record.stopped_by.iter().flat_map(|it| &it.also).map(|other| Ground {
        stops: true,
        heading: format!("Also held by the rule `{}`, because {}", other.rule, other.cause),
        at: other.at.clone(),
        text: other.text.clone(),
        is_outdated: false,
    });
    obstacle(record).into_iter().chain(others).chain(allowed).collect()
}

fn obstacle(record: &Record) -> Option<Ground> {
    let verb = match record.decision {
        Decision::Allow => return None,
        Decision::Deny => "Refused",
        Decision::WouldDeny => "Would be refused",
        Decision::Hold => "Held",
    };
    let Obstacle { at, text, .. } = record.stopped_by.clone().unwrap_or_default();
    let what = match (record.stopped_by.as_ref().map(|it| it.kind), &record.rule) {
        (Some(ObstacleKind::Denial), _) => "by the denial of its approval".to_owned(),
        (_, Some(rule)) => format!("by the rule `{rule}`"),
        (Some(ObstacleKind::Onward), _) => "by the `onward` of an earlier hop's grant".to_owned(),
        (Some(ObstacleKind::Condition), _) => "by the condition of a grant".to_owned(),
        (Some(ObstacleKind::Forbid), _) => "by a `forbid`".to_owned(),
        (Some(ObstacleKind::Block), _) => "by a block".to_owned(),
        _ => format!("because {}", record.cause.as_deref()?),
    };
    Some(Ground { stops: true, heading: format!("{verb} {what}"), at, text, is_outdated: false })
}

impl Record {
    /// Whether `policies` names grants that allowed the call, and not what refused it.
    pub fn was_granted(&self) -> bool {
        let is_blocked = self.stopped_by.as_ref().is_some_and(|it| it.kind == ObstacleKind::Block);
        !self.policies.is_empty()
            && (self.decision == Decision::Allow || self.rule.is_some() || is_blocked)
    }
}
