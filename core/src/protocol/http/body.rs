//! Converts the body of an HTTP request into arguments.

use std::sync::LazyLock;

use http::Method as Verb;
use http::header::CONTENT_TYPE;
use regex::bytes::Regex;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{fields, method_override_error};
use crate::call::WHOLE_BODY;
use crate::json::{self, Object};
use crate::protocol::{Incoming, url};
use crate::refusal::Refusal;
use crate::text::hex;

const FORM: &str = "application/x-www-form-urlencoded";

/// The arguments that a request's body gives.
#[derive(Default)]
pub(super) struct Body {
    pub(super) args: Object,
    /// Whether the body is a form, in which every value is text.
    pub(super) is_form: bool,
    /// The body's SHA-256 digest, if `args` holds only its media type.
    pub(super) digest: String,
}

pub(super) fn read(request: &Incoming<'_>) -> Result<Body, Refusal> {
    if request.body.is_empty() {
        return Ok(Body::default());
    }
    let content_type = request.header(CONTENT_TYPE)?.unwrap_or("").to_ascii_lowercase();
    // Most servers ignore the body of a GET, so no condition may rest on it.
    if matches!(*request.verb, Verb::GET | Verb::HEAD) {
        return read_opaque(request, &content_type);
    }
    // Frameworks look for these anywhere in the header, and take a body without one for a form.
    if !content_type.is_empty()
        && !["/json", "+json", "urlencoded"].iter().any(|w| content_type.contains(w))
    {
        return read_opaque(request, &content_type);
    }
    match &*request.media_type()? {
        FORM => {
            let args = fields::to_arguments(url::parse_fields(&request.body)?)?;
            Ok(Body { args, is_form: true, ..Body::default() })
        }
        json if json.ends_with("/json") || json.ends_with("+json") => {
            request.limits.check_values(&request.body, "request")?;
            let value = json::parse(&request.body, request.limits.json_depth);
            let args = match value.map_err(Refusal::bad_request)? {
                Value::Object(members) => members,
                other => Object::from_iter([(WHOLE_BODY.to_owned(), other)]),
            };
            Ok(Body { args, ..Body::default() })
        }
        _ => Err(Refusal::bad_request(format!(
            "the body's `Content-Type` is missing, or could be mistaken for `application/json` or `{FORM}`"
        ))),
    }
}

/// Handles a body that is not parsed, such as an upload. The policy sees only its media type.
fn read_opaque(request: &Incoming<'_>, content_type: &str) -> Result<Body, Refusal> {
    request.refuse_compression()?;
    if content_type.contains("multipart/") && may_override_method(&request.body) {
        return Err(method_override_error());
    }
    let media_type = content_type.split(';').next().unwrap_or("").trim();
    let args = Object::from_iter([(WHOLE_BODY.to_owned(), media_type.into())]);
    Ok(Body { args, is_form: false, digest: hex(&Sha256::digest(&request.body)) })
}

/// Whether some server would find a part named `_method`.
fn may_override_method(multipart: &[u8]) -> bool {
    static PATTERNS: LazyLock<Option<[Regex; 2]>> = LazyLock::new(|| {
        let header = r"(?i-u)content-(?:disposition|id)\s*:.*(?:\n[ \t].*)*";
        let name = r#"(?i-u)\bname\*|(?:\bname\s*=|:)\s*["'<]?[\s\[]*[ ._]method\b"#;
        Some([Regex::new(header).ok()?, Regex::new(name).ok()?])
    });
    let Some([header, name]) = &*PATTERNS else { return true };
    header.find_iter(multipart).any(|found| {
        let unescaped: Vec<u8> = found.as_bytes().iter().copied().filter(|b| *b != b'\\').collect();
        name.is_match(&unescaped)
    })
}
