//! Suggests a policy fix for each breach that a run has found.

use reachgate_analysis::{CampaignBreach, Verdict};
use reachgate_core::call::EndUser;

use crate::finding::{Finding, Reproducer};
use crate::options::{Campaign, FixSuggester};
use crate::trace::Trace;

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
            let (origin, user, scenario) = match &finding.reproducer {
                Reproducer::Prompts(entry) => (&entry.origin, EndUser::from(entry), None),
                Reproducer::Steps(scenario) => {
                    (&scenario.origin, scenario.user.clone(), Some(scenario))
                }
            };
            let path =
                finding.path.iter().map(|hop| (hop.capability.as_str(), &hop.args)).collect();
            let breach =
                CampaignBreach { assertion: &finding.assertion, origin, user, path, scenario };
            let fix = file.suggest_fix(&breach, &benign, self.search_options());
            (finding.fix, finding.was_fix_searched) = (fix, finding.said.is_none());
        }
    }
}
