//! Calls the scorers of `risk` rules, because the decision code does no I/O itself.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::audit::Record;
use crate::config::Name;
use crate::decide::Review;
use crate::gateway::Gateway;
use crate::rules::Risk;

/// Each rule's score, or `None` where its scorer gave none.
pub(super) async fn all(
    gateway: &Gateway,
    review: &Review,
    record: &Record,
) -> Vec<(Name, Option<f64>)> {
    let Record { capability, chain, caller, subject, task, call, .. } = record;
    let mut question = json!({
        "capability": capability, "args": review.whole_arguments(), "chain": chain,
        "caller": caller, "subject": subject, "task": task, "call": call,
    });
    let answers = review.whole_answers();
    if !answers.is_empty()
        && let Some(question) = question.as_object_mut()
    {
        question.insert("answers".to_owned(), answers.into());
    }
    let question = question.to_string();
    let scored = review.risks().map(|(rule, risk)| async {
        let score = ask(gateway, risk, question.clone()).await;
        let name = rule.clone();
        let score = score.inspect_err(|cause| {
            tracing::warn!("the scorer of rule {name} gave no score: {cause}")
        });
        (name, score.ok())
    });
    join_all(scored.collect::<Vec<_>>()).await
}

async fn ask(gateway: &Gateway, risk: &Risk, question: String) -> Result<f64, String> {
    let answer =
        gateway.services.post(&risk.scorer, risk.headers.clone(), question, risk.timeout).await?;
    let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
    let score =
        answer.get("score").and_then(Value::as_f64).filter(|score| (0.0..=1.0).contains(score));
    score.ok_or_else(|| r#"its answer is not {"score": a number from 0 to 1}"#.to_owned())
}
