//! Removes the client capabilities that a server may not use from what the client advertises.
//!
//! A server may fail if it is offered `roots` and then refused when it asks for them. If it is
//! never offered them, it uses its fallback for clients without roots.

use bytes::Bytes;
use serde_json::Value;

use crate::protocol::envelope::Envelope;
use crate::protocol::splice;

const META_KEY: &str = "io.modelcontextprotocol/clientCapabilities";
const KINDS: [&str; 3] = ["sampling", "elicitation", "roots"];

/// Returns the body without the client capabilities that are not `allowed`, or `None` if there are
/// none to remove.
pub(super) fn strip_disallowed(
    body: &[u8],
    envelope: &Envelope,
    allowed: &[&str],
) -> Option<Bytes> {
    let (path, advertised): (&[&str], _) = match envelope.method.as_str() {
        "initialize" => (&["params", "capabilities"], envelope.params.get("capabilities")?),
        _ => (&["params", "_meta", META_KEY], envelope.params.get("_meta")?.get(META_KEY)?),
    };
    let mut kept = advertised.clone();
    retain_allowed(&mut kept, allowed);
    if kept == *advertised {
        return None;
    }
    splice::set(body, path, &kept).map(Bytes::from)
}

pub fn retain_allowed(capabilities: &mut Value, allowed: &[&str]) {
    for pointer in ["", "/tasks/requests"] {
        if let Some(Value::Object(members)) = capabilities.pointer_mut(pointer) {
            members.retain(|name, _| {
                !KINDS.contains(&name.as_str()) || allowed.contains(&name.as_str())
            });
        }
    }
}
