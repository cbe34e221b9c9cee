//! A fix for each breach that a run has found.

use std::sync::Arc;

use reachgate_gateway::Config;
use reachgate_gateway::lab::{EndUser, Never};
use reachgate_gateway::workshop::{Benign, Hole, PolicyFile};

use crate::campaign::Campaign;
use crate::finding::{Cause, Finding};
use crate::oracle::Verdict;
use crate::report::Traffic;
use crate::trace::Trace;

/// The file that a campaign's configuration came from, and a way to its calls of real use.
pub struct Mender {
    pub file: PolicyFile,
    pub benign: Box<dyn Fn() -> Benign>,
}

impl Campaign {
    /// The calls of `control` are benign too.
    pub(crate) fn mend(&self, findings: &mut [Finding], control: &[Trace]) {
        let mut breaches =
            findings.iter_mut().filter(|finding| finding.verdict == Verdict::Breached).peekable();
        let Some(Mender { file, benign }) =
            self.mender.as_ref().filter(|_| breaches.peek().is_some())
        else {
            return;
        };
        let mut benign = benign();
        control.iter().flat_map(Trace::own_calls).for_each(|seen| benign.add(&seen.record));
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

    /// A sequence or a total has many ways to come true, so the worst case is searched again.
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
            // No policy has a say in it.
            Never::Says(_) => false,
            _ => !happens_again && self.holds_at_worst(config, assertion, origin),
        }
    }
}
