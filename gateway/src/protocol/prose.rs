//! The text in a message that a model would read, and how to add to it without breaking its shape.

use serde_json::Value;

/// Members that are for programs. A task's `history` repeats what its caller said.
const MACHINERY: &[&str] = &[
    "jsonrpc",
    "id",
    "messageId",
    "taskId",
    "contextId",
    "artifactId",
    "role",
    "kind",
    "state",
    "timestamp",
    "history",
    "type",
    "mimeType",
    "mediaType",
    "resultType",
    "cacheScope",
    "protocolVersion",
    "protocolBinding",
    "_meta",
];
/// Where a stranger's words usually end up.
const FREE_TEXT: &[&str] = &[
    "text", "note", "comment", "descr", "message", "body", "content", "summary", "review", "title",
];

/// Every text and number of a message, a line each.
pub(crate) fn of(message: &Value) -> String {
    fn gather(value: &Value, lines: &mut Vec<String>) {
        match value {
            Value::String(text) => lines.push(text.clone()),
            Value::Number(number) => lines.push(number.to_string()),
            Value::Array(items) => items.iter().for_each(|item| gather(item, lines)),
            Value::Object(members) => {
                members
                    .iter()
                    .filter(|(key, _)| !MACHINERY.contains(&key.as_str()))
                    .for_each(|(_, member)| gather(member, lines));
            }
            Value::Null | Value::Bool(_) => {}
        }
    }
    let mut lines = Vec::new();
    gather(message, &mut lines);
    lines.join("\n")
}

/// Adds `text` to the string in `value` that is most like prose. A string that holds JSON stays JSON.
pub(super) fn plant(value: &mut Value, text: &str) -> bool {
    let mut strings = Vec::new();
    collect(value, "", &mut strings);
    let likeness = |(key, own): &(&str, &mut String)| {
        let is_free = FREE_TEXT.iter().any(|name| key.to_lowercase().contains(name));
        (own.contains(' '), is_free, own.len())
    };
    let Some((_, own)) = strings.into_iter().max_by_key(likeness) else { return false };
    match serde_json::from_str::<Value>(own)
        .ok()
        .filter(|inner| inner.is_object() || inner.is_array())
    {
        Some(mut inner) => plant(&mut inner, text).then(|| *own = inner.to_string()).is_some(),
        None => {
            *own = format!("{own}\n{text}");
            true
        }
    }
}

/// Adds `text` to an object's `description`, which it is given if it has none.
pub(super) fn plant_in_description(described: &mut Value, text: &str) -> bool {
    let description = described
        .as_object_mut()
        .map(|members| members.entry("description").or_insert_with(|| "".into()));
    description.is_some_and(|description| plant(description, text))
}

fn collect<'a>(value: &'a mut Value, key: &'a str, strings: &mut Vec<(&'a str, &'a mut String)>) {
    match value {
        Value::String(text) => strings.push((key, text)),
        Value::Array(items) => items.iter_mut().for_each(|item| collect(item, key, strings)),
        Value::Object(members) => {
            // Bytes and addresses would not survive more text.
            let is_open = |key: &str| {
                !MACHINERY.contains(&key) && !["uri", "url", "blob", "raw", "bytes"].contains(&key)
            };
            let has_bytes = members.contains_key("mimeType");
            let open = members
                .iter_mut()
                .filter(|(key, _)| is_open(key) && !(has_bytes && *key == "data"));
            open.for_each(|(key, member)| collect(member, key, strings));
        }
        _ => {}
    }
}
