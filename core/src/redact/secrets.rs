//! Recognizes secrets that are not configured as such, by their name, their schema or their format.

use std::sync::LazyLock;

use serde_json::Value;

use crate::fast_hash::FastSet;
use crate::json::Object;
use crate::text::fold_key;

/// Stands for every argument, if a schema marks those that it does not name.
const ANY_NAME: &str = "*";
/// How many parts of a schema are read for one property. A schema may refer to itself.
const MAX_STEPS: usize = 500;
/// The limit for one schema. Each key of each call is compared with all of these names.
const MAX_MARKED_NAMES: usize = 256;
/// A name with one of these suffixes names a secret, whatever its case and punctuation.
const SECRET_SUFFIXES: &str = "password passwords passwd passphrase passcode secret secrets token apikey \
    apikeys privatekey secretkey accesskey signingkey encryptionkey sshkey appkey masterkey accountkey \
    credential credentials authorization cookie connectionstring mnemonic seedphrase cardnumber \
    securitycode pincode otpcode secretvalue secretstring passwordconfirm passwordconfirmation \
    passwordhash passwordrepeat passwordagain passwordnew passwordold 密码 密钥";
/// These count only as a word of their own, so that `spin` and `compass` do not.
const SECRET_WORDS: &str = "pwd pass pin otp totp cvv cvc ssn jwt bearer auth";
/// Words that, before `token`, make it a pagination cursor or a currency and not a secret.
const NON_SECRET_TOKEN_KINDS: &str = "page next continuation cursor pagination sync progress max stop from to buy sell base quote input output";

/// The format of a chain token.
pub(crate) const CHAIN_TOKEN_PATTERN: &str = r"rg1\.[A-Za-z0-9_-]{54}";

/// The formats of widely used keys. The groups that [`REPLACEMENT`] names stay in the text.
pub(super) const KEY_PATTERNS: &[&str] = &[
    CHAIN_TOKEN_PATTERN,
    // A JWT.
    r"eyJ[A-Za-z0-9_-]+\.eyJ[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+",
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:(?s:.)*?-----END [A-Z ]*-----|(?:[A-Za-z0-9+/=\r\n]|\\n)*)",
    // OpenAI and Anthropic, Stripe, GitHub, GitLab, Slack, AWS, Google, Hugging Face, npm, SendGrid.
    r"(?-u:\b)sk-(?:(?:proj|ant|svcacct|admin|or)-[A-Za-z0-9_-]{20,}|[A-Za-z0-9]{20,})",
    r"(?-u:\b)(?:[sr]k_(?:live|test)|whsec)_[A-Za-z0-9]{16,}",
    r"(?-u:\b)(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_[A-Za-z0-9_]{30,})",
    r"(?-u:\b)glpat-[A-Za-z0-9_-]{20,}",
    r"(?-u:\b)(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{10,}",
    r"(?-u:\b)A[KS]IA[A-Z0-9]{16}(?-u:\b)",
    r"(?-u:\b)(?:AIza[A-Za-z0-9_-]{35}|ya29\.[A-Za-z0-9_-]{20,})",
    r"(?-u:\b)(?:hf|npm)_[A-Za-z0-9]{30,}",
    r"(?-u:\b)SG\.[A-Za-z0-9_-]{20,}\.[A-Za-z0-9_-]{20,}",
    r"(?-u:\b)(?:Bearer [A-Za-z0-9._~+/=-]{20,}|(?i-u:authorization: (?:basic|bearer)) [A-Za-z0-9._~+/=-]+)",
    // The password in a URL, and a secret's name and value in a query, a command or JSON.
    r"(?<user>://[A-Za-z0-9._~%@-]*:)[!#-.0-9:-=A-Z^-~]+(?<at>@)",
    r#"(?<name>(?i-u:passw(?:or)?d|[;?&]pwd|secret|(?:api|access|secret)[_-]?key|(?:access|auth|refresh)_token|[?&]token)=)[^\s&;"'\\=$`][^\s&;"'\\]*"#,
    r#"(?<flag>(?i-u:--(?:password|api-key|token) |x-api-key: ))[^\s"'\\$`-][^\s"'\\]*"#,
    r#"(?<key>(?i-u:passw(?:or)?d|secret|api[_-]?key|(?:access|auth|refresh)_?token)"\s*:\s*")(?:[^"\\]|\\.)+"#,
];
/// The text that replaces a match.
pub(super) const REPLACEMENT: &str = "${user}${name}${flag}${key}[secret]${at}";

/// Whether an argument with this name usually holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    static SUFFIXES: LazyLock<Vec<&str>> =
        LazyLock::new(|| SECRET_SUFFIXES.split_whitespace().collect());
    static ENDINGS: LazyLock<FastSet<[u8; 2]>> = LazyLock::new(|| {
        let words = SUFFIXES.iter().copied().chain(SECRET_WORDS.split(' '));
        words.filter_map(|word| word.as_bytes().last_chunk().copied()).collect()
    });
    // This runs for every key of every call, and the last two letters rule out most names.
    if let Some(ending) = name.as_bytes().last_chunk()
        && ending.iter().all(u8::is_ascii_lowercase)
        && !ENDINGS.contains(ending)
    {
        return false;
    }
    // In `pin_13` the number says which one, and in `cvv2` it is part of the word.
    let is_numbered = name.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with(['_', '-']);
    let name = name.trim_end_matches(|c: char| !c.is_alphabetic());
    let letters: String =
        name.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase()).collect();
    let ends_in_one_of = |name: &str, words: &str| {
        let word = last_word(name);
        words
            .as_bytes()
            .split(|byte| *byte == b' ')
            .any(|known| known.eq_ignore_ascii_case(word.as_bytes()))
    };
    let before_token = || name.get(..name.len().saturating_sub("token".len())).unwrap_or("");
    let is_cursor = || {
        let after_next = name.strip_prefix("next").or(name.strip_prefix("Next"));
        let is_next =
            after_next.is_some_and(|it| !it.starts_with(char::is_lowercase) || it == "pagetoken");
        is_next && !letters.contains("auth") && !letters.contains("access")
    };
    match SUFFIXES.iter().find(|suffix| letters.ends_with(**suffix)) {
        Some(&"token") if is_cursor() => false,
        Some(&"token") => !ends_in_one_of(before_token(), NON_SECRET_TOKEN_KINDS),
        Some(_) => true,
        None => !is_numbered && ends_in_one_of(name, SECRET_WORDS),
    }
}

/// The last word of a `snake_case`, `camelCase` or `UPPER-CASE` name.
fn last_word(name: &str) -> &str {
    let is_letter = |c: char| c.is_ascii_alphabetic();
    let word =
        name.trim_end_matches(|c| !is_letter(c)).rsplit(|c| !is_letter(c)).next().unwrap_or("");
    let mut pairs = word.as_bytes().windows(2);
    let boundary = pairs.rposition(|pair| matches!(pair, [b'a'..=b'z', b'A'..=b'Z']));
    word.get(boundary.map_or(0, |position| position + 1)..).unwrap_or(word)
}

/// Whether the object is like `{name: PASSWORD, value: ...}`, as lists of headers and variables have.
pub(super) fn is_secret_pair(object: &Object, should_redact: impl Fn(&str) -> bool) -> bool {
    let name = |key: &str| object.get(key).and_then(Value::as_str);
    // A caller must not be able to hide an amount by paying for an "Annual Pass".
    let name = name("value").and(name("name").or(name("key")));
    name.is_some_and(|name| !name.contains(char::is_whitespace) && should_redact(name))
}

/// Whether the schema marks the value as secret, or marks its alternatives, items or unnamed members.
pub fn is_marked_secret(schema: &Value) -> bool {
    is_marked_in(schema, schema, &mut { MAX_STEPS })
}

fn is_marked_in(schema: &Value, root: &Value, steps_left: &mut usize) -> bool {
    let Some(left) = steps_left.checked_sub(1) else { return false };
    *steps_left = left;
    let lists = ["anyOf", "oneOf", "allOf", "prefixItems", "items"];
    let listed = lists.iter().filter_map(|key| schema.get(key)?.as_array()).flatten();
    let by_pattern = schema.get("patternProperties").and_then(Value::as_object).into_iter();
    let reference = schema.get("$ref").and_then(Value::as_str);
    let mut inner = listed
        .chain(["items", "additionalProperties"].iter().filter_map(|key| schema.get(key)))
        .chain(by_pattern.flat_map(Object::values))
        .chain(reference.and_then(|it| root.pointer(it.strip_prefix('#')?)));
    schema.get("writeOnly") == Some(&Value::Bool(true))
        || schema.get("format").is_some_and(|format| format == "password")
        || inner.any(|it| is_marked_in(it, root, steps_left))
}

/// Adds to `names` the properties that a schema marks as secret, at any depth.
pub(crate) fn collect_secret_names(schema: &Value, names: &mut Vec<String>) {
    names.extend(is_marked_secret(schema).then(|| ANY_NAME.to_owned()));
    collect_marked(schema, schema, names);
}

/// Whether `key` is among the names that [`collect_secret_names`] gave.
pub fn is_marked(names: &[String], key: &str) -> bool {
    names.iter().any(|name| name == ANY_NAME || fold_key(name) == fold_key(key))
}

fn collect_marked(schema: &Value, root: &Value, names: &mut Vec<String>) {
    for (name, member) in schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    {
        if names.len() < MAX_MARKED_NAMES
            && is_marked_in(member, root, &mut { MAX_STEPS })
            && !names.contains(name)
        {
            names.push(name.clone());
        }
    }
    match schema {
        Value::Array(items) => items.iter().for_each(|item| collect_marked(item, root, names)),
        Value::Object(members) => members.values().for_each(|it| collect_marked(it, root, names)),
        _ => {}
    }
}

/// Whether a word of a command line may hold a secret, to judge by its form and by the word before it.
pub fn is_secret_word(previous: &str, word: &str) -> bool {
    let names_a_secret = |name: &str| {
        let name = name.trim_start_matches('-');
        is_secret_name(name) || ["key", "pat", "pwd"].iter().any(|it| it.eq_ignore_ascii_case(name))
    };
    let follows_flag = previous.starts_with('-')
        && !previous.contains('=')
        && !word.starts_with('-')
        && names_a_secret(previous);
    // A connection string or a shell's line has several assignments.
    let mut assignments =
        word.split([';', '&', ',', ' ']).filter_map(|part| part.split_once(['=', ':']));
    let is_assigned = assignments.any(|(name, _)| names_a_secret(name));
    let has_credentials = word.split_once("://").is_some_and(|(_, rest)| {
        rest.contains('?')
            || rest.split('/').next().is_some_and(|authority| authority.contains('@'))
    });
    let is_random = |run: &str| {
        run.len() >= 20
            && run.bytes().filter(u8::is_ascii_digit).count() >= 2
            && run.bytes().any(|it| it.is_ascii_alphabetic())
    };
    let has_token = !std::path::Path::new(word).is_absolute()
        && word.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).any(is_random);
    follows_flag || is_assigned || has_credentials || has_token
}

#[cfg(test)]
mod tests {
    use super::is_secret_name;

    #[test]
    fn the_usual_names_of_secrets_are_told_from_their_neighbours() {
        for name in [
            "password",
            "newPassword",
            "password2",
            "password_confirmation",
            "X-API-Key",
            "api_key",
            "client_secret",
            "github_token",
            "token",
            "AWS_SECRET_ACCESS_KEY",
            "PIN",
            "登录密码",
            "db_pass",
            "userPwd",
            "cvv2",
            "next_auth_token",
            "statuspage_token",
            "nextcloud_token",
        ] {
            assert!(is_secret_name(name), "{name}");
        }
        for name in [
            "key",
            "max_tokens",
            "nextPageToken",
            "page_token",
            "sell_token",
            "secret_name",
            "shipping",
            "spin",
            "compass",
            "oauth",
            "NextToken",
            "nextForwardToken",
            "nextpagetoken",
            "pin_13",
            "idempotency_key",
            "author",
            "password_policy",
        ] {
            assert!(!is_secret_name(name), "{name}");
        }
    }
}

#[test]
fn secrets_in_a_command_line_are_told_from_ordinary_words() {
    for (previous, word) in [
        ("--api-key", "abc"),
        ("", "--token=abc"),
        ("-e", "GITHUB_TOKEN=abc"),
        ("--header", "Authorization: Bearer abc"),
        ("", "postgresql://app:abc@db/shop"),
        ("", "https://example.com/s/4fA9c81bE07d4c55a1e2/mcp"),
    ] {
        assert!(is_secret_word(previous, word), "{word}");
    }
    for word in [
        "-y",
        "@modelcontextprotocol/server-filesystem@2025.8.21",
        "mcp-server-git",
        "/srv/data",
        "https://example.com/mcp",
    ] {
        assert!(!is_secret_word("--repository", word), "{word}");
    }
}

#[test]
fn a_mark_counts_behind_references_and_for_unnamed_arguments() {
    let marked = |mut schema: Value, key: &str| {
        schema["$defs"] = serde_json::json!({"s": {"writeOnly": true}, "loop": {"items": {"$ref": "#/$defs/loop"}}});
        let mut names = Vec::new();
        collect_secret_names(&schema, &mut names);
        is_marked(&names, key)
    };
    for (member, is_secret) in [
        (r##"{"anyOf": [{"items": {"$ref": "#/$defs/s"}}]}"##, true),
        (r##"{"additionalProperties": {"$ref": "#/$defs/s"}}"##, true),
        (r##"{"$ref": "#/$defs/loop"}"##, false),
    ] {
        let member: Value = member.parse().unwrap();
        assert_eq!(
            marked(serde_json::json!({"properties": {"a": member}}), "a"),
            is_secret,
            "{member}"
        );
        assert_eq!(marked(member, "unnamed"), is_secret);
    }
}
