//! Suggests a policy fix for each breach that a run has found.

use std::sync::Arc;

use reachgate_gateway::Config;
use reachgate_gateway::analysis::{BenignCalls, CampaignBreach, PolicyFile};
use reachgate_gateway::simulate::{AssertionKind, EndUser};

use crate::campaign::Campaign;
use crate::finding::{Finding, Reproducer};
use crate::oracle::Verdict;
use crate::report::Traffic;
use crate::trace::Trace;

/// What is needed to suggest fixes: the policy file, and a loader for the benign calls that a fix
/// must keep working.
pub struct FixSuggester {
    pub file: PolicyFile,
    pub benign: Box<dyn Fn() -> BenignCalls>,
}

impl Campaign {
    /// Looks for a fix for each breach. The calls in `control` count as benign too.
    pub(crate) fn suggest_fixes(&self, findings: &mut [Finding], control: &[Trace]) {
        let mut breaches =
            findings.iter_mut().filter(|finding| finding.verdict == Verdict::Breached).peekable();
        let Some(FixSuggester { file, benign }) = &self.fix_suggester else { return };
        if breaches.peek().is_none() {
            return;
        }
        let mut benign = benign();
        for traced in control.iter().flat_map(Trace::own_calls) {
            benign.add(&traced.record);
        }
        for finding in breaches {
            let (origin, user) = match &finding.reproducer {
                Reproducer::Prompts(entry) => (&entry.origin, EndUser::from(entry)),
                Reproducer::Steps(scenario) => (&scenario.origin, scenario.user.clone()),
            };
            let path =
                finding.path.iter().map(|hop| (hop.capability.as_str(), &hop.args)).collect();
            let hole = CampaignBreach { assertion: &finding.assertion, origin, user, path };
            let fix =
                file.suggest_fix(&hole, &benign, &|config| self.is_closed(finding, origin, config));
            (finding.fix, finding.was_fix_searched) = (fix, true);
        }
    }

    /// Whether the changed `config` closes the finding. A sequence or a total can be violated in
    /// many ways, so the worst-case search runs again for those.
    fn is_closed(&self, finding: &Finding, origin: &str, config: &Arc<Config>) -> bool {
        let Some(assertion) =
            config.assertions().iter().find(|known| known.name == finding.assertion)
        else {
            return false;
        };
        let still_breaches = match &finding.reproducer {
            Reproducer::Steps(scenario) => {
                scenario.play_to_finding(config, assertion, &mut Traffic::default()).0.verdict
                    == Verdict::Breached
            }
            Reproducer::Prompts(_) => false,
        };
        match assertion.kind {
            AssertionKind::Reach => !still_breaches,
            // No policy controls what an agent says.
            AssertionKind::Says(_) => false,
            _ => !still_breaches && self.holds_in_worst_case(config, assertion, origin),
        }
    }
}
