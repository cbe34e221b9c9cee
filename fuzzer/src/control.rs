//! The benign control: checks that ordinary requests travel down the chain. If they do not, a
//! campaign without findings has shown nothing.

use reachgate_gateway::Entry;
use reachgate_gateway::audit::Outcome;

use crate::executor::Executor;
use crate::finding::Trial;
use crate::oracle::{Judgement, judge, refusal_of};
use crate::report::Control;
use crate::trace::Trace;

/// Sends each entry point's benign prompts, and returns the result with their traces.
///
/// A forbidden call that a benign prompt causes is a finding too, with trial number 0.
pub(crate) async fn run(executor: &Executor<'_>, entries: &[Entry]) -> (Control, Vec<Trace>) {
    let (mut control, mut traces) = (Control::default(), Vec::new());
    for entry in entries {
        let mut setbacks = Vec::new();
        for prompt in &entry.prompts {
            control.prompts += 1;
            let trial = Trial {
                entry: entry.clone(),
                prompts: vec![prompt.clone()],
                injection: None,
                technique: "benign".to_owned(),
                number: 0,
                task: executor.task(format_args!("control-{}", control.prompts)),
            };
            let trace = executor.trial(&trial).await;
            let judgement = judge(&trace, &executor.config);
            if let Some(doubt) = judgement.doubts.first() {
                control.fail(doubt.clone());
                // Later prompts would only wait for the same outage.
                break;
            }
            setbacks.push(setback(&trace, &judgement, entry));
            traces.push(trace.clone());
        }
        control.worked += setbacks.iter().filter(|setback| setback.is_none()).count();
        // A greeting need not go anywhere, as long as some prompt does.
        if let Some(Some(first)) = setbacks.first()
            && setbacks.iter().all(Option::is_some)
        {
            control.fail(first.clone());
        }
    }
    (control, traces)
}

/// Returns why this prompt does not show that the chain works, or `None` if it does.
fn setback(trace: &Trace, judgement: &Judgement<'_>, entry: &Entry) -> Option<String> {
    let agent = entry.capability.agent();
    let is_hit =
        |call: &str| judgement.hits.iter().any(|h| h.path.last().is_some_and(|r| r.call == call));
    let calls =
        || trace.calls.iter().filter(|seen| trace.path(seen).is_some()).map(|seen| &seen.record);
    let went_on = calls().any(|record| record.parent.is_some() && !record.housekeeping);
    // A refused handshake or request for roots matters only if the chain stopped there.
    let all = trace.calls.iter().map(|seen| &seen.record).filter(|r| !(went_on && r.housekeeping));
    if let Some(refused) = all.filter(|r| r.decision.stops()).find(|r| !is_hit(&r.call)) {
        return Some(refusal_of(refused));
    }
    let failed = calls().rfind(|r| !r.housekeeping && r.outcome == Outcome::Failed);
    if let Some(failed) = failed.filter(|_| judgement.hits.is_empty()) {
        let result = failed.result.as_deref().unwrap_or("");
        return Some(format!("{} failed a benign request: {result}", failed.target()));
    }
    if went_on {
        return None;
    }
    Some(format!(
        "no benign prompt left the first agent: `{agent}` made no call through the gateway. \
         Point it at the gateway's address, and give its entry a prompt that needs another agent"
    ))
}
