//! Changes a part of a compiled policy, without compiling the rest again.

use std::sync::Arc;

use super::{Mode, Policy};
use crate::cedar::{Compiler, read_grants};
use crate::document::Variables;
use crate::rules::{By, Rule, read_rules};
use crate::yaml::{Diagnostic, Node};

/// A part of the file whose items can be replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Grants,
    Rules,
}

impl Section {
    pub fn key(self) -> &'static str {
        match self {
            Self::Grants => "grants",
            Self::Rules => "rules",
        }
    }
}

impl Policy {
    /// A copy in another mode.
    pub fn with_mode(&self, mode: Mode) -> Self {
        Self { mode, ..self.clone() }
    }

    /// A copy in which every rule keeps separate state for each task, so that a campaign's trials
    /// do not affect each other.
    pub fn with_rules_per_task(&self) -> Self {
        let per_task = |rule: &Arc<Rule>| {
            Arc::new(Rule { by: [&rule.by[..], &[By::Task]].concat(), ..Rule::clone(rule) })
        };
        Self { rules: self.rules.iter().map(per_task).collect(), ..self.clone() }
    }

    /// Replaces the grant or rule at `position` with `items`. A position past the end appends them.
    pub fn replace(
        &mut self,
        section: Section,
        position: usize,
        mut items: Node,
        variables: &Variables,
    ) -> Result<(), Diagnostic> {
        variables.expand(&mut items)?;
        let compiler = Compiler::new(&self.catalog);
        let range = |length: usize| position.min(length)..length.min(position + 1);
        match section {
            Section::Grants => {
                let grants = read_grants(items.items(), &self.catalog)?;
                let new = grants
                    .iter()
                    .map(|grant| compiler.grant(grant))
                    .collect::<Result<Vec<_>, _>>()?;
                let mut clauses = self.authorizer.clauses.clone();
                clauses.splice(range(clauses.len()), new);
                self.authorizer = self.authorizer.with_clauses(clauses, &self.catalog)?;
            }
            Section::Rules => {
                let new = read_rules(items.items(), &self.catalog, &compiler)?;
                self.rules.splice(range(self.rules.len()), new);
            }
        }
        Ok(())
    }
}
