//! Finds the capability that a call matches, and refuses argument names that could be confused.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::{CallRequest, typing};
use crate::call::{Call, Operation};
use crate::catalog::{Capability, Endpoint, Method, Shape};
use crate::json;
use crate::text::{fold_key, quoted};

fn classify<'a>(
    endpoint: &'a Endpoint,
    method: &Method,
    call: &Call,
) -> Option<&'a Arc<Capability>> {
    let mut candidates = endpoint.methods.lookup(method);
    candidates.find(|capability| {
        capability.matches.iter().all(|(name, wanted)| {
            call.matchable
                && match json::member(&call.args, name) {
                    Some(text @ Value::String(_)) if call.text_args.contains(name) => {
                        typing::convert_to_type_of(wanted, text).as_ref() == Some(wanted)
                    }
                    given => given == Some(wanted),
                }
        })
    })
}

impl Endpoint {
    pub fn capability_for(&self, call: &Call) -> Option<&Arc<Capability>> {
        match &call.operation {
            Operation::Invoke(method) => classify(self, method, call),
            Operation::Discover | Operation::FollowUp => None,
        }
    }
}

/// Refuses keys that a server which ignores case or underscores would confuse.
pub(super) fn check_spelling(
    request: &CallRequest,
    capability: Option<&Capability>,
) -> Result<(), String> {
    let args = &request.call.args;
    let Some((capability, params)) = capability.and_then(|c| Some((c, c.params.as_ref()?))) else {
        // In a query or a form, PHP reads a dot or a space as an underscore.
        let spelling = |name: &str| {
            if name.contains(['.', ' ']) {
                fold_key(&name.replace(['.', ' '], "_"))
            } else {
                fold_key(name)
            }
        };
        let mut seen = HashSet::with_capacity(args.len());
        let colliding: HashSet<String> =
            args.keys().map(|key| spelling(key)).filter(|key| !seen.insert(key.clone())).collect();
        if colliding.is_empty() {
            return Ok(());
        }
        let mut counted = request.key_argument_names(capability).into_iter();
        return counted
            .find(|name| colliding.contains(&spelling(name)))
            .map_or(Ok(()), |name| Err(confusable_key_message(name)));
    };
    let is_known = |key: &str| {
        params.names().any(|name| name == key) || json::member(&capability.matches, key).is_some()
    };
    let mut unknown = args.keys().filter(|key| !is_known(key)).peekable();
    if unknown.peek().is_some() {
        let known = capability.argument_names().unwrap_or_default();
        let spellings: Vec<String> = known.iter().map(|name| fold_key(name)).collect();
        if let Some(key) = unknown.find(|key| spellings.contains(&fold_key(key))) {
            return Err(confusable_key_message(key));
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
                if let Some(key) = json::lookalike_keys(object, name).find(|key| !declared(key)) {
                    return Err(confusable_key_message(key));
                }
                object.get(name).map_or(Ok(()), |member| check_members(shape, member))?;
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

fn confusable_key_message(key: &str) -> String {
    format!("the key {} differs from another only in case or underscores", quoted(key))
}
