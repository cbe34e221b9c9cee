//! Reads the keys that are specific to each kind of rule.

use std::sync::Arc;
use std::time::Duration;

use super::{Capability, Shape, endpoint, url};
use crate::rules::{
    Amount, Argument, Breaker, Budget, Concurrency, Conflict, Fresh, Kind, NotAfter, Rate,
    Requires, Risk,
};
use crate::text::suggestion;
use crate::yaml::{Fields, Node, Problem};

const USUAL_FAILURES: usize = 3;
const USUAL_COOLDOWN: Duration = Duration::from_secs(60);
const SCORER_TIMEOUT: Duration = Duration::from_secs(2);

type Reader = fn(&mut Scope<'_>) -> Result<Kind, Problem>;

/// Each kind of rule, with its own keys and the function that reads them.
pub(super) const KINDS: &[(&str, (&[&str], Reader))] = &[
    ("rate", (&["limit", "per"], rate)),
    ("concurrency", (&["limit"], concurrency)),
    ("budget", (&["sum", "limit", "per"], budget)),
    ("conflict", (&["within"], conflict)),
    (
        "requires",
        (&["after", "within"], |rule| {
            Ok(Kind::Requires(Requires { within: rule.within_after()? }))
        }),
    ),
    (
        "not_after",
        (&["after", "within"], |rule| {
            Ok(Kind::NotAfter(NotAfter { within: rule.within_after()? }))
        }),
    ),
    ("fresh", (&["after", "within", "seen", "sent"], fresh)),
    ("breaker", (&["failures", "cooldown"], breaker)),
    ("reconcile", (&["after"], |_| Ok(Kind::Reconcile))),
    ("risk", (&["scorer", "above", "timeout", "headers"], risk)),
    ("approval", (&[], |_| Ok(Kind::Approval))),
];

/// The parts of a rule that have been read before its kind-specific keys.
pub(super) struct Scope<'a> {
    pub(super) fields: Fields<'a>,
    pub(super) calls: Vec<&'a Arc<Capability>>,
    pub(super) after: Vec<&'a Arc<Capability>>,
    pub(super) secrets: &'a mut Vec<String>,
}

impl Scope<'_> {
    fn within_after(&self) -> Result<Duration, Problem> {
        self.fields.need("after")?;
        self.fields.need("within")?.duration()
    }

    /// Reads the name of an argument that each of `capabilities` must accept.
    pub(super) fn argument(
        &self,
        node: &Node,
        capabilities: &[&Arc<Capability>],
    ) -> Result<Argument, Problem> {
        let effect = |lacking: &Capability| {
            if self.calls.iter().any(|call| call.name == lacking.name) {
                "this rule would refuse every call of it"
            } else {
                "this rule could not match its calls to later ones"
            }
        };
        argument_names(node, capabilities, effect).map(Argument)
    }
}

/// Reads `args.a|b`. If one of `capabilities` has none of the names, `consequence` ends the error
/// message.
pub(super) fn argument_names(
    node: &Node,
    capabilities: &[&Arc<Capability>],
    effect: impl Fn(&Capability) -> &'static str,
) -> Result<Vec<String>, Problem> {
    let text = node.text()?.trim();
    let Some(names) = text.strip_prefix("args.") else {
        let name = text.rsplit('.').next().unwrap_or(text);
        return Err(node
            .problem("this must name an argument")
            .help(format!("write `args.{name}`")));
    };
    let names: Vec<String> =
        names.split('|').map(|name| name.trim().trim_start_matches("args.").to_owned()).collect();
    for capability in capabilities {
        if let Some(known) = capability.argument_names()
            && !names.iter().any(|name| known.contains(&name.as_str()))
        {
            let (given, name) = (names.join("|"), &capability.name);
            return Err(node
                .problem(format!("`{name}` has no argument `{given}`, so {}", effect(capability)))
                .help(format!(
                    "{} (`args.a|b` covers two names for one thing)",
                    suggestion(&given, known)
                )));
        }
    }
    Ok(names)
}

fn rate(rule: &mut Scope<'_>) -> Result<Kind, Problem> {
    let limit = rule.fields.need("limit")?.positive()? as u64;
    Ok(Kind::Rate(Rate { limit, per: rule.fields.need("per")?.duration()? }))
}

fn concurrency(rule: &mut Scope<'_>) -> Result<Kind, Problem> {
    Ok(Kind::Concurrency(Concurrency { limit: rule.fields.need("limit")?.positive()? }))
}

fn budget(rule: &mut Scope<'_>) -> Result<Kind, Problem> {
    let (node, limit) = (rule.fields.need("sum")?, rule.fields.need("limit")?);
    let sum = rule.argument(node, &rule.calls)?;
    let declared =
        rule.calls.iter().flat_map(|call| &call.params).flat_map(|params| params.shapes());
    let mut summed = declared.filter(|(name, ..)| sum.0.iter().any(|summed| summed == name));
    if let Some((name, ..)) =
        summed.find(|(_, shape, _)| !matches!(shape, Shape::Integer | Shape::Number | Shape::Text))
    {
        return Err(node.problem(format!("`{name}` is not a number, so it cannot be added up")));
    }
    drop(summed);
    let limit = Amount::parse(limit.word()?.trim()).filter(|amount| amount.0 > 0).ok_or_else(|| {
        limit.problem("a budget must be a number above 0").help(
            "write digits, with `.` before any decimals and no other separator, in the argument's own unit",
        )
    })?;
    Ok(Kind::Budget(Budget { sum, limit, per: rule.fields.need("per")?.duration()? }))
}

fn conflict(rule: &mut Scope<'_>) -> Result<Kind, Problem> {
    if rule.calls.len() < 2 {
        return Err(rule
            .fields
            .need("calls")?
            .problem("a `conflict` rule needs at least two capabilities, but this names only one")
            .help("to stop one capability being repeated, use a `rate` rule with `limit: 1`"));
    }
    Ok(Kind::Conflict(Conflict { within: rule.fields.need("within")?.duration()? }))
}

fn fresh(rule: &mut Scope<'_>) -> Result<Kind, Problem> {
    let (within, seen) = (rule.within_after()?, rule.fields.need("seen")?);
    let mut steps = seen.text()?.trim().split('.');
    if steps.next() != Some("result")
        || steps.clone().any(|step| step.is_empty() || step.contains('['))
    {
        return Err(seen
            .problem("`seen` must be the path to the version in a result")
            .help("write a path such as `result.version` or `result.items.0.etag`"));
    }
    let seen: String =
        steps.map(|step| format!("/{}", step.replace('~', "~0").replace('/', "~1"))).collect();
    let sent = rule.argument(rule.fields.need("sent")?, &rule.calls)?;
    Ok(Kind::Fresh(Fresh { within, seen: seen.into(), sent }))
}

fn breaker(rule: &mut Scope<'_>) -> Result<Kind, Problem> {
    Ok(Kind::Breaker(Breaker {
        failures: rule.fields.read("failures", Node::positive)?.unwrap_or(USUAL_FAILURES),
        cooldown: rule.fields.read("cooldown", Node::duration)?.unwrap_or(USUAL_COOLDOWN),
    }))
}

fn risk(rule: &mut Scope<'_>) -> Result<Kind, Problem> {
    let fields = rule.fields;
    let above = fields.need("above")?;
    let threshold = above.word()?.trim().parse().ok().filter(|number| (0.0..=1.0).contains(number));
    Ok(Kind::Risk(Risk {
        scorer: url::read_service(fields.need("scorer")?, rule.secrets)?,
        headers: fields
            .read("headers", |node| endpoint::read_fixed_headers(node, rule.secrets))?
            .unwrap_or_default(),
        timeout: fields.read("timeout", Node::duration)?.unwrap_or(SCORER_TIMEOUT),
        above: threshold.ok_or_else(|| {
            above.problem("a score is a number from 0 to 1").help("write one such as `0.8`")
        })?,
    }))
}
