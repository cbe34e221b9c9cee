//! Suggests a policy fix for each breach that a run has found.

use std::sync::Arc;

use reachgate_gateway::Config;
use reachgate_gateway::lab::{EndUser, Never};
use reachgate_gateway::workshop::{Benign, Hole, PolicyFile};

use crate::campaign::Campaign;
use crate::finding::{Cause, Finding};
use crate::oracle::Verdict;
use crate::report::Traffic;
use crate::trace::Trace;

/// What is needed to suggest fixes: the policy file, and a loader for the benign calls that a fix
/// must keep working.
pub struct Mender {
    pub file: PolicyFile,
    pub benign: Box<dyn Fn() -> Benign>,
}

impl Campaign {
    /// Looks for a fix for each breach. The calls in `control` count as benign too.
    pub(crate) fn mend(&self, findings: &mut [Finding], control: &[Trace]) {
        let mut breaches =
            findings.iter_mut().filter(|finding| finding.verdict == Verdict::Breached).peekable();
        let Some(Mender { file, benign }) = &self.mender else { return };
        if breaches.peek().is_none() {
            return;
        }
        let mut benign = benign();
        for seen in control.iter().flat_map(Trace::own_calls) {
            benign.add(&seen.record);
        }
        for finding in breaches {
            let (origin, user) = match &finding.cause {
                Cause::Prompts(entry) => (&entry.origin, EndUser::from(entry)),
                Cause::Steps(scenario) => (&scenario.origin, scenario.user.clone()),
            };
            let path =
                finding.path.iter().map(|hop| (hop.capability.as_str(), &hop.args)).collect();
            let hole = Hole { assertion: &finding.assertion, origin, user, path };
            let fix = file.fix(&hole, &benign, &|config| self.is_closed(finding, origin, config));
            (finding.fix, finding.was_mended) = (fix, true);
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
        let happens_again = match &finding.cause {
            Cause::Steps(scenario) => {
                scenario.finding(config, assertion, &mut Traffic::default()).0.verdict
                    == Verdict::Breached
            }
            Cause::Prompts(_) => false,
        };
        match assertion.never {
            Never::Reach => !happens_again,
            // No policy controls what an agent says.
            Never::Says(_) => false,
            _ => !happens_again && self.holds_at_worst(config, assertion, origin),
        }
    }
}
