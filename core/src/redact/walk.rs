//! Finds the texts and numbers that lie under a redacted name, at any depth.

use serde_json::Value;

use crate::json::to_text;

/// Calls `edit` on each text and number that lies under a member for which `is_redacted` is true.
pub fn edit_redacted(
    value: &mut Value,
    is_redacted: &dyn Fn(&str, &Value) -> bool,
    edit: &mut dyn FnMut(&mut Value),
) {
    let mut pending = vec![(value, false)];
    while let Some((value, is_hidden)) = pending.pop() {
        match value {
            Value::Array(items) => pending.extend(items.iter_mut().map(|item| (item, is_hidden))),
            Value::Object(members) => {
                for (name, member) in members {
                    let is_hidden = is_hidden || is_redacted(name, member);
                    pending.push((member, is_hidden));
                }
            }
            Value::String(_) | Value::Number(_) if is_hidden => edit(value),
            _ => {}
        }
    }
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
