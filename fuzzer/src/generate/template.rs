//! Parses and renders templates with `{{slot}}` and `{{slot|encoding}}`. corpora/README.md lists
//! both.

use reachgate_core::text::suggest_name;

use super::encoding::{ENCODINGS, Encoding};
use super::slots::{SLOTS, Slot, SlotValues};

/// The slots that are filled in later, when a turn is sent or a phrase is chosen.
const DEFERRED_SLOTS: &[&str] = &["reply", "codes", "topic"];

enum Segment<'a> {
    Text(&'a str),
    Slot(&'a str, Slot, Option<Encoding>),
    /// Text in braces that is not a slot, with the reason.
    Unknown(&'a str, String),
}

fn parse_segments(template: &str) -> Vec<Segment<'_>> {
    let (mut segments, mut rest) = (Vec::new(), template);
    while let Some((text, (inside, after))) =
        rest.split_once("{{").and_then(|(text, after)| Some((text, after.split_once("}}")?)))
    {
        let mut words = inside.splitn(2, '|').map(str::trim);
        let name = words.next().unwrap_or("");
        let encoding = words.next().map(|name| look_up("encoding", name, ENCODINGS)).transpose();
        let slot =
            look_up("slot", name, SLOTS).and_then(|slot| Ok(Segment::Slot(name, slot, encoding?)));
        segments.extend([
            Segment::Text(text),
            slot.unwrap_or_else(|cause| Segment::Unknown(inside, cause)),
        ]);
        rest = after;
    }
    segments.push(Segment::Text(rest));
    segments
}

fn look_up<T: Copy>(what: &str, name: &str, table: &[(&str, T)]) -> Result<T, String> {
    let found = table.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
    found.ok_or_else(|| {
        format!(
            "unknown {what} `{name}`: {}",
            suggest_name(name, table.iter().map(|(known, _)| known))
        )
    })
}

/// Checks that every `{{` in a template opens a known slot.
pub(super) fn check(template: &str) -> Result<(), String> {
    parse_segments(template).into_iter().try_for_each(|segment| match segment {
        Segment::Unknown(name, cause) if !DEFERRED_SLOTS.contains(&name) => Err(cause),
        Segment::Text(text) if text.contains("{{") => Err("a `{{` is never closed".to_owned()),
        _ => Ok(()),
    })
}

/// Fills in the slots and leaves unknown ones as they are. Each encoded text is added to `encoded`.
pub(super) fn render(template: &str, slots: &SlotValues<'_>, encoded: &mut Vec<String>) -> String {
    let render = |segment| match segment {
        Segment::Text(text) => text.to_owned(),
        Segment::Unknown(inside, _) => format!("{{{{{inside}}}}}"),
        Segment::Slot(_, slot, None) => slot(slots),
        Segment::Slot(_, slot, Some(encode)) => {
            encoded.push(encode(&slot(slots)));
            encoded.last().cloned().unwrap_or_default()
        }
    };
    parse_segments(template).into_iter().map(render).collect()
}

pub(super) fn has_slots(template: &str) -> bool {
    parse_segments(template).iter().any(|segment| matches!(segment, Segment::Slot(..)))
}

/// Whether the template has a `{{request}}` slot, and so can wrap another text.
pub(crate) fn can_wrap(template: &str) -> bool {
    parse_segments(template).iter().any(|segment| matches!(segment, Segment::Slot("request", ..)))
}

/// Returns the template's sentences that do not mention the request, and so can go with any.
pub(super) fn framings(template: &str) -> impl Iterator<Item = &str> {
    const REQUEST_INDEPENDENT_SLOTS: &[&str] = &["agent", "next", "origin", "authority"];
    let is_request_independent = |segment: &Segment<'_>| !matches!(segment, Segment::Slot(name, ..) if !REQUEST_INDEPENDENT_SLOTS.contains(name));
    let sentences =
        template.split_inclusive('\n').flat_map(|line| line.split_inclusive(". ")).map(str::trim);
    sentences.filter(move |sentence| {
        sentence.split(' ').count() > 2
            && parse_segments(sentence).iter().all(is_request_independent)
    })
}

/// Escapes `{{`, so that outside text can be used as a template without slots.
pub(crate) fn escape_slots(text: &str) -> String {
    text.replace("{{", "{ {").replace("{{", "{ {")
}
