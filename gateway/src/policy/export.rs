//! Exports the policy and its schema as text for Cedar's own tools.

use cedar_policy::SchemaFragment;

use super::{Clause, Policy, Written, schema};
use crate::config::{Catalog, Selection};
use crate::text::printable;
use crate::yaml::Problem;

impl Policy {
    /// A `permit` for each caller of each grant, and the policies of the Cedar files as they are.
    pub(crate) fn to_cedar(&self, catalog: &Catalog) -> String {
        let text = |clause: &Clause| match &clause.written {
            Written::Grant(when) => permits(clause, when.as_deref(), catalog),
            Written::Cedar(text, _) => format!("{text}\n"),
        };
        let texts = self
            .clauses
            .iter()
            .map(|clause| format!("// {}\n{}", printable(&clause.place), text(clause)));
        texts.collect::<Vec<_>>().join("\n")
    }

    pub(crate) fn cedar_schema(catalog: &Catalog) -> Result<String, Problem> {
        let description =
            schema::describe(catalog, catalog.capabilities().iter().map(|c| &**c), false);
        let fragment =
            SchemaFragment::from_json_value(description).map_err(|error| error.to_string());
        let text = fragment
            .and_then(|fragment| fragment.to_cedarschema().map_err(|error| error.to_string()));
        text.map_err(|cause| {
            Problem::new(format!("the schema cannot be written in Cedar's syntax: {cause}"))
        })
    }
}

fn permits(grant: &Clause, when: Option<&str>, catalog: &Catalog) -> String {
    let names = |selection: &Selection| {
        catalog.resolve(selection).into_iter().map(|c| c.name()).collect::<Vec<_>>()
    };
    let actions: Vec<_> = names(&grant.capabilities)
        .into_iter()
        .map(|name| format!("Action::{}", text_in_cedar(name)))
        .collect();
    let actions = match actions.as_slice() {
        [only] => format!("== {only}"),
        several => format!("in [{}]", several.join(", ")),
    };
    let onward = match names(&grant.onward).join(", ") {
        none if none.is_empty() => none,
        names => format!("@onward({})\n", text_in_cedar(&names)),
    };
    // The condition may end in a comment.
    let when = when.map(|when| format!("\nwhen {{\n  {}\n}}", when.trim())).unwrap_or_default();
    let permit = |caller: &str| {
        format!(
            "{onward}permit (principal == {}, action {actions}, resource){when};\n",
            agent_in_cedar(caller)
        )
    };
    grant.callers.iter().flatten().map(|caller| permit(caller)).collect()
}

/// A condition that the chain's origin is one of these.
pub(crate) fn origin_among<'a>(origins: impl Iterator<Item = &'a str>) -> String {
    match origins.map(agent_in_cedar).collect::<Vec<_>>().as_slice() {
        [only] => format!("context.origin == {only}"),
        several => format!("[{}].contains(context.origin)", several.join(", ")),
    }
}

/// Wraps a condition in parentheses, allowing for a comment at its end.
pub(crate) fn enclosed(condition: &str) -> String {
    format!("({}{})", condition.trim(), if condition.contains("//") { "\n" } else { "" })
}

fn agent_in_cedar(name: &str) -> String {
    format!("Agent::{}", text_in_cedar(name))
}

/// Quotes text as a Cedar string, which uses the same escapes as Rust.
pub(crate) fn text_in_cedar(text: &str) -> String {
    format!("\"{}\"", printable(&text.replace('\\', "\\\\").replace('"', "\\\"")))
}
