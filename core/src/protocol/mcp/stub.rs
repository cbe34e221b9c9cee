//! Builds the MCP result of a call that a campaign stubs.

use serde_json::{Value, json};

use crate::generate::example;
use crate::json::to_text;
use crate::protocol::OutputSchemas;

const DONE: &str = "Done.";

/// Builds a stub result. `name` is the tool's name, the prompt's name or the resource's URI, and
/// `configured` is the capability's `stub` setting.
pub(super) fn build_result(
    method: &str,
    name: &str,
    configured: Option<&Value>,
    output_schemas: OutputSchemas<'_>,
) -> Value {
    let text = configured.map_or_else(|| DONE.to_owned(), to_text);
    match method {
        "resources/read" => {
            json!({"contents": [{"uri": name, "text": text}], "ttlMs": 0, "cacheScope": "private"})
        }
        "prompts/get" => json!({"messages": [{"role": "user", "content": text_content(&text)}]}),
        _ => tool_result(configured, text, output_schemas(name)),
    }
}

/// Builds a tool's result to fit its output schema. Clients check `structuredContent` against the
/// schema, and fail the call if it does not fit.
fn tool_result(configured: Option<&Value>, mut text: String, schema: Option<Value>) -> Value {
    let mut structured = match configured {
        Some(object @ Value::Object(_)) => object.clone(),
        // The official servers describe a value that is not an object in this way.
        other => json!({"result": other.unwrap_or(&DONE.into())}),
    };
    if let Some(schema) = schema.filter(|_| !configured.is_some_and(Value::is_object))
        && !(configured.is_some() && example::is_valid(&schema, &structured))
        && let Some(generated) = example::generate(&schema, &text)
    {
        let holds_only_the_text = generated
            .as_object()
            .is_some_and(|members| members.values().all(|value| *value == text));
        if configured.is_none() && !holds_only_the_text {
            text = to_text(&generated);
        }
        structured = generated;
    }
    json!({"content": [text_content(&text)], "structuredContent": structured})
}

fn text_content(text: &str) -> Value {
    json!({"type": "text", "text": text})
}
