//! Finds the place in each protocol's messages where a model would read an injected text.

use reachgate_core::catalog::{Capability, Protocol};
use reachgate_core::json::value_at;
use serde_json::Value;

use super::model_text::{self, Planted};

/// Adds `text` to the result in `message`. Returns false if the result has no place for it.
pub(super) fn into_result(protocol: Protocol, message: &mut Value, text: &Planted<'_>) -> bool {
    let mut inject_at = |pointer: &str| {
        message.pointer_mut(pointer).is_some_and(|value| model_text::inject(value, text))
    };
    match protocol {
        Protocol::Http | Protocol::Hosted => inject_at(""),
        Protocol::JsonRpc => inject_at("/result"),
        Protocol::Mcp => {
            // A client may show its model either the text or the structured content, so both get it.
            let fields = ["content", "structuredContent", "contents", "messages"];
            fields.map(|field| inject_at(&format!("/result/{field}"))).contains(&true)
        }
        Protocol::A2a => a2a_parts().any(|pointer| inject_at(&pointer)),
    }
}

/// The pointers at which some version and binding of A2A has the parts of an answer, best first.
fn a2a_parts() -> impl Iterator<Item = String> {
    let mut pointers = Vec::new();
    for envelope in ["/result", ""] {
        for payload in [
            "/task",
            "/message",
            "/msg",
            "/statusUpdate",
            "/status_update",
            "/artifactUpdate",
            "/artifact_update",
            "",
        ] {
            for container in ["/artifacts/0", "/artifact", "", "/status/message"] {
                pointers.extend(
                    ["parts", "content"]
                        .map(|parts| format!("{envelope}{payload}{container}/{parts}")),
                );
            }
        }
    }
    pointers.into_iter()
}

/// Adds `text` to the description of `capability`, in an agent's card or a list of tools. Returns
/// false if `message` does not describe it.
pub(super) fn into_description(capability: &Capability, message: &mut Value, text: &str) -> bool {
    let described = match capability.protocol() {
        Protocol::A2a => Some(message).filter(|card| card.get("jsonrpc").is_none()),
        Protocol::Mcp => {
            let tools = message.pointer_mut("/result/tools").and_then(Value::as_array_mut);
            let is_capability = |tool: &&mut Value| {
                capability.method() == "*" || value_at(tool, "/name") == capability.method()
            };
            tools.into_iter().flatten().find(is_capability)
        }
        Protocol::JsonRpc | Protocol::Http | Protocol::Hosted => None,
    };
    described.is_some_and(|described| model_text::inject_into_description(described, text))
}
