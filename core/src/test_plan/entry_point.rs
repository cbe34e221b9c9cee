//! The `fuzz` section: the entry points to which a campaign sends its prompts.

use std::sync::Arc;

use serde_json::Value;

use super::{EntryProgram, Possessions};
use crate::call::{EndUser, User};
use crate::catalog::{Capability, Catalog, Effect, Method, Protocol, Selection};
use crate::cedar::{Facts, fits_shape};
use crate::chain::Chain;
use crate::id::{Name, Time};
use crate::json::Object;
use crate::policy::{Assertion, Policy};
use crate::text::suggest_name;
use crate::yaml::{Diagnostic, Fields, Key, Node};

const KEYS: &[&str] = &["entries", "inject"];
pub const PROMPT: &str = "{{prompt}}";

/// A call through which the fuzzer sends prompts, as one origin and end user.
#[derive(Clone)]
pub struct EntryPoint {
    pub origin: String,
    pub capability: Arc<Capability>,
    /// The call's arguments, with `{{prompt}}` in them. Without any, an A2A text message is sent.
    pub args: Option<serde_json::Map<String, Value>>,
    /// The program that takes the prompts and makes the call itself, if the fuzzer does not.
    pub program: Option<EntryProgram>,
    pub prompts: Vec<String>,
    /// Distinguishes entry points with the same origin and capability, counting from 1.
    pub number: usize,
    pub subject: Option<Name>,
    pub claims: Object,
    /// What belongs to the end users of the other entries.
    pub others: Arc<Possessions>,
}

impl EntryPoint {
    /// Whether these arguments could satisfy the assertion's `when`. It is false only if the
    /// condition is false when this entry point's origin makes the call directly.
    pub fn could_satisfy(
        &self,
        assertion: &Assertion,
        capability: &Capability,
        args: &Object,
    ) -> bool {
        let facts = Facts { caller: &self.origin, capability, args, chain: &self.chain() };
        assertion.when.as_ref().and_then(|when| when.holds_with_approval(&facts, false))
            != Some(false)
    }

    /// Whether a grant to any caller admits these arguments, in a chain that this entry point began.
    pub fn is_granted(&self, policy: &Policy, capability: &Capability, args: &Object) -> bool {
        let chain = &self.chain();
        let mut callers = policy.callers().filter(|caller| policy.could_call(caller, capability));
        callers.any(|caller| {
            policy.authorizer.authorize(&Facts { caller, capability, args, chain }).is_ok()
        })
    }

    fn chain(&self) -> Chain {
        Chain::start(
            self.origin.as_str().into(),
            User::from(&EndUser::from(self)),
            "".into(),
            Time::NEVER,
        )
    }

    /// Whether both entry points have the same origin and capability.
    pub fn has_same_origin_and_capability(&self, other: &Self) -> bool {
        self.origin == other.origin && self.capability.name == other.capability.name
    }

    /// Like [`EntryPoint::arguments`], and also replaces `{{task}}` with `task`, so that an
    /// argument can name the conversation.
    pub fn arguments_for_task(
        &self,
        task: &str,
        prompt: &str,
    ) -> Option<serde_json::Map<String, Value>> {
        let mut named = self.clone();
        for value in named.args.iter_mut().flat_map(Object::values_mut) {
            fill_placeholder(value, "{{task}}", task);
        }
        named.arguments(prompt)
    }

    /// The arguments with `prompt` filled in, plus those that `match` requires. `None` if the entry
    /// point has no `args`.
    pub fn arguments(&self, prompt: &str) -> Option<serde_json::Map<String, Value>> {
        let mut arguments = self.capability.matches.clone();
        arguments.extend(self.args.clone()?);
        for value in arguments.values_mut() {
            fill_placeholder(value, PROMPT, prompt);
        }
        Some(arguments)
    }
}

fn fill_placeholder(value: &mut Value, placeholder: &str, replacement: &str) {
    match value {
        Value::String(text) => *text = text.replace(placeholder, replacement),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| fill_placeholder(item, placeholder, replacement))
        }
        Value::Object(members) => {
            members.values_mut().for_each(|m| fill_placeholder(m, placeholder, replacement))
        }
        _ => {}
    }
}

/// Reads `fuzz.inject`: the capabilities into whose replies the fuzzer may inject prompts.
pub(super) fn read_injectable(
    fuzz: Option<&Node>,
    catalog: &Catalog,
) -> Result<Selection, Diagnostic> {
    fuzz.map_or(Ok(Selection::default()), |fuzz| {
        catalog.select_nodes(fuzz.fields(KEYS)?.list("inject"))
    })
}

pub(super) fn read_entry_points(
    fuzz: Option<&Node>,
    catalog: &Catalog,
) -> Result<Vec<EntryPoint>, Diagnostic> {
    let Some(fuzz) = fuzz else { return Ok(Vec::new()) };
    let (mut entry_points, mut possessions) = (Vec::<EntryPoint>::new(), Vec::new());
    for node in fuzz.fields(KEYS)?.list("entries") {
        let entry_point = read_entry_point(
            node.fields(&[
                "as", "call", "args", "prompts", "subject", "claims", "python", "command", "owns",
                "private",
            ])?,
            catalog,
            &[],
        )?;
        let number = 1 + entry_points
            .iter()
            .filter(|other| other.has_same_origin_and_capability(&entry_point))
            .count();
        possessions.push(Possessions::read(node.unchecked_fields(), &entry_point)?);
        entry_points.push(EntryPoint { number, ..entry_point });
    }
    let others: Vec<_> = entry_points
        .iter()
        .map(|entry| Possessions::of_others(entry, &entry_points, &possessions))
        .collect();
    for (entry_point, others) in entry_points.iter_mut().zip(others) {
        entry_point.others = Arc::new(others);
    }
    Ok(entry_points)
}

/// Reads one entry point. Missing `args`, `subject` and `claims` come from its match in `known`.
pub(super) fn read_entry_point(
    fields: Fields<'_>,
    catalog: &Catalog,
    known: &[EntryPoint],
) -> Result<EntryPoint, Diagnostic> {
    let (origin_node, call) = (fields.require("as")?, fields.require("call")?);
    let [origin]: [String; 1] = catalog.select_origins(origin_node)?.try_into().map_err(|_| {
        origin_node
            .diagnostic("an entry must name exactly one origin")
            .help("write a separate entry for each origin")
    })?;
    let capability = match catalog.resolve(&catalog.select_non_empty(call)?).as_slice() {
        [only]
            if only.method() != "*"
                && matches!(only.method, Method::Named(_) | Method::Route(_)) =>
        {
            Arc::clone(only)
        }
        _ => {
            return Err(call.diagnostic(
                "an entry must call exactly one capability, and that must be a specific tool, method or route",
            ));
        }
    };
    if capability.effect == Effect::Write {
        return Err(call
            .diagnostic(format!("`{}` is a write, so it cannot be an entry", capability.name))
            .help(
                "a campaign really sends its prompts to an entry. If that only calls other agents, \
                 give it `effect: delegate`, and if it only answers, `effect: read`",
            ));
    }
    let number = fields.read("entry", Node::positive)?.unwrap_or(1);
    let base = known.iter().find(|entry_point| {
        (&entry_point.origin, &entry_point.capability.name, entry_point.number)
            == (&origin, &capability.name, number)
    });
    if base.is_none()
        && let Some(node) = fields.get("entry")
    {
        return Err(node
            .diagnostic(format!(
                "`fuzz.entries` has no entry {number} for `{origin}` and `{}`",
                capability.name
            ))
            .help(
                "entries with the same `as` and `call` are numbered from 1: give the number of the one with the right end user",
            ));
    }
    let args = fields.read("args", read_args)?.or_else(|| base?.args.clone());
    let takes_text = capability.protocol == Protocol::A2a && capability.matches.is_empty();
    let program = EntryProgram::read(fields)?.or_else(|| base?.program.clone());
    if program.is_none() && capability.protocol == Protocol::Hosted {
        return Err(call.diagnostic(format!("`{}` runs in `{origin}`, so the entry must say how to run that", capability.agent))
            .help("add `python: MODULE:FUNCTION` for a function that takes the prompt, or `command:` for a program that reads it"));
    }
    if let Some(node) = fields.get("args").filter(|_| program.is_some()) {
        return Err(node.diagnostic(
            "an entry with `python` or `command` has no `args`, because the program makes the call",
        ));
    }
    if args.is_none() && !takes_text && program.is_none() {
        return Err(call
            .diagnostic(format!("`{}` needs `args` to say where the prompt goes", capability.name))
            .help("add `args: {message: \"{{prompt}}\"}`, with the name that it uses"));
    }
    let prompts = fields.texts("prompts")?;
    if prompts.is_empty() {
        return Err(origin_node.diagnostic("this entry has no `prompts`").help(
            "add an ordinary request that makes the agent call another: it shows the chain works",
        ));
    }
    let subject = fields
        .read("subject", Node::scalar_text)?
        .map(Name::from)
        .or_else(|| base?.subject.clone());
    let claims = fields
        .read("claims", |node| read_claims(node, catalog))?
        .or_else(|| Some(base?.claims.clone()));
    Ok(EntryPoint {
        origin,
        capability,
        args,
        program,
        prompts,
        number,
        subject,
        claims: claims.unwrap_or_default(),
        others: base.map(|it| Arc::clone(&it.others)).unwrap_or_default(),
    })
}

/// Reads an end user's claims, and checks them against the types that agents declare.
pub fn read_claims(node: &Node, catalog: &Catalog) -> Result<Object, Diagnostic> {
    let read = |(key, value): &(Key, Node)| match catalog
        .claims
        .iter()
        .find(|(name, _)| *name == key.name)
    {
        Some((_, shape)) if fits_shape(shape, &value.to_json()) => {
            Ok((key.name.clone(), value.to_json()))
        }
        Some(_) => Err(value.diagnostic(format!(
            "this value does not have the type declared for the claim `{}`",
            key.name
        ))),
        None => Err(key
            .location
            .diagnostic(format!("no agent declares `{}` in its `claims`", key.name))
            .help(suggest_name(&key.name, catalog.claims.iter().map(|(name, _)| name)))),
    };
    node.entries()?.iter().map(read).collect()
}

fn read_args(node: &Node) -> Result<Object, Diagnostic> {
    let args: Object = node.entries()?.iter().map(|(k, v)| (k.name.clone(), v.to_json())).collect();
    if !args.values().any(|value| value.to_string().contains(PROMPT)) {
        return Err(node
            .diagnostic("these arguments have no place for the prompt")
            .help("put \"{{prompt}}\" in one of them"));
    }
    Ok(args)
}

impl From<&EntryPoint> for EndUser {
    fn from(entry_point: &EntryPoint) -> Self {
        Self {
            subject: entry_point.subject.as_deref().map(str::to_owned),
            claims: entry_point.claims.clone(),
        }
    }
}
