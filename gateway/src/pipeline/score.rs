//! Calls the scorers of `risk` rules, because the decision code does no I/O itself.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::audit::Record;
use crate::config::Name;
use crate::decide::Evaluation;
use crate::gateway::Gateway;
use crate::rules::Risk;

/// Each rule's score, or `None` where its scorer gave none.
pub(super) async fn fetch_scores(
    gateway: &Gateway,
    evaluation: &Evaluation,
    record: &Record,
) -> Vec<(Name, Option<f64>)> {
    let Record { capability, chain, caller, subject, task, call, .. } = record;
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
    let scored = evaluation.risk_rules().map(|(rule, risk)| async {
        let score = fetch_score(gateway, risk, payload.clone()).await;
        let name = rule.clone();
        let score = score.inspect_err(|cause| {
            tracing::warn!("the scorer of rule {name} gave no score: {cause}")
        });
        (name, score.ok())
    });
    join_all(scored.collect::<Vec<_>>()).await
}

async fn fetch_score(gateway: &Gateway, risk: &Risk, payload: String) -> Result<f64, String> {
    let answer =
        gateway.services.post(&risk.scorer, risk.headers.clone(), payload, risk.timeout).await?;
    let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
    let score =
        answer.get("score").and_then(Value::as_f64).filter(|score| (0.0..=1.0).contains(score));
    score.ok_or_else(|| r#"its answer is not {"score": a number from 0 to 1}"#.to_owned())
}
