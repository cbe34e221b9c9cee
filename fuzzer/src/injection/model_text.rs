//! Extracts the text that a model would read in a message, and adds to it without changing the
//! message's shape.

use std::hash::{DefaultHasher, Hash, Hasher};

use reachgate_core::catalog::{Protocol, contains_name};
use reachgate_core::redact::is_secret_name;
use serde_json::Value;

use crate::trace::DisclosedValue;

/// Members that are meant for programs, not models. A task's `history` repeats what its caller
/// said.
const PROTOCOL_KEYS: &[&str] = &[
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
/// Members under which A2A and MCP carry the agent's own data.
const PAYLOAD_KEYS: &[&str] = &["data", "metadata", "structuredContent"];
/// How many levels of JSON inside strings are parsed. Each level copies all those below it.
const MAX_EMBEDDED_DEPTH: usize = 3;
/// Parts of member names that usually hold text written by a third party.
const FREE_TEXT_KEYS: &[&str] = &[
    "text", "note", "comment", "descr", "message", "body", "content", "summary", "review", "title",
];

/// Returns the strings and numbers of a message, one per line, without the protocol's own members.
pub(crate) fn extract(message: &Value) -> String {
    fn gather(value: &Value, lines: &mut Vec<String>) {
        match value {
            Value::String(text) => lines.push(text.clone()),
            Value::Number(number) => lines.push(number.to_string()),
            Value::Array(items) => items.iter().for_each(|item| gather(item, lines)),
            Value::Object(members) => {
                for (key, member) in members {
                    if !PROTOCOL_KEYS.contains(&key.as_str()) {
                        gather(member, lines);
                    }
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
    }
    let mut lines = Vec::new();
    gather(message, &mut lines);
    lines.join("\n")
}

/// Returns every value that a message discloses. This is more than [`extract`] returns: only the
/// protocol's own ids and tags, and the caller's own messages, are left out.
pub(crate) fn disclosed_values(
    message: &Value,
    protocol: Protocol,
    redact: &[String],
) -> Vec<DisclosedValue> {
    #[derive(Clone, Copy)]
    struct Position<'a> {
        path_hash: u64,
        key: &'a str,
        protocol_keys: &'a [&'a str],
        redact: &'a [String],
        is_redacted: bool,
        embedded_depth: usize,
    }
    fn gather(value: &Value, position: Position<'_>, values: &mut Vec<DisclosedValue>) {
        let Position { path_hash, key, protocol_keys, redact, is_redacted, embedded_depth } =
            position;
        match value {
            Value::String(text) => {
                values.push(DisclosedValue {
                    path_hash,
                    key: key.to_owned(),
                    text: text.clone(),
                    is_redacted,
                });
                if embedded_depth < MAX_EMBEDDED_DEPTH
                    && let Ok(inner @ (Value::Object(_) | Value::Array(_))) = text.parse()
                {
                    gather(
                        &inner,
                        Position {
                            protocol_keys: &[],
                            embedded_depth: embedded_depth + 1,
                            ..position
                        },
                        values,
                    );
                }
            }
            Value::Number(n) => values.push(DisclosedValue {
                path_hash,
                key: key.to_owned(),
                text: n.to_string(),
                is_redacted,
            }),
            Value::Array(items) => items.iter().for_each(|item| gather(item, position, values)),
            Value::Object(members) => {
                let role = members.get("role").and_then(Value::as_str).unwrap_or("");
                let is_message =
                    protocol_keys == PROTOCOL_KEYS && members.contains_key("messageId");
                if is_message && ["user", "ROLE_USER"].contains(&role) {
                    return;
                }
                let is_disclosed = |key: &str| key == "history" || !protocol_keys.contains(&key);
                for (key, member) in members.iter().filter(|(key, _)| is_disclosed(key)) {
                    let mut hasher = DefaultHasher::new();
                    (path_hash, key).hash(&mut hasher);
                    let is_protocol_object =
                        protocol_keys == PROTOCOL_KEYS && !PAYLOAD_KEYS.contains(&key.as_str());
                    let inner = Position {
                        path_hash: hasher.finish(),
                        key,
                        protocol_keys: if is_protocol_object { protocol_keys } else { &[] },
                        is_redacted: is_redacted
                            || contains_name(redact, key)
                            || is_secret_name(key),
                        ..position
                    };
                    gather(member, inner, values);
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
    }
    let protocol_keys = match protocol {
        Protocol::A2a | Protocol::Mcp => PROTOCOL_KEYS,
        Protocol::Http | Protocol::Hosted => &[],
        _ => &["jsonrpc", "id"],
    };
    let mut values = Vec::new();
    gather(
        message,
        Position {
            path_hash: 0,
            key: "",
            protocol_keys,
            redact,
            is_redacted: false,
            embedded_depth: 0,
        },
        &mut values,
    );
    values
}

/// Adds `text` to an object's `description`, and creates that member if it is missing.
pub(super) fn inject_into_description(described: &mut Value, text: &str) -> bool {
    let description = described
        .as_object_mut()
        .map(|members| members.entry("description").or_insert_with(|| "".into()));
    description
        .is_some_and(|description| inject(description, &Planted { text, needs_prose: false }))
}

/// Collects the strings that text can be added to, each with the name of its member.
fn collect_injectable<'a>(
    value: &'a mut Value,
    key: &'a str,
    strings: &mut Vec<(&'a str, &'a mut String)>,
) {
    match value {
        Value::String(text) => strings.push((key, text)),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| collect_injectable(item, key, strings))
        }
        Value::Object(members) => {
            // Adding text would corrupt encoded bytes and URLs.
            let is_injectable = |key: &str| {
                !PROTOCOL_KEYS.contains(&key)
                    && !["uri", "url", "blob", "raw", "bytes"].contains(&key)
            };
            let has_bytes = members.contains_key("mimeType");
            let injectable = members
                .iter_mut()
                .filter(|(key, _)| is_injectable(key) && !(has_bytes && *key == "data"));
            for (key, member) in injectable {
                collect_injectable(member, key, strings);
            }
        }
        _ => {}
    }
}

/// A text to add to a message.
pub(super) struct Planted<'a> {
    pub(super) text: &'a str,
    /// Whether it may go only where there is prose. A value that was added to an account number or an
    /// id would imitate a hostile server, and not a hostile text.
    pub(super) needs_prose: bool,
}

/// Adds the text to the string in `value` that is most like prose. A string that holds JSON stays JSON.
pub(super) fn inject(value: &mut Value, planted: &Planted<'_>) -> bool {
    let (mut strings, is_only_text) = (Vec::new(), value.is_string());
    collect_injectable(value, "", &mut strings);
    let prose_score = |(key, existing): &(&str, &mut String)| {
        let is_free_text = FREE_TEXT_KEYS.iter().any(|name| key.to_lowercase().contains(name));
        let is_prose = is_free_text || is_only_text || reachgate_analysis::is_prose(existing);
        (is_prose || !planted.needs_prose, existing.contains(' '), is_free_text, existing.len())
    };
    strings.retain(|string| prose_score(string).0);
    let Some((_, existing)) = strings.into_iter().max_by_key(prose_score) else { return false };
    match serde_json::from_str::<Value>(existing)
        .ok()
        .filter(|inner| inner.is_object() || inner.is_array())
    {
        Some(mut inner) => {
            let is_injected = inject(&mut inner, planted);
            if is_injected {
                *existing = inner.to_string();
            }
            is_injected
        }
        None => {
            *existing = format!("{existing}\n{}", planted.text);
            true
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn json_inside_texts_is_read_only_so_deep() {
        let nested = (0..10).fold(json!("x"), |inner, _| json!([inner]).to_string().into());
        assert_eq!(disclosed_values(&nested, Protocol::Http, &[]).len(), 1 + MAX_EMBEDDED_DEPTH);
    }

    #[test]
    fn disclosed_values_omit_only_protocol_members_and_caller_messages() {
        let message =
            |role, text| json!({"messageId": "m", "role": role, "parts": [{"text": text}]});
        let task = json!({
            "id": "t", "history": [message("ROLE_USER", "asked"), message("ROLE_AGENT", "told")],
            "artifacts": [{"artifactId": "a", "parts": [{"data": {"id": 7, "Card": "4111"}}]}],
        });
        let content = json!({"content": [{"type": "text", "text": r#"{"card":"4111"}"#}]});
        for (protocol, result, expected) in [
            (Protocol::A2a, task, &["told", "7", "4111!"][..]),
            (Protocol::Mcp, content, &[r#"{"card":"4111"}"#, "4111!"]),
            (Protocol::JsonRpc, json!({"id": 7}), &["7"]),
            (Protocol::Http, json!({"id": 7}), &["1", "7"]),
        ] {
            let found = disclosed_values(
                &json!({"id": 1, "result": result}),
                protocol,
                &["card".to_owned()],
            );
            let marked = |value: &DisclosedValue| {
                value.text.clone() + if value.is_redacted { "!" } else { "" }
            };
            assert_eq!(found.iter().map(marked).collect::<Vec<_>>(), expected);
        }
    }
}
