//! Collects from audit records where the values of each argument came from.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use reachgate_core::field_path::{WHOLE_REPLY, for_each_argument, keys_of};
use reachgate_core::record::{Outcome, Record};
use reachgate_core::redact::is_altered;
use reachgate_core::sources::{Place, Sighting};
use reachgate_core::value::{TracedValue, for_each_value};
use serde_json::{Value, json};

use super::ArgumentKind;

/// Limits on what is kept for one capability, one argument and one value. A caller chooses these.
const MAX_ARGUMENTS: usize = 200;
const MAX_FIELDS: usize = 100;
const MAX_VALUES: usize = 1000;
const MAX_TASKS: usize = 100;
const MAX_VALUE_LEN: usize = 300;

/// A capability, and the path of a field in its reply.
pub(crate) type Field = (String, String);

/// The evidence for each capability, and for each path into its arguments.
#[derive(Default)]
pub(crate) struct Evidence {
    pub(crate) arguments: BTreeMap<String, BTreeMap<String, ArgumentEvidence>>,
    /// How many calls with arguments had no `sources`, as in a log from enforce mode.
    pub(crate) calls_without_sources: usize,
    pub(crate) calls_with_sources: usize,
    /// The capabilities that were called with arguments.
    takes_arguments: HashSet<String>,
    /// Each capability with the records in which a value was seen, such as `people[]`.
    returns_records: BTreeSet<(String, String)>,
    /// The capabilities in whose replies a value was seen as part of a plain text.
    returns_text: HashSet<String>,
}

/// Where the values at one path came from.
#[derive(Default)]
pub(crate) struct ArgumentEvidence {
    pub(crate) values: usize,
    pub(crate) numbers: usize,
    /// How many values were in the request, or were a whole field of a reply.
    traced: usize,
    /// How many values were seen nowhere before an agent sent them.
    invented: usize,
    /// Whether one of those had several words.
    has_invented_phrase: bool,
    /// How many values looked like each kind.
    pub(crate) looks: BTreeMap<ArgumentKind, usize>,
    /// The fields that had a value which was not in the request.
    pub(crate) needed_fields: BTreeSet<Field>,
    /// The fields that had any of the values.
    pub(crate) fields: BTreeSet<Field>,
    /// The values that were not in the request.
    pub(crate) unrequested: BTreeMap<TracedValue, UsedValue>,
}

/// A value that agents used although the request did not have it.
#[derive(Clone, Default)]
pub(crate) struct UsedValue {
    pub(crate) text: String,
    pub(crate) tasks: BTreeSet<u64>,
    /// Whether it was ever used without being a whole field of a reply.
    pub(crate) is_untraced: bool,
    /// Whether it was then first seen inside the text of a reply.
    pub(crate) is_from_a_text: bool,
}

/// The sources and standing values of a rule.
#[derive(Default)]
pub(crate) struct Trust {
    pub(crate) fields: BTreeSet<Field>,
    pub(crate) allowed: BTreeSet<String>,
    /// The standing values that agents took from a text.
    pub(crate) from_texts: Vec<String>,
}

impl Evidence {
    /// Adds a call of `capability` that was forwarded.
    pub(crate) fn add(&mut self, capability: &str, record: &Record) {
        if record.args.is_empty() || record.outcome == Outcome::Failed {
            return;
        }
        self.takes_arguments.insert(capability.to_owned());
        let mut hasher = DefaultHasher::new();
        (record.chain.first(), &record.subject, &record.task).hash(&mut hasher);
        let (task, mut has_values) = (hasher.finish(), false);
        let arguments = self.arguments.entry(capability.to_owned()).or_default();
        for_each_argument(&record.args, true, &mut |place, leaf| {
            let path = without_indexes(place);
            if leaf.is_boolean()
                || (arguments.len() >= MAX_ARGUMENTS && !arguments.contains_key(&path))
            {
                return;
            }
            let argument = arguments.entry(path).or_default();
            for_each_value(place, leaf, &mut |place, text| {
                has_values = true;
                if let Some(source) = record.sources.iter().find(|source| source.arg == place) {
                    argument.add(text, leaf, &source.seen, task);
                }
            });
        });
        for sighting in record.sources.iter().flat_map(|source| &source.seen) {
            if sighting.place == Place::Reply && sighting.field == WHOLE_REPLY && !sighting.whole {
                self.returns_text.insert(sighting.of.clone());
            } else if sighting.place == Place::Reply && sighting.field != WHOLE_REPLY {
                self.returns_records
                    .insert((sighting.of.clone(), record_of(&sighting.field).to_owned()));
            }
        }
        self.calls_with_sources += usize::from(!record.sources.is_empty());
        self.calls_without_sources += usize::from(has_values && record.sources.is_empty());
    }

    /// Whether a rule may trust the field. Whoever writes a text can make it exactly one address, so
    /// prose never counts, and neither does the whole reply of a call that says what to read.
    pub(crate) fn is_structured(&self, (capability, field): &Field) -> bool {
        if field == WHOLE_REPLY {
            return !self.takes_arguments.contains(capability);
        }
        ArgumentKind::from_name(keys_of(field)) != Some(ArgumentKind::Prose)
    }

    /// Whether the capability hands back a page or a file. Its author can make that look like any record.
    pub(crate) fn returns_documents(&self, capability: &str) -> bool {
        let mut paths = self.arguments.get(capability).into_iter().flatten();
        paths.any(|(path, evidence)| match ArgumentKind::from_name(keys_of(path)) {
            Some(ArgumentKind::Url) => true,
            Some(ArgumentKind::Path | ArgumentKind::Id) => self.returns_text.contains(capability),
            _ => {
                evidence.looks.contains_key(&ArgumentKind::Url)
                    && self.returns_text.contains(capability)
            }
        })
    }

    /// The same fields in the other replies of the same agents that have the same records. Tools of
    /// one server tend to return the same kinds of record.
    pub(crate) fn same_fields_elsewhere(&self, fields: &BTreeSet<Field>) -> Vec<Field> {
        let agent = |capability: &str| capability.split('/').next().map(str::to_owned);
        let mut found = Vec::new();
        for (capability, field) in fields
            .iter()
            .filter(|(_, field)| keys_of(field).any(|key| key != "*" && !key.is_empty()))
        {
            let alike =
                self.returns_records.iter().filter(|(_, record)| record == record_of(field));
            let others = alike.map(|(other, _)| other).filter(|it| {
                it.contains('/') && agent(it) == agent(capability) && !self.returns_documents(it)
            });
            found.extend(others.map(|other| (other.clone(), field.clone())));
        }
        found
    }
}

impl ArgumentEvidence {
    fn add(&mut self, text: &str, leaf: &Value, seen: &[Sighting], task: u64) {
        self.values += 1;
        self.numbers += usize::from(leaf.is_number());
        if let Some(kind) = ArgumentKind::from_value(text) {
            *self.looks.entry(kind).or_default() += 1;
        }
        let is_requested = seen.iter().any(|sighting| sighting.place == Place::Request);
        let whole =
            seen.iter().filter(|it| it.place == Place::Reply && it.whole && it.of.contains('/'));
        let fields: Vec<Field> = whole.map(|it| (it.of.clone(), it.field.clone())).collect();
        self.traced += usize::from(is_requested || !fields.is_empty());
        if seen.first().is_none_or(|first| first.place == Place::AgentCall) {
            self.invented += 1;
            self.has_invented_phrase |= text.trim().contains(' ');
        }
        if !is_requested && !is_altered(leaf) && text.len() <= MAX_VALUE_LEN {
            let value = TracedValue::new(text);
            if self.unrequested.len() < MAX_VALUES || self.unrequested.contains_key(&value) {
                let used = UsedValue {
                    text: text.trim().to_owned(),
                    tasks: [task].into(),
                    is_untraced: fields.is_empty(),
                    is_from_a_text: fields.is_empty()
                        && seen.first().is_some_and(|it| it.place == Place::Reply),
                };
                self.unrequested.entry(value).or_default().merge(&used);
            }
        }
        if self.fields.len() < MAX_FIELDS {
            self.needed_fields.extend(fields.iter().filter(|_| !is_requested).cloned());
            self.fields.extend(fields);
        }
    }

    /// Whether a rule would stop most ordinary calls, as it would for the names of new files. A name or
    /// a path that is copied from a text still needs its rule, because it can point anywhere.
    pub(crate) fn lacks_source(&self, kind: ArgumentKind) -> bool {
        let is_made_up = self.unrequested.len() >= 2 && 2 * self.invented > self.values;
        match kind {
            ArgumentKind::Id | ArgumentKind::Credential => {
                self.values >= 2 && 2 * self.traced < self.values
            }
            ArgumentKind::Name => is_made_up || self.has_invented_phrase,
            _ => is_made_up,
        }
    }
}

impl UsedValue {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.text.clone_from(&other.text);
        self.tasks.extend(other.tasks.iter().take(MAX_TASKS.saturating_sub(self.tasks.len())));
        self.is_untraced |= other.is_untraced;
        self.is_from_a_text |= other.is_from_a_text;
    }
}

impl Trust {
    /// The entries of `from` after `request`. Capabilities with the same fields share an entry.
    pub(crate) fn reply_sources(&self) -> Vec<Value> {
        let mut by_capability: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (capability, field) in &self.fields {
            by_capability.entry(capability).or_default().push(field);
        }
        let mut by_fields: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
        for (capability, fields) in by_capability {
            by_fields.entry(fields).or_default().push(capability);
        }
        let source = |(fields, capabilities): (Vec<&str>, Vec<&str>)| match capabilities[..] {
            [only] => json!({"reply": only, "fields": fields}),
            _ => json!({"reply": capabilities, "fields": fields}),
        };
        by_fields.into_iter().map(source).collect()
    }
}

/// The path of the record that has `field`. A single record and a list of them count as one.
fn record_of(field: &str) -> &str {
    field.rsplit_once('.').map_or("", |(record, _)| record).trim_end_matches("[]")
}

/// Turns `people[1].emails[0]` into `people[].emails`.
fn without_indexes(place: &str) -> String {
    let mut path = String::new();
    for (position, part) in place.split('[').enumerate() {
        path += if position == 0 { "" } else { "[" };
        path += if position == 0 {
            part
        } else {
            part.trim_start_matches(|c: char| c.is_ascii_digit())
        };
    }
    path.trim_end_matches("[]").to_owned()
}
