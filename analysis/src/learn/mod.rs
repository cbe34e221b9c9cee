//! `learn`: writes the narrowest policy that admits the calls in an audit log.
//!
//! The log is read four times: to name the capabilities that the file lacks, to gather evidence
//! with those in place, to test the result on calls, and to test it on housekeeping requests. What
//! the operator has written is never loosened.

mod grants;
mod housekeeping;
mod observations;
mod pins;
mod provenance;
mod value_summary;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use reachgate_core::catalog::{Capability, Effect, Method, Protocol, is_agent_name};
use reachgate_core::document::parent_dir;
use reachgate_core::policy::Policy;
use reachgate_core::protocol::rebuild::{self, ProposedCapability};
use reachgate_core::record::{Outcome, Record};
use reachgate_core::simulate::replay::reached_policy;
use reachgate_core::simulate::{RecordSource, ReplayReport, replay_log};
use reachgate_core::text::truncate;
use reachgate_core::tool_schemas::ToolSchemas;
use reachgate_core::yaml::{Diagnostic, Node, OutputNode, Source};
use serde_json::json;

pub use self::grants::GrantEvidence;
pub use self::housekeeping::HousekeepingReport;
use self::observations::Observations;
use super::PolicyFile;
use super::init::schema::{Argument, SchemaConverter};
use crate::provenance::Evidence;

/// The limit is for each agent. It is needed because a caller can name any number of methods.
const MAX_NEW_CAPABILITIES: usize = 500;
/// Marks the comments that the next run of `learn` replaces.
const COMMENT_PREFIX: &str = "Learnt: ";

/// What `learn` writes.
#[derive(Clone, Copy)]
pub struct LearnOptions {
    /// Restricts each origin to the argument values that it used.
    pub pins_arguments: bool,
    pub writes_provenance_rules: bool,
    /// Leaves the capabilities and the grants as they are.
    pub keeps_grants: bool,
}

/// The result of `learn`.
pub struct LearnReport {
    /// The whole new file. `None` if there was nothing to learn from.
    pub text: Option<String>,
    pub calls: usize,
    pub new_capabilities: Vec<String>,
    pub grants: Vec<GrantEvidence>,
    /// The names of the `provenance` rules that were added.
    pub rules: Vec<String>,
    /// How many calls were not learnt from, by reason.
    pub skipped: BTreeMap<String, usize>,
    /// The forwarded calls of the log, decided by the new file.
    pub replay: ReplayReport,
    pub housekeeping: HousekeepingReport,
    /// The MCP servers with a tool whose schema is unknown, so its `params` come from the log
    /// alone.
    pub without_schemas: BTreeSet<String>,
    pub notes: Vec<String>,
}

impl PolicyFile {
    /// Learns a policy from `log`. `out` is the path at which the new file will be saved.
    pub fn learn(
        &self,
        log: RecordSource<'_>,
        schemas: &ToolSchemas,
        options: LearnOptions,
        out: &Path,
    ) -> Result<LearnReport, Box<dyn std::error::Error>> {
        let mut draft = OutputNode::from_parsed(&self.document.root);
        let new_capabilities = if options.keeps_grants {
            Vec::new()
        } else {
            self.declare_hosted_agents(&mut draft, log)?
        };
        let named = self.load_draft(&draft)?;
        let places: Vec<_> =
            self.policy.authorizer.clauses.iter().map(|it| it.place.as_str()).collect();
        let observations = Observations::from_log(&named.policy, &places, log, schemas, options)?;
        let mut report = LearnReport {
            text: None,
            calls: observations.calls,
            new_capabilities,
            grants: Vec::new(),
            rules: Vec::new(),
            skipped: observations.skipped.clone(),
            replay: ReplayReport::default(),
            housekeeping: HousekeepingReport::default(),
            without_schemas: BTreeSet::new(),
            notes: Vec::new(),
        };
        if observations.calls == 0 {
            return Ok(report);
        }
        for capability in named.policy.capabilities() {
            let is_tool = capability.protocol == Protocol::Mcp
                && matches!(capability.method, Method::Named(_));
            let schema = schemas.input_of(capability, named.policy.host_of(capability.agent()));
            if is_tool
                && schema.is_none()
                && capability.params.is_none()
                && (observations.arguments.contains_key(capability.name())
                    || options.writes_provenance_rules)
            {
                report.without_schemas.insert(capability.agent().to_owned());
            }
            // What one hosted agent says to another has no fixed form.
            let is_hand_over =
                capability.protocol == Protocol::Hosted && capability.effect == Effect::Delegate;
            if options.keeps_grants || is_hand_over {
                continue;
            }
            named.add_params(
                capability,
                &observations,
                schema.as_ref(),
                report.new_capabilities.iter().any(|new| new == capability.name()),
                &mut draft,
            );
        }
        if !options.keeps_grants {
            let grants =
                grants::build(&observations, &self.load_draft(&draft)?, options.pins_arguments);
            report.grants = grants.iter().map(|(evidence, _)| evidence.clone()).collect();
            draft
                .entry_after("grants", Some("agents"))
                .replace(OutputNode::list(grants.into_iter().map(|(_, grant)| grant)));
        }
        if options.writes_provenance_rules {
            self.add_provenance_rules(&mut draft, &observations.evidence, schemas, &mut report)?;
        }
        draft.entry_after("mode", Some("version")).replace(OutputNode::literal(&"enforce".into()));
        observations.required_settings.write(&self.load_draft(&draft)?, &mut draft);
        let result = self.load_draft(&draft)?;
        report.replay = replay_log(None, &result.policy, log)?;
        log(&mut |record| report.housekeeping.decide(&result.policy, record))?;
        for (capability, count) in &observations.withheld {
            report.notes.push(format!(
                "{count} of the forwarded replies from {capability} did not meet its `reply_when`, and would now be withheld"
            ));
        }
        if self
            .policy
            .authorizer
            .clauses
            .iter()
            .skip(self.items("grants").len())
            .any(|clause| clause.is_permit)
        {
            report.notes.push(
                "The `permit`s in the Cedar files still apply, and may allow more than the log shows"
                    .to_owned(),
            );
        }
        report.notes.extend(self.rebase_paths(&mut draft, out)?);
        Ok(LearnReport { text: Some(draft.to_document()), ..report })
    }

    fn add_provenance_rules(
        &self,
        draft: &mut OutputNode,
        evidence: &Evidence,
        schemas: &ToolSchemas,
        report: &mut LearnReport,
    ) -> Result<(), Diagnostic> {
        if evidence.calls_with_sources == 0 && evidence.calls_without_sources > 0 {
            return Err(Diagnostic::new("the audit log does not say where the values of arguments came from")
                .help("run `reachgate serve` with `mode: observe` and use the agents, and then learn again"));
        }
        let learnt = provenance::build(&self.load_draft(draft)?.policy, evidence, schemas);
        for (name, rule) in learnt.rules {
            draft.entry_after("rules", Some("grants")).push(rule);
            report.rules.push(name);
        }
        report.notes.extend(learnt.notes);
        Ok(())
    }

    fn load_draft(&self, draft: &OutputNode) -> Result<Self, Diagnostic> {
        Self::from_source(
            Source::new("the file with what was learnt", &draft.to_document()),
            &self.document.path,
        )
    }

    /// Adds the hosted agents that the file lacks, and then every agent's missing capabilities.
    fn declare_hosted_agents(
        &self,
        draft: &mut OutputNode,
        log: RecordSource<'_>,
    ) -> Result<Vec<String>, Box<dyn std::error::Error>> {
        let (mut hosts, mut messaged) = (BTreeMap::new(), BTreeSet::new());
        log(&mut |record| {
            let Some((agent, host)) = record.agent.as_ref().zip(record.host.as_ref()) else {
                return;
            };
            let can_host =
                self.policy.agent(host).is_some_and(|it| it.can_call && it.host().is_none());
            let is_evidence =
                reached_policy(record) && !record.fuzzing && !record.decision.stops_call();
            if can_host && is_evidence && is_agent_name(agent) && hosts.len() < MAX_NEW_CAPABILITIES
            {
                hosts.entry(agent.clone()).or_insert_with(|| host.clone());
                messaged
                    .extend((record.method.as_deref() == Some("message")).then(|| agent.clone()));
            }
        })?;
        for (agent, host) in hosts.iter().filter(|(agent, _)| self.policy.agent(agent).is_none()) {
            draft
                .entry("agents")
                .entry(agent)
                .set("runs_in", OutputNode::literal(&host.as_str().into()));
        }
        let with_agents = self.load_draft(draft)?;
        let names = with_agents.declare_capabilities(draft, log)?;
        // An agent that gets its first capability loses the implicit one.
        for agent in messaged {
            let has_new = names.iter().any(|name| name.starts_with(&format!("{agent}/")));
            if has_new && with_agents.policy.capability(&format!("{agent}/message")).is_some() {
                draft.entry("agents").entry(&agent).entry("capabilities").entry("message");
            }
        }
        Ok(names)
    }

    /// Gives a capability to each method that was called with success and has none.
    fn declare_capabilities(
        &self,
        draft: &mut OutputNode,
        log: RecordSource<'_>,
    ) -> io::Result<Vec<String>> {
        /// One agent's new capabilities: each one's name and effect, keyed by its form on the wire.
        type Methods<'a> = BTreeMap<(&'a str, String), (String, Option<Effect>)>;
        let mut found: BTreeMap<String, Methods<'_>> = BTreeMap::new();
        log(&mut |record| {
            let Some((agent, ProposedCapability { name, matcher: on_the_wire }, effect)) =
                self.find_undeclared(record)
            else {
                return;
            };
            let own = found.entry(agent).or_default();
            if own.len() < MAX_NEW_CAPABILITIES {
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
                    let full_name = format!("{agent}/{name}");
                    self.policy.catalog.capability(&full_name).is_some()
                        || names.contains(&full_name)
                };
                let name = super::init::unique_name(&name, &is_taken);
                let mut declared = json!({key: value, "effect": effect.map(Effect::as_str)});
                if let Some(members) = declared.as_object_mut() {
                    members.retain(|key, own| !own.is_null() && (key != "method" || *own != *name));
                }
                draft
                    .entry("agents")
                    .entry(&agent)
                    .entry("capabilities")
                    .set(&name, OutputNode::literal(&declared));
                names.push(format!("{agent}/{name}"));
            }
        }
        Ok(names)
    }

    /// Returns the agent and a declaration if the call needs a capability of its own. The effect is
    /// that of the catch-all capability that matched it so far, if one did.
    fn find_undeclared(
        &self,
        record: &Record,
    ) -> Option<(String, ProposedCapability, Option<Effect>)> {
        let is_evidence = reached_policy(record)
            && !record.fuzzing
            && !record.decision.stops_call()
            && record.outcome != Outcome::Failed;
        let endpoint = self.policy.endpoint(record.agent.as_deref().filter(|_| is_evidence)?)?;
        let call = rebuild::rebuild_call(endpoint, record.method.as_deref()?, record.args.clone())?;
        let effect = match endpoint.capability_for(&call) {
            Some(known) => Some(can_be_split(known, &self.policy).then_some(known.effect)?),
            None => None,
        };
        Some((endpoint.agent.to_string(), rebuild::propose_capability(endpoint, &call)?, effect))
    }

    /// Adds `params` to a capability that has none, with a comment on where they came from.
    fn add_params(
        &self,
        capability: &Capability,
        observations: &Observations,
        schema: Option<&serde_json::Value>,
        is_new: bool,
        draft: &mut OutputNode,
    ) -> Option<()> {
        let (agent, name) = capability.name().split_once('/')?;
        let declared = schema.and_then(declared_arguments);
        let has_schema = declared.is_some();
        // `params` would refuse the other arguments that such a tool takes.
        let is_open =
            schema.and_then(|it| it.get("additionalProperties")).is_some_and(|it| *it != false);
        let calls = if has_schema { &observations.accepted } else { &observations.arguments };
        let seen = calls
            .get(capability.name())
            .filter(|_| capability.params.is_none() && capability.method() != "*" && !is_open);
        let params = seen
            .and_then(|seen| seen.to_params(capability, declared, &self.names_in_use(capability)));
        if params.is_none() && !is_new {
            return None;
        }
        let declared = draft.entry("agents").entry(agent).entry("capabilities").entry(name);
        for (key, value) in params.iter().flat_map(|params| params.as_object()).flatten() {
            declared.set(key, OutputNode::literal(value));
        }
        let advice = match (capability.effect, observations.delegating.contains(capability.name()))
        {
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
            .drop_comments(|comment| comment.starts_with(COMMENT_PREFIX))
            .comment(format!("{COMMENT_PREFIX}{source}{advice}"));
        Some(())
    }

    /// The arguments that rules, assertions, entry points or `redact` refer to, whether or not a
    /// logged call had them.
    fn names_in_use(&self, capability: &Capability) -> Vec<Vec<String>> {
        let counted = self
            .policy
            .counted_arguments(capability)
            .into_iter()
            .map(|(paths, _)| paths.iter().map(|path| path.root().to_owned()).collect());
        let entries =
            self.plan.entry_points.iter().filter(|entry| entry.capability.name == capability.name);
        let others = entries
            .flat_map(|entry| entry.args.iter().flat_map(|args| args.keys()))
            .chain(&capability.redact);
        counted.chain(others.map(|name| vec![name.clone()])).collect()
    }

    /// Makes relative paths absolute if `out` is in another folder, and returns a note that says
    /// so.
    fn rebase_paths(&self, draft: &mut OutputNode, out: &Path) -> io::Result<Option<String>> {
        let folder = |file: &Path| Path::new(".").join(parent_dir(file)).canonicalize();
        let base_dir = folder(&self.document.path)?;
        if folder(out).is_ok_and(|out_dir| out_dir == base_dir) {
            return Ok(None);
        }
        prefix_paths(draft, "", &base_dir);
        let has_program = self
            .document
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
        let base_dir = truncate(&base_dir.to_string_lossy(), 200).into_owned();
        Ok(Some(format!(
            "The new file is not in {base_dir}, so its relative paths were rewritten to point there. Copy any reachgate.env to the new folder{programs}"
        )))
    }
}

/// The arguments that a tool's schema lists. `None` if it says nothing about its members.
fn declared_arguments(schema: &serde_json::Value) -> Option<Vec<Argument>> {
    let mut converter = SchemaConverter::new(schema);
    let listed = converter.arguments(schema);
    listed.or_else(|| Some(converter.listed_members(schema)).filter(|members| !members.is_empty()))
}

/// Prefixes `base_dir` to each relative path in the draft.
fn prefix_paths(draft: &mut OutputNode, parent: &str, base_dir: &Path) {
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
            *text = PathBuf::from(base_dir.to_string_lossy().replace("${", "$${"))
                .join(&*text)
                .to_string_lossy()
                .into_owned();
        }
        prefix_paths(value, if parent == "agents" { "an agent" } else { key }, base_dir);
    }
}

/// Whether methods can be split off a `method: "*"` capability without escaping a restriction that
/// the file puts on it.
fn can_be_split(capability: &Capability, policy: &Policy) -> bool {
    let name = &capability.name;
    capability.method == Method::Wildcard
        && capability.params.is_none()
        && capability.matches.is_empty()
        && capability.redact.is_empty()
        && capability.reply_when.is_none()
        && policy.rules.iter().all(|rule| !rule.calls.contains(name) && !rule.after.contains(name))
        && policy
            .assertions()
            .iter()
            .flat_map(|assertion| &assertion.reach)
            .all(|named| named.name != *name)
        && policy.authorizer.clauses.iter().all(|clause| {
            !clause.capabilities.contains(name) || (clause.is_permit && !clause.is_conditional())
        })
}
