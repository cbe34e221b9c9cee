//! Finds the texts and numbers that lie under a redacted name, at any depth.

use serde_json::Value;

use super::secrets::is_secret_pair;
use crate::json::to_text;

/// How often JSON in a string is parsed within JSON in a string. Each time reads the same bytes again.
const MAX_TEXT_DEPTH: usize = 4;

/// Calls `edit` on each text and number that lies under a member for which `is_redacted` is true.
/// The `value` of a pair such as `{name: PASSWORD, value: ...}` counts, and so does JSON in a string.
pub fn edit_redacted(
    value: &mut Value,
    is_redacted: &dyn Fn(&str, &Value) -> bool,
    edit: &mut dyn FnMut(&mut Value),
) {
    walk(value, is_redacted, edit, MAX_TEXT_DEPTH);
}

/// Returns whether `edit` changed anything.
fn walk(
    value: &mut Value,
    is_redacted: &dyn Fn(&str, &Value) -> bool,
    edit: &mut dyn FnMut(&mut Value),
    depth_left: usize,
) -> bool {
    let (mut pending, mut is_changed) = (vec![(value, false)], false);
    while let Some((value, is_hidden)) = pending.pop() {
        match value {
            Value::Array(items) => pending.extend(items.iter_mut().map(|item| (item, is_hidden))),
            Value::Object(members) => {
                let is_pair = members
                    .get("value")
                    .is_some_and(|value| is_secret_pair(members, |name| is_redacted(name, value)));
                for (name, member) in members {
                    let is_hidden =
                        is_hidden || (is_pair && name == "value") || is_redacted(name, member);
                    pending.push((member, is_hidden));
                }
            }
            Value::String(_) | Value::Number(_) if is_hidden => {
                let before = value.clone();
                edit(value);
                is_changed |= *value != before;
            }
            Value::String(text) if depth_left > 0 && may_be_json(text) => {
                if let Ok(mut inner) = serde_json::from_str(text)
                    && walk(&mut inner, is_redacted, edit, depth_left - 1)
                {
                    (*text, is_changed) = (inner.to_string(), true);
                }
            }
            _ => {}
        }
    }
    is_changed
}

pub(super) fn may_be_json(text: &str) -> bool {
    text.trim_start().starts_with(['{', '['])
}

/// The values that [`edit_redacted`] visits, as text.
pub fn redacted_values(
    mut value: Value,
    is_redacted: &dyn Fn(&str, &Value) -> bool,
) -> Vec<String> {
    let mut found = Vec::new();
    edit_redacted(&mut value, is_redacted, &mut |value| found.push(to_text(value)));
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::redacted_values;
    use crate::redact::{Scrubber, is_secret_name};

    #[test]
    fn a_secret_is_found_in_pairs_and_in_json_within_strings() {
        let pair = json!([{"name": "DB_PASS", "value": "hunter2"}, {"name": "A", "value": "kept"}]);
        let member = json!({"pin": "hunter2", "note": "kept"});
        for mut data in [pair, member] {
            for _ in 0..4 {
                let args = json!({"data": data});
                let found = redacted_values(args.clone(), &|name, _| is_secret_name(name));
                assert_eq!(found, ["hunter2"], "{args}");
                let logged =
                    Scrubber::default().scrub_arguments(args.as_object().unwrap(), &is_secret_name);
                let logged = json!(logged).to_string();
                assert!(logged.contains("kept") && !logged.contains("hunter2"), "{logged}");
                data = args.to_string().into();
            }
        }
    }
}
