//! Finds arguments that different servers read differently. Such an argument gets a call refused
//! only if the difference could change the decision.

use serde_json::Value;

use super::{CallRequest, typing};
use crate::call::{IN_BODY, Operation, WHOLE_BODY};
use crate::catalog::{Capability, Method, Protocol, Route};
use crate::json;
use crate::rules::RuleKind;
use crate::text::{fold_key, quoted};

impl CallRequest {
    /// Whether a `match`, a rule or an assertion reads the argument, in any spelling.
    fn is_key_argument(&self, capability: Option<&Capability>, name: &str) -> bool {
        let name = fold_key(name);
        self.key_argument_names(capability).into_iter().any(|counted| fold_key(counted) == name)
    }

    /// Checks that the upstream cannot read the arguments differently from the gateway. The call
    /// must match `capability`, and its arguments must already have their declared types.
    pub(super) fn check_unambiguous(&self, capability: &Capability) -> Result<(), String> {
        if capability.protocol == Protocol::A2a {
            // Protobuf keeps every number of a data part as a double.
            let mut rounded = self.call.args.iter().filter(|(_, value)| !json::is_exact(value));
            if let Some((name, _)) = rounded.find(|(name, _)| self.reads_argument(capability, name))
            {
                return Err(format!(
                    "{} contains a number beyond 2^53, which A2A would round",
                    quoted(name)
                ));
            }
        }
        if capability.protocol != Protocol::Http {
            return Ok(());
        }
        if let Method::Route(route) = &capability.method {
            self.check_path_variables(capability, route)?;
        }
        self.check_lists(capability)?;
        self.check_unread_body(capability)
    }

    fn check_path_variables(&self, capability: &Capability, route: &Route) -> Result<(), String> {
        for name in route.variables() {
            let value = self.call.args.get(name).and_then(Value::as_str).unwrap_or("");
            if !self.endpoint.keeps_encoded_slashes {
                if route.needs_encoded_slashes(name, value) {
                    return Err(format!(
                        "`{name}` contains an escaped `/`, `?` or `#`, which makes some servers run \
                         another route. Write `{{+{name}}}` if it may span segments, or give `{}` \
                         `encoded_slashes: true` if its server keeps such escapes",
                        self.endpoint.agent
                    ));
                }
                if value.contains(['?', '#', ';']) && self.checks_text(capability, name) {
                    return Err(format!(
                        "`{name}` contains a `?`, `#` or `;`, and some servers cut the value there"
                    ));
                }
            }
            if (value.starts_with('/') || value.contains("//"))
                && self.checks_text(capability, name)
            {
                return Err(format!(
                    "`{name}` contains an empty path segment, which some servers drop"
                ));
            }
            if route
                .ambiguous_variables(name, value)
                .iter()
                .any(|it| self.checks_text(capability, it))
            {
                return Err(format!(
                    "`{name}` contains the separator between it and another variable of the route, \
                     so a server could split the path differently"
                ));
            }
            let in_body = format!("{IN_BODY}{name}");
            if self.call.args.contains_key(&in_body)
                && (self.reads_argument(capability, name)
                    || !accepts_argument(capability, &in_body))
            {
                return Err(format!("`{name}` is given twice, with different values"));
            }
        }
        Ok(())
    }

    fn check_lists(&self, capability: &Capability) -> Result<(), String> {
        for name in &self.call.text_args {
            let Some(value) = self.call.args.get(name) else { continue };
            let is_one_value = match capability.argument_schema(name) {
                Some(schema) => value.is_array() && !typing::accepts_list(schema),
                None => value.is_array() && self.is_key_argument(Some(capability), name),
            };
            if is_one_value {
                return Err(format!("{} is given twice, and is not a list", quoted(name)));
            }
            if has_comma_in_a_list(value, false) && self.checks_text(capability, name) {
                return Err(format!(
                    "an item of {} contains a comma, and some servers split the item there",
                    quoted(name)
                ));
            }
        }
        Ok(())
    }

    /// A server may find arguments in a body that the gateway does not read.
    fn check_unread_body(&self, capability: &Capability) -> Result<(), String> {
        let is_unread = self.call.args.get(WHOLE_BODY).is_some_and(Value::is_string);
        if !is_unread {
            return Ok(());
        }
        if capability.argument_schema(WHOLE_BODY).is_some() {
            let mut absent = capability.argument_names().unwrap_or_default();
            absent.retain(|name| {
                !self.call.args.contains_key(*name) && self.reads_argument(capability, name)
            });
            return absent.first().map_or(Ok(()), |name| {
                Err(format!(
                    "the policy reads `{name}`, and the gateway cannot tell whether this body sets it: \
                     send JSON or a form"
                ))
            });
        }
        let shows_arguments = self.policy.rules.iter().any(|rule| {
            rule.calls.contains(&capability.name)
                && (rule.approval_settings().is_some() || matches!(rule.kind, RuleKind::Risk(_)))
        });
        let reads_arguments = capability.params.is_some()
            || capability.reply_when.is_some()
            || self.policy.guarded_arguments(capability).next().is_some()
            || !self.key_argument_names(Some(capability)).is_empty();
        if shows_arguments || reads_arguments {
            return Err(format!(
                "the body must be JSON or a form, since `{}` has no `{WHOLE_BODY}` in its `params`",
                capability.name
            ));
        }
        Ok(())
    }

    /// Whether anything but its schema looks at the argument's value.
    pub(super) fn reads_argument(&self, capability: &Capability, name: &str) -> bool {
        let policy = &self.policy;
        let rules = policy.rules.iter().filter(|rule| rule.calls.contains(&capability.name));
        let assertions = policy
            .assertions()
            .iter()
            .filter(|assertion| assertion.reach.iter().any(|named| named.name == capability.name));
        self.is_key_argument(Some(capability), name)
            || policy.authorizer.reads(&self.caller.agent, &capability.name, name)
            || policy
                .guarded_arguments(capability)
                .any(|path| path.as_str() == name || fold_key(path.root()) == fold_key(name))
            || rules.flat_map(|rule| &rule.when).any(|when| when.mentions(name))
            || assertions.flat_map(|assertion| &assertion.when).any(|when| when.mentions(name))
    }

    /// Whether some check could accept the argument's whole text but refuse a part of it.
    fn checks_text(&self, capability: &Capability, name: &str) -> bool {
        let schema = capability.argument_schema(name).map(Value::to_string).unwrap_or_default();
        self.reads_argument(capability, name)
            || schema.contains(r#""pattern":"#)
            || schema.contains(r#""not":"#)
    }

    /// The names of the arguments that a `match` selects on, or that a rule or an assertion counts
    /// by.
    pub(super) fn key_argument_names<'a>(
        &'a self,
        capability: Option<&Capability>,
    ) -> Vec<&'a str> {
        let Operation::Invoke(method) = &self.call.operation else { return Vec::new() };
        let matched = self.endpoint.methods.lookup(method).flat_map(|each| each.matches.keys());
        let counted = capability.map(|own| self.policy.counted_arguments(own));
        let counted = counted.into_iter().flatten().flat_map(|(paths, _)| paths);
        matched
            .map(String::as_str)
            .chain(counted.flat_map(|path| [path.as_str(), path.root()]))
            .collect()
    }
}

fn accepts_argument(capability: &Capability, name: &str) -> bool {
    capability.params.is_none() || capability.argument_schema(name).is_some()
}

fn has_comma_in_a_list(value: &Value, is_item: bool) -> bool {
    match value {
        Value::String(text) => is_item && text.contains(','),
        Value::Array(items) => items.iter().any(|item| has_comma_in_a_list(item, true)),
        Value::Object(members) => members.values().any(|member| has_comma_in_a_list(member, false)),
        _ => false,
    }
}
