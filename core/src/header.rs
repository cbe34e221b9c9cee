//! Reads a request header so that the gateway and an upstream cannot see different values.

use http::HeaderMap;
use http::header::{AsHeaderName, CONTENT_TYPE};

/// The value of a header that may be given once, or why it is ambiguous.
pub fn single_value(
    headers: &HeaderMap,
    name: impl AsHeaderName + AsRef<str> + Clone,
) -> Result<Option<&str>, String> {
    let mut values = headers.get_all(name.clone()).iter();
    match (values.next().map(|value| value.to_str()), values.next()) {
        (None, _) => Ok(None),
        (Some(Ok(value)), None) => Ok(Some(value)),
        _ => Err(format!("`{}` must be given once, in ASCII", name.as_ref())),
    }
}

/// The media type in a reply's `Content-Type`, without its parameters.
pub fn media_type(headers: &HeaderMap) -> &str {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let text = content_type.unwrap_or("");
    let end = memchr::memchr2(b';', b',', text.as_bytes());
    end.and_then(|end| text.get(..end)).unwrap_or(text).trim_ascii()
}
