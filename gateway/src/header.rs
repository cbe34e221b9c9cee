//! Reading a request header so that the gateway and an upstream cannot take different values.

use http::HeaderMap;

/// The value of a header that may be given once, or why it is ambiguous.
pub(crate) fn single<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>, String> {
    let mut values = headers.get_all(name).iter();
    match (values.next().map(|value| value.to_str()), values.next()) {
        (None, _) => Ok(None),
        (Some(Ok(value)), None) => Ok(Some(value)),
        _ => Err(format!("`{name}` must be given once, in ASCII")),
    }
}
