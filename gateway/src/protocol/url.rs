//! Paths, queries and forms, accepted only where every server reads them alike.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

use crate::refusal::Refusal;
use crate::text::quoted;

/// A form of this many fields is no ordinary call, and each field is compared with the others.
const MOST_FIELDS: usize = 1000;

/// `+` is escaped too, because some servers read it as a space even in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b':')
    .remove(b'@')
    .remove(b',')
    .remove(b'=')
    .remove(b'$');

/// The decoded segments of a path. Only the last may be empty.
pub(super) fn segments(path: &str) -> Result<Vec<String>, Refusal> {
    let refuse = |fault: &str| Refusal::bad_request(format!("the path is not canonical: {fault}"));
    if path.contains("//") {
        return Err(refuse("it has an empty segment"));
    }
    let segment = |raw: &str| {
        let text = decode(raw.as_bytes()).ok_or_else(|| refuse("it has a broken escape"))?;
        if escapes(raw.as_bytes())
            .flatten()
            .any(|b| b.is_ascii_alphanumeric() || b"-._~".contains(&b))
        {
            return Err(refuse("it escapes a character that needs no escape"));
        }
        if matches!(text.trim(), "." | "..") {
            return Err(refuse("it has a dot segment"));
        }
        // A server that decodes twice, or splits after decoding, would see another path.
        if text.contains(|c: char| c.is_control() || "/\\;%?#".contains(c)) {
            return Err(refuse("a segment holds a control character or one of / \\ ; % ? #"));
        }
        Ok(text)
    };
    path.strip_prefix('/').unwrap_or(path).split('/').map(segment).collect()
}

/// The one spelling of these segments.
pub(super) fn path(segments: &[String]) -> String {
    segments.iter().map(|segment| format!("/{}", utf8_percent_encode(segment, ESCAPED))).collect()
}

/// The names and values of a query or a form.
pub(super) fn fields(encoded: &[u8]) -> Result<Vec<(String, String)>, Refusal> {
    if encoded.contains(&b';') {
        return Err(Refusal::bad_request("write `;` as `%3B`: some servers split fields at it"));
    }
    let text = |raw: &[u8]| {
        let spaced: Vec<u8> = raw.iter().map(|b| if *b == b'+' { b' ' } else { *b }).collect();
        decode(&spaced).ok_or_else(|| Refusal::bad_request("a field is not percent-encoded UTF-8"))
    };
    let mut fields = Vec::new();
    for field in encoded.split(|byte| *byte == b'&').filter(|field| !field.is_empty()) {
        let mut parts = field.splitn(2, |byte| *byte == b'=');
        let name = text(parts.next().unwrap_or(b""))?;
        // Express, Rails and PHP read `a[]` and `a[b]` as `a`, and PHP drops leading spaces.
        if name.contains(|c: char| c == '[' || c == ' ' || c.is_control()) {
            return Err(Refusal::bad_request(format!("{} is not a plain name", quoted(&name))));
        }
        if fields.len() == MOST_FIELDS {
            return Err(Refusal::bad_request(format!("there are more than {MOST_FIELDS} fields")));
        }
        fields.push((name, text(parts.next().unwrap_or(b""))?));
    }
    Ok(fields)
}

fn decode(raw: &[u8]) -> Option<String> {
    if escapes(raw).any(|byte| byte.is_none()) {
        return None;
    }
    percent_decode(raw).decode_utf8().ok().map(Into::into)
}

/// The byte that each `%` stands for, or `None` where it stands for nothing.
fn escapes(raw: &[u8]) -> impl Iterator<Item = Option<u8>> {
    raw.split(|byte| *byte == b'%').skip(1).map(|rest| {
        let [high, low] = rest.first_chunk()?.map(|digit| char::from(digit).to_digit(16));
        u8::try_from(high? * 16 + low?).ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_canonical_paths_are_read() {
        let hostile = [
            "/a/../b",
            "/a/./b",
            "/a//b",
            "/a/%2e%2e/b",
            "/a%2Fb",
            "/a%5Cb",
            "/%61",
            "/a;x=1",
            "/a%00",
            "/a%252F",
            "/a%zz",
            "/a%ff",
            "/a%3Fb",
            "/..%20/b",
        ];
        for path in hostile {
            assert!(segments(path).is_err(), "{path}");
        }
        let read = segments("/users/a%40b.example/%E5%BA%93+1/").unwrap();
        assert_eq!(read, ["users", "a@b.example", "库+1", ""]);
        assert_eq!(path(&read), "/users/a@b.example/%E5%BA%93%2B1/");
    }

    #[test]
    fn only_plain_fields_are_read() {
        for query in ["a=1;b=2", "a[]=1", "a%5Bb%5D=1", "+a=1", "a=%ff", "a=%u0041"] {
            assert!(fields(query.as_bytes()).is_err(), "{query}");
        }
        let pairs = [("a", "x y+z=1"), ("b", "")].map(|(k, v)| (k.to_owned(), v.to_owned()));
        assert_eq!(fields(b"a=x+y%2Bz=1&&b").unwrap(), pairs);
    }
}
