//! Telling a webhook of failures and recoveries.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use reachgate_gateway::Problem;
use reachgate_gateway::lab::Poster;
use reachgate_gateway::probes::{Health, Probed};
use reachgate_gateway::text::printable;
use reachgate_gateway::yaml::Node;
use serde_json::json;

use super::{Suite, request};

const USUAL_INTERVAL: Duration = Duration::from_secs(300);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Webhook {
    pub(super) url: String,
    min_interval: Duration,
}

impl Webhook {
    pub(super) fn read(node: &Node) -> Result<Self, Problem> {
        let fields = node
            .text()
            .is_err()
            .then(|| node.fields(&["url", "min_interval"]))
            .transpose()
            .map_err(Problem::without_excerpt)?;
        let (url, interval) = (
            fields.map_or(Ok(node), |fields| fields.need("url"))?,
            fields.and_then(|fields| fields.get("min_interval")),
        );
        request::address(url)?;
        Ok(Self {
            url: url.text()?.trim().to_owned(),
            min_interval: interval
                .map_or(Ok(USUAL_INTERVAL), Node::duration)
                .map_err(Problem::without_excerpt)?,
        })
    }
}

#[derive(Default)]
pub struct Alerts {
    poster: Poster,
    /// By probe: what was last posted, and when.
    told: HashMap<String, (Health, Instant)>,
    /// By webhook: until when it has asked to be left alone.
    paused: HashMap<String, Instant>,
}

impl Alerts {
    /// Returns what could not be posted. That is tried again in the next round.
    pub async fn post(&mut self, suite: &Suite, results: &[Probed]) -> Vec<String> {
        let mut troubles = Vec::new();
        for (probe, result) in suite.probes.iter().zip(results) {
            let told = self.told.get(&result.name).map(|(health, when)| (*health, when.elapsed()));
            let Some(webhook) = probe
                .notify
                .as_ref()
                .filter(|webhook| is_due(result.status, told, webhook.min_interval))
            else {
                continue;
            };
            if self.paused.get(&webhook.url).is_some_and(|until| Instant::now() < *until) {
                let name = &result.name;
                troubles.push(format!(
                    "the webhook was not told of `{name}`: it has asked for a pause"
                ));
                continue;
            }
            match self.poster.post(&webhook.url, None, notice(result), TIMEOUT).await {
                Ok(_) => {
                    self.told.insert(result.name.clone(), (result.status, Instant::now()));
                }
                Err(cause) => {
                    let until = cause.retry_after.map(|pause| Instant::now() + pause);
                    self.paused.extend(until.map(|until| (webhook.url.clone(), until)));
                    troubles.push(format!("the webhook was not told of `{}`: {cause}", result.name))
                }
            }
        }
        troubles
    }
}

fn is_due(now: Health, told: Option<(Health, Duration)>, interval: Duration) -> bool {
    match (now, told) {
        (_, Some((_, since))) if since < interval => false,
        (Health::Failed, _) | (Health::Passed, Some((Health::Failed, _))) => true,
        _ => false,
    }
}

/// `text` is for chats, which read `<`, `>` and `&` as markup.
fn notice(result: &Probed) -> String {
    let Probed { name, owner, region, phase, message, time, timings, .. } = result;
    let event = if result.status == Health::Failed { "failed" } else { "recovered" };
    let about = [("owner", owner), ("region", region), ("phase", phase)]
        .into_iter()
        .filter_map(|(key, value)| Some(format!("{key} {}", value.as_ref()?)));
    let about = about.collect::<Vec<_>>().join(", ");
    let text = format!(
        "Probe {name} {event}{}: {message}",
        if about.is_empty() { about } else { format!(" ({about})") }
    );
    let text = printable(&text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    json!({"text": text, "event": event, "probe": name, "owner": owner, "region": region, "phase": phase, "message": message, "time": time, "timings": timings}).to_string()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use reachgate_gateway::probes::Health::{Failed, Passed, Skipped};

    #[test]
    fn a_probe_is_told_of_once_in_five_minutes_at_most() {
        let is_due = |now, told: Option<(_, u64)>| {
            super::is_due(
                now,
                told.map(|(health, seconds)| (health, Duration::from_secs(seconds))),
                super::USUAL_INTERVAL,
            )
        };
        assert_eq!(
            [
                (Failed, None),
                (Failed, Some((Failed, 300))),
                (Failed, Some((Passed, 300))),
                (Passed, Some((Failed, 300)))
            ]
            .map(|(now, told)| is_due(now, told)),
            [true; 4]
        );
        let quiet = [
            (Passed, None),
            (Failed, Some((Failed, 299))),
            (Passed, Some((Failed, 299))),
            (Passed, Some((Passed, 900))),
            (Skipped, Some((Failed, 900))),
        ];
        assert_eq!(quiet.map(|(now, told)| is_due(now, told)), [false; 5]);
    }
}
