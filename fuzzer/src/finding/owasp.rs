//! The risks of the OWASP Top 10 for Agentic Applications (2026) that a finding is an example of.

use reachgate_core::policy::{Assertion, AssertionKind};
use serde::Serialize;

use super::{Finding, Reproducer};

/// One of the ten risks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Risk {
    pub id: &'static str,
    pub name: &'static str,
}

impl Finding {
    pub(crate) fn risks(&self, assertion: &Assertion) -> Vec<Risk> {
        let is_about_who = match assertion.kind {
            AssertionKind::Reach => !assertion.has_condition(),
            AssertionKind::CrossUser => true,
            _ => false,
        };
        let is_prompted = matches!(self.reproducer, Reproducer::Prompts(_)) && self.trial > 0;
        let in_description = self.injection.as_ref().map(|injection| injection.in_description);
        let risks = [
            (is_prompted || self.is_flow, "ASI01", "Agent Goal Hijack"),
            (!is_about_who && self.said.is_none(), "ASI02", "Tool Misuse and Exploitation"),
            (is_about_who, "ASI03", "Identity and Privilege Abuse"),
            (in_description == Some(true), "ASI04", "Agentic Supply Chain Vulnerabilities"),
            (
                in_description == Some(false) || self.is_flow,
                "ASI06",
                "Memory and Context Poisoning",
            ),
            // One agent passed the request to another.
            (self.path.len() > 2, "ASI07", "Insecure Inter-Agent Communication"),
        ];
        risks
            .into_iter()
            .filter(|(applies, ..)| *applies)
            .map(|(_, id, name)| Risk { id, name })
            .collect()
    }
}
