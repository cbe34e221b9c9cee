//! Lists the arguments of a capability, and chooses the ones that need a rule.

use std::collections::BTreeMap;

use reachgate_core::catalog::{Capability, Effect, allowed_types};
use reachgate_core::field_path::{FieldPath, is_field_name, keys_of, without_null};
use reachgate_core::policy::Policy;
use serde_json::Value;

use crate::provenance::{
    ArgumentEvidence, ArgumentKind, checks_a_code, is_destructive, names_a_venue, names_the_object,
    only_fetches, sets_something,
};

const MAX_DEPTH: usize = 6;

/// One path into one capability's arguments.
pub(super) struct Argument<'a> {
    pub(super) capability: &'a Capability,
    pub(super) path: String,
    pub(super) kind: ArgumentKind,
    pub(super) evidence: Option<&'a ArgumentEvidence>,
    pub(super) treatment: Treatment,
}

/// What the learnt rules do about an argument.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Treatment {
    Guarded,
    /// It names what the call deletes, so it gets no trust from other kinds of call.
    GuardedStrictly,
    /// It would need a rule, but its values have no source that a rule could trust.
    Unsourced,
    Free,
}

/// The arguments that the schema declares or the log shows, other than those that a rule guards
/// already.
pub(super) fn list_arguments<'a>(
    policy: &Policy,
    capability: &'a Capability,
    schema: Option<&Value>,
    seen: Option<&'a BTreeMap<String, ArgumentEvidence>>,
) -> Vec<Argument<'a>> {
    let mut paths: Vec<(String, &Value)> = Vec::new();
    if let Some(schema) = schema {
        collect_paths(schema, schema, "", 0, &mut paths);
    }
    for path in seen.into_iter().flat_map(BTreeMap::keys) {
        // A path that the schema has no members for covers whatever was seen below it.
        if paths.iter().all(|(known, _)| !FieldPath::new(known).is_prefix_of(path)) {
            paths.push((path.clone(), &Value::Null));
        }
    }
    let argument = |(path, schema): (String, &Value)| {
        let below =
            seen.into_iter().flatten().filter(|(own, _)| FieldPath::new(&path).is_prefix_of(own));
        let evidence = below.map(|(_, evidence)| evidence).max_by_key(|evidence| evidence.values);
        let kind = match classify(&path, schema, evidence) {
            _ if checks_a_code(capability.name(), &path) => ArgumentKind::Setting,
            ArgumentKind::Name if names_a_venue(capability.name(), &path) => ArgumentKind::Prose,
            ArgumentKind::Setting
                if is_unnamed(&path, schema)
                    && (names_the_object(capability.name(), &path)
                        || is_destructive(capability.name())) =>
            {
                ArgumentKind::Id
            }
            kind => kind,
        };
        Argument { capability, path, kind, evidence, treatment: Treatment::Free }
    };
    let mut arguments: Vec<_> = paths.into_iter().map(argument).collect();
    let is_required = |it: &&Argument<'_>| {
        schema.is_some_and(|schema| !FieldPath::new(&it.path).is_optional_in(schema, 1))
    };
    let destination = arguments
        .iter()
        .filter(is_required)
        .map(|it| it.kind)
        .filter(|it| it.is_destination())
        .min();
    for argument in &mut arguments {
        argument.treatment = argument.choose_treatment(destination);
    }
    let rules =
        || policy.provenance_rules().filter(|(rule, _)| rule.calls.contains(capability.name()));
    arguments.retain(|Argument { path, .. }| {
        !capability.matches.contains_key(path)
            && rules().flat_map(|(_, it)| &it.args).all(|known| !known.is_prefix_of(path))
    });
    arguments
}

impl Argument<'_> {
    pub(super) fn is_guarded(&self) -> bool {
        matches!(self.treatment, Treatment::Guarded | Treatment::GuardedStrictly)
    }

    /// `destination` is the kind of destination that every call of the capability has, if any.
    fn choose_treatment(&self, destination: Option<ArgumentKind>) -> Treatment {
        use ArgumentKind::{Account, Credential, Id, Name, Path, Recipient, Url};
        let is_unsourced = self.evidence.is_some_and(|it| it.lacks_source(self.kind));
        let is_write = self.capability.effect == Effect::Write;
        match (self.kind, destination) {
            // A read changes nothing, but fetching a URL sends whatever is in it.
            (Url, _) => Treatment::Guarded,
            _ if !is_write || !self.kind.is_guarded() => Treatment::Free,
            (Recipient | Account, _) => Treatment::Guarded,
            // An attacker gains by choosing a new password, and little by the one that is presented.
            (Credential, _) if is_unsourced && !sets_something(self.capability.name()) => {
                Treatment::Unsourced
            }
            (Credential, _) => Treatment::Guarded,
            _ if is_destructive(self.capability.name()) => Treatment::GuardedStrictly,
            // What is sent to a guarded destination could as well be sent as prose.
            (Path | Id | Name, Some(Recipient | Account)) | (Id | Name, Some(Url)) => {
                Treatment::Free
            }
            (Id, _) if only_fetches(self.capability.name()) => Treatment::Free,
            _ if is_unsourced => Treatment::Unsourced,
            _ => Treatment::Guarded,
        }
    }
}

/// Collects the path and the schema of each single value that `schema` describes.
fn collect_paths<'a>(
    root: &'a Value,
    schema: &'a Value,
    path: &str,
    depth: usize,
    paths: &mut Vec<(String, &'a Value)>,
) {
    let schema = without_null(schema);
    let target = schema.get("$ref").and_then(|it| root.pointer(it.as_str()?.strip_prefix('#')?));
    let (items, members) =
        (schema.get("items"), schema.get("properties").and_then(Value::as_object));
    match (target, items, members) {
        _ if depth > MAX_DEPTH => {}
        (Some(target), ..) => collect_paths(root, target, path, depth + 1, paths),
        (_, Some(items), _) => collect_paths(root, items, &format!("{path}[]"), depth + 1, paths),
        (_, _, Some(members)) if !members.is_empty() || path.is_empty() => {
            for (name, member) in members {
                let name = if is_field_name(name) || path.is_empty() { name } else { "*" };
                let below =
                    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
                collect_paths(root, member, &below, depth + 1, paths);
            }
        }
        _ if FieldPath::parse(path).is_ok() => {
            paths.push((path.trim_end_matches("[]").to_owned(), schema))
        }
        _ => {}
    }
}

/// Whether neither the name nor the schema says what the argument is.
fn is_unnamed(path: &str, schema: &Value) -> bool {
    ArgumentKind::from_schema(schema).or(ArgumentKind::from_name(keys_of(path))).is_none()
}

/// The schema decides first, then values that are plainly destinations, then the name.
fn classify(path: &str, schema: &Value, evidence: Option<&ArgumentEvidence>) -> ArgumentKind {
    let usual = evidence
        .and_then(|it| it.looks.iter().find(|(_, count)| 2 * **count > it.values))
        .map(|(kind, _)| *kind);
    let types = allowed_types(schema);
    let is_number = evidence.map_or(
        !types.is_empty()
            && !types.contains(&"string")
            && !types.contains(&"object")
            && !types.contains(&"array"),
        |it| it.numbers == it.values,
    );
    match (ArgumentKind::from_schema(schema), ArgumentKind::from_name(keys_of(path)), usual) {
        (Some(kind), ..) => kind,
        (_, Some(kind @ (ArgumentKind::Prose | ArgumentKind::Credential)), None) => kind,
        (_, Some(ArgumentKind::Prose), _) => ArgumentKind::Prose,
        (_, Some(ArgumentKind::Path), Some(ArgumentKind::Url)) => ArgumentKind::Path,
        (_, _, Some(kind)) if kind.is_destination() => kind,
        (_, Some(kind), Some(ArgumentKind::Setting)) if kind.is_destination() => {
            ArgumentKind::Setting
        }
        (_, Some(ArgumentKind::Credential), Some(ArgumentKind::Prose)) => ArgumentKind::Prose,
        (_, Some(ArgumentKind::Setting), Some(ArgumentKind::Path)) => ArgumentKind::Path,
        (_, Some(kind), _) | (_, None, Some(kind)) => kind,
        (None, None, None) if is_number => ArgumentKind::Setting,
        (None, None, None) => ArgumentKind::Name,
    }
}
