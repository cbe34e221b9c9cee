//! Extracts the JSON and the texts from the result of a tool or a resource.

use serde_json::Value;

use crate::protocol::content::ReplyContent;

/// Returns the JSON in `result`, or null if it has none. Returns `None` for an error or a request
/// for input.
pub(super) fn extract_json(result: &Value) -> Option<Value> {
    let needs_input = result.get("resultType").is_some_and(|kind| kind == "input_required");
    if needs_input || result.get("isError") == Some(&Value::Bool(true)) {
        return None;
    }
    let in_text = || match result.get("content").or(result.get("contents"))?.as_array()?.as_slice()
    {
        [only] => serde_json::from_str(only.get("text")?.as_str()?).ok(),
        _ => None,
    };
    let found = match result.get("structuredContent").filter(|content| !content.is_null()) {
        // The official servers wrap a tool's text like this, even when the text is JSON.
        Some(wrapped) if is_wrapped_text(wrapped) => {
            in_text().filter(Value::is_object).or(Some(wrapped.clone()))
        }
        Some(structured) => Some(structured.clone()),
        None => in_text(),
    };
    Some(found.unwrap_or_default())
}

fn is_wrapped_text(content: &Value) -> bool {
    content.as_object().is_some_and(|members| members.len() == 1)
        && content.get("result").is_some_and(Value::is_string)
}

/// Returns what a model is shown of the result of a tool, a resource or a prompt.
pub(super) fn extract_parts(result: &Value) -> Option<ReplyContent<'_>> {
    if result.get("resultType").is_some_and(|kind| kind == "input_required") {
        return None;
    }
    let list = |key| result.get(key).and_then(Value::as_array).into_iter().flatten();
    let in_prompt = list("messages").filter_map(|message| message.get("content"));
    let blocks = list("content").chain(list("contents")).chain(in_prompt).filter_map(|block| {
        let link =
            Some(block).filter(|it| it.get("type").is_some_and(|kind| kind == "resource_link"));
        block.get("text").or(block.pointer("/resource/text")).or(link)
    });
    let has_succeeded = result.get("isError") != Some(&Value::Bool(true));
    Some(ReplyContent::new(
        result.get("structuredContent").into_iter().chain(blocks),
        has_succeeded,
    ))
}
