//! Reads the keys that are specific to each kind of rule.

use std::sync::Arc;
use std::time::Duration;

use crate::catalog::{Capability, Catalog, Shape};
use crate::constraint::check_declared;
use crate::field_path::FieldPath;
use crate::rules::{
    Amount, Argument, Budget, Concurrency, Conflict, Fresh, NotAfter, Rate, Requires, Risk,
    RuleKind,
};
use crate::state::Breaker;
use crate::text::suggest_name;
use crate::yaml::{Diagnostic, Fields, Node};

const DEFAULT_FAILURES: usize = 3;
const DEFAULT_COOLDOWN: Duration = Duration::from_secs(60);

type Reader = fn(&PartialRule<'_>) -> Result<RuleKind, Diagnostic>;

/// Each kind of rule, with its own keys and the function that reads them.
pub(super) const KINDS: &[(&str, (&[&str], Reader))] = &[
    ("rate", (&["limit", "per"], read_rate)),
    ("concurrency", (&["limit"], read_concurrency)),
    ("budget", (&["sum", "limit", "per"], read_budget)),
    ("conflict", (&["within"], read_conflict)),
    (
        "requires",
        (&["after", "within"], |rule| {
            Ok(RuleKind::Requires(Requires { within: rule.read_window()? }))
        }),
    ),
    (
        "not_after",
        (&["after", "within"], |rule| {
            Ok(RuleKind::NotAfter(NotAfter { within: rule.read_window()? }))
        }),
    ),
    ("fresh", (&["after", "within", "seen", "sent"], read_fresh)),
    ("breaker", (&["failures", "cooldown"], read_breaker)),
    ("reconcile", (&["after"], |_| Ok(RuleKind::Reconcile))),
    ("risk", (&["scorer", "above", "timeout", "headers"], read_risk)),
    ("provenance", (&["args", "from", "allow"], super::provenance::read)),
    ("approval", (&[], |_| Ok(RuleKind::Approval))),
];

/// The parts of a rule that have been read before its kind-specific keys.
pub(super) struct PartialRule<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) fields: Fields<'a>,
    pub(super) calls: Vec<&'a Arc<Capability>>,
    pub(super) after: Vec<&'a Arc<Capability>>,
}

impl PartialRule<'_> {
    fn read_window(&self) -> Result<Duration, Diagnostic> {
        self.fields.require("after")?;
        self.fields.require("within")?.duration()
    }

    /// Reads the name of an argument that each of `capabilities` must accept.
    pub(super) fn read_argument(
        &self,
        node: &Node,
        capabilities: &[&Arc<Capability>],
    ) -> Result<Argument, Diagnostic> {
        let consequence = |lacking: &Capability| {
            if self.calls.iter().any(|call| call.name == lacking.name) {
                "this rule would refuse every call of it"
            } else {
                "this rule could not match its calls to later ones"
            }
        };
        read_argument_names(node, capabilities, consequence).map(Argument)
    }
}

/// Reads `args.a|b`. If one of `capabilities` has none of the names, `consequence` ends the error
/// message.
pub(crate) fn read_argument_names(
    node: &Node,
    capabilities: &[&Arc<Capability>],
    consequence: impl Fn(&Capability) -> &'static str,
) -> Result<Vec<FieldPath>, Diagnostic> {
    let text = node.text()?.trim();
    let Some(names) = text.strip_prefix("args.") else {
        let name = text.rsplit('.').next().unwrap_or(text);
        return Err(node
            .diagnostic("this must name an argument")
            .help(format!("write `args.{name}`")));
    };
    let paths: Vec<_> = names
        .split('|')
        .map(|name| FieldPath::new(name.trim().trim_start_matches("args.")))
        .collect();
    for capability in capabilities {
        if let Some(known) = capability.argument_names()
            && paths.iter().all(|path| check_declared(path, capability).is_err())
        {
            let (given, name) = (
                paths.iter().map(FieldPath::as_str).collect::<Vec<_>>().join("|"),
                &capability.name,
            );
            return Err(node
                .diagnostic(format!(
                    "`{name}` has no argument `{given}`, so {}",
                    consequence(capability)
                ))
                .help(format!(
                    "{} (`args.a|b` covers two names for one thing)",
                    suggest_name(&given, known)
                )));
        }
    }
    Ok(paths)
}

fn read_rate(rule: &PartialRule<'_>) -> Result<RuleKind, Diagnostic> {
    let limit = rule.fields.require("limit")?.positive()? as u64;
    Ok(RuleKind::Rate(Rate { limit, per: rule.fields.require("per")?.duration()? }))
}

fn read_concurrency(rule: &PartialRule<'_>) -> Result<RuleKind, Diagnostic> {
    Ok(RuleKind::Concurrency(Concurrency { limit: rule.fields.require("limit")?.positive()? }))
}

fn read_budget(rule: &PartialRule<'_>) -> Result<RuleKind, Diagnostic> {
    let (node, limit) = (rule.fields.require("sum")?, rule.fields.require("limit")?);
    let sum = rule.read_argument(node, &rule.calls)?;
    let is_no_number = |path: &&FieldPath| {
        let mut schemas = rule.calls.iter().filter_map(|call| call.schema());
        schemas.any(|schema| {
            let shape =
                path.to_single_values(schema).schema_in(schema).and_then(Shape::from_schema);
            shape
                .is_some_and(|shape| !matches!(shape, Shape::Integer | Shape::Number | Shape::Text))
        })
    };
    if let Some(name) = sum.0.iter().find(is_no_number) {
        return Err(node.diagnostic(format!("`{name}` is not a number, so it cannot be added up")));
    }

    let limit = Amount::parse(limit.scalar_text()?.trim()).filter(|amount| amount.0 > 0).ok_or_else(|| {
        limit.diagnostic("a budget must be a number above 0").help(
            "write digits, with `.` before any decimals and no other separator, in the argument's own unit",
        )
    })?;
    Ok(RuleKind::Budget(Budget { sum, limit, per: rule.fields.require("per")?.duration()? }))
}

fn read_conflict(rule: &PartialRule<'_>) -> Result<RuleKind, Diagnostic> {
    if rule.calls.len() < 2 {
        return Err(rule
            .fields
            .require("calls")?
            .diagnostic(
                "a `conflict` rule needs at least two capabilities, but this names only one",
            )
            .help("to stop one capability being repeated, use a `rate` rule with `limit: 1`"));
    }
    Ok(RuleKind::Conflict(Conflict { within: rule.fields.require("within")?.duration()? }))
}

fn read_fresh(rule: &PartialRule<'_>) -> Result<RuleKind, Diagnostic> {
    let (within, seen) = (rule.read_window()?, rule.fields.require("seen")?);
    let mut steps = seen.text()?.trim().split('.');
    if steps.next() != Some("result")
        || steps.clone().any(|step| step.is_empty() || step.contains('['))
    {
        return Err(seen
            .diagnostic("`seen` must be the path to the version in a result")
            .help("write a path such as `result.version` or `result.items.0.etag`"));
    }
    let seen: String =
        steps.map(|step| format!("/{}", step.replace('~', "~0").replace('/', "~1"))).collect();
    let sent = rule.read_argument(rule.fields.require("sent")?, &rule.calls)?;
    Ok(RuleKind::Fresh(Fresh { within, seen: seen.into(), sent }))
}

fn read_breaker(rule: &PartialRule<'_>) -> Result<RuleKind, Diagnostic> {
    Ok(RuleKind::Breaker(Breaker {
        failures: rule.fields.read("failures", Node::positive)?.unwrap_or(DEFAULT_FAILURES),
        cooldown: rule.fields.read("cooldown", Node::duration)?.unwrap_or(DEFAULT_COOLDOWN),
    }))
}

fn read_risk(rule: &PartialRule<'_>) -> Result<RuleKind, Diagnostic> {
    let fields = rule.fields;
    fields.require("scorer")?;
    let above = fields.require("above")?;
    let threshold =
        above.scalar_text()?.trim().parse().ok().filter(|number| (0.0..=1.0).contains(number));
    Ok(RuleKind::Risk(Risk {
        above: threshold.ok_or_else(|| {
            above.diagnostic("a score is a number from 0 to 1").help("write one such as `0.8`")
        })?,
    }))
}
