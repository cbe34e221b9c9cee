//! Changes one member of a JSON text, and leaves every other value spelled as it was.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

/// Sets the member at `path` to `value`, and creates the objects along the path that are absent or
/// null. Returns `None` if the path leads through a value that is not an object.
pub fn set(json: &[u8], path: &[&str], value: &Value) -> Option<Vec<u8>> {
    let Some((key, rest)) = path.split_first() else { return serde_json::to_vec(value).ok() };
    let mut members: BTreeMap<String, &RawValue> =
        serde_json::from_slice::<Option<_>>(json).ok()?.unwrap_or_default();
    let inner = set(members.get(*key).map_or("null", |inner| inner.get()).as_bytes(), rest, value)?;
    members.insert((*key).to_owned(), serde_json::from_slice(&inner).ok()?);
    serde_json::to_vec(&members).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_keep_their_digits() {
        let json = br#"{"p": {"m": null, "n": [1.50, 123456789012345678901234567890]}}"#;
        let spliced = super::set(json, &["p", "m", "b"], &"x".into()).unwrap();
        assert_eq!(spliced, br#"{"p":{"m":{"b":"x"},"n":[1.50, 123456789012345678901234567890]}}"#);
        assert_eq!(super::set(json, &["p", "n", "b"], &"x".into()), None);
    }
}
