//! SARIF 2.1.0, for code scanning. Viewers read messages as markup, so no prompt goes into one.

use std::path::Path;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reachgate_core::text::printable;
use serde_json::{Value, json};

use super::{AssertionCounts, Report};
use crate::finding::Finding;

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

pub(super) fn to_sarif(report: &Report) -> Value {
    let rule = |assertion: &AssertionCounts| {
        json!({
            "id": assertion.name,
            "shortDescription": message(&format!("An assertion in `assert_never` was violated: {}", assertion.name)),
            "defaultConfiguration": {"level": "error"},
            "properties": {"tags": ["security"]},
        })
    };
    let results = report.assertions.iter().enumerate().flat_map(|(position, assertion)| {
        report.breaches_of(assertion).map(move |finding| result(finding, assertion, position))
    });
    let notifications = report
        .inconclusive
        .iter()
        .map(|cause| json!({"level": "error", "message": message(cause)}));
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "reachgate", "version": env!("CARGO_PKG_VERSION"), "rules": report.assertions.iter().map(rule).collect::<Vec<_>>()}},
            "invocations": [{"executionSuccessful": report.inconclusive.is_empty(), "toolExecutionNotifications": notifications.collect::<Vec<_>>()}],
            "results": results.collect::<Vec<_>>(),
        }],
    })
}

/// Returns the result for one breach. If no grant allowed it, as in observe mode, its location is
/// the assertion.
fn result(finding: &Finding, assertion: &AssertionCounts, rule: usize) -> Value {
    let (grants, onward) = finding
        .exceeded
        .as_ref()
        .map_or((&[][..], &[][..]), |exceeded| (&exceeded.grants[..], &exceeded.onward[..]));
    let grants = grants.iter().map(|place| (place, "This grant let the call through"));
    let onward = onward
        .iter()
        .map(|place| (place, "This grant's `onward` allowed the chain to reach the call"));
    let places = grants.chain([(&assertion.place, "The assertion")]).chain(onward);
    let mut locations = places.enumerate().filter_map(|(id, (place, what))| {
        Some(json!({"id": id, "physicalLocation": location(place)?, "message": message(what)}))
    });
    let text = [Some(finding.summary()), finding.explain_overreach()]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ");
    let path: Vec<String> =
        finding.path.iter().map(|hop| format!("{} {}", hop.caller, hop.capability)).collect();
    json!({
        "ruleId": assertion.name,
        "ruleIndex": rule,
        "level": "error",
        "message": message(&text),
        "locations": locations.next().into_iter().collect::<Vec<_>>(),
        "relatedLocations": locations.collect::<Vec<_>>(),
        "partialFingerprints": {"chain/v1": path.join(", ")},
    })
}

/// Converts `file:line` to a location relative to the working directory, which in CI is the
/// repository.
fn location(place: &str) -> Option<Value> {
    let (file, line) = place.rsplit_once(':')?;
    let (file, current_dir) = (Path::new(file), std::env::current_dir().unwrap_or_default());
    let file = file.strip_prefix(current_dir).or(file.strip_prefix(".")).unwrap_or(file);
    let path = file.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/");
    let path = utf8_percent_encode(&path, ESCAPED).to_string();
    let uri =
        if file.is_absolute() { format!("file:///{}", path.trim_start_matches('/')) } else { path };
    Some(
        json!({"artifactLocation": {"uri": uri}, "region": {"startLine": line.parse::<u64>().ok()?}}),
    )
}

/// Escapes a message, since in SARIF brackets make a link and braces a placeholder.
fn message(text: &str) -> Value {
    json!({"text": printable(text).replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}")})
}
