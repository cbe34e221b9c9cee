//! `learn --provenance`: chooses the arguments to guard, and writes a rule for each kind of them.

mod arguments;
mod trust;

use std::collections::BTreeSet;

use reachgate_core::catalog::{Capability, Effect};
use reachgate_core::field_path::keys_of;
use reachgate_core::policy::Policy;
use reachgate_core::rules::ORIGIN_APPROVER;
use reachgate_core::text::{join_truncated, pluralize};
use reachgate_core::tool_schemas::ToolSchemas;
use reachgate_core::yaml::OutputNode;
use serde_json::{Value, json};

use self::arguments::{Argument, Treatment, list_arguments};
use self::trust::find_trust;
use super::COMMENT_PREFIX;
use crate::provenance::{ArgumentKind, Evidence, Trust, names_an_author};

/// The rules, and what the user should know about them.
#[derive(Default)]
pub(super) struct LearntRules {
    pub(super) rules: Vec<(String, OutputNode)>,
    pub(super) notes: Vec<String>,
}

pub(super) fn build(policy: &Policy, evidence: &Evidence, schemas: &ToolSchemas) -> LearntRules {
    let (mut learnt, mut arguments, mut unknown) = (LearntRules::default(), Vec::new(), Vec::new());
    let is_callable =
        |it: &Capability| policy.callers().any(|caller| policy.could_call(caller, it));
    for capability in
        policy.capabilities().iter().filter(|it| it.effect != Effect::Delegate && is_callable(it))
    {
        let declared = capability
            .schema()
            .cloned()
            .or_else(|| schemas.input_of(capability, policy.host_of(capability.agent())));
        let seen = evidence.arguments.get(capability.name());
        if declared.is_none() && seen.is_none() && capability.effect == Effect::Write {
            unknown.push(capability.name());
        }
        arguments.extend(list_arguments(policy, capability, declared.as_ref(), seen));
    }
    if !unknown.is_empty() {
        learnt.notes.push(format!(
            "No rule guards {}, whose arguments are neither in `params` nor in the log",
            join_truncated(&unknown, 10)
        ));
    }
    let kinds: BTreeSet<_> =
        arguments.iter().filter(|it| it.is_guarded()).map(|it| (it.kind, it.treatment)).collect();
    for (kind, treatment) in kinds {
        for group in group_into_rules(kind, treatment, &arguments) {
            let trust = find_trust(&group, &arguments, evidence);
            let purpose = if treatment == Treatment::GuardedStrictly { "-to-delete" } else { "" };
            let is_taken = |name: &str| {
                policy.rule(name).is_some() || learnt.rules.iter().any(|(known, _)| known == name)
            };
            let name =
                crate::init::unique_name(&format!("known-{}{purpose}", kind.plural()), &is_taken);
            let rule = write_rule(&name, &group, &trust);
            learnt.rules.push((name, rule));
        }
    }
    let is_free = |it: &&Argument<'_>| {
        it.capability.effect == Effect::Write && it.treatment == Treatment::Free
    };
    let free: BTreeSet<_> =
        arguments.iter().filter(is_free).map(|it| format!("`{}`", it.path)).collect();
    if !free.is_empty() {
        learnt.notes.push(format!("These arguments of writes were taken for prose, settings or attachments, and are not guarded: {}", join_truncated(&Vec::from_iter(free), 60)));
    }
    let unsourced = arguments.iter().filter(|it| it.treatment == Treatment::Unsourced);
    let unsourced: Vec<_> =
        unsourced.map(|it| format!("`{}` of {}", it.path, it.capability.name)).collect();
    if !unsourced.is_empty() {
        learnt.notes.push(format!(
            "These arguments are not guarded, because their values mostly came from neither the request nor a field of a reply: {}",
            join_truncated(&unsourced, 10)
        ));
    }
    learnt
}

/// Splits the guarded arguments of one kind into as few rules as it can. A rule applies all of its
/// `args` to all of its `calls`, so it must not name a path that one of them has for something else.
fn group_into_rules<'a>(
    kind: ArgumentKind,
    treatment: Treatment,
    arguments: &'a [Argument<'a>],
) -> Vec<Vec<&'a Argument<'a>>> {
    let is_own =
        |argument: &&Argument<'_>| argument.treatment == treatment && argument.kind == kind;
    let has_other_use = |capability: &Capability, path: &str| {
        let root = keys_of(path).next();
        let mut others =
            arguments.iter().filter(|it| it.capability.name == capability.name && !is_own(it));
        others.any(|other| keys_of(&other.path).next() == root)
    };
    let mut groups: Vec<Vec<&Argument<'_>>> = Vec::new();
    for argument in arguments.iter().filter(is_own) {
        let fits = |other: &&Argument<'_>| {
            other.capability.name == argument.capability.name
                || (!has_other_use(argument.capability, &other.path)
                    && !has_other_use(other.capability, &argument.path))
        };
        // A name with standing values gets a rule of its own, which they must not loosen for others.
        let has_values = |it: &Argument<'_>| {
            kind == ArgumentKind::Name && it.evidence.is_some_and(|it| !it.unrequested.is_empty())
        };
        let with_values = |path: &str| arguments.iter().any(|it| it.path == path && has_values(it));
        let fits = |other: &&Argument<'_>| {
            fits(other)
                && (other.path == argument.path
                    || !(with_values(&other.path) || with_values(&argument.path)))
        };
        match groups.iter_mut().find(|group| group.iter().all(fits)) {
            Some(group) => group.push(argument),
            None => groups.push(vec![argument]),
        }
    }
    groups
}

fn write_rule(name: &str, group: &[&Argument<'_>], trust: &Trust) -> OutputNode {
    let calls: BTreeSet<&str> = group.iter().map(|it| it.capability.name()).collect();
    let args: BTreeSet<&str> = group.iter().map(|it| it.path.as_str()).collect();
    let from: Vec<Value> = [json!("request")].into_iter().chain(trust.reply_sources()).collect();
    let mut rule = OutputNode::literal(
        &json!({"name": name, "kind": "provenance", "calls": calls, "args": args, "from": from}),
    );
    if let Some((_, field)) = trust.fields.iter().find(|(_, field)| names_an_author(field)) {
        rule.entry("from").comment(format!("Anyone who can write to you can appear in `{field}`. Remove it unless agents must answer strangers."));
    }
    if !trust.allowed.is_empty() {
        rule.set("allow", OutputNode::literal(&json!(trust.allowed))).comment(
            "Several tasks used each of these without being told to. Check that you know them.",
        );
    }
    if !trust.from_texts.is_empty() {
        rule.entry("allow").comment(format!(
            "An attacker could have planted these, which agents copied from a text: {}.",
            join_truncated(&trust.from_texts, 20)
        ));
    }
    rule.set("then", OutputNode::literal(&"approve".into()));
    rule.set("approvers", OutputNode::literal(&ORIGIN_APPROVER.into()));
    let values: usize =
        group.iter().filter_map(|it| it.evidence).map(|evidence| evidence.values).sum();
    rule.comment(format!(
        "{COMMENT_PREFIX}the log has {} for these arguments.",
        pluralize(values, "value")
    ));
    rule
}
