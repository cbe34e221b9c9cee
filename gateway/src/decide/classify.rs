//! Which capability is this call?

use std::sync::Arc;

use serde_json::Value;

use crate::call::{Ask, Call};
use crate::config::{Capability, Endpoint, Method, Shape};
use crate::json::{self, Object};
use crate::text::{folded, quoted};

fn classify<'a>(
    endpoint: &'a Endpoint,
    method: &Method,
    call: &Call,
) -> Option<&'a Arc<Capability>> {
    let mut candidates = endpoint.methods.serving(method);
    candidates.find(|capability| {
        capability.matches.iter().all(|(name, wanted)| {
            call.matchable
                && match json::member(&call.args, name) {
                    Some(Value::String(text)) if call.textual.contains(name) => {
                        let typed = Shape::of_constant(wanted).and_then(|s| from_text(text, &s));
                        typed.as_ref() == Some(wanted)
                    }
                    given => given == Some(wanted),
                }
        })
    })
}

impl Endpoint {
    pub(crate) fn capability_for(&self, call: &Call) -> Option<&Arc<Capability>> {
        match &call.ask {
            Ask::Invoke(method) => classify(self, method, call),
            Ask::Discover | Ask::FollowUp => None,
        }
    }
}

/// Gives the arguments that arrived as text the types that the capability declares.
pub(super) fn apply_types(capability: &Capability, call: &mut Call) {
    for name in &call.textual {
        let declared = capability.params.iter().flat_map(|params| params.shapes());
        let shape = declared.filter(|(other, ..)| other == name).map(|(_, s, _)| s.clone()).next();
        let shape = shape.or_else(|| Shape::of_constant(capability.matches.get(name)?));
        if let Some(value) = call.args.get_mut(name)
            && let Some(typed) = value.as_str().zip(shape).and_then(|(t, s)| from_text(t, &s))
        {
            *value = typed;
        }
    }
}

/// Only JSON's own spelling of a number counts: servers disagree about `010`, `+1` and `1e3`.
fn from_text(text: &str, shape: &Shape) -> Option<Value> {
    match shape {
        Shape::Text => Some(text.into()),
        Shape::Boolean => text.parse::<bool>().ok().map(Value::Bool),
        Shape::Integer => {
            text.parse::<i64>().ok().filter(|n| n.to_string() == text).map(Value::from)
        }
        Shape::Number if text.bytes().all(|byte| b"-.0123456789".contains(&byte)) => {
            json::number(serde_json::from_str(text).ok()?).map(Value::Number)
        }
        Shape::Number | Shape::List(_) | Shape::Record(_) => None,
    }
}

/// Refuses keys that a server which ignores case or underscores would confuse.
pub(super) fn check_spelling(capability: Option<&Capability>, args: &Object) -> Result<(), String> {
    let Some((capability, params)) = capability.and_then(|c| Some((c, c.params.as_ref()?))) else {
        return json::colliding_key(args).map_or(Ok(()), |key| Err(confusable(key)));
    };
    let is_known = |key: &str| {
        params.names().any(|name| name == key) || json::member(&capability.matches, key).is_some()
    };
    let mut unknown = args.keys().filter(|key| !is_known(key)).peekable();
    if unknown.peek().is_some() {
        let known = capability.argument_names().unwrap_or_default();
        let spellings: Vec<String> = known.iter().map(|name| folded(name)).collect();
        if let Some(key) = unknown.find(|key| spellings.contains(&folded(key))) {
            return Err(confusable(key));
        }
    }
    let mut nested =
        params.shapes().filter(|(_, shape, _)| matches!(shape, Shape::List(_) | Shape::Record(_)));
    nested.try_for_each(|(name, shape, _)| match args.get(name) {
        Some(value) => check_members(shape, value),
        None => Ok(()),
    })
}

fn check_members(shape: &Shape, value: &Value) -> Result<(), String> {
    match (shape, value) {
        (Shape::List(Some(shape)), Value::Array(items)) => {
            items.iter().try_for_each(|item| check_members(shape, item))
        }
        (Shape::Record(members), Value::Object(object)) => {
            let declared = |key: &str| members.iter().any(|(name, ..)| name == key);
            for (name, shape, _) in members {
                if let Some(key) = json::lookalikes(object, name).find(|key| !declared(key)) {
                    return Err(confusable(key));
                }
                object.get(name).map_or(Ok(()), |member| check_members(shape, member))?;
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

fn confusable(key: &str) -> String {
    format!("the key {} differs from another only in case or underscores", quoted(key))
}
