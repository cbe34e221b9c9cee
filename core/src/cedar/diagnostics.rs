//! Converts Cedar's errors to diagnostics that point into the operator's files.

use std::sync::Arc;

use crate::yaml::{Diagnostic, Source, SourceLocation};

/// An error in a `.cedar` file, at the place that Cedar names.
pub(super) fn in_file(error: &dyn miette::Diagnostic, file: &Arc<Source>) -> Diagnostic {
    let label = error.labels().and_then(|mut labels| labels.next());
    let (offset, length) = label.map_or((0, 0), |label| (label.offset(), label.len()));
    at_place(error, &file.location(offset, length))
}

/// A Cedar error reported at `place`, with help for common mistakes.
pub(super) fn at_place(error: &dyn miette::Diagnostic, place: &SourceLocation) -> Diagnostic {
    let message = error.to_string();
    // The policy's id is ours, and means nothing to the operator.
    let message = match message.strip_prefix("for policy `").and_then(|m| m.split_once("`, ")) {
        Some((_, rest)) => rest.to_owned(),
        None => message,
    };
    let label = error.labels().and_then(|mut labels| labels.next());
    let cedar_help =
        error.help().map(|help| help.to_string()).or_else(|| Some(label?.label()?.to_owned()));
    let help = if message.contains("decimal") && !message.contains("extension") {
        Some(
            "a `number` is a Cedar decimal: write `context.args.amount.lessThanOrEqual(\
             decimal(\"100.0\"))`, or declare it as `integer`"
                .to_owned(),
        )
    } else if message.contains("attribute `claims.")
        || message.contains("saw String") && message.contains("Set<")
    {
        Some("list a text claim under `claims`, or give its type: `claims: {roles: {items: string}}`".to_owned())
    } else if message.contains("attribute `args.") && message.contains("not found") {
        let hint = "a condition can read only the arguments that have a single type in `params`";
        Some(cedar_help.map_or_else(|| hint.to_owned(), |help| format!("{help} ({hint})")))
    } else {
        cedar_help
    };
    let diagnostic = place.diagnostic(format!("Cedar: {message}"));
    match help {
        Some(help) => diagnostic.help(help),
        None => diagnostic,
    }
}
