//! `learn`: writes the narrowest policy that admits the calls in an audit log.
//!
//! The log is read four times: to name the capabilities that the file lacks, to gather evidence
//! with those in place, to test the result on calls, and to test it on housekeeping requests. What
//! the operator has written is never loosened.

mod evidence;
mod grants;
mod housekeeping;
mod pins;
mod seen;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;

use self::evidence::Gathered;
pub use self::grants::Evidence;
pub use self::housekeeping::Housekeeping;
use super::contest::{Recorded, decide_again};
use super::init::schema::{Argument, Converter};
use super::retrial::is_for_the_policy;
use super::{Log, PolicyFile};
use crate::audit::{Outcome, Record};
use crate::config::{Capability, Config, Effect, Method, Protocol, folder_of};
use crate::protocol::recall::{self, Declaration};
use crate::text::shortened;
use crate::tool_schemas::ToolSchemas;
use crate::yaml::{Draft, Node, Problem, Source};

/// The limit is for each agent. It is needed because a caller can name any number of methods.
const MOST_NEW_CAPABILITIES: usize = 500;
/// Marks the comments that the next run of `learn` replaces.
const LEARNT: &str = "Learnt: ";

/// The result of `learn`.
pub struct Learnt {
    /// The whole new file. `None` if there was nothing to learn from.
    pub text: Option<String>,
    pub calls: usize,
    pub new_capabilities: Vec<String>,
    pub grants: Vec<Evidence>,
    /// How many calls were not learnt from, by reason.
    pub left_out: BTreeMap<String, usize>,
    /// The forwarded calls of the log, decided by the new file.
    pub trial: Recorded,
    pub housekeeping: Housekeeping,
    /// The MCP servers with a tool whose schema is unknown, so its `params` come from the log
    /// alone.
    pub without_schemas: BTreeSet<String>,
    pub notes: Vec<String>,
}

impl PolicyFile {
    /// Learns a policy from `log`. `out` is the path at which the new file will be saved.
    pub fn learn(
        &self,
        log: Log<'_>,
        schemas: &ToolSchemas,
        pins_arguments: bool,
        out: &Path,
    ) -> Result<Learnt, Box<dyn std::error::Error>> {
        let mut draft = Draft::copy(&self.root);
        let new_capabilities = self.declare(&mut draft, log)?;
        let named = self.redrafted(&draft)?;
        let gathered = Gathered::from(&named.config, log, pins_arguments)?;
        let mut learnt = Learnt {
            text: None,
            calls: gathered.calls,
            new_capabilities,
            grants: Vec::new(),
            left_out: gathered.left_out.clone(),
            trial: Recorded::default(),
            housekeeping: Housekeeping::default(),
            without_schemas: BTreeSet::new(),
            notes: Vec::new(),
        };
        if gathered.calls == 0 {
            return Ok(learnt);
        }
        for capability in named.config.capabilities() {
            let is_tool = capability.protocol == Protocol::Mcp
                && matches!(capability.method, Method::Named(_));
            let schema = schemas.input(capability.agent(), capability.method()).filter(|_| is_tool);
            if is_tool
                && schema.is_none()
                && capability.params.is_none()
                && gathered.arguments.contains_key(capability.name())
            {
                learnt.without_schemas.insert(capability.agent().to_owned());
            }
            named.describe(
                capability,
                &gathered,
                schema.as_ref(),
                learnt.new_capabilities.iter().any(|new| new == capability.name()),
                &mut draft,
            );
        }
        let grants = grants::of(&gathered, &self.redrafted(&draft)?, pins_arguments);
        learnt.grants = grants.iter().map(|(evidence, _)| evidence.clone()).collect();
        draft
            .entry_after("grants", Some("agents"))
            .replace(Draft::list(grants.into_iter().map(|(_, grant)| grant)));
        draft.entry_after("mode", Some("version")).replace(Draft::literal(&"enforce".into()));
        gathered.needs.write(&self.redrafted(&draft)?, &mut draft);
        let result = self.redrafted(&draft)?;
        learnt.trial = decide_again(None, &result.config, log)?;
        log(&mut |record| learnt.housekeeping.decide(&result.config, record))?;
        for (capability, count) in &gathered.withheld {
            learnt.notes.push(format!(
                "{count} of the forwarded replies from {capability} did not meet its `reply_when`, and would now be withheld"
            ));
        }
        if self
            .config
            .policy
            .clauses
            .iter()
            .skip(self.items("grants").len())
            .any(|clause| clause.is_permit)
        {
            learnt.notes.push(
                "The `permit`s in the Cedar files still apply, and may allow more than the log shows"
                    .to_owned(),
            );
        }
        learnt.notes.extend(self.move_paths(&mut draft, out)?);
        Ok(Learnt { text: Some(draft.document()), ..learnt })
    }

    fn redrafted(&self, draft: &Draft) -> Result<Self, Problem> {
        Self::of(Source::new("the file with what was learnt", &draft.document()), &self.path)
    }

    /// Gives a capability to each method that was called with success and has none.
    fn declare(&self, draft: &mut Draft, log: Log<'_>) -> io::Result<Vec<String>> {
        /// One agent's new capabilities: each one's name and effect, keyed by its form on the wire.
        type Methods<'a> = BTreeMap<(&'a str, String), (String, Option<Effect>)>;
        let mut found: BTreeMap<String, Methods<'_>> = BTreeMap::new();
        log(&mut |record| {
            let Some((agent, Declaration { name, on_the_wire }, effect)) = self.undeclared(record)
            else {
                return;
            };
            let own = found.entry(agent).or_default();
            if own.len() < MOST_NEW_CAPABILITIES {
                own.entry(on_the_wire).or_insert((name, effect));
            }
        })?;
        let mut names = Vec::new();
        for (agent, own) in found {
            let mut shapes = HashSet::new();
            for ((key, value), (name, effect)) in own {
                // Routes that differ only in case or a final slash cannot both be declared.
                let is_route = key == "method" && value.contains(" /");
                if is_route && !shapes.insert(value.to_lowercase().trim_end_matches('/').to_owned())
                {
                    continue;
                }
                let is_taken = |name: &str| {
                    let whole = format!("{agent}/{name}");
                    self.config.catalog.capability(&whole).is_some() || names.contains(&whole)
                };
                let name = super::init::free_name(&name, &is_taken);
                let mut declared = json!({key: value, "effect": effect.map(Effect::as_str)});
                if let Some(members) = declared.as_object_mut() {
                    members.retain(|key, own| !own.is_null() && (key != "method" || *own != *name));
                }
                draft
                    .entry("agents")
                    .entry(&agent)
                    .entry("capabilities")
                    .set(&name, Draft::literal(&declared));
                names.push(format!("{agent}/{name}"));
            }
        }
        Ok(names)
    }

    /// Returns the agent and a declaration if the call needs a capability of its own. The effect is
    /// that of the catch-all capability that matched it so far, if one did.
    fn undeclared(&self, record: &Record) -> Option<(String, Declaration, Option<Effect>)> {
        let is_evidence = is_for_the_policy(record)
            && !record.fuzzing
            && !record.decision.stops()
            && record.outcome != Outcome::Failed;
        let endpoint = self.config.endpoint(record.agent.as_deref().filter(|_| is_evidence)?)?;
        let call = recall::call(endpoint, record.method.as_deref()?, record.args.clone())?;
        let effect = match endpoint.capability_for(&call) {
            Some(known) => Some(can_be_split(known, &self.config).then_some(known.effect)?),
            None => None,
        };
        Some((endpoint.agent.to_string(), recall::declaration(endpoint, &call)?, effect))
    }

    /// Adds `params` to a capability that has none, with a comment on where they came from.
    fn describe(
        &self,
        capability: &Capability,
        gathered: &Gathered,
        schema: Option<&serde_json::Value>,
        is_new: bool,
        draft: &mut Draft,
    ) -> Option<()> {
        let (agent, name) = capability.name().split_once('/')?;
        let declared = schema.and_then(declared_arguments);
        let has_schema = declared.is_some();
        // `params` would refuse the other arguments that such a tool takes.
        let is_open =
            schema.and_then(|it| it.get("additionalProperties")).is_some_and(|it| *it != false);
        let calls = if has_schema { &gathered.accepted } else { &gathered.arguments };
        let seen = calls
            .get(capability.name())
            .filter(|_| capability.params.is_none() && capability.method() != "*" && !is_open);
        let params =
            seen.and_then(|seen| seen.params(capability, declared, &self.names_in_use(capability)));
        if params.is_none() && !is_new {
            return None;
        }
        let declared = draft.entry("agents").entry(agent).entry("capabilities").entry(name);
        for (key, value) in params.iter().flat_map(|params| params.as_object()).flatten() {
            declared.set(key, Draft::literal(value));
        }
        let advice = match (capability.effect, gathered.leads_on.contains(capability.name())) {
            (Effect::Write, true) if is_new => {
                " It led to other calls: if it does nothing but make them, add `effect: delegate`."
            }
            (Effect::Write, false) if is_new => {
                " It counts as a write: if it changes nothing, add `effect: read`."
            }
            _ => "",
        };
        let source = match seen.map_or(0, |seen| seen.count()) {
            _ if is_open => {
                "this capability has no `params`, since its schema allows any argument.".to_owned()
            }
            _ if has_schema && seen.is_some() => {
                "the parameters come from the server's schema and the calls that succeeded."
                    .to_owned()
            }
            0 => {
                "this capability was called, but none of its calls could be learnt from.".to_owned()
            }
            1 => "the parameters come from 1 call.".to_owned(),
            count => format!("the parameters come from {count} calls."),
        };
        declared
            .drop_comments(|comment| comment.starts_with(LEARNT))
            .comment(format!("{LEARNT}{source}{advice}"));
        Some(())
    }

    /// The arguments that rules, assertions, entry points or `redact` refer to, whether or not a
    /// logged call had them.
    fn names_in_use(&self, capability: &Capability) -> Vec<Vec<String>> {
        let counted = crate::lab::Survey(&self.config)
            .counted_arguments(capability)
            .into_iter()
            .map(|(names, _)| names.to_vec());
        let entries =
            self.config.entries().iter().filter(|entry| entry.capability.name == capability.name);
        let others = entries
            .flat_map(|entry| entry.args.iter().flat_map(|args| args.keys()))
            .chain(&capability.redact);
        counted.chain(others.map(|name| vec![name.clone()])).collect()
    }

    /// Makes relative paths absolute if `out` is in another folder, and returns a note that says
    /// so.
    fn move_paths(&self, draft: &mut Draft, out: &Path) -> io::Result<Option<String>> {
        let folder = |file: &Path| Path::new(".").join(folder_of(file)).canonicalize();
        let home = folder(&self.path)?;
        if folder(out).is_ok_and(|away| away == home) {
            return Ok(None);
        }
        anchor(draft, "", &home);
        let has_program = self
            .root
            .get("agents")
            .and_then(|agents| agents.entries().ok())
            .unwrap_or_default()
            .iter()
            .any(|(_, agent)| Node::get(agent, "command").is_some());
        let programs = if has_program {
            ", and check each `command`, which runs in its file's folder"
        } else {
            ""
        };
        let home = shortened(&home.to_string_lossy(), 200).into_owned();
        Ok(Some(format!(
            "The new file is not in {home}, so its relative paths were rewritten to point there. Copy any reachgate.env to the new folder{programs}"
        )))
    }
}

/// The arguments that a tool's schema lists. `None` if it says nothing about its members.
fn declared_arguments(schema: &serde_json::Value) -> Option<Vec<Argument>> {
    let mut converter = Converter::new(schema);
    let listed = converter.arguments(schema);
    listed.or_else(|| Some(converter.listed_members(schema)).filter(|members| !members.is_empty()))
}

/// Prefixes `home` to each relative path in the draft.
fn anchor(draft: &mut Draft, parent: &str, home: &Path) {
    for (key, value) in draft.entries_mut().filter(|(key, _)| {
        !["capabilities", "headers", "env", "fuzz", "tests"].contains(key) || parent == "agents"
    }) {
        let is_path =
            matches!((parent, key), ("", "data_dir" | "cedar") | ("tls", _) | (_, "jwks"));
        for text in value
            .texts_mut()
            .into_iter()
            .filter(|text| is_path && !text.contains("://") && !text.starts_with("${"))
        {
            *text = PathBuf::from(home.to_string_lossy().replace("${", "$${"))
                .join(&*text)
                .to_string_lossy()
                .into_owned();
        }
        anchor(value, if parent == "agents" { "an agent" } else { key }, home);
    }
}

/// Whether methods can be split off a `method: "*"` capability without escaping a restriction that
/// the file puts on it.
fn can_be_split(capability: &Capability, config: &Config) -> bool {
    let name = &capability.name;
    capability.method == Method::Rest
        && capability.params.is_none()
        && capability.matches.is_empty()
        && capability.redact.is_empty()
        && capability.reply_when.is_none()
        && config.rules.iter().all(|rule| !rule.calls.contains(name) && !rule.after.contains(name))
        && config
            .assertions()
            .iter()
            .flat_map(|assertion| &assertion.reach)
            .all(|named| named.name != *name)
        && config.policy.clauses.iter().all(|clause| {
            !clause.capabilities.contains(name) || (clause.is_permit && !clause.is_conditional())
        })
}
