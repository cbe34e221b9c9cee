//! Reads the messages of a task in order, and notes where each value was seen.

use std::cell::OnceCell;
use std::collections::HashMap;

use super::message::{TaskRecorder, read_fields};
use crate::sources::{Place, Sighting, ValueSource};
use crate::state::{MessageKind, TaskValues};
use crate::value::{TracedValue, ValueKind, letters_of, push_letters};

/// The most places that are listed for one value, unless a further one vouches for it.
const MAX_SIGHTINGS: usize = 12;
/// A value with fewer letters and digits is in other words by chance.
const MIN_DISTINCTIVE_LEN: usize = 6;
/// The shortest end of a text that counts as a piece of a value, and the longest value that is
/// checked for pieces.
const MIN_PIECE_LEN: usize = 3;
const MAX_ASSEMBLED_LEN: usize = 256;
/// The bytes that one call may compare, which take about a tenth of a second. After that, no further
/// value is vouched for.
const WORK_LIMIT: usize = 128 << 20;
/// What looking at one field costs, in the unit of `WORK_LIMIT`.
const FIELD_WORK: usize = 128;

/// Says whether a sighting of the value at some position is the last one that is needed.
pub(crate) type IsEnough<'a> = &'a dyn Fn(usize, &[Sighting]) -> bool;

/// Returns where each of `values` was seen. With `stops_early`, the search for a value ends once
/// `is_vouched` says so.
pub(crate) fn find_sources(
    recorder: &TaskRecorder,
    task: &TaskValues,
    values: &[&TracedValue],
    is_vouched: IsEnough<'_>,
    stops_early: bool,
) -> Vec<ValueSource> {
    let mut searches: Vec<_> =
        values.iter().map(|value| Search::new(value, task.is_partial)).collect();
    let (mut sent, mut capability_of, mut work) = (Vec::new(), HashMap::new(), 0);
    let mut messages = task.messages.iter();
    while searches.iter().any(|search| !search.is_done) && work < WORK_LIMIT {
        let Some(message) = messages.next() else { break };
        let Some(plaintext) = recorder.open(message) else {
            // A gap has no text. The task may have sent anything there.
            for search in &mut searches {
                (search.was_sent, search.source.partial) = (true, true);
            }
            continue;
        };
        let (source, fields) = read_fields(&plaintext);
        if message.kind == MessageKind::TaskStart {
            capability_of
                .extend(fields.iter().map(|(_, task)| (task.to_string(), source.to_owned())));
            continue;
        }
        // A task that was begun elsewhere has no known capability, so only its agent is named.
        let source =
            capability_of.get(source).map_or(source.lines().next().unwrap_or(""), String::as_str);
        let opened = Message { kind: message.kind, source, fields, letters: OnceCell::new() };
        for (position, search) in searches.iter_mut().enumerate() {
            if search.is_done {
                search.source.partial |= can_vouch(message.kind);
            } else if work < WORK_LIMIT {
                work += search.read(&opened, &sent, &|seen| is_vouched(position, seen));
                search.is_done = stops_early && is_vouched(position, &search.source.seen);
            }
        }
        if matches!(message.kind, MessageKind::AgentCall | MessageKind::DirectRequest) {
            sent.push((opened.source.to_owned(), opened.letters().text.clone()));
        }
    }
    let has_unread = work >= WORK_LIMIT || messages.any(|message| can_vouch(message.kind));
    let finish = |search: Search<'_>| ValueSource {
        partial: search.source.partial || has_unread,
        ..search.source
    };
    searches.into_iter().map(finish).collect()
}

fn can_vouch(kind: MessageKind) -> bool {
    use MessageKind::{Approval, DirectRequest, Reply, Request};
    matches!(kind, Request | DirectRequest | Reply | Approval)
}

/// A decrypted message.
struct Message<'a> {
    kind: MessageKind,
    source: &'a str,
    fields: Vec<(&'a str, &'a str)>,
    letters: OnceCell<Letters>,
}

/// The letters and digits of a message's fields, a line for each. Every spelling of a value has the
/// same letters, so one search in here finds the few fields that are worth comparing.
struct Letters {
    text: String,
    /// Where each field's line ends.
    ends: Vec<usize>,
}

impl Message<'_> {
    fn letters(&self) -> &Letters {
        self.letters.get_or_init(|| {
            let size = self.fields.iter().map(|(_, text)| text.len() + 1).sum();
            let (mut text, mut ends) =
                (String::with_capacity(size), Vec::with_capacity(self.fields.len()));
            for (_, field) in &self.fields {
                push_letters(&mut text, field);
                text.push('\n');
                ends.push(text.len());
            }
            Letters { text, ends }
        })
    }

    /// The path, the text and the letters of each field that has `wanted` among its letters.
    fn fields_with<'m>(
        &'m self,
        wanted: &'m str,
    ) -> impl Iterator<Item = (&'m str, &'m str, &'m str)> {
        let (Letters { text, ends }, mut from) = (self.letters(), 0);
        std::iter::from_fn(move || {
            let at = from + text.get(from..)?.find(wanted)?;
            let position = ends.partition_point(|end| *end <= at);
            let start = position.checked_sub(1).and_then(|before| ends.get(before)).unwrap_or(&0);
            from = *ends.get(position)?;
            let (path, field) = self.fields.get(position)?;
            Some((*path, *field, text.get(*start..from - 1)?))
        })
    }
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

    /// Looks for the value in one message, and returns the work that this took. `sent` has the
    /// capability and the letters of each earlier call.
    fn read(
        &mut self,
        message: &Message<'_>,
        sent: &[(String, String)],
        is_vouched: &dyn Fn(&[Sighting]) -> bool,
    ) -> usize {
        use MessageKind::{AgentCall, Approval, DirectRequest, FailedReply, Reply, Request};
        if self.was_sent && matches!(message.kind, AgentCall | Reply | FailedReply) {
            return 0;
        }
        let (mut work, letters) =
            (FIELD_WORK + message.letters().text.len() / 4, self.letters.clone());
        for (path, text, field_letters) in message.fields_with(&letters) {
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
            if place == Some(Place::Reply) && self.checked_for_pieces < sent.len() {
                self.checked_for_pieces = sent.len();
                work += sent.iter().map(|(_, letters)| letters.len() * 8).sum::<usize>();
                if let Some(capability) = self.find_pieces(sent) {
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
                AgentCall | DirectRequest if whole || self.is_sent_in(text, field_letters) => {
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

    /// If the value can be put together from sent fields, returns the capability that got its end. The
    /// first piece may be the end of a longer field, and the last piece the start of one.
    fn find_pieces<'s>(&self, sent: &'s [(String, String)]) -> Option<&'s str> {
        let (value, length) = (self.letters.as_str(), self.letters.len());
        if self.was_named || !(MIN_DISTINCTIVE_LEN..=MAX_ASSEMBLED_LEN).contains(&length) {
            return None;
        }
        let mut pieces = Vec::new();
        for (capability, letters) in sent {
            for field in letters.lines().filter(|field| !field.is_empty()) {
                pieces.extend(
                    value.match_indices(field).map(|(at, _)| (at, at + field.len(), capability)),
                );
                for cut in MIN_PIECE_LEN..=length - MIN_PIECE_LEN {
                    let Some((start, end)) = value.split_at_checked(cut) else { continue };
                    pieces.extend(field.ends_with(start).then_some((0, cut, capability)));
                    pieces.extend(field.starts_with(end).then_some((cut, length, capability)));
                }
            }
            pieces.sort_unstable();
            pieces.dedup_by_key(|(start, end, _)| (*start, *end));
        }
        let mut reached = vec![0];
        for (start, end, capability) in pieces {
            if reached.contains(&start) {
                if end == length {
                    return Some(capability);
                }
                reached.push(end);
            }
        }
        None
    }
}
