//! Writes pins into a configuration's text, and leaves the rest of it as it is.

use reachgate_core::document::Document;
use reachgate_core::policy::Policy;
use reachgate_core::yaml::{Diagnostic, Node, Source};

/// The file's text with a new pin for each of these capabilities.
pub fn set_pins(document: &Document, pins: &[(&str, String)]) -> Result<String, Diagnostic> {
    let mut text = document.source.text().to_owned();
    let mut edits: Vec<_> = pins
        .iter()
        .filter_map(|(capability, pin)| find_edit(&document.root, &text, capability, pin))
        .collect();
    edits.sort();
    edits.dedup_by_key(|(start, ..)| *start);
    for (start, length, new) in edits.into_iter().rev() {
        text.replace_range(start..start + length, &new);
    }
    // An anchor or a variable can make one place in the text stand for several pins.
    let read = |text: &str| {
        Policy::read(&Document::parse(
            Source::new("", text),
            &document.path,
            document.variables.clone(),
        )?)
    };
    let (before, after) = (read(document.source.text())?, read(&text).ok());
    for capability in before.capabilities() {
        let wanted = pins
            .iter()
            .find(|(name, _)| **name == *capability.name)
            .map(|(_, pin)| pin)
            .or(capability.pin.as_ref());
        let found = after
            .as_ref()
            .and_then(|it| it.capabilities().iter().find(|it| it.name == capability.name));
        if found.is_none_or(|it| it.pin.as_ref() != wanted) {
            let by_hand: Vec<_> =
                pins.iter().map(|(name, pin)| format!("`pin: \"{pin}\"` for `{name}`")).collect();
            return Err(Diagnostic::new(
                "the pins cannot be written without changing something else in the file",
            )
            .help(format!("write {} yourself", by_hand.join(", "))));
        }
    }
    Ok(text)
}

/// The range of bytes to replace, and the new text.
fn find_edit(
    root: &Node,
    text: &str,
    capability: &str,
    pin: &str,
) -> Option<(usize, usize, String)> {
    let (agent, name) = capability.split_once('/')?;
    let node = root.get("agents")?.get(agent)?.get("capabilities")?.get(name)?;
    if let Some(old) = node.get("pin") {
        let (start, old) = (old.location().offset(), old.text().ok()?);
        return Some((start + text.get(start..)?.find(old)?, old.len(), pin.to_owned()));
    }
    let Some((first, _)) = node.entries().ok()?.first() else {
        let start = node.location().offset();
        return text
            .get(start..)?
            .starts_with('{')
            .then(|| (start + 1, 0, format!("pin: \"{pin}\"")));
    };
    let start = first.location.offset();
    let before = text.get(..start)?;
    let separator = if before.trim_end().ends_with('{') {
        ", ".to_owned()
    } else {
        format!("\n{}", before.rsplit('\n').next()?)
    };
    Some((start, 0, format!("pin: \"{pin}\"{separator}")))
}
