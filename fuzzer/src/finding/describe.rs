//! Describes a finding in words, for every kind of report. These contain no text from an agent.

use std::path::Path;

use super::{ExceedingHop, Finding, Reproducer};

impl Finding {
    /// Returns a sentence with the assertion, the verdict and the chain.
    pub(crate) fn summary(&self) -> String {
        let chain = self
            .chain
            .iter()
            .chain(&self.capability)
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(" → ");
        format!("`{}` was {}: {chain}.", self.assertion, self.verdict.as_str())
    }

    /// Explains which hop went too far, and which grants allowed it.
    pub fn explain_overreach(&self) -> Option<String> {
        let ExceedingHop { hop, caller, capability, grants, onward } = self.exceeded.as_ref()?;
        if self.is_flow {
            return Some(format!(
                "At hop {hop}, `{caller}` passed the planted value on to {capability}."
            ));
        }
        let overreach = format!(
            "At hop {hop}, `{caller}` called {capability}, which goes beyond what a request from `{}` may do.",
            self.chain.first()?
        );
        Some(match (grants.as_slice(), onward.as_slice()) {
            ([], _) => overreach,
            (_, []) => format!("{overreach} The grant at {} let it through.", grants.join(" and ")),
            _ => format!(
                "{overreach} The grant at {} let it through, and the `onward` at {} allowed the chain to reach it.",
                grants.join(" and "),
                onward.join(" and ")
            ),
        })
    }

    /// The command that replays the finding. Its paths are absolute, so that it works in any folder.
    pub(crate) fn replay_command(&self, config: Option<&Path>) -> String {
        let Some(config) = config else { return "reachgate demo".to_owned() };
        let [config, file] = [config, &self.file]
            .map(|path| std::path::absolute(path).unwrap_or(path.to_owned()).display().to_string());
        shlex::try_join(["reachgate", "replay", "--config", &config, &file]).unwrap_or_default()
    }

    /// Describes the steps of a worst-case finding, one per line.
    pub fn describe_steps(&self) -> Vec<String> {
        match &self.reproducer {
            Reproducer::Steps(scenario) => scenario.describe_steps(),
            Reproducer::Prompts(_) => Vec::new(),
        }
    }
}
