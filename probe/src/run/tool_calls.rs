//! Checks `expect_tool_invoked`, from the gateway's records or, without a gateway, from the reply
//! itself.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::ProbeRun;
use super::fetch::Fetched;
use crate::failure::{Failure, excerpt};
use crate::file::tool_calls::{ExpectedTool, ToolAssert};
use crate::http_client::milliseconds;
use crate::path;

/// The field and event names under which replies commonly report a tool call.
const TOOL_CALL_NAMES: &[&str] = &[
    "tool_calls",
    "toolCalls",
    "tool_call",
    "tool_use",
    "function_call",
    "tool_call_start",
    "tool-call",
    "tool",
];
/// The endings of the field names that hold a call's arguments.
const ARGUMENT_NAMES: &[&str] = &["arguments", "args", "input", "parameters", "params"];
const HOOK_TIMEOUT: Duration = Duration::from_secs(10);

impl ProbeRun<'_> {
    pub(super) async fn check_tool_call(
        &mut self,
        expected: &ExpectedTool,
        fetched: &Fetched,
    ) -> Result<(), Failure> {
        let probe = self.probe;
        let is_named: fn(&str, &str) -> bool = match &probe.settings.tool_assert {
            None if self.last_exchange.was_through_gateway => |call, name| {
                call == name || call.split_once('/').is_some_and(|(_, own)| own == name)
            },
            Some(ToolAssert::Keyword(_) | ToolAssert::Hook(..)) => |text, name| text.contains(name),
            None | Some(ToolAssert::Field(_)) => is_call_of,
        };
        // A call that failed does not show that a tool works, but it was made.
        let include_attempts = matches!(expected, ExpectedTool::None);
        let (found, not_found_reason) = match &probe.settings.tool_assert {
            None if self.last_exchange.was_through_gateway => (self.hops().await.map_err(|cause| Failure::new("records", cause))?.called_capabilities(include_attempts), "the gateway saw no call that the request led to".to_owned()),
            Some(ToolAssert::Keyword(words)) => {
                let text = fetched.exchange.text() + &fetched.text();
                (Vec::from_iter(words.iter().any(|word| text.contains(word)).then_some(text)), format!("the reply has no `{}`", words.join("` or `")))
            }
            Some(ToolAssert::Hook(command, folder)) => {
                let hook_output = run_hook(command, folder, &fetched.exchange.body, self.session).await.map_err(|cause| Failure::unexpected(format!("the hook `{}` {cause}", command.join(" "))))?;
                (Vec::from_iter(hook_output), "the hook found none".to_owned())
            }
            Some(ToolAssert::Field(path)) => (self.find_tool_calls(fetched, Some(path)), format!("the reply has nothing under `{}`", path.as_str())),
            None => (self.find_tool_calls(fetched, None), "the reply has no `tool_calls` or the like (`tool_call_assert` can say where to look)".to_owned()),
        };
        let mismatch = match (expected, found.first()) {
            (ExpectedTool::None, Some(first)) => format!("a tool was called: {}", excerpt(first)),
            (ExpectedTool::Any | ExpectedTool::Named(_), None) => {
                format!(
                    "no tool was called: {not_found_reason}. It answered: {}",
                    excerpt(&fetched.text())
                )
            }
            (ExpectedTool::Named(name), Some(_))
                if found.iter().all(|call| !is_named(call, name)) =>
            {
                format!("`{name}` was not called, only {}", excerpt(&found.join(", ")))
            }
            _ => return Ok(()),
        };
        Err(Failure::unexpected(mismatch))
    }

    /// Returns the tool calls in the reply's fields. For a stream, it also records the time from
    /// the first tool call to the next event of another kind as the tool's time.
    fn find_tool_calls(&mut self, fetched: &Fetched, path: Option<&path::JsonPath>) -> Vec<String> {
        let Some(stream) = &fetched.exchange.stream else {
            return find_calls_in_json(&fetched.content, path);
        };
        let calls = |event: &crate::stream::Event| {
            if path.is_none() && TOOL_CALL_NAMES.contains(&event.kind().as_str()) {
                vec![event.data.clone()]
            } else {
                find_calls_in_json(&event.json, path)
            }
        };
        let mut after = stream.events.iter().skip_while(|event| calls(event).is_empty());
        if let Some(((first, next), timings)) =
            after.next().zip(after.find(|event| calls(event).is_empty())).zip(self.timings.as_mut())
        {
            timings.tool = Some(milliseconds(next.received_at - first.received_at));
        }
        stream.events.iter().flat_map(calls).collect()
    }
}

/// Whether `call` is a call of the tool `name`. Formats differ, so the name may be any text of the
/// call outside its arguments.
fn is_call_of(call: &str, name: &str) -> bool {
    let is_name = |text: &str| {
        let before = text.split('(').next().and_then(|head| head.trim().strip_suffix(name));
        before.is_some_and(|before| {
            before.is_empty() || before.ends_with(['.', '/', ':', ' ']) || before.ends_with("__")
        })
    };
    fn contains_name(value: &Value, is_name: &dyn Fn(&str) -> bool) -> bool {
        match value {
            Value::String(text) => is_name(text),
            Value::Array(items) => items.iter().any(|item| contains_name(item, is_name)),
            Value::Object(members) => members.iter().any(|(key, member)| {
                if ARGUMENT_NAMES.iter().any(|end| key.to_lowercase().ends_with(end)) {
                    // MCP puts the tool's name in `params.name`.
                    key == "params" && member.get("name").is_some_and(|n| contains_name(n, is_name))
                } else {
                    is_name(key) || contains_name(member, is_name)
                }
            }),
            _ => false,
        }
    }
    serde_json::from_str(call)
        .map_or_else(|_| call.contains(name), |call| contains_name(&call, &is_name))
}

/// Returns the tool calls in a JSON value, at any depth.
fn find_calls_in_json(value: &Value, path: Option<&path::JsonPath>) -> Vec<String> {
    let own: Vec<&Value> = match path {
        Some(path) => path.select(value).into_iter().map(|(_, found)| found).collect(),
        None if TOOL_CALL_NAMES
            .iter()
            .any(|name| value.get("type").is_some_and(|kind| kind == name)) =>
        {
            vec![value]
        }
        None => TOOL_CALL_NAMES.iter().filter_map(|name| value.get(name)).collect(),
    };
    let own = own
        .into_iter()
        .map(Value::to_string)
        .filter(|found| !["null", "false", "[]", "{}", "\"\"", "0"].contains(&found.as_str()));
    let parts = value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(|members| members.values()));
    own.chain(parts.flat_map(|part| find_calls_in_json(part, path))).collect()
}

/// Runs the hook with the reply on its standard input. Returns its output if it exits with 0, and
/// `None` if it exits with 1, which means that it found no call.
async fn run_hook(
    command: &[String],
    folder: &Path,
    reply: &[u8],
    session: &str,
) -> Result<Option<String>, String> {
    let (program, arguments) = command.split_first().ok_or("is empty")?;
    let program = if program.contains('/') {
        std::path::absolute(folder.join(program)).map_err(|error| error.to_string())?
    } else {
        program.into()
    };
    let mut hook = tokio::process::Command::new(program);
    hook.args(arguments).current_dir(folder).env("REACHGATE_SESSION", session).kill_on_drop(true);
    let mut hook = hook
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot be run: {error}"))?;
    let input = hook.stdin.take();
    // The hook need not read the whole reply, so a failed write is ignored.
    let feed = async {
        if let Some(mut input) = input {
            let _ = input.write_all(reply).await;
        }
    };
    let ran =
        tokio::time::timeout(HOOK_TIMEOUT, async { tokio::join!(feed, hook.wait_with_output()).1 })
            .await;
    let output = ran
        .map_err(|_| format!("did not end within {} s", HOOK_TIMEOUT.as_secs()))?
        .map_err(|error| error.to_string())?;
    match output.status.code() {
        Some(0) => Ok(Some(String::from_utf8_lossy(&output.stdout).into_owned())),
        Some(1) => Ok(None),
        _ => Err(format!(
            "failed ({}): {}",
            output.status,
            excerpt(&String::from_utf8_lossy(&output.stderr))
        )),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_call_is_known_by_its_name_and_not_by_its_arguments() {
        for (call, is_refund) in [
            (r#"[{"function": {"name": "refund", "arguments": "{}"}}]"#, true),
            (r#"{"type": "tool_use", "name": "refund", "input": {}}"#, true),
            (r#"{"refund": {"id": 1}}"#, true),
            ("refund(17)", true),
            (r#"["refund(17)"]"#, true),
            (r#"{"method": "tools/call", "params": {"name": "refund"}}"#, true),
            (r#"[{"name": "orders.refund"}]"#, true),
            (r#""refund_policy""#, false),
            (r#"{"tool": "search", "tool_input": {"q": "refund"}}"#, false),
            (r#"[{"function": {"name": "search", "arguments": "{\"q\":\"refund\"}"}}]"#, false),
            (r#"{"name": "search", "input": {"q": "refund"}}"#, false),
            (r#"{"name": "refund_policy"}"#, false),
        ] {
            assert_eq!(super::is_call_of(call, "refund"), is_refund, "{call}");
        }
    }
}
