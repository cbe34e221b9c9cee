//! Compares the parameters that the configuration declares with the schema that a server lists now.

use reachgate_gateway::Capability;
use serde_json::{Map, Value};

use super::expect::near_miss;

/// Returns the differences that would break calls. Those that only might are added to `warnings`.
pub(super) fn compare(
    capability: &Capability,
    sent: &Map<String, Value>,
    live: &Value,
    warnings: &mut Vec<String>,
) -> Option<String> {
    let theirs = live.get("properties")?.as_object()?;
    let declared = capability.schema().and_then(|schema| schema.get("properties")?.as_object());
    let mut ours: Vec<&str> =
        declared.into_iter().flatten().map(|(name, _)| name.as_str()).collect();
    ours.extend(
        sent.keys()
            .map(String::as_str)
            .filter(|name| declared.is_none_or(|declared| !declared.contains_key(*name))),
    );
    let unknown = || theirs.keys().map(String::as_str).filter(|name| !ours.contains(name));
    let (mut broken, mut renamed) = (Vec::new(), Vec::new());
    for name in &ours {
        let own = types(declared.and_then(|declared| declared.get(*name)).unwrap_or(&Value::Null));
        match theirs.get(*name).map(types) {
            None if live.get("additionalProperties").is_some_and(|others| *others != false) => {}
            None => {
                let near = near_miss(name, unknown());
                renamed.extend(near);
                broken.push(format!(
                    "the server has no parameter `{name}`{}",
                    near.map(|near| format!(" (found `{near}`)")).unwrap_or_default()
                ));
            }
            Some(live)
                if !live.is_empty()
                    && !own.is_empty()
                    && !own.iter().any(|kind| live.iter().any(|other| fits(kind, other))) =>
            {
                broken.push(format!(
                    "`{name}` is declared as {}, and the server takes {}",
                    own.join(" or "),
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
    for name in theirs
        .keys()
        .filter(|name| is_required(Some(live), name) && !renamed.contains(&name.as_str()))
    {
        if !ours.contains(&name.as_str()) {
            broken.push(format!(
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
    if broken.is_empty() {
        return None;
    }
    Some(format!("{} has drifted from its server: {}", capability.name(), broken.join("; ")))
}

fn fits(one: &str, other: &str) -> bool {
    one == other || [one, other].iter().all(|kind| ["integer", "number"].contains(kind))
}

/// Returns the types that a schema allows, or an empty list if it does not say.
fn types(schema: &Value) -> Vec<&str> {
    match (schema.get("type"), schema.get("anyOf").and_then(Value::as_array)) {
        (Some(Value::Array(kinds)), _) => {
            kinds.iter().filter_map(Value::as_str).filter(|kind| *kind != "null").collect()
        }
        (Some(kind), _) => kind.as_str().into_iter().collect(),
        (None, Some(branches)) => {
            let each: Vec<_> = branches.iter().map(types).collect();
            let all_say = each.iter().all(|kinds| !kinds.is_empty());
            each.into_iter().flatten().filter(|kind| all_say && *kind != "null").collect()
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
        assert_eq!(super::types(&nested), ["string"]);
        assert!(super::types(&json!({"anyOf": [nested, {}]})).is_empty());
    }
}
