//! `/api/policies`: the text of the grants and policies that an audit record refers to.

use reachgate_core::cedar::{Clause, ClauseSource};
use reachgate_core::id::Name;
use serde_json::{Value, json};

use super::query::Query;
use super::{ActionError, AdminRequest};

const MAX_NAMES: usize = 20;
const MAX_TEXT_LEN: usize = 4000;

impl AdminRequest {
    pub(super) fn describe_policies(&self, query: &str) -> Result<Value, ActionError> {
        let query = Query::parse(query, &["at"])?;
        let clauses = self.deployment.policy.authorizer.clauses.iter();
        let named =
            clauses.filter(|clause| query.all("at").any(|location| location == clause.place));
        let describe = |clause: &Clause| {
            // A condition may hold the value of a `${NAME}`.
            let text = self.deployment.scrubber().scrub_text(&clause_text(clause), MAX_TEXT_LEN);
            json!({"at": clause.place, "text": text})
        };
        let policies: Vec<_> = named.map(|clause| describe(clause)).collect();
        Ok(
            json!({"policy_version": self.deployment.policy.version, "policy_files": self.deployment.policy.files_digest, "policies": policies}),
        )
    }
}

/// A Cedar policy as it was written, or a grant with its selectors resolved.
fn clause_text(clause: &Clause) -> String {
    let when = match &clause.source {
        ClauseSource::Cedar(text, _) => return text.clone(),
        ClauseSource::Grant(when) => when.clone(),
    };
    let parts = [
        ("from", join_names(clause.callers.iter().flatten())),
        ("allow", join_names(clause.capabilities.iter())),
        ("onward", join_names(clause.onward.iter())),
        ("when", when),
    ];
    let lines = parts.into_iter().filter_map(|(key, value)| Some(format!("{key}: {}", value?)));
    lines.collect::<Vec<_>>().join("\n")
}

fn join_names<'a>(names: impl Iterator<Item = &'a Name>) -> Option<String> {
    let mut names: Vec<&str> = names.map(|name| &**name).collect();
    names.sort_unstable();
    let more = names.len().saturating_sub(MAX_NAMES);
    names.truncate(MAX_NAMES);
    match more {
        0 => (!names.is_empty()).then(|| names.join(", ")),
        _ => Some(format!("{} and {more} more", names.join(", "))),
    }
}
