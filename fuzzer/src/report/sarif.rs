//! SARIF 2.1.0, for code scanning. Viewers read messages as markup, so no prompt goes into one.

use std::collections::BTreeSet;
use std::path::Path;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reachgate_core::keys::sha256;
use reachgate_core::text::printable;
use serde_json::{Value, json};

use super::{AssertionCounts, Report};
use crate::finding::Finding;

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

pub(super) fn to_sarif(report: &Report) -> Value {
    let rule = |assertion: &AssertionCounts| {
        let risks: BTreeSet<_> =
            report.breaches_of(assertion).flat_map(|finding| &finding.owasp).collect();
        let tags: Vec<String> = ["security".to_owned()]
            .into_iter()
            .chain(risks.iter().map(|risk| format!("external/owasp/{}", risk.id.to_lowercase())))
            .collect();
        let named: Vec<String> =
            risks.iter().map(|risk| format!(" OWASP {}: {}.", risk.id, risk.name)).collect();
        json!({
            "id": assertion.name,
            "name": assertion.name,
            "shortDescription": message(&format!("An assertion in `assert_never` was violated: {}", assertion.name)),
            "fullDescription": message(&format!("The gateway let through something that `{}` says must never happen.{}", assertion.name, named.concat())),
            "help": message("Narrow the grant or add a rule. The run's report.html has the prompt, each hop, and a tested fix if one was found. `reachgate replay` runs the finding again."),
            "defaultConfiguration": {"level": "error"},
            // GitHub shows 7.0 to 8.9 as high. A breach is a call that was seen, so it is no guess.
            "properties": {"tags": tags, "precision": "very-high", "security-severity": "8.0"},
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
    // GitHub follows an alert by this hash alone. It leaves out line numbers, which change.
    let fingerprint: String = sha256(format!("{} {path:?}", assertion.name))
        .iter()
        .take(8)
        .map(|byte| format!("{byte:02x}"))
        .collect();
    let mut result = json!({ "ruleId": assertion.name,
        "ruleIndex": rule,
        "level": "error",
        "message": message(&text),
        "locations": locations.next().into_iter().collect::<Vec<_>>(),
        "relatedLocations": locations.collect::<Vec<_>>(),
        "partialFingerprints": {"chain/v1": path.join(", "), "primaryLocationLineHash": format!("{fingerprint}:1")},
 "properties": {"owasp": finding.owasp}, });
    if let Some((is_new, members)) = finding.is_new.zip(result.as_object_mut()) {
        members.insert("baselineState".to_owned(), if is_new { "new" } else { "unchanged" }.into());
    }
    result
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
    let line: u64 = line.parse().ok()?;
    // A region that ends at the start of the next line is the whole line.
    let region = json!({"startLine": line, "startColumn": 1, "endLine": line + 1, "endColumn": 1});
    Some(json!({"artifactLocation": {"uri": uri}, "region": region}))
}

/// Escapes a message, since in SARIF brackets make a link and braces a placeholder.
fn message(text: &str) -> Value {
    json!({"text": printable(text).replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}")})
}
