//! The Cedar schema that conditions are checked against.

use std::sync::LazyLock;

use cedar_policy::{EntityId, EntityTypeName, EntityUid};
use serde_json::{Value, json};

use crate::catalog::{Capability, Catalog, Shape};
use crate::json::Object;

pub(super) fn agent(name: &str) -> Option<EntityUid> {
    static TYPE: LazyLock<Option<EntityTypeName>> = LazyLock::new(|| "Agent".parse().ok());
    Some(EntityUid::from_type_name_and_id(TYPE.clone()?, EntityId::new(name)))
}

pub(super) fn action(name: &str) -> Option<EntityUid> {
    static TYPE: LazyLock<Option<EntityTypeName>> = LazyLock::new(|| "Action".parse().ok());
    Some(EntityUid::from_type_name_and_id(TYPE.clone()?, EntityId::new(name)))
}

/// The schema in Cedar's JSON form, with an action for each of `capabilities`.
pub(super) fn to_json<'a>(
    catalog: &Catalog,
    capabilities: impl Iterator<Item = &'a Capability>,
    has_approved: bool,
) -> Value {
    // Agents are an enumeration, so that a misspelled `Agent::"name"` is an error.
    let callees = catalog.capabilities().iter().map(|capability| &capability.agent);
    let mut agents: Vec<_> = catalog.callers().chain(callees).collect();
    agents.dedup();
    agents.sort();
    agents.dedup();
    let claims = record_type(&claims(catalog).collect::<Vec<_>>());
    let actions: Object = capabilities
        .map(|capability| {
            let applies_to = json!({
                "principalTypes": ["Agent"],
                "resourceTypes": ["Agent"],
                "context": context_type(capability, &claims, has_approved),
            });
            (capability.name.to_string(), json!({"appliesTo": applies_to}))
        })
        .collect();
    json!({"": {"entityTypes": {"Agent": {"enum": agents}}, "actions": actions}})
}

fn context_type(capability: &Capability, claims: &Value, has_approved: bool) -> Value {
    let agent = json!({"type": "Entity", "name": "Agent"});
    let mut attributes = json!({
        "args": record_type(&arguments(capability)),
        "origin": agent,
        "via": {"type": "Set", "element": agent},
        "depth": {"type": "Long"},
        "subject": {"type": "String"},
        "claims": claims,
    });
    if let Some(attributes) = attributes.as_object_mut()
        && has_approved
    {
        attributes.insert("approved".to_owned(), json!({"type": "Boolean"}));
    }
    json!({"type": "Record", "attributes": attributes})
}

/// The claims that conditions can read. Like `subject`, they are typed as always present, and a
/// condition that reads a missing one fails.
pub(super) fn claims(catalog: &Catalog) -> impl Iterator<Item = (String, Shape, bool)> {
    catalog.claims.iter().map(|(name, shape)| (name.clone(), shape.clone(), true))
}

/// The arguments that conditions can read, and whether each is always there.
pub fn arguments(capability: &Capability) -> Vec<(String, Shape, bool)> {
    let matched = capability.matches.iter();
    let matched = matched.filter_map(|(k, v)| Some((k.clone(), Shape::from_constant(v)?, true)));
    let declared = capability.params.iter().flat_map(|params| params.shapes());
    let declared = declared
        .filter(|(name, ..)| !capability.matches.contains_key(*name))
        .map(|(name, shape, always)| (name.to_owned(), shape.clone(), always));
    matched.chain(declared).collect()
}

fn record_type(members: &[(String, Shape, bool)]) -> Value {
    let attribute = |(name, shape, always): &(String, Shape, bool)| {
        let mut attribute = type_of(shape)?;
        attribute.as_object_mut()?.insert("required".to_owned(), (*always).into());
        Some((name.clone(), attribute))
    };
    json!({"type": "Record", "attributes": members.iter().filter_map(attribute).collect::<Object>()})
}

fn type_of(shape: &Shape) -> Option<Value> {
    Some(match shape {
        Shape::Text => json!({"type": "String"}),
        Shape::Integer => json!({"type": "Long"}),
        Shape::Number => json!({"type": "Extension", "name": "decimal"}),
        Shape::Boolean => json!({"type": "Boolean"}),
        Shape::List(items) => json!({"type": "Set", "element": type_of(items.as_deref()?)?}),
        Shape::Record(members) => record_type(members),
    })
}
