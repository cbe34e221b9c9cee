//! The other forms in which a server could read what a caller sends. A value that was sent in one of
//! them must not come back as trusted.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use regex::{Captures, Regex};

use super::fields::walk_text;
use crate::field_path::{for_each_key, is_field_name};
use crate::json::Object;
use crate::text::to_nfkc;

/// A shorter run of base64 or hex digits is more likely a word than an encoded address.
const MIN_ENCODED_LEN: usize = 12;

/// Calls `found` with each key that may hold data. The flag is false for a key that looks like the name of
/// a field, of which only the decodings count.
pub(super) fn for_each_data_key(args: &Object, found: &mut dyn FnMut(&str, bool)) {
    for (name, value) in args {
        // Below the top, even a plain word may be data, as in `{"members": {"eve": "admin"}}`.
        for_each_key(value, &mut |key| found(key, true));
        // Base64 can look like the name of a field.
        let is_data = !is_field_name(name);
        if is_data || name.len() >= MIN_ENCODED_LEN {
            found(name, is_data);
        }
    }
}

/// The stretches of text in a body, which may be binary.
pub(super) fn texts_in(body: &[u8]) -> impl Iterator<Item = &str> {
    let is_text = |chunk: &&str| chunk.len() >= MIN_ENCODED_LEN || chunk.len() == body.len();
    body.utf8_chunks().map(|chunk| chunk.valid()).filter(is_text)
}

/// Calls `found` with each other text that a server could make of this one.
pub(super) fn for_each_decoding(text: &str, found: &mut dyn FnMut(&str)) {
    // Without an early exit, the compiler tests many bytes at once.
    let is_escape = |byte| matches!(byte, b'%' | b'\\' | b'&' | b'=' | 0x80..);
    if text.bytes().fold(false, |found, byte| found | is_escape(byte)) {
        let decoded = unescape(&unescape(text));
        if decoded != text {
            found(&decoded);
        }
    }
    walk_text(text, &mut |_, field| {
        found(field);
        true
    });
    for run in encoded_runs(text.as_bytes()) {
        let base64 = STANDARD_NO_PAD.decode(run).or_else(|_| URL_SAFE_NO_PAD.decode(run)).ok();
        for decoded in [base64, from_hex(run)]
            .into_iter()
            .flatten()
            .filter_map(|it| String::from_utf8(it).ok())
        {
            found(&decoded);
        }
    }
    if !text.contains(' ') && text.contains(['.', '@']) {
        normal_forms(text).into_iter().flatten().for_each(|form| found(&form));
    }
}

/// Each run of base64 digits that is long enough. It is looked for from its end, so that most of the
/// bytes of prose are skipped.
fn encoded_runs(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_break =
        |byte: &u8| !byte.is_ascii_alphanumeric() && !matches!(byte, b'+' | b'/' | b'-' | b'_');
    std::iter::from_fn(move || {
        while let Some(last) = rest.get(..MIN_ENCODED_LEN)?.iter().rposition(is_break) {
            rest = rest.get(last + 1..)?;
        }
        rest.split_off(..rest.iter().position(is_break).unwrap_or(rest.len()))
    })
}

/// What a server may make of a path or an address: no dot segments, no tag, and an ASCII domain.
fn normal_forms(text: &str) -> [Option<String>; 3] {
    let resolved = || {
        let base = url::Url::parse("file:///").ok()?;
        Some(base.join(text).ok()?.as_str().trim_start_matches("file://").to_owned())
    };
    let untagged = || Some(format!("{}@{}", text.split_once('+')?.0, text.rsplit_once('@')?.1));
    let in_ascii = || {
        let (local, domain) = text.rsplit_once('@').unwrap_or(("", text));
        Some(format!("{local}@{}", url::Host::parse(domain).ok()?))
    };
    [
        text.contains("/..").then(resolved).flatten(),
        untagged(),
        (!text.is_ascii() && text.contains('.')).then(in_ascii).flatten(),
    ]
}

fn from_hex(digits: &[u8]) -> Option<Vec<u8>> {
    let byte = |pair: &[u8]| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok();
    digits.chunks(2).map(byte).collect()
}

/// Decodes the escapes of URLs, JSON, HTML and mail, and normalizes Unicode.
fn unescape(text: &str) -> String {
    static ESCAPE: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"\\u([0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})|&#[xX]([0-9a-fA-F]{1,6});|&#([0-9]{1,7});|=([0-9A-F]{2})").ok()
    });
    let text = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
    let Some(escape) = ESCAPE.as_ref() else { return text.into_owned() };
    let decoded = escape.replace_all(&text, |found: &Captures<'_>| {
        let digits = found.iter().skip(1).flatten().next().map_or("", |digits| digits.as_str());
        let code = u32::from_str_radix(digits, if found.get(4).is_some() { 10 } else { 16 });
        code.ok().and_then(char::from_u32).map(String::from).unwrap_or_default()
    });
    to_nfkc(&decoded).into_owned()
}
