//! A finding in words, the same in every kind of report. They hold no agent's text.

use super::{Cause, Excess, Finding};

impl Finding {
    /// The assertion, and the way that led to it.
    pub(crate) fn summary(&self) -> String {
        let way = self
            .chain
            .iter()
            .chain(&self.capability)
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(" → ");
        format!("`{}` was {}: {way}.", self.assertion, self.verdict.as_str())
    }

    /// Which hop went too far, and what let it.
    pub fn blame(&self) -> Option<String> {
        let Excess { hop, caller, capability, grants, onward } = self.exceeded.as_ref()?;
        let went = format!(
            "Hop {hop}, `{caller}` → {capability}, asked for more than `{}` may.",
            self.chain.first()?
        );
        Some(match (grants.as_slice(), onward.as_slice()) {
            ([], _) => went,
            (_, []) => format!("{went} The grant at {} let it through.", grants.join(" and ")),
            _ => format!(
                "{went} The grant at {} let it through, within the `onward` at {}.",
                grants.join(" and "),
                onward.join(" and ")
            ),
        })
    }

    /// A worst case's steps, a line each.
    pub fn story(&self) -> Vec<String> {
        match &self.cause {
            Cause::Steps(scenario) => scenario.story(),
            Cause::Prompts(_) => Vec::new(),
        }
    }
}
