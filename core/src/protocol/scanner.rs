//! Picks `id` and `method` out of a body as it streams past, however large or malformed.
//!
//! A JSON-RPC client waits for the response that bears its request's id, so a refusal without
//! one would hang it. Nothing found here is used to decide anything.

use serde_json::Value;

use super::envelope::MAX_ID_LEN;
use crate::json::Object;

/// Enough for a key and an id in which every byte is escaped.
const MAX_MEMBER_LEN: usize = 6 * MAX_ID_LEN + 64;

/// An incremental scanner for the top-level `id` and `method` of a JSON-RPC request.
#[derive(Default)]
pub struct EnvelopeScanner {
    pub id: Option<Value>,
    pub method: Option<String>,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The top-level `"key": value` being read, unless it has turned out too long or nested.
    member: Option<Vec<u8>>,
}

impl EnvelopeScanner {
    pub fn scan(body: &[u8]) -> Self {
        let mut scanner = Self::default();
        scanner.feed(body);
        scanner
    }

    /// Takes `id` and `method` from a body that has already been parsed.
    pub fn from_parsed(body: &Object) -> Self {
        Self::from_members(body.get("id"), body.get("method").and_then(Value::as_str))
    }

    pub(super) fn from_members(id: Option<&Value>, method: Option<&str>) -> Self {
        let id = id.filter(|id| id.is_string() || id.is_number()).cloned();
        Self { id, method: method.map(str::to_owned), ..Self::default() }
    }

    /// Scans the next chunk of the body.
    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.in_string {
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
                self.push_byte(byte);
                continue;
            }
            match byte {
                b'{' | b'[' => {
                    self.depth = self.depth.saturating_add(1);
                    self.member = (self.depth == 1 && byte == b'{').then(|| b"{".to_vec());
                }
                b'}' | b']' => {
                    self.finish_member();
                    self.depth = self.depth.saturating_sub(1);
                }
                b',' if self.depth == 1 => {
                    self.finish_member();
                    self.member = Some(b"{".to_vec());
                }
                _ if byte.is_ascii_whitespace() => {}
                _ => {
                    self.in_string = byte == b'"';
                    self.push_byte(byte);
                }
            }
        }
    }

    fn push_byte(&mut self, byte: u8) {
        match &mut self.member {
            Some(member) if member.len() < MAX_MEMBER_LEN => member.push(byte),
            too_long => *too_long = None,
        }
    }

    fn finish_member(&mut self) {
        let Some(mut member) = self.member.take() else { return };
        member.push(b'}');
        let Ok(mut object) = crate::json::parse_object(&member, 1) else { return };
        if let Some(id @ (Value::String(_) | Value::Number(_))) = object.remove("id") {
            self.id = Some(id);
        } else if let Some(Value::String(method)) = object.remove("method") {
            self.method = Some(method);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::EnvelopeScanner;

    #[test]
    fn the_id_is_found_after_decoys_in_any_chunking() {
        let body = br#"{"params": {"id": 1, "text": "\"id\": 2, } \\"}, "a": NaN, "a": [{"id": 3}],
            "method": "tools/call", "\u0069d" : "x, \"y\""}"#;
        for size in 1..body.len() {
            let mut scanner = EnvelopeScanner::default();
            body.chunks(size).for_each(|chunk| scanner.feed(chunk));
            assert_eq!(scanner.id, Some(json!("x, \"y\"")));
            assert_eq!(scanner.method.as_deref(), Some("tools/call"));
        }
    }

    #[test]
    fn a_batch_has_no_id() {
        let mut scanner = EnvelopeScanner::default();
        scanner.feed(br#"[{"id": 1}, {"id": 2}]"#);
        assert_eq!(scanner.id, None);
    }
}
