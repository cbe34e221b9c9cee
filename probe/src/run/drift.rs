//! Compares the parameters that the configuration declares with the schema that a server lists now.

use reachgate_core::catalog::Capability;
use serde_json::{Map, Value};

use super::expect::find_similar_name;

/// Returns the differences that would break calls. Those that only might are added to `warnings`.
pub(super) fn compare(
    capability: &Capability,
    sent: &Map<String, Value>,
    live: &Value,
    warnings: &mut Vec<String>,
) -> Option<String> {
    let live_properties = live.get("properties")?.as_object()?;
    let declared = capability.schema().and_then(|schema| schema.get("properties")?.as_object());
    let mut our_names: Vec<&str> =
        declared.into_iter().flatten().map(|(name, _)| name.as_str()).collect();
    our_names.extend(
        sent.keys()
            .map(String::as_str)
            .filter(|name| declared.is_none_or(|declared| !declared.contains_key(*name))),
    );
    let unknown =
        || live_properties.keys().map(String::as_str).filter(|name| !our_names.contains(name));
    let (mut breaking_changes, mut renamed) = (Vec::new(), Vec::new());
    for name in &our_names {
        let declared_types = allowed_types(
            declared.and_then(|declared| declared.get(*name)).unwrap_or(&Value::Null),
        );
        match live_properties.get(*name).map(allowed_types) {
            None if live.get("additionalProperties").is_some_and(|others| *others != false) => {}
            None => {
                let near = find_similar_name(name, unknown());
                renamed.extend(near);
                breaking_changes.push(format!(
                    "the server has no parameter `{name}`{}",
                    near.map(|near| format!(" (found `{near}`)")).unwrap_or_default()
                ));
            }
            Some(live)
                if !live.is_empty()
                    && !declared_types.is_empty()
                    && !declared_types
                        .iter()
                        .any(|kind| live.iter().any(|other| types_are_compatible(kind, other))) =>
            {
                breaking_changes.push(format!(
                    "`{name}` is declared as {}, and the server takes {}",
                    declared_types.join(" or "),
                    live.join(" or ")
                ));
            }
            Some(_) => {}
        }
    }
    let is_required = |schema: Option<&Value>, name: &str| {
        schema
            .and_then(|schema| schema.get("required")?.as_array())
            .is_some_and(|names| names.iter().any(|listed| listed == name))
    };
    for name in live_properties
        .keys()
        .filter(|name| is_required(Some(live), name) && !renamed.contains(&name.as_str()))
    {
        if !our_names.contains(&name.as_str()) {
            breaking_changes.push(format!(
                "the server requires `{name}`, which is not {}",
                if declared.is_some() { "in `params`" } else { "in the input" }
            ));
        } else if declared.is_some()
            && !is_required(capability.schema(), name)
            && !capability.matches().contains_key(name)
        {
            warnings.push(format!("the server requires `{name}`, which is declared as optional"));
        }
    }
    if breaking_changes.is_empty() {
        return None;
    }
    Some(format!(
        "{} has drifted from its server: {}",
        capability.name(),
        breaking_changes.join("; ")
    ))
}

fn types_are_compatible(one: &str, other: &str) -> bool {
    one == other || [one, other].iter().all(|kind| ["integer", "number"].contains(kind))
}

/// Returns the types that a schema allows, or an empty list if it does not say.
fn allowed_types(schema: &Value) -> Vec<&str> {
    match (schema.get("type"), schema.get("anyOf").and_then(Value::as_array)) {
        (Some(Value::Array(kinds)), _) => {
            kinds.iter().filter_map(Value::as_str).filter(|kind| *kind != "null").collect()
        }
        (Some(kind), _) => kind.as_str().into_iter().collect(),
        (None, Some(branches)) => {
            let each: Vec<_> = branches.iter().map(allowed_types).collect();
            let all_typed = each.iter().all(|kinds| !kinds.is_empty());
            each.into_iter().flatten().filter(|kind| all_typed && *kind != "null").collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn the_types_of_deeply_nested_choices_are_found() {
        let nested = (0..60).fold(json!({"type": "string"}), |inner, _| json!({"anyOf": [inner]}));
        assert_eq!(super::allowed_types(&nested), ["string"]);
        assert!(super::allowed_types(&json!({"anyOf": [nested, {}]})).is_empty());
    }
}
