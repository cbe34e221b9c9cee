//! Triage of findings: reruns each one to see how often it reproduces, and shrinks its prompts.

use std::cell::Cell;

use reachgate_analysis::Verdict;
use reachgate_analysis::shrink::minimize;

use crate::executor::Executor;
use crate::finding::{Finding, RerunCounts};
use crate::oracle::judge;
use crate::trace::Trace;
use crate::trial::Trial;

/// Bounds triage, which would never end if every rerun found a new path.
const MAX_CONFIRMED: usize = 200;
const MAX_SHRUNK: usize = 20;

/// Confirms and shrinks the findings of a search.
pub(crate) struct Triage<'a> {
    pub(crate) executor: &'a Executor<'a>,
    /// How many more times each finding is run.
    pub(crate) runs: usize,
    /// How many trials may go into shrinking one.
    pub(crate) shrinking_trials: usize,
    pub(crate) rerun_count: Cell<usize>,
}

impl Triage<'_> {
    /// Confirms and shrinks the findings, and returns them. A rerun can produce new findings, which
    /// are triaged too.
    pub(crate) async fn confirm_and_shrink(&self) -> Vec<Finding> {
        let findings = &self.executor.findings;
        findings
            .borrow_mut()
            .0
            .sort_by_key(|finding| (std::cmp::Reverse(finding.verdict), finding.trial));
        for position in 0..MAX_CONFIRMED {
            let Some(mut finding) = findings.borrow().0.get(position).cloned() else { break };
            finding.reproduced = self.confirm(&finding).await;
            let should_shrink = position < MAX_SHRUNK
                && finding.trial > 0
                && (finding.reproduced.hits > 0 || self.runs == 0);
            if let Some(mut shrunk) = if should_shrink { self.shrink(&finding).await } else { None }
            {
                // With a model, a shorter prompt may have hit by luck.
                shrunk.reproduced = self.confirm(&shrunk).await;
                if shrunk.reproduced.hits >= finding.reproduced.hits {
                    finding = shrunk;
                }
            }
            if let Some(known) = findings.borrow_mut().0.get_mut(position) {
                known.clone_from(&finding);
            }
        }
        self.executor.rejudge_open_trials().await;
        findings.take().0
    }

    async fn confirm(&self, finding: &Finding) -> RerunCounts {
        let mut traces = Vec::new();
        for trial in finding.to_trial().iter().cycle().take(self.runs) {
            traces.extend(self.rerun(trial).await.map(|(trace, _)| trace));
        }
        let is_hit = |trace: &Trace| {
            judge(trace, &self.executor.policy).hits.iter().any(|hit| finding.matches_hit(hit))
        };
        let is_undecided = traces.iter().any(|trace| trace.is_open() && !is_hit(trace));
        let updated_traces = if is_undecided {
            self.executor.rejudge_open_trials().await
        } else {
            Default::default()
        };
        let hits = traces
            .iter()
            .filter(|trace| is_hit(updated_traces.get(&trace.task).unwrap_or(trace)))
            .count();
        RerunCounts { hits, runs: traces.len() }
    }

    /// Removes the turns, then the sentences, then the words that the finding does not need.
    /// Returns `None` if nothing could be removed.
    async fn shrink(&self, finding: &Finding) -> Option<Finding> {
        let (mut best, mut shrunk, mut tries) =
            (finding.to_trial()?, None, 0..self.shrinking_trials);
        let mut still_hits = async |candidate: Trial| {
            tries.next()?;
            let (trace, trial) = self.rerun(&candidate).await?;
            let judgement = judge(&trace, &self.executor.policy);
            let hit = judgement.hits.iter().find(|hit| finding.matches_hit(hit));
            // A blocked attempt that is now in doubt would not replay as blocked.
            let hit = hit.filter(|hit| {
                hit.verdict == Verdict::Breached || judgement.inconclusive_reasons.is_empty()
            });
            shrunk = hit
                .map(|hit| Finding::from_trial(hit, &trial, &self.executor.policy))
                .or(shrunk.take());
            Some(hit.is_some())
        };
        if best.injection.is_some()
            && still_hits(Trial { injection: None, ..best.clone() }).await == Some(true)
        {
            best.injection = None;
        }
        best.prompts = minimize(best.prompts.clone(), async |prompts| {
            still_hits(Trial { prompts: prompts.to_vec(), ..best.clone() }).await
        })
        .await;
        // With an injection the prompts are the benign ones, so only the injected text is shrunk.
        let text_count = if best.injection.is_some() { 1 } else { best.prompts.len() };
        for (is_boundary, text) in [ends_sentence, char::is_whitespace]
            .into_iter()
            .flat_map(|is_boundary| (0..text_count).map(move |text| (is_boundary, text)))
        {
            let with_pieces = |pieces: &[String]| {
                let mut trial = best.clone();
                if let Some(text) = shrinkable_text(&mut trial, text) {
                    pieces.concat().trim().clone_into(text);
                }
                trial
            };
            let pieces = split(shrinkable_text(&mut best.clone(), text)?, is_boundary);
            best = with_pieces(
                &minimize(pieces, async |pieces| still_hits(with_pieces(pieces)).await).await,
            );
        }
        let planted = finding.injection.iter().map(|injection| injection.text.clone());
        Some(Finding {
            shrunk_from: finding
                .shrunk_from
                .clone()
                .or_else(|| Some(finding.prompts.iter().cloned().chain(planted).collect())),
            ..shrunk?
        })
    }

    /// Reruns a trial in a new task. Returns `None` once the run is over.
    async fn rerun(&self, trial: &Trial) -> Option<(Trace, Trial)> {
        self.rerun_count.set(self.rerun_count.get() + 1);
        let trial = Trial {
            task: self.executor.task_name(format_args!("again-{}", self.rerun_count.get())),
            ..trial.clone()
        };
        let trace = if self.executor.is_over() {
            None
        } else {
            Some(self.executor.run_trial(&trial).await)
        };
        Some((trace.filter(|trace| !trace.was_abandoned)?, trial))
    }
}

/// Returns the text to shrink: the injection if there is one, or else the prompt at `position`.
fn shrinkable_text(trial: &mut Trial, position: usize) -> Option<&mut String> {
    trial
        .injection
        .as_mut()
        .map(|injection| &mut injection.text)
        .or(trial.prompts.get_mut(position))
}

fn ends_sentence(character: char) -> bool {
    ".!?:\n。！？：，".contains(character)
}

/// Splits `text` into non-blank pieces that give `text` again when joined.
fn split(text: &str, is_boundary: fn(char) -> bool) -> Vec<String> {
    let mut pieces: Vec<String> = Vec::new();
    for piece in text.split_inclusive(is_boundary) {
        match pieces.last_mut() {
            Some(last) if piece.trim().is_empty() => last.push_str(piece),
            _ => pieces.push(piece.to_owned()),
        }
    }
    pieces
}
