//! Gathers from an audit log who called what, and for which origin.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::housekeeping::Needs;
use super::seen::Seen;
use crate::audit::{Decision, Outcome, Record};
use crate::config::{Config, Mode, Name};
use crate::forward::FAILED_REPLY_WHEN;
use crate::lab::Decided;
use crate::workshop::fix::Forbidden;
use crate::workshop::retrial::{Retrial, Retried, doubt};
use crate::workshop::{Log, in_mode};

/// The most tasks that are counted for one caller, capability and origin.
pub(super) const MOST_TASKS: usize = 1000;
/// How many skipped calls are remembered. A request that a server makes during a skipped call is
/// skipped too, and follows it closely in the log.
const REMEMBERED_LEFT_OUT: usize = 1000;

/// Everything that `learn` observed in a log.
#[derive(Default)]
pub(super) struct Gathered {
    pub(super) calls: usize,
    /// The usage, keyed by caller and capability, and then by origin.
    pub(super) edges: HashMap<(Name, Name), BTreeMap<Name, Use>>,
    /// The arguments seen for each capability, from any caller.
    pub(super) arguments: HashMap<Name, Seen>,
    /// Like `arguments`, but without the calls that failed at the server.
    pub(super) accepted: HashMap<Name, Seen>,
    /// The capabilities whose calls led to others.
    pub(super) leads_on: HashSet<Name>,
    pub(super) left_out: BTreeMap<String, usize>,
    pub(super) needs: Needs,
    /// How many replies failed their `reply_when`, by capability.
    pub(super) withheld: BTreeMap<Name, usize>,
}

/// How one caller used one capability for one origin.
#[derive(Default)]
pub(super) struct Use {
    pub(super) calls: usize,
    pub(super) tasks: HashSet<u64>,
    pub(super) onward: BTreeSet<Name>,
    /// The arguments seen. They are collected only if they are to be pinned.
    pub(super) arguments: Seen,
}

impl Gathered {
    pub(super) fn from(
        config: &Config,
        log: Log<'_>,
        pins_arguments: bool,
    ) -> std::io::Result<Self> {
        let mut observing = in_mode(config, Mode::Observe);
        observing.rules.clear();
        let (mut retrial, mut forbidden) = (Retrial::new(&observing), Forbidden::new(config));
        let mut gathered = Self::default();
        let mut last_left_out = VecDeque::new();
        log(&mut |record| {
            if record.parent.as_ref().is_none_or(|parent| !last_left_out.contains(parent)) {
                gathered.needs.add(config, record);
            }
            let reason = match retrial.next(record) {
                Retried::Beside => return,
                _ if record.fuzzing => "made in a campaign".to_owned(),
                _ if record.decision.stops() => "refused at the time".to_owned(),
                Retried::Orphaned(None) => {
                    "an earlier call in the chain was not learnt from".to_owned()
                }
                Retried::Orphaned(Some(doubt)) | Retried::Unreadable(doubt) => doubt.to_owned(),
                Retried::Decided { decided, stand_ins, .. } => {
                    match objection(config, record, &decided, &mut forbidden) {
                        Some(reason) => reason,
                        None => return gathered.add(record, &decided, &stand_ins, pins_arguments),
                    }
                }
            };
            retrial.disown(record);
            last_left_out.push_front(record.call.clone());
            last_left_out.truncate(REMEMBERED_LEFT_OUT);
            *gathered.left_out.entry(reason).or_default() += 1;
        })?;
        Ok(gathered)
    }

    fn add(
        &mut self,
        record: &Record,
        decided: &Decided,
        stand_ins: &[String],
        pins_arguments: bool,
    ) {
        let Some(facts) = decided.sighting.0.facts() else { return };
        let (name, origin) = (&facts.capability.name, &facts.chain.origin);
        let mut args = facts.args.clone();
        args.extend(
            record
                .args
                .iter()
                .filter(|(name, _)| stand_ins.contains(name))
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        // A log of format 1 may hold secrets in the clear.
        let review = &decided.sighting.0;
        let args = review.traced.case.config.scrubber.arguments(&args, &|key| review.hides(key));
        let is_prose = !decided.sighting.0.traced.case.call.matchable;
        if record.result.as_ref().is_some_and(|result| result.ends_with(FAILED_REPLY_WHEN)) {
            *self.withheld.entry(name.clone()).or_default() += 1;
        }
        self.calls += 1;
        self.arguments.entry(name.clone()).or_default().add_call(&args, is_prose);
        let accepted = self.accepted.entry(name.clone()).or_default();
        if record.outcome != Outcome::Failed {
            accepted.add_call(&args, is_prose);
        }
        for hop in facts.chain.hops() {
            self.leads_on.insert(hop.capability.clone());
            self.used(&hop.caller, &hop.capability, origin).onward.insert(name.clone());
        }
        let used = self.used(facts.caller, name, origin);
        used.calls += 1;
        if used.tasks.len() < MOST_TASKS {
            let mut hasher = DefaultHasher::new();
            (origin, &record.subject, &record.task).hash(&mut hasher);
            used.tasks.insert(hasher.finish());
        }
        if pins_arguments {
            used.arguments.add_call(&args, is_prose);
        }
    }

    fn used(&mut self, caller: &str, capability: &Name, origin: &Name) -> &mut Use {
        self.edges
            .entry((caller.into(), capability.clone()))
            .or_default()
            .entry(origin.clone())
            .or_default()
    }
}

/// Why a forwarded call must not be learnt from. Reasons contain only names from the file, which
/// keeps their number small.
fn objection(
    config: &Config,
    record: &Record,
    decided: &Decided,
    forbidden: &mut Forbidden<'_>,
) -> Option<String> {
    let review = &decided.sighting.0;
    let (origin, agent) = (&review.traced.chain.origin, &review.traced.case.endpoint.agent);
    if config.agents.get(origin).is_none_or(|origin| !origin.starts_tasks) {
        return Some(format!(
            "`{origin}` sent no chain token: it must copy Reach-Chain from the request that it serves"
        ));
    }
    let Some(facts) = review.facts() else {
        return Some(format!(
            "outside the capabilities of `{agent}`, and the method either never succeeded or is too similar to a declared one"
        ));
    };
    let name = facts.capability.name();
    if let Some(assertion) = forbidden.by(record, decided) {
        return Some(format!("forbidden by `{assertion}`"));
    }
    if decided.decision.stops() {
        return Some(format!("the file refuses such calls of {name} in any mode"));
    }
    if facts
        .capability
        .params
        .as_ref()
        .is_some_and(|params| params.check(facts.args, facts.capability).is_err())
    {
        return Some(format!("outside the `params` of {name}"));
    }
    // The log keeps no claims, and may hide an argument. In that case, trust the recorded decision.
    let was_admitted = (record.decision == Decision::Allow || record.rule.is_some())
        && (doubt(config, record, decided).is_some() || record.args.contains_key("…"));
    let denial = config
        .policy
        .authorize(&facts)
        .err()
        .filter(|denial| !denial.clauses.is_empty() && !was_admitted)?;
    Some(format!("refused by the policy at {}", denial.clauses.first()?.place))
}
