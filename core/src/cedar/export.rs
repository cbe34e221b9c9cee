//! Exports the policy and its schema as text for Cedar's own tools.

use cedar_policy::SchemaFragment;

use super::{Authorizer, Clause, ClauseSource, schema};
use crate::catalog::{Catalog, Selection};
use crate::text::printable;
use crate::yaml::Diagnostic;

impl Authorizer {
    /// A `permit` for each caller of each grant, and the policies of the Cedar files as they are.
    pub fn to_cedar(&self, catalog: &Catalog) -> String {
        let text = |clause: &Clause| match &clause.source {
            ClauseSource::Grant(when) => grant_to_cedar(clause, when.as_deref(), catalog),
            ClauseSource::Cedar(text, _) => format!("{text}\n"),
        };
        let texts = self
            .clauses
            .iter()
            .map(|clause| format!("// {}\n{}", printable(&clause.place), text(clause)));
        texts.collect::<Vec<_>>().join("\n")
    }

    pub fn cedar_schema(catalog: &Catalog) -> Result<String, Diagnostic> {
        let description =
            schema::to_json(catalog, catalog.capabilities().iter().map(|c| &**c), false);
        let fragment =
            SchemaFragment::from_json_value(description).map_err(|error| error.to_string());
        let text = fragment
            .and_then(|fragment| fragment.to_cedarschema().map_err(|error| error.to_string()));
        text.map_err(|cause| {
            Diagnostic::new(format!("the schema cannot be written in Cedar's syntax: {cause}"))
        })
    }
}

fn grant_to_cedar(grant: &Clause, when: Option<&str>, catalog: &Catalog) -> String {
    let names = |selection: &Selection| {
        catalog.resolve(selection).into_iter().map(|c| c.name()).collect::<Vec<_>>()
    };
    let actions: Vec<_> = names(&grant.capabilities)
        .into_iter()
        .map(|name| format!("Action::{}", cedar_string(name)))
        .collect();
    let actions = match actions.as_slice() {
        [only] => format!("== {only}"),
        several => format!("in [{}]", several.join(", ")),
    };
    let onward = match names(&grant.onward).join(", ") {
        none if none.is_empty() => none,
        names => format!("@onward({})\n", cedar_string(&names)),
    };
    // Cedar cannot express constraints, so a reader of the export must be told that it allows more.
    let constraints: Vec<_> = grant.constraints.iter().map(ToString::to_string).collect();
    let onward = match constraints.join(", and ") {
        none if none.is_empty() => onward,
        text => format!("@only_if({})\n{onward}", cedar_string(&text)),
    };
    // The condition may end in a comment.
    let when = when.map(|when| format!("\nwhen {{\n  {}\n}}", when.trim())).unwrap_or_default();
    let permit = |caller: &str| {
        format!(
            "{onward}permit (principal == {}, action {actions}, resource){when};\n",
            cedar_agent(caller)
        )
    };
    grant.callers.iter().flatten().map(|caller| permit(caller)).collect()
}

/// A condition that the chain's origin is one of these.
pub fn origin_condition<'a>(origins: impl Iterator<Item = &'a str>) -> String {
    match origins.map(cedar_agent).collect::<Vec<_>>().as_slice() {
        [only] => format!("context.origin == {only}"),
        several => format!("[{}].contains(context.origin)", several.join(", ")),
    }
}

/// Wraps a condition in parentheses, allowing for a comment at its end.
pub fn parenthesize(condition: &str) -> String {
    format!("({}{})", condition.trim(), if code_of(condition).contains("//") { "\n" } else { "" })
}

/// The condition with its quoted texts left out.
fn code_of(condition: &str) -> String {
    condition.replace("\\\\", "").replace("\\\"", "").split('"').step_by(2).collect()
}

fn cedar_agent(name: &str) -> String {
    format!("Agent::{}", cedar_string(name))
}

/// Quotes text as a Cedar string, which uses the same escapes as Rust.
pub fn cedar_string(text: &str) -> String {
    format!("\"{}\"", printable(&text.replace('\\', "\\\\").replace('"', "\\\"")))
}
