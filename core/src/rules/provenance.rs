//! `provenance`: each value under `args` must have come from a source that the rule trusts.

use super::read_kind::PartialRule;
use super::{RuleContext, RuleKind, RuleResult};
use crate::catalog::{Catalog, Selection};
use crate::constraint::read_argument_paths;
use crate::field_path::{FieldPath, WHOLE_REPLY, is_field_name};
use crate::refusal::{Code, Refusal};
use crate::sources::{Place, Sighting};
use crate::value::{TracedValue, ValuePattern};
use crate::yaml::{Diagnostic, Node};

#[derive(Clone)]
pub struct Provenance {
    pub args: Vec<FieldPath>,
    pub from: Vec<TrustedSource>,
    pub allow: Vec<ValuePattern>,
}

/// One entry of `from`.
#[derive(Clone)]
pub enum TrustedSource {
    /// The origin's calls. If there are paths, only those arguments count.
    Request(Vec<FieldPath>),
    Reply {
        capabilities: Selection,
        fields: Vec<FieldPath>,
        mentions: Vec<FieldPath>,
    },
}

impl Provenance {
    /// The refusal does not say where the value was seen. That would tell one agent what another's
    /// replies hold.
    pub(super) fn check(&self, context: &RuleContext<'_>) -> RuleResult {
        let denial = context.untrusted_argument.map(|path| {
            let cause = format!("`{path}` has a value that did not come from a trusted source");
            Refusal::new(Code::UntrustedValue, cause)
        });
        RuleResult { denial, ..RuleResult::default() }
    }

    /// Whether the value is one of the standing values under `allow`.
    pub fn allows(&self, value: &TracedValue) -> bool {
        self.allow.iter().any(|pattern| pattern.matches(value))
    }

    /// Whether a value that was seen there is vouched for.
    pub fn trusts(&self, Sighting { place, of, field, whole }: &Sighting) -> bool {
        self.from.iter().any(|source| match (source, place) {
            (TrustedSource::Request(paths), Place::Request) => {
                paths.is_empty() || paths.iter().any(|path| path.is_prefix_of(field))
            }
            (TrustedSource::Reply { capabilities, fields, mentions }, Place::Reply) => {
                capabilities.contains(of.as_str())
                    && (names_field(mentions, field) || (*whole && names_field(fields, field)))
            }
            _ => false,
        })
    }
}

impl TrustedSource {
    /// Whether this is a reply of one of the agent's capabilities.
    pub fn is_reply_of(&self, agent: &str) -> bool {
        matches!(self, Self::Reply { capabilities, .. }
            if capabilities.iter().any(|name| name.strip_prefix(agent).is_some_and(|rest| rest.starts_with('/'))))
    }

    /// Whether the source could vouch for something in this field of a reply.
    pub fn reads_field(&self, field: &str) -> bool {
        matches!(self, Self::Reply { fields, mentions, .. }
            if names_field(fields, field) || names_field(mentions, field))
    }
}

fn names_field(paths: &[FieldPath], field: &str) -> bool {
    paths.iter().any(|path| path.matches(field) || (path.as_str() == "*" && field == WHOLE_REPLY))
}

pub(super) fn read(rule: &PartialRule<'_>) -> Result<RuleKind, Diagnostic> {
    let fields = rule.fields;
    if let Some(by) = fields.get("by") {
        return Err(
            by.diagnostic("a `provenance` rule has no `by`, because it always looks at one task")
        );
    }
    let provenance = Provenance {
        args: read_argument_paths(fields.require("args")?, &rule.calls)?,
        from: fields.read_each("from", |node| read_source(node, rule.catalog))?,
        allow: fields.read_each("allow", |node| Ok(ValuePattern::new(&node.scalar_text()?)))?,
    };
    if provenance.from.is_empty() && provenance.allow.is_empty() {
        return Err(fields
            .require("kind")?
            .diagnostic("this rule trusts no source")
            .help("add `from: request`, to allow the values that the end user has written"));
    }
    Ok(RuleKind::Provenance(provenance))
}

fn read_source(node: &Node, catalog: &Catalog) -> Result<TrustedSource, Diagnostic> {
    let help =
        "write `request`, `{request: [text]}` or `{reply: AGENT/CAPABILITY, fields: [PATH]}`";
    if let Ok(word) = node.text() {
        return match word.trim() {
            "request" => Ok(TrustedSource::Request(Vec::new())),
            _ => Err(node.diagnostic("this is not a source").help(help)),
        };
    }
    if node.get("request").is_some() {
        return Ok(TrustedSource::Request(read_argument_paths(
            node.fields(&["request"])?.require("request")?,
            &[],
        )?));
    }
    let source = node.fields(&["reply", "fields", "mentions", "request"])?;
    let capabilities = catalog.select_non_empty(source.require("reply")?)?;
    let (fields, mentions) =
        (source.read_each("fields", read_field)?, source.read_each("mentions", read_field)?);
    if fields.is_empty() && mentions.is_empty() {
        return Err(node.diagnostic("this does not say which `fields` of the reply to trust").help(
            "list them, as in `fields: [\"people[].email\"]`. `reachgate audit task` shows where a value was seen",
        ));
    }
    Ok(TrustedSource::Reply { capabilities, fields, mentions })
}

fn read_field(node: &Node) -> Result<FieldPath, Diagnostic> {
    let text = node.scalar_text()?;
    let text = if text.trim().is_empty() { WHOLE_REPLY } else { text.trim() };
    let path = FieldPath::parse(text).map_err(|cause| node.diagnostic(cause))?;
    if let Some(key) = path.keys().find(|key| *key != "*" && !is_field_name(key)) {
        return Err(node
            .diagnostic(format!("`{key}` looks like data, and the gateway does not keep such keys"))
            .help("write `*` in its place, which stands for any key"));
    }
    Ok(path)
}
