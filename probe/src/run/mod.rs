//! Runs one probe.

mod chain;
mod context;
mod drift;
mod expect;
mod fetch;
mod hops;
mod reply;
mod snapshot;
mod tool_calls;

use std::time::{Duration, Instant};

use reachgate_core::text;
use reachgate_gateway::probe_history::{
    DelegationCounts, History, ProbeResult, ProbeStatus, Timings,
};
use serde_json::Value;

use self::hops::Hops;
use crate::failure::Failure;
use crate::file::{Environment, Probe, ProbeKind};
use crate::http_client;

/// One run of one probe, and what it has gathered so far.
pub(crate) struct ProbeRun<'a> {
    env: &'a Environment,
    probe: &'a Probe,
    session: &'a str,
    /// The prefix of the names of the tasks that this run starts.
    task_prefix: String,
    task_count: usize,
    timings: Option<Timings>,
    warnings: Vec<String>,
    details: Vec<String>,
    delegation: Option<DelegationCounts>,
    /// The last request and its reply, kept for a snapshot.
    last_exchange: snapshot::LastExchange,
    hops: Option<Hops>,
}

impl<'a> ProbeRun<'a> {
    pub(crate) fn new(
        env: &'a Environment,
        probe: &'a Probe,
        session: &'a str,
        number: usize,
    ) -> Self {
        let (task_prefix, last_exchange) =
            (format!("{session}-{}", number + 1), Default::default());
        Self {
            env,
            probe,
            session,
            task_prefix,
            task_count: 0,
            timings: None,
            warnings: Vec::new(),
            details: Vec::new(),
            delegation: None,
            last_exchange,
            hops: None,
        }
    }

    /// Runs the probe and fills in `result`.
    pub(crate) async fn run(mut self, result: &mut ProbeResult, history: &History) {
        let (probe, started) = (self.probe, Instant::now());
        let outcome = match &probe.kind {
            ProbeKind::Reply(request) => {
                self.fetch_and_check(request).await.map(|fetched| fetched.summary())
            }
            ProbeKind::Permission(request, calls) => {
                self.run_permission_probe(request, calls).await
            }
            ProbeKind::Delegation(delegation) => self.run_delegation_probe(delegation).await,
            ProbeKind::Context(window) => self.run_context_probe(window).await,
        };
        let total = started.elapsed();
        result.timings = Timings {
            total: Some(http_client::milliseconds(total)),
            ..self.timings.unwrap_or_default()
        };
        let time_per_run = total / self.delegation.map_or(1, |delegation| delegation.runs as u32);
        let first_byte = result
            .timings
            .first_byte
            .map(|milliseconds| Duration::from_secs_f64(milliseconds / 1000.0));
        for (elapsed, limit, what) in [
            (first_byte, probe.settings.warn_first_byte, "to the first byte"),
            (Some(time_per_run), probe.settings.warn_total, "in all"),
        ] {
            if let Some(elapsed) = elapsed
                && elapsed > limit
                && outcome.is_ok()
            {
                self.warnings.push(format!(
                    "slow: {} {what}, past {}",
                    http_client::format_duration(elapsed),
                    text::format_duration(limit)
                ));
            }
        }
        (result.status, result.phase, result.message) = match outcome {
            Ok(message) => (ProbeStatus::Passed, None, message),
            Err(Failure { phase, message }) => {
                (ProbeStatus::Failed, Some(phase.to_owned()), message)
            }
        };
        (result.task, result.delegation) = (self.last_exchange.task.clone(), self.delegation);
        if result.status == ProbeStatus::Failed
            && self.details.is_empty()
            && self.last_exchange.was_through_gateway
        {
            self.details = self.hops().await.map(Hops::describe_hops).unwrap_or_default();
        }
        (result.warnings, result.details) =
            (std::mem::take(&mut self.warnings), std::mem::take(&mut self.details));
        snapshot::redact_and_save(&self, result, history);
    }

    /// Starts a new task and returns its name.
    fn next_task(&mut self) -> String {
        self.task_count += 1;
        self.hops = None;
        if self.task_count == 1 {
            self.task_prefix.clone()
        } else {
            format!("{}.{}", self.task_prefix, self.task_count)
        }
    }

    /// Replaces `{{session}}` with the run's session id.
    fn substitute_session(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => text.replace("{{session}}", self.session).into(),
            Value::Array(items) => items.iter().map(|item| self.substitute_session(item)).collect(),
            Value::Object(members) => members
                .iter()
                .map(|(key, member)| (key.clone(), self.substitute_session(member)))
                .collect(),
            other => other.clone(),
        }
    }
}
