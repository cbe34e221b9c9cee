//! Posts probe failures and recoveries to a webhook.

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

/// A probe file's `notify` setting.
#[derive(Clone)]
pub(super) struct Webhook {
    pub(super) url: String,
    min_interval: Duration,
}

impl Webhook {
    pub(super) fn read(node: &Node) -> Result<Self, Problem> {
        let fields = if node.text().is_ok() {
            None
        } else {
            Some(node.fields(&["url", "min_interval"]).map_err(Problem::without_excerpt)?)
        };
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

/// Posts alerts, and remembers what it has posted so that it can limit their rate.
#[derive(Default)]
pub struct Alerts {
    poster: Poster,
    /// The status that was last posted for each probe, and when.
    told: HashMap<String, (Health, Instant)>,
    /// For each webhook URL, the time until which it has asked for no more posts.
    paused: HashMap<String, Instant>,
}

impl Alerts {
    /// Posts the alerts that are due. Returns an error for each one that could not be posted, and
    /// tries it again in the next round.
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
                    "the alert for `{name}` was not posted: the webhook has asked for a pause"
                ));
                continue;
            }
            match self.poster.post(&webhook.url, None, notice(result), TIMEOUT).await {
                Ok(_) => {
                    self.told.insert(result.name.clone(), (result.status, Instant::now()));
                }
                Err(cause) => {
                    if let Some(pause) = cause.retry_after {
                        self.paused.insert(webhook.url.clone(), Instant::now() + pause);
                    }
                    troubles
                        .push(format!("the alert for `{}` was not posted: {cause}", result.name))
                }
            }
        }
        troubles
    }
}

/// Whether to post now: the probe fails or has recovered, and the last post is old enough.
fn is_due(now: Health, told: Option<(Health, Duration)>, interval: Duration) -> bool {
    match (now, told) {
        (_, Some((_, since))) if since < interval => false,
        (Health::Failed, _) | (Health::Passed, Some((Health::Failed, _))) => true,
        _ => false,
    }
}

/// Builds the alert's JSON. Its `text` is escaped, because chat services read `<`, `>` and `&` as
/// markup.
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
