//! Redacts a probe's result, and saves a snapshot of the request and reply when it fails.

use reachgate_gateway::lab::Survey;
use reachgate_gateway::probes::{Health, History, Probed, save_privately};
use serde_json::{Value, json};

use super::Attempt;
use super::hiding::Hiding;
use super::reading::parsed;
use super::request::Request;
use super::wire::Exchange;

/// How many snapshots are kept for each probe.
const KEPT: usize = 20;
const LONGEST_MESSAGE: usize = 2000;

/// A probe's last request and reply, as a snapshot needs them.
#[derive(Clone, Default)]
pub(super) struct Exchanged {
    pub(super) task: Option<String>,
    pub(super) was_through_gateway: bool,
    input: Value,
    output: Value,
    status: Option<u16>,
    /// The field names that are redacted by the capabilities of this request and the probe's
    /// earlier ones.
    redact: Vec<String>,
}

impl Exchanged {
    pub(super) fn of(
        input: Value,
        exchange: &Exchange,
        content: &Value,
        request: &Request,
        task: String,
        earlier: &Self,
    ) -> Self {
        let body = match &exchange.stream {
            Some(stream) => stream.events.iter().rev().take(50).rev().map(|event| json!({"event": event.name, "data": parsed(&event.data.as_str().into())})).collect(),
            None => parsed(&exchange.text().into()),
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
                earlier.redact.as_slice(),
                request
                    .capability()
                    .map_or(&[][..], |capability| Survey::redacted_names(capability)),
            ]
            .concat(),
        }
    }
}

/// Removes secrets from the result, and saves a snapshot if the probe failed.
pub(super) fn finish(attempt: &Attempt<'_>, result: &mut Probed, history: &History) {
    let Exchanged { input, output, status, redact, .. } = &attempt.last;
    let names = redact.iter().chain(&attempt.probe.settings.redact).map(String::as_str);
    let hops = attempt.hops.iter().flat_map(|hops| &hops.0.calls).map(|call| json!(call));
    let hops: Vec<Value> = hops.collect();
    let sources: Vec<&Value> =
        [input, output].into_iter().chain(hops.iter().filter_map(|hop| hop.get("args"))).collect();
    let Some(hiding) = Hiding::new(&attempt.stage.secrets, names, &sources) else {
        return (result.message, result.details, result.warnings) = (
            "the message is withheld, because there are too many secrets to redact".to_owned(),
            Vec::new(),
            Vec::new(),
        );
    };
    for text in
        [&mut result.message].into_iter().chain(&mut result.details).chain(&mut result.warnings)
    {
        *text = hiding.text(text, LONGEST_MESSAGE);
    }
    if result.status != Health::Failed {
        return;
    }
    let exchanged = hiding.object(&json!({"input": input, "output": output}));
    let snapshot = json!({
        "version": 1, "name": result.name, "time": result.time, "phase": result.phase, "message": result.message,
        "input": exchanged.get("input"), "output": exchanged.get("output"), "status": status, "timings": result.timings,
        "hops": hops.into_iter().map(|hop| hiding.record(hop)).collect::<Value>(),
    });
    let folder = history.folder().join("snapshots").join(History::id_of(result));
    let file = folder.join(format!("{}.json", result.time.replace(':', "")));
    match save_privately(&file, &format!("{snapshot:#}\n")) {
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
    for old in all.iter().rev().skip(KEPT) {
        let _ = std::fs::remove_file(old);
    }
}
