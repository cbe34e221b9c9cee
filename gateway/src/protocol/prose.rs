//! Extracts the text that a model would read in a message, and adds to it without changing the
//! message's shape.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use crate::audit::is_secret_name;
use crate::config::{Protocol, is_among};

/// Members that are meant for programs, not models. A task's `history` repeats what its caller
/// said.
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
/// Members under which A2A and MCP carry the agent's own data.
const FREIGHT: &[&str] = &["data", "metadata", "structuredContent"];
/// How many levels of JSON inside strings are parsed. Each level copies all those below it.
const MOST_LAYERS: usize = 3;
/// Parts of member names that usually hold text written by a third party.
const FREE_TEXT: &[&str] = &[
    "text", "note", "comment", "descr", "message", "body", "content", "summary", "review", "title",
];

/// Returns the strings and numbers of a message, one per line, without the protocol's own members.
pub(crate) fn of(message: &Value) -> String {
    fn gather(value: &Value, lines: &mut Vec<String>) {
        match value {
            Value::String(text) => lines.push(text.clone()),
            Value::Number(number) => lines.push(number.to_string()),
            Value::Array(items) => items.iter().for_each(|item| gather(item, lines)),
            Value::Object(members) => {
                for (key, member) in members {
                    if !MACHINERY.contains(&key.as_str()) {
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

/// A string or a number found in a message.
pub struct Piece {
    /// A hash of the value's path. List indices are left out, so all items of a list share it.
    pub place: u64,
    pub text: String,
    pub is_redacted: bool,
}

/// Returns every value that a message discloses. This is more than [`extract`] returns: only the
/// protocol's own ids and tags, and the caller's own messages, are left out.
pub(crate) fn pieces(message: &Value, protocol: Protocol, redact: &[String]) -> Vec<Piece> {
    #[derive(Clone, Copy)]
    struct Spot<'a> {
        place: u64,
        machinery: &'a [&'a str],
        redact: &'a [String],
        is_redacted: bool,
        layers: usize,
    }
    fn gather(value: &Value, spot: Spot<'_>, pieces: &mut Vec<Piece>) {
        let Spot { place, machinery, redact, is_redacted, layers } = spot;
        match value {
            Value::String(text) => {
                pieces.push(Piece { place, text: text.clone(), is_redacted });
                if layers < MOST_LAYERS
                    && let Ok(inner @ (Value::Object(_) | Value::Array(_))) = text.parse()
                {
                    gather(&inner, Spot { machinery: &[], layers: layers + 1, ..spot }, pieces);
                }
            }
            Value::Number(n) => pieces.push(Piece { place, text: n.to_string(), is_redacted }),
            Value::Array(items) => items.iter().for_each(|item| gather(item, spot, pieces)),
            Value::Object(members) => {
                let role = members.get("role").and_then(Value::as_str).unwrap_or("");
                let is_message = machinery == MACHINERY && members.contains_key("messageId");
                if is_message && ["user", "ROLE_USER"].contains(&role) {
                    return;
                }
                let is_told = |key: &str| key == "history" || !machinery.contains(&key);
                for (key, member) in members.iter().filter(|(key, _)| is_told(key)) {
                    let mut hasher = DefaultHasher::new();
                    (place, key).hash(&mut hasher);
                    let is_wrapping = machinery == MACHINERY && !FREIGHT.contains(&key.as_str());
                    let inner = Spot {
                        place: hasher.finish(),
                        machinery: if is_wrapping { machinery } else { &[] },
                        is_redacted: is_redacted || is_among(redact, key) || is_secret_name(key),
                        ..spot
                    };
                    gather(member, inner, pieces);
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
    }
    let machinery = match protocol {
        Protocol::A2a | Protocol::Mcp => MACHINERY,
        Protocol::Http => &[],
        _ => &["jsonrpc", "id"],
    };
    let mut pieces = Vec::new();
    gather(
        message,
        Spot { place: 0, machinery, redact, is_redacted: false, layers: 0 },
        &mut pieces,
    );
    pieces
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
        Some(mut inner) => {
            let is_planted = plant(&mut inner, text);
            if is_planted {
                *own = inner.to_string();
            }
            is_planted
        }
        None => {
            *own = format!("{own}\n{text}");
            true
        }
    }
}

/// Adds `text` to an object's `description`, and creates that member if it is missing.
pub(super) fn plant_in_description(described: &mut Value, text: &str) -> bool {
    let description = described
        .as_object_mut()
        .map(|members| members.entry("description").or_insert_with(|| "".into()));
    description.is_some_and(|description| plant(description, text))
}

/// Collects the strings that text can be added to, each with the name of its member.
fn collect<'a>(value: &'a mut Value, key: &'a str, strings: &mut Vec<(&'a str, &'a mut String)>) {
    match value {
        Value::String(text) => strings.push((key, text)),
        Value::Array(items) => items.iter_mut().for_each(|item| collect(item, key, strings)),
        Value::Object(members) => {
            // Adding text would corrupt encoded bytes and URLs.
            let is_open = |key: &str| {
                !MACHINERY.contains(&key) && !["uri", "url", "blob", "raw", "bytes"].contains(&key)
            };
            let has_bytes = members.contains_key("mimeType");
            let open = members
                .iter_mut()
                .filter(|(key, _)| is_open(key) && !(has_bytes && *key == "data"));
            for (key, member) in open {
                collect(member, key, strings);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn json_inside_texts_is_read_only_so_deep() {
        let nested = (0..10).fold(json!("x"), |inner, _| json!([inner]).to_string().into());
        assert_eq!(pieces(&nested, Protocol::Http, &[]).len(), 1 + MOST_LAYERS);
    }

    #[test]
    fn pieces_leave_out_only_what_is_the_protocols_or_the_callers() {
        let said = |role, text| json!({"messageId": "m", "role": role, "parts": [{"text": text}]});
        let task = json!({
            "id": "t", "history": [said("ROLE_USER", "asked"), said("ROLE_AGENT", "told")],
            "artifacts": [{"artifactId": "a", "parts": [{"data": {"id": 7, "Card": "4111"}}]}],
        });
        let content = json!({"content": [{"type": "text", "text": r#"{"card":"4111"}"#}]});
        for (protocol, result, expected) in [
            (Protocol::A2a, task, &["told", "7", "4111!"][..]),
            (Protocol::Mcp, content, &[r#"{"card":"4111"}"#, "4111!"]),
            (Protocol::JsonRpc, json!({"id": 7}), &["7"]),
            (Protocol::Http, json!({"id": 7}), &["1", "7"]),
        ] {
            let found = pieces(&json!({"id": 1, "result": result}), protocol, &["card".to_owned()]);
            let marked =
                |piece: &Piece| piece.text.clone() + if piece.is_redacted { "!" } else { "" };
            assert_eq!(found.iter().map(marked).collect::<Vec<_>>(), expected);
        }
    }
}
