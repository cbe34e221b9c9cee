//! Calls the scorers of `risk` rules, because the decision code does no I/O itself.

use futures_util::future::join_all;
use reachgate_client::error::ClientError;
use reachgate_core::decide::Evaluation;
use reachgate_core::id::Name;
use reachgate_core::record::Record;
use serde_json::{Value, json};

use super::{Engine, PendingCall};
use crate::settings::Scorer;

impl Engine {
    /// Each rule's score, or `None` where its scorer gave none.
    pub(super) async fn fetch_scores(
        &self,
        evaluation: &Evaluation,
        pending: &PendingCall,
    ) -> Vec<(Name, Option<f64>)> {
        let Record { capability, chain, caller, subject, task, call, .. } = &pending.record;
        let mut payload = json!({
            "capability": capability, "args": evaluation.untruncated_arguments(), "chain": chain,
            "caller": caller, "subject": subject, "task": task, "call": call,
        });
        let answers = evaluation.untruncated_answers();
        if !answers.is_empty()
            && let Some(payload) = payload.as_object_mut()
        {
            payload.insert("answers".to_owned(), answers.into());
        }
        let payload = payload.to_string();
        let mut scoring = Vec::new();
        for (rule, _) in evaluation.risk_rules() {
            let (scorer, payload) =
                (pending.deployment.settings.scorers.get(rule), payload.clone());
            scoring.push(async move {
                let Some(scorer) = scorer else { return (rule.clone(), None) };
                let score = self.fetch_score(scorer, payload).await;
                let score = score.inspect_err(|cause| {
                    tracing::warn!("the scorer of rule {rule} gave no score: {cause}")
                });
                (rule.clone(), score.ok())
            });
        }
        join_all(scoring).await
    }

    async fn fetch_score(&self, scorer: &Scorer, payload: String) -> Result<f64, ClientError> {
        let answer = self
            .services
            .post(&scorer.url, scorer.headers.clone(), payload, scorer.timeout)
            .await?;
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let score =
            answer.get("score").and_then(Value::as_f64).filter(|score| (0.0..=1.0).contains(score));
        score.ok_or_else(|| {
            ClientError::InvalidReply(
                r#"its answer is not {"score": a number from 0 to 1}"#.to_owned(),
            )
        })
    }
}
