//! Reads the `rules` section.

use std::sync::Arc;
use std::time::Duration;

use super::read_kind::{KINDS, PartialRule};
use crate::catalog::Catalog;
use crate::cedar::Compiler;
use crate::id::Name;
use crate::rules::{ApprovalSettings, By, Rule, RuleKind, Then};
use crate::text::suggest_name;
use crate::yaml::{Diagnostic, Fields, Node, read_unique_name};

const COMMON_KEYS: &[&str] = &["name", "kind", "calls", "when", "then", "by"];
const APPROVAL_KEYS: &[&str] = &["approvers", "expires", "wait"];
const DEFAULT_EXPIRY: Duration = Duration::from_secs(3600);

/// Reads the items of `rules`.
pub(crate) fn read_rules(
    nodes: &[Node],
    catalog: &Catalog,
    compiler: &Compiler<'_>,
) -> Result<Vec<Arc<Rule>>, Diagnostic> {
    let mut rules: Vec<Arc<Rule>> = Vec::new();
    for node in nodes {
        let (own_keys, read_kind) = match node.get("kind") {
            Some(kind) => kind.choice("kind of rule", KINDS)?,
            None => return Err(missing_kind(node)),
        };
        let fields = node.fields(&[COMMON_KEYS, own_keys, APPROVAL_KEYS].concat())?;
        let name =
            read_unique_name(fields.require("name")?, rules.iter().map(|rule| &*rule.name))?.into();
        let calls = catalog.select_non_empty(fields.require("calls")?)?;
        let after =
            fields.read("after", |node| catalog.select_non_empty(node))?.unwrap_or_default();
        let scope = PartialRule {
            catalog,
            fields,
            calls: catalog.resolve(&calls),
            after: catalog.resolve(&after),
        };
        let kind = read_kind(&scope)?;
        rules.push(Arc::new(Rule {
            name,
            when: fields.read("when", |when| compiler.condition(when, &calls).map(Arc::new))?,
            then: read_then(fields, &kind)?,
            by: fields.read_each("by", |node| read_by(node, &scope))?,
            kind,
            calls,
            after,
        }));
    }
    Ok(rules)
}

fn missing_kind(node: &Node) -> Diagnostic {
    let own_keys = KINDS.iter().flat_map(|(_, (keys, _))| keys.iter());
    let every_key: Vec<&str> =
        COMMON_KEYS.iter().chain(own_keys).chain(APPROVAL_KEYS).copied().collect();
    node.fields(&every_key).err().unwrap_or_else(|| {
        node.diagnostic("`kind` is missing")
            .help(suggest_name("", KINDS.iter().map(|(kind, _)| kind)))
    })
}

fn read_then(fields: Fields<'_>, kind: &RuleKind) -> Result<Then, Diagnostic> {
    let words = ["deny", "approve", "log"].map(|word| (word, word));
    let default_action = if matches!(kind, RuleKind::Approval) { "approve" } else { "deny" };
    let word = fields.read("then", |node| node.choice("action", &words))?.unwrap_or(default_action);
    let approval_key = APPROVAL_KEYS.iter().find_map(|key| Some((key, fields.get(key)?)));
    match (word, approval_key) {
        ("approve", _) => Ok(Then::Approve(ApprovalSettings {
            approvers: fields.read_each("approvers", |node| node.text().map(Name::from))?,
            expires: fields.read("expires", Node::duration)?.unwrap_or(DEFAULT_EXPIRY),
            wait: fields.read("wait", Node::duration_or_zero)?.unwrap_or_default(),
        })),
        ("deny", _) if matches!(kind, RuleKind::Approval) => Err(fields
            .require("then")?
            .diagnostic("an `approval` rule that denies would never ask anyone")
            .help("leave `then` out, or take the capability out of its grant")),
        ("deny", Some((key, node))) => Err(node
            .diagnostic(format!("`{key}` applies only to approvals, but this rule denies"))
            .help("add `then: approve`")),
        ("deny", None) => Ok(Then::Deny),
        _ => Ok(Then::Log),
    }
}

fn read_by(node: &Node, scope: &PartialRule<'_>) -> Result<By, Diagnostic> {
    if node.text()?.starts_with("args.") {
        return scope
            .read_argument(node, &[&scope.calls[..], &scope.after].concat())
            .map(By::Argument);
    }
    let words = [
        ("caller", &By::Caller),
        ("origin", &By::Origin),
        ("subject", &By::Subject),
        ("task", &By::Task),
        ("capability", &By::Capability),
    ];
    let help = "use `caller`, `origin`, `subject`, `task`, `capability` or `args.NAME`";
    let by = node.choice("`by` value", &words).map_err(|diagnostic| diagnostic.help(help))?;
    let is_guarded = |name: &Name| scope.calls.iter().any(|call| call.name == *name);
    if matches!(by, By::Capability) && scope.after.iter().any(|after| !is_guarded(&after.name)) {
        return Err(node
            .diagnostic("with `by: capability`, a call in `after` could never count towards a different capability in `calls`")
            .help("leave `capability` out, or write a rule for each"));
    }
    Ok(by.clone())
}
