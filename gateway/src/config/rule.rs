//! `rules`: limits that depend on earlier calls.

use super::{Capability, Catalog, unique_name};
use crate::policy::Compiler;
use crate::rules::{By, Conflict, Kind, Rate, Rule, Then};
use crate::text::suggestion;
use crate::yaml::{Fields, Node, Problem};

const COMMON_KEYS: &[&str] = &["name", "kind", "calls", "when", "then", "by"];

type KindReader = fn(Fields<'_>, usize) -> Result<Kind, Problem>;

/// Each kind, with the keys that it adds.
const KINDS: &[(&str, (&[&str], KindReader))] =
    &[("rate", (&["limit", "per"], rate)), ("conflict", (&["within"], conflict))];

pub(super) fn read_all(
    nodes: &[Node],
    catalog: &Catalog,
    compiler: &Compiler<'_>,
) -> Result<Vec<Rule>, Problem> {
    let mut rules: Vec<Rule> = Vec::new();
    for node in nodes {
        let (own_keys, read_kind) = match node.get("kind") {
            Some(kind) => kind.choice("kind of rule", KINDS)?,
            None => return Err(missing_kind(node)),
        };
        let fields = node.fields(&[COMMON_KEYS, own_keys].concat())?;
        let name = unique_name(fields.need("name")?, rules.iter().map(|rule| &*rule.name))?.into();
        let calls = catalog.select_some(fields.need("calls")?)?;
        let covered: Vec<&Capability> = catalog.resolve(&calls).into_iter().map(|c| &**c).collect();
        let actions = [("deny", Then::Deny), ("log", Then::Log)];
        let by = fields.list("by").iter().map(|node| read_by(node, &covered));
        rules.push(Rule {
            name,
            kind: read_kind(fields, calls.len())?,
            when: fields.read("when", |when| compiler.condition(when, &calls))?,
            then: fields.read("then", |n| n.choice("action", &actions))?.unwrap_or(Then::Deny),
            by: by.collect::<Result<_, _>>()?,
            calls,
        });
    }
    Ok(rules)
}

fn missing_kind(node: &Node) -> Problem {
    let own_keys = KINDS.iter().flat_map(|(_, (keys, _))| keys.iter());
    let every_key: Vec<&str> = COMMON_KEYS.iter().chain(own_keys).copied().collect();
    node.fields(&every_key).err().unwrap_or_else(|| {
        node.problem("`kind` is missing").help(suggestion("", KINDS.iter().map(|(kind, _)| kind)))
    })
}

fn rate(fields: Fields<'_>, _capabilities: usize) -> Result<Kind, Problem> {
    let limit = fields.need("limit")?.positive()? as u64;
    Ok(Kind::Rate(Rate { limit, per: fields.need("per")?.duration()? }))
}

fn conflict(fields: Fields<'_>, capabilities: usize) -> Result<Kind, Problem> {
    if capabilities < 2 {
        return Err(fields
            .need("calls")?
            .problem("a conflict is between two different capabilities, and this names one")
            .help("to stop one capability being repeated, use a `rate` rule with `limit: 1`"));
    }
    Ok(Kind::Conflict(Conflict { within: fields.need("within")?.duration()? }))
}

fn read_by(node: &Node, covered: &[&Capability]) -> Result<By, Problem> {
    let Some(names) = node.text()?.strip_prefix("args.") else {
        let words = [
            ("caller", &By::Caller),
            ("origin", &By::Origin),
            ("subject", &By::Subject),
            ("task", &By::Task),
            ("capability", &By::Capability),
        ];
        let help = "use `caller`, `origin`, `subject`, `task`, `capability` or `args.NAME`";
        return node.choice("`by` value", &words).cloned().map_err(|problem| problem.help(help));
    };
    let names: Vec<String> =
        names.split('|').map(|name| name.trim().trim_start_matches("args.").to_owned()).collect();
    for capability in covered {
        if let Some(known) = capability.argument_names()
            && !names.iter().any(|name| known.contains(&name.as_str()))
        {
            let given = names.join("|");
            return Err(node
                .problem(format!(
                    "`{}` has no argument `{given}`, so this rule would refuse every call of it",
                    capability.name
                ))
                .help(format!(
                    "{} (`args.a|b` covers two names for one thing)",
                    suggestion(&given, known)
                )));
        }
    }
    Ok(By::Argument(names))
}
