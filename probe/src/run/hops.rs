//! Reads the gateway's audit records of a probe's task, and uses them to explain a failure.

use reachgate_analysis::StepOutcome;
use reachgate_audit::{TaskCalls, find_task_calls};
use reachgate_client::admin::AdminClient;
use reachgate_client::connection::percent_encode;
use reachgate_core::record::{Decision, Outcome, Record};
use reachgate_core::refusal::Code;
use reachgate_gateway::settings::admin_url;

use super::ProbeRun;
use crate::failure::Failure;
use crate::file::Environment;
use crate::file::request::Request;
use crate::http_client::Exchange;

/// The audit records of one task, and of calls made at the same time without a chain token.
pub(super) struct Hops(pub(super) TaskCalls);

impl ProbeRun<'_> {
    /// Returns the audit records of the last request's task, fetching them on first use.
    pub(super) async fn hops(&mut self) -> Result<&Hops, String> {
        let hops = match self.hops.take() {
            Some(hops) => hops,
            None => Hops::fetch(self.env, self.last_exchange.task.as_deref().unwrap_or("")).await?,
        };
        Ok(self.hops.insert(hops))
    }

    /// Adds to a failure what the gateway's records show about its cause.
    pub(super) async fn explain_failure(
        &mut self,
        mut failure: Failure,
        request: &Request,
        exchange: &Exchange,
    ) -> Failure {
        let Some(capability) = request.capability() else { return failure };
        if ["dns", "tcp", "tls"].contains(&failure.phase) {
            self.last_exchange.was_through_gateway = false;
            return Failure {
                message: format!(
                    "the gateway cannot be reached (is `reachgate serve` running?): {}",
                    failure.message
                ),
                ..failure
            };
        }
        let (env, is_refusal) = (self.env, exchange.header("reach-error").is_some());
        if failure.phase != "schema" {
            failure.message = format!("{}: {}", capability.name(), failure.message);
        }
        let Ok(hops) = self.hops().await else { return failure };
        if is_refusal
            && let Some(first) = hops
                .0
                .calls
                .iter()
                .rfind(|call| call.parent.is_none() && call.decision.stops_call())
        {
            failure.message += &refusal_advice(env, first, capability.name());
        } else if let Some(unanswered) = hops.0.calls.iter().rfind(|call| {
            call.parent.is_some() && !call.decision.stops_call() && call.outcome == Outcome::Unknown
        }) {
            failure = Failure::new(
                "tool",
                format!(
                    "{}. {} had not answered `{}`",
                    failure.message,
                    unanswered.target(),
                    hops.caller(unanswered)
                ),
            );
        } else if let Some(refusal) = hops.describe_first_refusal(env) {
            failure.message = format!("{}. {refusal}", failure.message);
        }
        failure
    }
}

impl Hops {
    async fn fetch(env: &Environment, task: &str) -> Result<Self, String> {
        let admin = env.options.admin.clone().or_else(|| admin_url(&env.config_file.document).ok());
        let found = match admin.zip(env.options.operator_token.as_ref()) {
            Some((url, token)) => {
                let answer = AdminClient::new(&url, token)
                    .get(&format!("tasks/{}?all", percent_encode(task)))
                    .await;
                answer.map_err(|error| error.to_string()).and_then(|answer| {
                    serde_json::from_value(answer).map_err(|error| error.to_string())
                })
            }
            None => env
                .config_file
                .document
                .data_dir()
                .map_err(|diagnostic| diagnostic.to_string())
                .and_then(|folder| {
                    find_task_calls(&folder, task).map_err(|error| error.to_string())
                }),
        };
        let found = found.and_then(|found: TaskCalls| {
            if found.calls.is_empty() {
                Err("they do not contain this task".to_owned())
            } else {
                Ok(Self(found))
            }
        });
        found.map_err(|cause| format!("the gateway's records cannot be used: {cause}. Run the probes on the machine that has its data_dir, or put an operator's token in REACHGATE_TOKEN"))
    }

    /// Returns the call's caller. One whose credential was refused is identified by its chain
    /// token.
    pub(super) fn caller<'a>(&'a self, call: &'a Record) -> &'a str {
        call.caller.as_deref().or_else(|| self.parent(call)?.agent.as_deref()).unwrap_or("?")
    }

    fn parent(&self, call: &Record) -> Option<&Record> {
        self.0.calls.iter().find(|parent| Some(&parent.call) == call.parent.as_ref())
    }

    fn depth(&self, call: &Record) -> usize {
        std::iter::successors(Some(call), |call| self.parent(call)).take(100).count()
    }

    /// Returns the calls that the probe's own call led to.
    pub(super) fn downstream_calls(&self) -> impl Iterator<Item = &Record> {
        self.0.calls.iter().filter(|call| call.parent.is_some() && !call.housekeeping)
    }

    /// Returns the capabilities that were called successfully or, with `include_attempts`, at all.
    pub(super) fn called_capabilities(&self, include_attempts: bool) -> Vec<String> {
        self.downstream_calls()
            .filter(|call| include_attempts || call.outcome == Outcome::Succeeded)
            .chain(
                self.0
                    .strays
                    .iter()
                    .filter(|unchained| include_attempts && !unchained.housekeeping),
            )
            .map(Record::target)
            .collect()
    }

    /// Describes the first hop that the gateway or a server refused, even if its caller hid the
    /// refusal.
    pub(super) fn describe_first_refusal(&self, env: &Environment) -> Option<String> {
        let Some(call) = self.first_refused() else {
            return self.0.strays.first().map(|unchained| self.describe_unchained_call(unchained));
        };
        let (caller, agent) = (self.caller(call), call.agent.as_deref().unwrap_or("?"));
        let what = match call.code.filter(|_| call.decision.stops_call()) {
            Some(code) => format!(
                "the gateway answered {code}: {}{}",
                call.cause.as_deref().unwrap_or(""),
                refusal_advice(env, call, &call.target())
            ),
            None => format!(
                "`{agent}` answered {}: it does not accept the credential that the gateway holds for it in `headers`, which may have expired",
                call.result.as_deref().unwrap_or("")
            ),
        };
        let was_swallowed =
            self.parent(call).is_some_and(|parent| parent.outcome == Outcome::Succeeded);
        let swallowed_note = if was_swallowed {
            format!(". `{caller}` swallowed that error, and answered as if the call had succeeded")
        } else {
            String::new()
        };
        Some(format!(
            "At hop {}, `{caller}` → {}, {what}{swallowed_note}",
            self.depth(call),
            call.target()
        ))
    }

    /// The first call of the chain that the gateway or an agent refused.
    pub(super) fn first_refused(&self) -> Option<&Record> {
        // Ignore a refused request that the client could do without, such as a stream of
        // notifications.
        let is_relevant = |call: &&Record| {
            !call.housekeeping
                || call.code == Some(Code::Unauthenticated)
                || self
                    .downstream_calls()
                    .all(|other| (&other.parent, &other.agent) != (&call.parent, &call.agent))
        };
        self.0.calls.iter().filter(is_relevant).find(|call| {
            is_unauthorized(call) || (call.decision.stops_call() && call.parent.is_some())
        })
    }

    /// Describes a call that was made without a chain token.
    pub(super) fn describe_unchained_call(&self, unchained: &Record) -> String {
        format!(
            "At the same time `{}` called {} without a chain token: it must copy Reach-Chain",
            self.caller(unchained),
            unchained.target()
        )
    }

    /// Returns a line for each hop, with its decision. A handshake is shown only if it was refused.
    pub(super) fn describe_hops(&self) -> Vec<String> {
        let line = |call: &Record| {
            let why = call
                .code
                .filter(|_| call.decision != Decision::Allow)
                .map_or_else(|| call.policies.join(", "), |code| code.to_string());
            let outcome = match (&call.result, call.duration_ms) {
                _ if call.decision.stops_call() => String::new(),
                (Some(result), Some(duration_ms)) => {
                    format!("{} ({result}) in {duration_ms} ms", call.outcome.as_str())
                }
                _ => "no answer yet".to_owned(),
            };
            let indent = "   ".repeat(self.depth(call) - 1);
            format!(
                "{indent}└─ {} → {}  {}  {why}  {outcome}",
                self.caller(call),
                call.target(),
                call.decision.as_str()
            )
            .trim_end()
            .to_owned()
        };
        let shown = self.0.calls.iter().filter(|call| {
            !call.housekeeping || call.decision.stops_call() || is_unauthorized(call)
        });
        shown.chain(&self.0.strays).take(50).map(line).collect()
    }
}

fn is_unauthorized(call: &Record) -> bool {
    call.result
        .as_deref()
        .is_some_and(|result| result.starts_with("HTTP 401") || result.starts_with("HTTP 403"))
}

/// Returns advice on a refusal, as a sentence to append to a message.
fn refusal_advice(env: &Environment, call: &Record, capability: &str) -> String {
    if call.code == Some(Code::Unauthenticated) {
        return ". The caller's own credential has to be renewed".to_owned();
    }
    if call.cause.as_deref().is_some_and(|cause| cause.contains("read-only")) {
        return ". A probe's chain is read-only without --live-writes".to_owned();
    }
    let explained =
        env.policy().filter(|_| call.code == Some(Code::NotAllowed)).and_then(|policy| {
            policy
                .explain(
                    &call.chain.join(","),
                    capability,
                    (None, None),
                    (call.subject.as_deref(), None),
                )
                .ok()
        });
    let failed = explained.and_then(|explained| {
        explained.steps.into_iter().find(|step| step.verdict == StepOutcome::Fail)
    });
    match failed {
        Some(step) if step.step == "grant" => format!(
            ". Was the grant of {capability} to `{}` removed?",
            call.caller.as_deref().unwrap_or("")
        ),
        Some(step) if step.step == "onward" => {
            format!(". It is not in the `onward` at {}", step.places.join(", "))
        }
        _ if call.policies.is_empty() || call.rule.is_some() => String::new(),
        _ => format!(" ({})", call.policies.join(", ")),
    }
}
