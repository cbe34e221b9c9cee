//! Posts probe failures and recoveries to a webhook.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use http::HeaderMap;
use reachgate_client::error::ClientError;
use reachgate_client::service::ServiceClient;
use reachgate_core::text::printable;
use reachgate_gateway::probe_history::{ProbeResult, ProbeStatus};
use serde_json::json;

use crate::suite::Suite;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Posts alerts, and remembers what it has posted so that it can limit their rate.
#[derive(Default)]
pub struct Alerts {
    poster: ServiceClient,
    /// The status that was last posted for each probe, and when.
    last_posted: HashMap<String, (ProbeStatus, Instant)>,
    /// For each webhook URL, the time until which it has asked for no more posts.
    paused_until: HashMap<String, Instant>,
}

impl Alerts {
    /// Posts the alerts that are due. Returns an error for each one that could not be posted, and
    /// tries it again in the next round.
    pub async fn post(&mut self, suite: &Suite, results: &[ProbeResult]) -> Vec<String> {
        let mut errors = Vec::new();
        for (probe, result) in suite.probes.iter().zip(results) {
            let last_posted =
                self.last_posted.get(&result.name).map(|(health, when)| (*health, when.elapsed()));
            let Some(webhook) = probe
                .notify
                .as_ref()
                .filter(|webhook| is_due(result.status, last_posted, webhook.min_interval))
            else {
                continue;
            };
            if self.paused_until.get(&webhook.url).is_some_and(|until| Instant::now() < *until) {
                let name = &result.name;
                errors.push(format!(
                    "the alert for `{name}` was not posted: the webhook has asked for a pause"
                ));
                continue;
            }
            match self
                .poster
                .post(&webhook.url, HeaderMap::new(), alert_payload(result), TIMEOUT)
                .await
            {
                Ok(_) => {
                    self.last_posted.insert(result.name.clone(), (result.status, Instant::now()));
                }
                Err(cause) => {
                    if let ClientError::Status { retry_after: Some(pause), .. } = cause {
                        self.paused_until.insert(webhook.url.clone(), Instant::now() + pause);
                    }
                    errors.push(format!("the alert for `{}` was not posted: {cause}", result.name))
                }
            }
        }
        errors
    }
}

/// Whether to post now: the probe fails or has recovered, and the last post is old enough.
fn is_due(
    status: ProbeStatus,
    last_posted: Option<(ProbeStatus, Duration)>,
    interval: Duration,
) -> bool {
    match (status, last_posted) {
        (_, Some((_, since))) if since < interval => false,
        (ProbeStatus::Failed, _) | (ProbeStatus::Passed, Some((ProbeStatus::Failed, _))) => true,
        _ => false,
    }
}

/// Builds the alert's JSON. Its `text` is escaped, because chat services read `<`, `>` and `&` as
/// markup.
fn alert_payload(result: &ProbeResult) -> String {
    let ProbeResult { name, owner, region, phase, message, time, timings, .. } = result;
    let event = if result.status == ProbeStatus::Failed { "failed" } else { "recovered" };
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

    use reachgate_gateway::probe_history::ProbeStatus::{Failed, Passed, Skipped};

    #[test]
    fn an_alert_is_posted_at_most_once_in_five_minutes() {
        let is_due = |status, last_posted: Option<(_, u64)>| {
            super::is_due(
                status,
                last_posted.map(|(health, seconds)| (health, Duration::from_secs(seconds))),
                crate::file::webhook::DEFAULT_INTERVAL,
            )
        };
        assert_eq!(
            [
                (Failed, None),
                (Failed, Some((Failed, 300))),
                (Failed, Some((Passed, 300))),
                (Passed, Some((Failed, 300)))
            ]
            .map(|(status, last_posted)| is_due(status, last_posted)),
            [true; 4]
        );
        let quiet = [
            (Passed, None),
            (Failed, Some((Failed, 299))),
            (Passed, Some((Failed, 299))),
            (Passed, Some((Passed, 900))),
            (Skipped, Some((Failed, 900))),
        ];
        assert_eq!(quiet.map(|(status, last_posted)| is_due(status, last_posted)), [false; 5]);
    }
}
