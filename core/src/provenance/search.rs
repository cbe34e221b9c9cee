//! Reads the messages of a task in order, and notes where each value was seen.

use std::collections::{BTreeMap, HashMap};

use smallvec::SmallVec;

use super::cache::CACHE;
use super::index::{Field, MessageIndex};
use super::message::TaskRecorder;
use crate::field_path::keys_of;
use crate::sources::{Place, Sighting, ValueSource};
use crate::state::{MessageKind, TaskValues};
use crate::value::{TracedValue, ValueKind, letters_of};

/// The most places that are listed for one value, unless a further one vouches for it.
const MAX_SIGHTINGS: usize = 12;
/// A value with fewer letters and digits is in other words by chance.
const MIN_DISTINCTIVE_LEN: usize = 6;
/// The shortest end of a text that counts as a piece of a value, and the longest value that is
/// checked for pieces.
const MIN_PIECE_LEN: usize = 3;
const MAX_ASSEMBLED_LEN: usize = 256;
const MAX_COUNTRY_CODE_LEN: usize = 3;
/// The bytes that one call may compare, which take about a tenth of a second. After that, no further
/// value is vouched for.
const WORK_LIMIT: usize = 128 << 20;
/// What looking at one field costs, in the unit of `WORK_LIMIT`.
const FIELD_WORK: usize = 128;

/// Says whether a sighting of the value at some position is the last one that is needed.
pub(crate) type IsEnough<'a> = &'a dyn Fn(usize, &[Sighting]) -> bool;

/// Returns where each of `values` was seen. With `stops_early`, the search for a value ends once
/// `is_vouched` says so.
pub(crate) fn find_sources<'a>(
    recorder: &TaskRecorder,
    task: &TaskValues,
    values: impl Iterator<Item = &'a TracedValue>,
    is_vouched: IsEnough<'_>,
    stops_early: bool,
) -> impl Iterator<Item = ValueSource> {
    let mut searches: SmallVec<[_; 1]> =
        values.map(|value| Search::new(value, task.is_partial)).collect();
    let (mut earlier, mut capability_of, mut work) = (Earlier::default(), HashMap::new(), 0);
    CACHE.preload(task.messages.iter().filter_map(|message| message.id));
    let mut messages = task.messages.iter();
    while searches.iter().any(|search| !search.is_done) && work < WORK_LIMIT {
        let Some(message) = messages.next() else { break };
        let Some(index) = recorder.open(message) else {
            // A gap has no text. The task may have sent anything there.
            for search in &mut searches {
                (search.was_sent, search.source.partial) = (true, true);
            }
            continue;
        };
        let source = index.source();
        if message.kind == MessageKind::TaskStart {
            capability_of
                .extend(index.fields().map(|task| (task.text.to_owned(), source.to_owned())));
            continue;
        }
        // A task that was begun elsewhere has no known capability, so only its agent is named.
        let source = capability_of
            .get(source)
            .map_or_else(|| source.split(['\n']).next().unwrap_or(""), String::as_str);
        let opened = Message { kind: message.kind, source, index: &index };
        for (position, search) in searches.iter_mut().enumerate() {
            if search.is_done {
                search.source.partial |= can_vouch(message.kind);
            } else if work < WORK_LIMIT {
                work += search.read(&opened, &earlier, &|seen| is_vouched(position, seen));
                search.is_done = stops_early && is_vouched(position, &search.source.seen);
            }
        }
        earlier.add(message.kind, index);
    }
    let has_unread = work >= WORK_LIMIT || messages.any(|message| can_vouch(message.kind));
    let finish = move |search: Search<'_>| ValueSource {
        partial: search.source.partial || has_unread,
        ..search.source
    };
    searches.into_iter().map(finish)
}

fn can_vouch(kind: MessageKind) -> bool {
    use MessageKind::{Approval, DirectRequest, Reply, Request};
    matches!(kind, Request | DirectRequest | Reply | Approval)
}

/// What the messages before the current one held.
#[derive(Default)]
struct Earlier {
    /// The texts of the origin's requests, in lower case.
    requests: String,
    /// The calls that have sent any field.
    sent: Vec<MessageIndex>,
}

impl Earlier {
    fn add(&mut self, kind: MessageKind, index: MessageIndex) {
        match kind {
            MessageKind::Request => {
                for field in index.fields() {
                    self.requests.extend([&field.text.to_lowercase(), "\n"]);
                }
            }
            MessageKind::AgentCall | MessageKind::DirectRequest if !index.is_empty() => {
                self.sent.push(index)
            }
            _ => {}
        }
    }

    /// Each field that was sent, and the capability that got it.
    fn sent_fields(&self) -> impl Iterator<Item = (&str, Field<'_>)> {
        let fields =
            self.sent.iter().flat_map(|call| call.fields().map(|field| (call.source(), field)));
        fields.filter(|(_, field)| !is_paging(field.path, field.text))
    }

    /// Whether a text that an agent sent only repeats the origin's words, as the query of a lookup does.
    fn repeats_request(&self, text: &str) -> bool {
        (2..=MAX_ASSEMBLED_LEN).contains(&text.len())
            && TracedValue::new(&text.to_lowercase()).is_mentioned_in(&self.requests)
    }
}

/// Whether the field is a small number that says how much to return, which may equal an id by chance.
fn is_paging(path: &str, text: &str) -> bool {
    const WORDS: [&str; 10] =
        ["limit", "page", "offset", "count", "size", "max", "top", "results", "skip", "days"];
    let key = keys_of(path).next_back().unwrap_or("");
    text.parse::<u16>().is_ok()
        && (["n", "k"].contains(&key)
            || WORDS.iter().any(|word| key.to_lowercase().split('_').any(|own| own == *word))
            || key.ends_with("Size")
            || key.starts_with("max"))
}

/// A message that is being searched.
struct Message<'a> {
    kind: MessageKind,
    source: &'a str,
    index: &'a MessageIndex,
}

/// The search for one value.
struct Search<'a> {
    value: &'a TracedValue,
    letters: String,
    source: ValueSource,
    /// Whether an agent has sent the value. A later reply may only be repeating it.
    was_sent: bool,
    /// Whether the origin has named the value in other case or punctuation. An agent that looks it up
    /// is then passing on the origin's words.
    was_named: bool,
    /// How many sent messages have been checked for pieces of the value.
    checked_for_pieces: usize,
    is_done: bool,
}

impl<'a> Search<'a> {
    fn new(value: &'a TracedValue, partial: bool) -> Self {
        Self {
            value,
            letters: letters_of(&value.canonical),
            source: ValueSource { partial, ..ValueSource::default() },
            was_sent: false,
            was_named: false,
            checked_for_pieces: 0,
            is_done: false,
        }
    }

    /// Looks for the value in one message, and returns the work that this took.
    fn read(
        &mut self,
        message: &Message<'_>,
        earlier: &Earlier,
        is_vouched: &dyn Fn(&[Sighting]) -> bool,
    ) -> usize {
        use MessageKind::{AgentCall, Approval, DirectRequest, FailedReply, Reply, Request};
        if self.was_sent && matches!(message.kind, AgentCall | Reply | FailedReply) {
            return 0;
        }
        // A server may add a country code to a phone number that it was sent.
        let is_sent = matches!(message.kind, AgentCall | DirectRequest);
        let skipped =
            if is_sent && self.value.canonical.starts_with('+') { MAX_COUNTRY_CODE_LEN } else { 0 };

        let (mut work, mut next) = (FIELD_WORK + message.index.letter_count() / 4, 0);
        while let Some((position, Field { path, text, letters })) =
            message.index.find(self.letters.get(skipped..).unwrap_or(&self.letters), next)
        {
            next = position + 1;
            work += FIELD_WORK + text.len();
            let whole = self.value.equals(text);
            let is_there = || whole || self.value.is_mentioned_in(text);
            let place = match message.kind {
                Request | DirectRequest if is_there() => Some(Place::Request),
                Reply if is_there() => Some(Place::Reply),
                FailedReply if is_there() => Some(Place::FailedReply),
                Approval if whole => Some(Place::Approval),
                _ => None,
            };
            if place == Some(Place::Reply) && self.checked_for_pieces < earlier.sent.len() {
                self.checked_for_pieces = earlier.sent.len();
                work += earlier
                    .sent_fields()
                    .map(|(_, field)| FIELD_WORK + field.text.len() + field.letters.len() * 8)
                    .sum::<usize>();
                if let Some(capability) = self.find_pieces(earlier) {
                    self.note_sent(capability, "*", false);
                    break;
                }
            }
            if let Some(place) = place {
                let (of, field) =
                    if place == Place::Approval { (path, "") } else { (message.source, path) };
                self.note(
                    Sighting { place, of: of.to_owned(), field: field.to_owned(), whole },
                    is_vouched,
                );
            }
            match message.kind {
                Request if place.is_none() => self.was_named |= self.is_named_in(text),
                DirectRequest if place.is_some() => self.was_sent = true,
                AgentCall if !whole && earlier.repeats_request(text) => {}
                AgentCall if is_paging(path, text) => {}
                AgentCall | DirectRequest if whole || self.is_sent_in(text, letters) => {
                    self.note_sent(message.source, path, whole);
                }
                _ => {}
            }
        }
        work
    }

    fn note(&mut self, sighting: Sighting, is_vouched: &dyn Fn(&[Sighting]) -> bool) {
        let seen = &mut self.source.seen;
        if seen.contains(&sighting) {
            return;
        }
        let is_needed = seen.len() < MAX_SIGHTINGS || !is_vouched(seen);
        seen.push(sighting);
        if seen.len() > MAX_SIGHTINGS && !(is_needed && is_vouched(seen)) {
            seen.pop();
            self.source.partial = true;
        }
    }

    fn note_sent(&mut self, capability: &str, path: &str, whole: bool) {
        if !self.was_named && !std::mem::replace(&mut self.was_sent, true) {
            let (of, field) = (capability.to_owned(), path.to_owned());
            self.source.seen.push(Sighting { place: Place::AgentCall, of, field, whole });
        }
    }

    /// Whether a server could make the value out of a field that has its letters. This is far looser
    /// than a mention, because a miss here would let a respelled value come back as trusted.
    fn is_sent_in(&self, text: &str, field_letters: &str) -> bool {
        let canonical = &self.value.canonical;
        match self.letters.len() {
            0 => text.contains(canonical),
            MIN_DISTINCTIVE_LEN.. => true,
            _ => {
                field_letters.trim_start_matches('0') == self.letters.trim_start_matches('0')
                    || text.parse::<f64>().is_ok_and(|number| canonical.parse() == Ok(number))
                    || TracedValue::new(&canonical.to_lowercase())
                        .is_mentioned_in(&text.to_lowercase())
            }
        }
    }

    fn is_named_in(&self, request: &str) -> bool {
        let words = self.value.canonical.to_lowercase().replace(['-', '_'], " ");
        self.value.kind == ValueKind::Text
            && TracedValue::new(&words).is_mentioned_in(&request.to_lowercase())
    }

    /// If the value can be put together from sent fields, returns a capability that got a piece which is
    /// not the origin's. The first piece may be the end of a longer field, and the last the start of one.
    fn find_pieces<'s>(&self, earlier: &'s Earlier) -> Option<&'s str> {
        let (value, length) = (self.letters.as_str(), self.letters.len());
        if self.was_named || !(MIN_DISTINCTIVE_LEN..=MAX_ASSEMBLED_LEN).contains(&length) {
            return None;
        }
        // For each span of the value that was sent: the capability, unless it was the origin's words.
        let mut pieces = BTreeMap::<(usize, usize), Option<&str>>::new();
        for (capability, Field { text, letters: field, .. }) in
            earlier.sent_fields().filter(|(_, field)| !field.letters.is_empty())
        {
            let mut spans: Vec<_> =
                value.match_indices(field).map(|(at, _)| (at, at + field.len())).collect();
            for cut in MIN_PIECE_LEN..=length - MIN_PIECE_LEN {
                let Some((start, end)) = value.split_at_checked(cut) else { continue };
                spans.extend(field.ends_with(start).then_some((0, cut)));
                spans.extend(field.starts_with(end).then_some((cut, length)));
            }
            let sender =
                (!spans.is_empty() && !earlier.repeats_request(text)).then_some(capability);
            for span in spans {
                let known = pieces.entry(span).or_default();
                *known = known.or(sender);
            }
        }
        let mut reached = BTreeMap::from([(0, None)]);
        for ((start, end), sender) in pieces {
            if let Some(before) = reached.get(&start).copied() {
                let known: &mut Option<&str> = reached.entry(end).or_default();
                *known = known.or(before).or(sender);
            }
        }
        reached.get(&length).copied().flatten()
    }
}
