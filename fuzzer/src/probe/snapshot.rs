//! What a failure keeps, and the redaction of all that a probe reports.

use reachgate_gateway::lab::{Redactor, Survey};
use reachgate_gateway::probes::{Health, History, Probed, save_privately};
use reachgate_gateway::text::folded;
use serde_json::{Value, json};

use super::Attempt;
use super::reading::{as_text, parsed};
use super::request::Request;
use super::wire::Exchange;

/// For each probe.
const KEPT: usize = 20;
const LONGEST_MESSAGE: usize = 2000;
const ALWAYS_REDACTED: &[&str] = &[
    "password",
    "secret",
    "token",
    "access_token",
    "refresh_token",
    "api_key",
    "authorization",
    "cookie",
];

#[derive(Clone, Default)]
pub(super) struct Exchanged {
    pub(super) task: Option<String>,
    pub(super) was_through_gateway: bool,
    input: Value,
    output: Value,
    status: Option<u16>,
    /// What the capabilities of this and the probe's earlier requests redact.
    redact: Vec<String>,
}

impl Exchanged {
    pub(super) fn of(
        input: Value,
        exchange: &Exchange,
        content: &Value,
        request: &Request,
        task: String,
        earlier: &Self,
    ) -> Self {
        let body = match &exchange.stream {
            Some(stream) => stream.events.iter().rev().take(50).rev().map(|event| json!({"event": event.name, "data": parsed(&event.data.as_str().into())})).collect(),
            None => parsed(&exchange.text().into()),
        };
        let was_through_gateway =
            request.capability().is_some() || exchange.header("reach-task").is_some();
        Self {
            task: was_through_gateway.then_some(task),
            was_through_gateway,
            input,
            output: if body == *content {
                json!({"body": body})
            } else {
                json!({"content": content, "body": body})
            },
            status: exchange.status.map(|status| status.as_u16()),
            redact: [
                earlier.redact.as_slice(),
                request
                    .capability()
                    .map_or(&[][..], |capability| Survey::redacted_names(capability)),
            ]
            .concat(),
        }
    }
}

/// Clears the result of secrets, and saves a snapshot if it has failed.
pub(super) fn finish(attempt: &Attempt<'_>, result: &mut Probed, history: &History) {
    let Exchanged { input, output, status, redact, .. } = &attempt.last;
    let names: Vec<String> = [redact, &attempt.probe.settings.redact]
        .into_iter()
        .flatten()
        .map(|name| folded(name))
        .chain(ALWAYS_REDACTED.iter().map(|name| folded(name)))
        .collect();
    // A server may repeat such a value under another name, or in a sentence.
    let mut hidden = Vec::new();
    [input, output].into_iter().for_each(|value| gather(value, false, &names, &mut hidden));
    hidden.sort_by_key(|value| std::cmp::Reverse(value.len()));
    hidden.truncate(1000);
    let Ok(redactor) = Redactor::new(&attempt.stage.secrets) else {
        return (result.message, result.details, result.warnings) = (
            "its secrets are too many to be kept out of a message".to_owned(),
            Vec::new(),
            Vec::new(),
        );
    };
    let clear = |text: &str, limit| {
        hidden
            .iter()
            .fold(redactor.text(text, limit), |text, value| text.replace(value, "[redacted]"))
    };
    for text in
        [&mut result.message].into_iter().chain(&mut result.details).chain(&mut result.warnings)
    {
        *text = clear(text, LONGEST_MESSAGE);
    }
    if result.status != Health::Failed {
        return;
    }
    let exchanged = [("input", input), ("output", output)]
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.clone()))
        .collect();
    let mut exchanged = Value::from(redactor.object(&exchanged, &names));
    edit_texts(&mut exchanged, &|text| clear(text, usize::MAX));
    let snapshot = json!({
        "version": 1, "name": result.name, "time": result.time, "phase": result.phase, "message": result.message,
        "input": exchanged.get("input"), "output": exchanged.get("output"), "status": status, "timings": result.timings,
        "hops": attempt.hops.as_ref().map(|hops| &hops.0.calls[..]).unwrap_or_default(),
    });
    let folder = history.folder().join("snapshots").join(History::id_of(result));
    let file = folder.join(format!("{}.json", result.time.replace(':', "")));
    match save_privately(&file, &format!("{snapshot:#}\n")) {
        Ok(()) => result.snapshot = Some(file),
        Err(error) => result
            .warnings
            .push(format!("its snapshot cannot be kept in {}: {error}", folder.display())),
    }
    let mut all: Vec<_> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    all.sort();
    all.iter().rev().skip(KEPT).for_each(|old| drop(std::fs::remove_file(old)));
}

/// A shorter value is in any text by chance.
fn gather(value: &Value, is_hidden: bool, names: &[String], found: &mut Vec<String>) {
    // A model's stream calls each of its words a token.
    let is_word = |key: &str, member: &Value| key == "token" && as_text(member).len() < 12;
    match value {
        Value::Array(items) => items.iter().for_each(|item| gather(item, is_hidden, names, found)),
        Value::Object(members) => members.iter().for_each(|(key, member)| {
            gather(
                member,
                is_hidden || (names.contains(&folded(key)) && !is_word(key, member)),
                names,
                found,
            )
        }),
        Value::String(_) | Value::Number(_) if is_hidden && as_text(value).len() >= 4 => {
            found.extend([as_text(value), value.to_string().trim_matches('"').to_owned()]);
            found.dedup();
        }
        _ => {}
    }
}

fn edit_texts(value: &mut Value, edit: &dyn Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = edit(text),
        Value::Number(number) if edit(&number.to_string()) == "[redacted]" => {
            *value = "[redacted]".into()
        }
        Value::Array(items) => items.iter_mut().for_each(|item| edit_texts(item, edit)),
        Value::Object(members) => members.values_mut().for_each(|member| edit_texts(member, edit)),
        _ => {}
    }
}
