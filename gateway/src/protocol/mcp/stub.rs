//! Builds the MCP result of a call that a campaign stubs.

use serde_json::{Value, json};

use crate::lab::example;
use crate::protocol::OutputSchemas;

const DONE: &str = "Done.";

/// Builds a stub result. `name` is the tool's name, the prompt's name or the resource's URI, and
/// `stated` is the capability's `stub` setting.
pub(super) fn result(
    method: &str,
    name: &str,
    stated: Option<&Value>,
    output_schemas: OutputSchemas<'_>,
) -> Value {
    let text = stated.map_or_else(|| DONE.to_owned(), text_of);
    match method {
        "resources/read" => {
            json!({"contents": [{"uri": name, "text": text}], "ttlMs": 0, "cacheScope": "private"})
        }
        "prompts/get" => json!({"messages": [{"role": "user", "content": content(&text)}]}),
        _ => tool_result(stated, text, output_schemas(name)),
    }
}

/// Builds a tool's result to fit its output schema. Clients check `structuredContent` against the
/// schema, and fail the call if it does not fit.
fn tool_result(stated: Option<&Value>, mut text: String, schema: Option<Value>) -> Value {
    let mut structured = match stated {
        Some(object @ Value::Object(_)) => object.clone(),
        // The official servers describe a value that is not an object in this way.
        other => json!({"result": other.unwrap_or(&DONE.into())}),
    };
    if let Some(schema) = schema.filter(|_| !stated.is_some_and(Value::is_object))
        && !(stated.is_some() && example::fits(&schema, &structured))
        && let Some(fitting) = example::of(&schema, &text)
    {
        let holds_only_the_text =
            fitting.as_object().is_some_and(|members| members.values().all(|value| *value == text));
        if stated.is_none() && !holds_only_the_text {
            text = text_of(&fitting);
        }
        structured = fitting;
    }
    json!({"content": [content(&text)], "structuredContent": structured})
}

fn content(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
