//! Redacts a probe's result, and saves a snapshot of the request and reply when it fails.

use reachgate_core::private_file::write_private_file;
use reachgate_gateway::probe_history::{History, ProbeResult, ProbeStatus};
use serde_json::{Value, json};

use super::ProbeRun;
use super::reply::parse_if_json;
use crate::file::request::Request;
use crate::http_client::Exchange;
use crate::scrub::Redactor;

/// How many snapshots are kept for each probe.
const MAX_SNAPSHOTS: usize = 20;
const MAX_MESSAGE_LEN: usize = 2000;

/// A probe's last request and reply, as a snapshot needs them.
#[derive(Clone, Default)]
pub(super) struct LastExchange {
    pub(super) task: Option<String>,
    pub(super) was_through_gateway: bool,
    input: Value,
    output: Value,
    status: Option<u16>,
    /// The field names that are redacted by the capabilities of this request and the probe's
    /// earlier ones.
    redact: Vec<String>,
}

impl LastExchange {
    pub(super) fn new(
        input: Value,
        exchange: &Exchange,
        content: &Value,
        request: &Request,
        task: String,
        previous: &Self,
    ) -> Self {
        let body = match &exchange.stream {
            Some(stream) => stream.events.iter().rev().take(50).rev().map(|event| json!({"event": event.name, "data": parse_if_json(&event.data.as_str().into())})).collect(),
            None => parse_if_json(&exchange.text().into()),
        };
        let was_through_gateway =
            request.capability().is_some() || exchange.header("reach-task").is_some();
        Self {
            task: was_through_gateway.then_some(task),
            was_through_gateway,
            input,
            output: if body == *content {
                json!({"body": body})
            } else {
                json!({"content": content, "body": body})
            },
            status: exchange.status.map(|status| status.as_u16()),
            redact: [
                previous.redact.as_slice(),
                request.capability().map_or(&[][..], |capability| &capability.redact),
            ]
            .concat(),
        }
    }
}

/// Removes secrets from the result, and saves a snapshot if the probe failed.
pub(super) fn redact_and_save(run: &ProbeRun<'_>, result: &mut ProbeResult, history: &History) {
    let LastExchange { input, output, status, redact, .. } = &run.last_exchange;
    let names = redact.iter().chain(&run.probe.settings.redact).map(String::as_str);
    let hops = run.hops.iter().flat_map(|hops| &hops.0.calls).map(|call| json!(call));
    let hops: Vec<Value> = hops.collect();
    let sources: Vec<&Value> =
        [input, output].into_iter().chain(hops.iter().filter_map(|hop| hop.get("args"))).collect();
    let Some(scrubber) = Redactor::new(&run.env.secrets, names, &sources) else {
        return (result.message, result.details, result.warnings) = (
            "the message is withheld, because there are too many secrets to redact".to_owned(),
            Vec::new(),
            Vec::new(),
        );
    };
    for text in
        [&mut result.message].into_iter().chain(&mut result.details).chain(&mut result.warnings)
    {
        *text = scrubber.redact_text(text, MAX_MESSAGE_LEN);
    }
    if result.status != ProbeStatus::Failed {
        return;
    }
    let redacted_exchange = scrubber.redact_object(&json!({"input": input, "output": output}));
    let snapshot = json!({
        "version": 1, "name": result.name, "time": result.time, "phase": result.phase, "message": result.message,
        "input": redacted_exchange.get("input"), "output": redacted_exchange.get("output"), "status": status, "timings": result.timings,
        "hops": hops.into_iter().map(|hop| scrubber.redact_record(hop)).collect::<Value>(),
    });
    let folder = history.folder().join("snapshots").join(History::series_id(result));
    let file = folder.join(format!("{}.json", result.time.replace(':', "")));
    match write_private_file(&file, &format!("{snapshot:#}\n")) {
        Ok(()) => result.snapshot = Some(file),
        Err(error) => result
            .warnings
            .push(format!("its snapshot cannot be kept in {}: {error}", folder.display())),
    }
    let mut all: Vec<_> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    all.sort();
    for old in all.iter().rev().skip(MAX_SNAPSHOTS) {
        let _ = std::fs::remove_file(old);
    }
}
