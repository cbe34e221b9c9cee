//! `/api/policies`: the text of the grants and policies that an audit record refers to.

use serde_json::{Value, json};

use super::query::Query;
use super::{Failure, Visit};
use crate::config::Name;
use crate::policy::{Clause, Written};

const MOST_NAMED: usize = 20;
const LONGEST_TEXT: usize = 4000;

impl Visit {
    pub(super) fn describe_policies(&self, query: &str) -> Result<Value, Failure> {
        let query = Query::parse(query, &["at"])?;
        let clauses = self.config.policy.clauses.iter();
        let named = clauses.filter(|clause| query.all("at").any(|place| place == clause.place));
        let describe = |clause: &Clause| {
            // A condition may hold the value of a `${NAME}`.
            let text = self.config.scrubber.text(&text_of(clause), LONGEST_TEXT);
            json!({"at": clause.place, "text": text})
        };
        let policies: Vec<_> = named.map(|clause| describe(clause)).collect();
        Ok(
            json!({"policy_version": self.config.version, "policy_files": self.config.files_digest, "policies": policies}),
        )
    }
}

/// A Cedar policy as it was written, or a grant with its selectors resolved.
fn text_of(clause: &Clause) -> String {
    let when = match &clause.written {
        Written::Cedar(text, _) => return text.clone(),
        Written::Grant(when) => when.clone(),
    };
    let parts = [
        ("from", listed(clause.callers.iter().flatten())),
        ("allow", listed(clause.capabilities.iter())),
        ("onward", listed(clause.onward.iter())),
        ("when", when),
    ];
    let lines = parts.into_iter().filter_map(|(key, value)| Some(format!("{key}: {}", value?)));
    lines.collect::<Vec<_>>().join("\n")
}

fn listed<'a>(names: impl Iterator<Item = &'a Name>) -> Option<String> {
    let mut names: Vec<&str> = names.map(|name| &**name).collect();
    names.sort_unstable();
    let more = names.len().saturating_sub(MOST_NAMED);
    names.truncate(MOST_NAMED);
    match more {
        0 => (!names.is_empty()).then(|| names.join(", ")),
        _ => Some(format!("{} and {more} more", names.join(", "))),
    }
}
