//! The calls that are known to be wanted: those of real use that no assertion forbids.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::audit::{Record, is_altered};
use crate::config::{Config, Never};
use crate::id::Time;
use crate::lab::{Decided, Deed, Sign, Watch};
use crate::workshop::retrial::{Retrial, Retried, is_for_the_policy};

/// The newest are kept. Each is decided again for each change that is tried.
const MOST_CALLS: usize = 5000;
/// The tasks in which a sequence or a total is being followed. Past this, following starts afresh.
const MOST_TASKS: usize = 100_000;

#[derive(Default)]
pub struct Benign(VecDeque<Record>);

impl Benign {
    /// In the order in which they were made.
    pub fn add(&mut self, record: &Record) {
        if is_for_the_policy(record) && !record.decision.stops() {
            self.0.drain(..(self.0.len() + 1).saturating_sub(MOST_CALLS));
            self.0.push_back(record.clone());
        }
    }

    /// The positions of those that `config` lets through, less the forbidden ones if `is_choosy`.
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

/// Follows a log as the oracle follows a trial, task by task.
pub(crate) struct Forbidden<'a> {
    config: &'a Config,
    /// By assertion, origin, subject and task.
    watches: HashMap<(usize, Vec<Option<String>>), Watch<'a>>,
}

impl<'a> Forbidden<'a> {
    pub(crate) fn new(config: &'a Config) -> Self {
        Self { config, watches: HashMap::new() }
    }

    /// The assertion that the call makes true, or may make true for all that the log tells.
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
