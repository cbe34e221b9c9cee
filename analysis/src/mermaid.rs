//! Draws the grants as a Mermaid flowchart.

use std::collections::HashMap;

use reachgate_core::catalog::Effect;

use super::{CheckReport, PolicyFile};

/// The most capabilities that are named on one arrow.
const MAX_LABELS: usize = 6;

impl PolicyFile {
    /// Draws the flowchart. An arrow is dotted if all its calls have conditions, and thick and red
    /// if it is part of a breach.
    pub fn to_mermaid(&self, report: &CheckReport) -> String {
        let policy = &self.enforced;
        let mut names: Vec<&str> = self
            .document
            .root
            .get("agents")
            .and_then(|agents| agents.entries().ok())
            .unwrap_or_default()
            .iter()
            .map(|(key, _)| key.name.as_str())
            .collect();
        names.retain(|name| policy.catalog.agents.contains_key(*name));
        let ids: HashMap<&str, usize> = names.iter().copied().zip(0..).collect();
        let mut lines = vec!["flowchart LR".to_owned()];
        for (id, name) in names.iter().enumerate() {
            let is_origin =
                policy.catalog.agents.get(*name).is_some_and(|agent| agent.starts_tasks);
            let (open, close) = if is_origin { ("([", "])") } else { ("[", "]") };
            lines.push(format!("  a{id}{open}\"{}\"{close}", escape_label(name)));
        }
        let hops: Vec<_> = report
            .assertions
            .iter()
            .flat_map(|result| &result.breaches)
            .flat_map(|breach| &breach.path)
            .collect();
        let (mut arrows, mut red) = (0, Vec::new());
        for (caller, from) in
            policy.catalog.callers().filter_map(|caller| Some((caller, ids.get(&**caller)?)))
        {
            let granted: Vec<_> = policy
                .capabilities()
                .iter()
                .filter(|c| policy.authorizer.could_admit(caller, &c.name))
                .collect();
            for capabilities in granted.chunk_by(|one, other| one.agent == other.agent) {
                let Some(to) = capabilities.first().and_then(|first| ids.get(first.agent())) else {
                    continue;
                };
                let mut labels: Vec<String> = capabilities
                    .iter()
                    .take(MAX_LABELS)
                    .map(|capability| {
                        let name = escape_label(
                            capability.name().split_once('/').map_or("", |(_, name)| name),
                        );
                        if capability.effect == Effect::Write {
                            format!("{name} (write)")
                        } else {
                            name
                        }
                    })
                    .collect();
                if capabilities.len() > MAX_LABELS {
                    labels.push(format!("and {} more", capabilities.len() - MAX_LABELS));
                }
                let is_breached = hops.iter().any(|hop| {
                    *hop.caller == **caller
                        && capabilities.iter().any(|c| c.name() == hop.capability)
                });
                let is_conditional = capabilities.iter().all(|c| {
                    policy.authorizer.permits(caller, &c.name).all(|permit| permit.is_conditional())
                });
                let arrow = if is_breached {
                    "==>"
                } else if is_conditional {
                    "-.->"
                } else {
                    "-->"
                };
                lines.push(format!("  a{from} {arrow}|\"{}\"| a{to}", labels.join("<br>")));
                if is_breached {
                    red.push(format!("{arrows}"));
                }
                arrows += 1;
            }
        }
        if !red.is_empty() {
            lines.push(format!("  linkStyle {} stroke:#c81e1e", red.join(",")));
        }
        lines.join("\n")
    }
}

/// Escapes a label, because Mermaid interprets HTML and Markdown in it.
fn escape_label(name: &str) -> String {
    let escape_char = |character: char| {
        if character.is_alphanumeric() || "-. ".contains(character) {
            character.to_string()
        } else {
            format!("#{};", u32::from(character))
        }
    };
    name.chars().map(escape_char).collect()
}
