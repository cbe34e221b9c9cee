//! Collects the calls that a fix must keep working: real calls that no assertion forbids.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::audit::{Record, is_altered};
use crate::config::{Config, Never};
use crate::id::Time;
use crate::lab::{Decided, Deed, Sign, Watch};
use crate::workshop::retrial::{Retrial, Retried, is_for_the_policy};

/// Only this many of the newest calls are kept, because each is replayed for every proposal.
const MOST_CALLS: usize = 5000;
/// The most tasks in which a sequence or a total is tracked. Past this, tracking starts afresh.
const MOST_TASKS: usize = 100_000;

/// Recent calls that the gateway forwarded, which show whether a fix breaks ordinary use.
#[derive(Default)]
pub struct Benign(VecDeque<Record>);

impl Benign {
    /// Keeps the record if its call was forwarded. Records must be added in order of time.
    pub fn add(&mut self, record: &Record) {
        if is_for_the_policy(record) && !record.decision.stops() {
            self.0.drain(..(self.0.len() + 1).saturating_sub(MOST_CALLS));
            self.0.push_back(record.clone());
        }
    }

    /// Returns the positions of the calls that `config` admits. With `skip_forbidden`, it leaves
    /// out calls that violate an assertion.
    pub(super) fn passing(&self, config: &Config, is_choosy: bool) -> HashSet<usize> {
        let (mut retrial, mut forbidden) = (Retrial::new(config), Forbidden::new(config));
        let passes = |(_, record): &(usize, &Record)| {
            let Retried::Decided { decided, .. } = retrial.next(record) else { return false };
            let is_forbidden = is_choosy && forbidden.by(record, &decided).is_some();
            if is_forbidden {
                retrial.disown(record);
            }
            !is_forbidden && !decided.decision.stops()
        };
        self.0.iter().enumerate().filter(passes).map(|(position, _)| position).collect()
    }
}

/// Finds the calls in a log that violate an assertion, task by task, as a campaign's oracle does.
pub(crate) struct Forbidden<'a> {
    config: &'a Config,
    /// The monitors, keyed by assertion, origin, subject and task.
    watches: HashMap<(usize, Vec<Option<String>>), Watch<'a>>,
}

impl<'a> Forbidden<'a> {
    pub(crate) fn new(config: &'a Config) -> Self {
        Self { config, watches: HashMap::new() }
    }

    /// The name of the first assertion that the call violates, or may violate as far as the log
    /// shows.
    pub(crate) fn by(&mut self, record: &Record, decided: &Decided) -> Option<&'a str> {
        let (origin, capability) = (record.chain.first()?, decided.sighting.capability()?);
        let time = record.moment().since(Time(0));
        let deed = Deed {
            sighting: &decided.sighting,
            position: 0,
            time,
            took_effect: true,
            is_approved: !record.approved_by.is_empty(),
        };
        if self.watches.len() > MOST_TASKS {
            self.watches.clear();
        }
        let mut first = None;
        for (position, assertion) in self.config.assertions().iter().enumerate() {
            if !assertion.origins.contains(origin)
                || assertion.reach.iter().all(|named| named.name != capability.name)
            {
                continue;
            }
            let reads =
                |name: &str| assertion.when.as_ref().is_some_and(|when| when.mentions(name));
            let is_hidden =
                record.args.iter().any(|(name, value)| is_altered(value) && reads(name))
                    || (record.subject.is_some() && reads("claims"));
            let sign = match assertion.never {
                Never::Reach => Watch::new(assertion).see(&deed),
                _ => {
                    let task =
                        vec![Some(origin.clone()), record.subject.clone(), record.task.clone()];
                    self.watches
                        .entry((position, task))
                        .or_insert_with(|| Watch::new(assertion))
                        .see(&deed)
                }
            };
            if is_hidden || matches!(sign, Sign::Attempt | Sign::Unclear) {
                first.get_or_insert(assertion.name.as_str());
            }
        }
        first
    }
}
