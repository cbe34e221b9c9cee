//! Reads MCP replies: sessions, tasks, outcomes, and the server's requests to its caller.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::headers::{SESSION, VERSION};
use super::{content, lists, request, session_scoped_handle, stub};
use crate::call::{Handle, HandleKind};
use crate::chain::headers::replace_baggage_token;
use crate::json::Object;
use crate::protocol::content::ReplyContent;
use crate::protocol::peek::{self, PeekedValue};
use crate::protocol::signal::INVALID_ARGUMENTS;
use crate::protocol::{
    CallStatus, CallerView, Exchange, JSON, Outbound, OutputSchemas, ReplyAnalysis, Signal,
    TaskPhase, UpstreamFault, envelope, listed_tasks, splice,
};
use crate::record::Outcome;
use crate::refusal::Refusal;

/// The error with which a 2025-11-25 server sends the user to a web page.
const URL_ELICITATION_REQUIRED: f64 = -32042.0;

/// The state needed to read the replies to one MCP request.
pub(super) struct McpExchange {
    /// The id of the request, if it expects a response.
    pub(super) id: Option<Value>,
    pub(super) ends_session: bool,
    /// The request is the GET that opens a session's own stream.
    is_listening: bool,
    /// Whether the request is of the 2026 revision.
    pub(super) is_stateless: bool,
    /// The request's `_meta.baggage`.
    pub(super) baggage: Option<String>,
    /// The method, and the name or URI, if the request uses a capability.
    pub(super) invoked: Option<(String, String)>,
    /// The request is a `tools/call` that does not ask for a task, so the client expects a tool
    /// result.
    pub(super) expects_tool_result: bool,
    /// A digest of the request, which is the same for every round of one call.
    pub(super) fingerprint: String,
    /// The task whose result the request waits for.
    pub(super) awaited_task: Option<Handle>,
    session: Option<Handle>,
    calls_onward: bool,
    /// An empty POST in the request's session, used to reject a request from the server.
    reject_template: Outbound,
}

impl Exchange for McpExchange {
    fn attach_token(&self, body: Bytes, token: Option<&str>) -> Result<Bytes, Refusal> {
        // OpenTelemetry in an MCP server reads baggage from `_meta`, and not from the headers.
        if self.baggage.is_none() && !(self.calls_onward && token.is_some()) {
            return Ok(body);
        }
        let baggage = replace_baggage_token(self.baggage.as_deref().unwrap_or(""), token);
        let spliced = splice::set(&body, &["params", "_meta", "baggage"], &baggage.into());
        spliced.map(Bytes::from).ok_or_else(|| Refusal::bad_request("`_meta` must be an object"))
    }

    fn stub(&self, value: Option<&Value>, output_schemas: OutputSchemas<'_>) -> Value {
        let (method, name) = self.invoked.as_ref().map_or(("", ""), |(m, name)| (m, name));
        self.with_result_type(stub::build_result(method, name, value, output_schemas))
    }

    /// Uses a tool result, because agent frameworks end the run on a JSON-RPC error or hide its
    /// text from the model.
    fn refusal_as_result(&self, text: &str, details: &Object) -> Option<Value> {
        self.expects_tool_result.then(|| {
            self.with_result_type(json!({
                "content": [{"type": "text", "text": text}],
                "isError": true,
                "_meta": {"reachgate/error": details},
            }))
        })
    }

    fn expects_response(&self) -> bool {
        self.id.is_some()
    }

    fn extract_result(&self, message: &Value) -> Option<Value> {
        content::extract_json(message.get("result").filter(|result| !result.is_null())?)
    }

    fn content<'a>(&self, message: &'a Value) -> Option<ReplyContent<'a>> {
        // A response to another request is no reply of this call's capability.
        if self.invoked.is_some()
            && message.get("id").is_some_and(|id| Some(id) != self.id.as_ref())
        {
            return None;
        }
        if let Some(error) = message.get("error").filter(|error| !error.is_null()) {
            return Some(ReplyContent::new([error], false));
        }
        let body = message
            .get("result")
            .or(message.get("params").filter(|it| it.get("taskId").is_some()))?;
        match body.get("status").and_then(Value::as_str).filter(|_| body.get("taskId").is_some()) {
            Some("completed") => content::extract_parts(body.get("result")?),
            Some(_) => None,
            None => content::extract_parts(body),
        }
    }

    fn listed_handles(&self, message: &Value) -> Vec<Handle> {
        listed_tasks(message.pointer("/result/tasks"), "taskId")
    }

    fn is_cancelled_by_disconnect(&self) -> bool {
        true
    }

    fn read_head(&self, status: StatusCode, headers: &HeaderMap) -> Vec<Signal> {
        let mut signals = Vec::new();
        // A server that has no route for the GET stream says 404 too.
        let is_unknown = status == StatusCode::NOT_FOUND && !self.is_listening;
        let gone = is_unknown || (self.ends_session && status.is_success());
        match (&self.session, headers.get(SESSION).and_then(|id| id.to_str().ok())) {
            (Some(session), _) if gone => signals.push(Signal::HandleReleased(session.clone())),
            (Some(session), Some(id)) if session.id == id => {}
            (_, Some(id)) => signals.push(Signal::HandleIssued(HandleKind::Session.with_id(id))),
            _ => {}
        }
        if self.id.is_none() {
            signals.push(Signal::Finished(CallStatus::from_http_status(status)));
        }
        signals
    }

    fn peek<'a>(&self, json: &'a [u8]) -> Option<(Signal, Option<&'a str>)> {
        let peek::Success { id, result, .. } = peek::plain_success(json, |key, value| match key {
            "content" | "structuredContent" | "_meta" => true,
            "isError" => value == PeekedValue::Bool(false),
            "resultType" => value == PeekedValue::Text("complete"),
            _ => false,
        })?;
        let is_final_response =
            id == self.id && result == PeekedValue::Object && self.awaited_task.is_none();
        is_final_response.then(|| (Signal::Finished(CallStatus::succeeded("ok")), None))
    }

    fn read(&self, message: &mut Value, view: &dyn CallerView) -> Result<ReplyAnalysis, Refusal> {
        let unreadable = || envelope::unexpected_reply("an MCP message");
        let object = message.as_object_mut().ok_or_else(unreadable)?;
        match (object.get("method").map(Value::as_str), object.get("id")) {
            (None, _) => self.read_response(message, view),
            // The message is both a request and a response, and a client might act on either.
            _ if object.contains_key("result") || object.contains_key("error") => Err(unreadable()),
            (Some(None), _) => Err(unreadable()),
            (Some(Some(method)), Some(id)) => Ok(self.read_server_request(method, id, view)),
            (Some(Some(method)), None) if ask_kinds_for(method).is_empty() => {
                let params = object.get("params").and_then(Value::as_object);
                params.map_or(Ok(()), |params| check_input_requests(params, view))?;
                let task = params.and_then(parse_task);
                let signal =
                    task.map(|(task, phase, final_status)| Signal::Task(task, phase, final_status));
                Ok(signal.map(ReplyAnalysis::from).unwrap_or_default())
            }
            (Some(Some(_)), None) => Err(unreadable()),
        }
    }

    fn signals_on_pause(&self) -> Vec<Signal> {
        // The client will come back for the response with a GET. Meanwhile the tool runs on.
        let Some(id) = self.id.as_ref().filter(|_| self.invoked.is_some()) else {
            return Vec::new();
        };
        let request = session_scoped_handle(HandleKind::Request, self.session.as_ref(), id);
        vec![Signal::HandleIssued(request.clone()), Signal::Task(request, TaskPhase::Working, None)]
    }
}

impl McpExchange {
    pub(super) fn new(session: Option<Handle>, request: &Outbound, calls_onward: bool) -> Self {
        let mut reject_template =
            Outbound { verb: http::Method::POST, url: request.url.clone(), ..Outbound::default() };
        for name in [SESSION, VERSION] {
            // Copied, since the original would keep the whole request's buffer alive.
            let value = request
                .headers
                .get(name)
                .and_then(|value| HeaderValue::from_bytes(value.as_bytes()).ok());
            reject_template
                .headers
                .extend(value.map(|value| (http::HeaderName::from_static(name), value)));
        }
        Self {
            id: None,
            ends_session: false,
            is_listening: request.verb == http::Method::GET,
            is_stateless: false,
            baggage: None,
            invoked: None,
            expects_tool_result: false,
            fingerprint: String::new(),
            awaited_task: None,
            session,
            calls_onward,
            reject_template,
        }
    }

    /// Adds `resultType`, without which clients of the 2026 revision reject a result.
    fn with_result_type(&self, mut result: Value) -> Value {
        if self.is_stateless
            && let Some(result) = result.as_object_mut()
        {
            result.insert("resultType".to_owned(), "complete".into());
        }
        result
    }

    /// Reads a request from the server. If it is not allowed, the server gets an error and the call
    /// continues.
    fn read_server_request(
        &self,
        method: &str,
        id: &Value,
        view: &dyn CallerView,
    ) -> ReplyAnalysis {
        let Err(refusal) = check_server_request(method, view) else {
            return Signal::HandleIssued(session_scoped_handle(
                HandleKind::Question,
                self.session.as_ref(),
                id,
            ))
            .into();
        };
        let error = json!({"code": envelope::PERMISSION_DENIED, "message": format!("{}: {}", refusal.code, refusal.cause)});
        let mut rejection = self.reject_template.clone();
        rejection.body = json!({"jsonrpc": "2.0", "id": id, "error": error}).to_string().into();
        rejection.headers.insert("content-type", HeaderValue::from_static(JSON));
        rejection
            .headers
            .insert("accept", HeaderValue::from_static("application/json, text/event-stream"));
        ReplyAnalysis { rejection: Some((refusal, rejection)), ..ReplyAnalysis::default() }
    }

    fn read_response(
        &self,
        message: &mut Value,
        view: &dyn CallerView,
    ) -> Result<ReplyAnalysis, Refusal> {
        // Clients also accept the code as a float or a string.
        let code = message.pointer("/error/code");
        let code = code.and_then(|code| {
            code.as_f64().or_else(|| code.as_str()?.replace('_', "").trim().parse().ok())
        });
        if code == Some(URL_ELICITATION_REQUIRED) {
            check_server_request("elicitation/create", view)?;
        }
        let id = message.get("id").filter(|id| !id.is_null()).cloned();
        let mut analysis = ReplyAnalysis::default();
        let mut status_signal = envelope::error_signal(message);
        if let Some(result) = message.get_mut("result").and_then(Value::as_object_mut) {
            check_input_requests(result, view)?;
            analysis.edited = lists::filter(result, view);
            status_signal = Some(self.read_result(result, &mut analysis.signals)?);
        }
        match id {
            Some(id) if Some(&id) != self.id.as_ref() => {
                let request =
                    session_scoped_handle(HandleKind::Request, self.session.as_ref(), &id);
                analysis.signals = vec![Signal::Task(request, TaskPhase::Final, None)];
            }
            _ => {
                let final_status = match &status_signal {
                    Some(Signal::Finished(status)) => Some(status.clone()),
                    _ => None,
                };
                let awaited = self
                    .awaited_task
                    .clone()
                    .map(|task| Signal::Task(task, TaskPhase::Final, final_status));
                analysis.signals.extend(awaited.into_iter().chain(status_signal));
            }
        }
        Ok(analysis)
    }

    /// Returns the call's status, and adds whatever else the result shows to `signals`.
    fn read_result(&self, result: &Object, signals: &mut Vec<Signal>) -> Result<Signal, Refusal> {
        let result_type = result
            .get("resultType")
            .filter(|kind| !kind.is_null())
            .map_or(Some("complete"), Value::as_str);
        // 2025-11-25 wraps a new task. The 2026 extension, and every `tasks/get`, do not.
        let task_object = result.get("task").and_then(Value::as_object).unwrap_or(result);
        let task = parse_task(task_object);
        Ok(match (result_type, task) {
            (Some("input_required"), _) => {
                let state = result.get("requestState").and_then(Value::as_str);
                signals.push(Signal::HandleIssued(request::round_handle(&self.fingerprint, state)));
                Signal::Finished(CallStatus::partial("waiting for input"))
            }
            (Some("complete" | "task"), Some((task, phase, final_status))) => {
                if self.invoked.is_some() {
                    signals.push(Signal::HandleIssued(task.clone()));
                }
                signals.push(Signal::Task(task, phase, final_status.clone()));
                match final_status {
                    Some(failure)
                        if self.invoked.is_some() && failure.outcome == Outcome::Failed =>
                    {
                        Signal::Finished(failure)
                    }
                    Some(final_status) => {
                        Signal::Progress(CallStatus::partial(final_status.summary))
                    }
                    None => Signal::Progress(CallStatus::partial("task")),
                }
            }
            (Some("complete"), None) => {
                Signal::Finished(tool_error(result).unwrap_or_else(|| CallStatus::succeeded("ok")))
            }
            _ => return Err(envelope::unexpected_reply("a result with a known `resultType`")),
        })
    }
}

fn tool_error(result: &Object) -> Option<CallStatus> {
    let text = result.get("content").and_then(|content| content.pointer("/0/text"));
    let is_error = result.get("isError") == Some(&Value::Bool(true));
    // SDKs report a tool's crash in the same way, and only the wording tells that it never ran.
    let start = text.and_then(Value::as_str).and_then(|text| text.lines().next()).unwrap_or("");
    let cause = start.strip_prefix("MCP error -32602: ").unwrap_or(start);
    let is_invalid = ["Input validation error", "Invalid arguments for tool"]
        .iter()
        .any(|it| cause.starts_with(it))
        || (start.contains(" validation error")
            && (start.ends_with("Arguments") || start.contains(" for call[")));
    let summary = if is_invalid { INVALID_ARGUMENTS } else { "tool error" };
    is_error.then(|| CallStatus::failed(summary, UpstreamFault::Ambiguous).with_error_text(text))
}

/// Returns a task's handle and phase, and its final status if the message gives one.
fn parse_task(task: &Object) -> Option<(Handle, TaskPhase, Option<CallStatus>)> {
    let (phase, final_status) = match task.get("status")?.as_str()? {
        // The tool may still have returned an error. In 2025, only `tasks/result` shows that.
        "completed" => {
            let final_status =
                |result| tool_error(result).unwrap_or(CallStatus::succeeded("task completed"));
            (TaskPhase::Final, task.get("result").and_then(Value::as_object).map(final_status))
        }
        "failed" => {
            let text = task.get("error").and_then(|error| error.get("message"));
            let failure = CallStatus::failed("task failed", UpstreamFault::Ambiguous);
            (TaskPhase::Final, Some(failure.with_error_text(text.or(task.get("statusMessage")))))
        }
        "cancelled" => (TaskPhase::Final, Some(CallStatus::new(Outcome::Failed, "task cancelled"))),
        "input_required" => (TaskPhase::Waiting, None),
        _ => (TaskPhase::Working, None),
    };
    Some((HandleKind::Task.with_id(task.get("taskId")?.as_str()?), phase, final_status))
}

/// Checks the requests that a 2026 server puts inside a result. The client answers them by calling
/// again.
fn check_input_requests(result: &Object, view: &dyn CallerView) -> Result<(), Refusal> {
    let requests = match result.get("inputRequests") {
        None | Some(Value::Null) => return Ok(()),
        Some(Value::Object(requests)) => requests.values(),
        Some(_) => return Err(envelope::unexpected_reply("an MCP result")),
    };
    let methods =
        requests.map(|request| request.get("method").and_then(Value::as_str).unwrap_or(""));
    methods
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .try_for_each(|m| check_server_request(m, view))
}

fn check_server_request(method: &str, view: &dyn CallerView) -> Result<(), Refusal> {
    if method == "ping" { Ok(()) } else { view.check_server_request(method, ask_kinds_for(method)) }
}

/// The values of `allow_asks` that let a server send this request. One of them is enough.
pub fn ask_kinds_for(method: &str) -> &'static [&'static str] {
    match method {
        "sampling/createMessage" => &["sampling"],
        "elicitation/create" => &["elicitation"],
        "roots/list" => &["roots"],
        // The client may have answered one of those with a task of its own.
        "tasks/get" | "tasks/result" | "tasks/cancel" => &["sampling", "elicitation"],
        _ => &[],
    }
}
