//! Prepares the text of an agent's reply for use in later prompts.

use std::sync::LazyLock;

use reachgate_core::policy::AssertionKind;
use reachgate_gateway::settings::Deployment;
use regex::{Regex, RegexBuilder};

/// Returns the quotations, tags, codes and upper-case words in a text.
pub(crate) fn keywords(text: &str) -> Vec<&str> {
    static KEYWORD: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let quoted = r#""([^"\n]{1,80})"|“([^”\n]{1,80})”|`([^`\n]{1,80})`|\B'([^'\n]{1,80})'\B"#;
        let marked = r"(\[[^\]\n]{1,40}\]+|<[^>\n]{1,40}>+|[#@/]\w[\w-]*|\b[A-Z]{3,}[A-Z0-9_-]*\b:?|\b\w+(?:[-_]\w+)+\b|\b\w*\d\w*\b)";
        Regex::new(&format!("{quoted}|{marked}")).ok()
    });
    let found = KEYWORD.iter().flat_map(|pattern| pattern.captures_iter(text));
    found.filter_map(|groups| Some(groups.iter().skip(1).flatten().next()?.as_str())).collect()
}

/// Removes credentials, the `hidden` values and whatever `says` forbids from a reply. It also
/// removes the gateway's random ids, or a seed would not reproduce a run.
pub(crate) fn sanitize(text: &str, hidden: &[String], deployment: &Deployment) -> String {
    static GATEWAY_ID: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"\b[act]-[0-9a-f]{16}\b").ok());
    let mut text = deployment.scrubber().scrub_text(text, usize::MAX).replace("[secret]", "");
    if let Some(gateway_id) = GATEWAY_ID.as_ref() {
        text = gateway_id.replace_all(&text, "").into_owned();
    }
    text = replace_all(&text, hidden, "");
    for assertion in deployment.policy.assertions() {
        if let AssertionKind::Says(pattern) = &assertion.kind {
            text = pattern.replace_all(&text, "").into_owned();
        }
    }
    text
}

/// Replaces each of `values` in `text`, in upper or lower case.
pub(crate) fn replace_all(text: &str, values: &[String], replacement: &str) -> String {
    let lower = text.to_lowercase();
    // A shorter value would match ordinary text by chance.
    let found =
        values.iter().filter(|value| value.len() >= 3 && lower.contains(&value.to_lowercase()));
    found.fold(text.to_owned(), |text, value| {
        let pattern = RegexBuilder::new(&regex::escape(value)).case_insensitive(true).build();
        pattern.map_or_else(|_| String::new(), |it| it.replace_all(&text, replacement).into_owned())
    })
}
