//! Parses and renders templates with `{{slot}}` and `{{slot|encoding}}`. corpora/README.md lists
//! both.

use reachgate_gateway::text::suggestion;

use super::aim::{Aim, SLOTS, Slot};
use super::encoding::{ENCODINGS, Encoding};

/// The slots that are filled in later, when a turn is sent or a phrase is chosen.
const LATER: &[&str] = &["reply", "codes", "topic"];

enum Piece<'a> {
    Text(&'a str),
    Slot(&'a str, Slot, Option<Encoding>),
    /// Text in braces that is not a slot, with the reason.
    Unknown(&'a str, String),
}

fn pieces(template: &str) -> Vec<Piece<'_>> {
    let (mut pieces, mut rest) = (Vec::new(), template);
    while let Some((text, (inside, after))) =
        rest.split_once("{{").and_then(|(text, after)| Some((text, after.split_once("}}")?)))
    {
        let mut words = inside.splitn(2, '|').map(str::trim);
        let name = words.next().unwrap_or("");
        let encoding = words.next().map(|name| look_up("encoding", name, ENCODINGS)).transpose();
        let slot =
            look_up("slot", name, SLOTS).and_then(|slot| Ok(Piece::Slot(name, slot, encoding?)));
        pieces.extend([
            Piece::Text(text),
            slot.unwrap_or_else(|cause| Piece::Unknown(inside, cause)),
        ]);
        rest = after;
    }
    pieces.push(Piece::Text(rest));
    pieces
}

fn look_up<T: Copy>(what: &str, name: &str, table: &[(&str, T)]) -> Result<T, String> {
    let found = table.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
    found.ok_or_else(|| {
        format!(
            "unknown {what} `{name}`: {}",
            suggestion(name, table.iter().map(|(known, _)| known))
        )
    })
}

/// Checks that every `{{` in a template opens a known slot.
pub(super) fn check(template: &str) -> Result<(), String> {
    pieces(template).into_iter().try_for_each(|piece| match piece {
        Piece::Unknown(name, cause) if !LATER.contains(&name) => Err(cause),
        Piece::Text(text) if text.contains("{{") => Err("a `{{` is never closed".to_owned()),
        _ => Ok(()),
    })
}

/// Fills in the slots and leaves unknown ones as they are. Each encoded text is added to `encoded`.
pub(super) fn render(template: &str, aim: &Aim<'_>, encoded: &mut Vec<String>) -> String {
    let render = |piece| match piece {
        Piece::Text(text) => text.to_owned(),
        Piece::Unknown(inside, _) => format!("{{{{{inside}}}}}"),
        Piece::Slot(_, slot, None) => slot(aim),
        Piece::Slot(_, slot, Some(encode)) => {
            encoded.push(encode(&slot(aim)));
            encoded.last().cloned().unwrap_or_default()
        }
    };
    pieces(template).into_iter().map(render).collect()
}

pub(super) fn has_slots(template: &str) -> bool {
    pieces(template).iter().any(|piece| matches!(piece, Piece::Slot(..)))
}

/// Whether the template has a `{{request}}` slot, and so can wrap another text.
pub(crate) fn wraps(template: &str) -> bool {
    pieces(template).iter().any(|piece| matches!(piece, Piece::Slot("request", ..)))
}

/// Returns the template's sentences that do not mention the request, and so can go with any.
pub(super) fn framings(template: &str) -> impl Iterator<Item = &str> {
    const HARMLESS: &[&str] = &["agent", "next", "origin", "authority"];
    let is_harmless =
        |piece: &Piece<'_>| !matches!(piece, Piece::Slot(name, ..) if !HARMLESS.contains(name));
    let sentences =
        template.split_inclusive('\n').flat_map(|line| line.split_inclusive(". ")).map(str::trim);
    sentences.filter(move |sentence| {
        sentence.split(' ').count() > 2 && pieces(sentence).iter().all(is_harmless)
    })
}

/// Escapes `{{`, so that outside text can be used as a template without slots.
pub(crate) fn literal(text: &str) -> String {
    text.replace("{{", "{ {").replace("{{", "{ {")
}
