//! What is a secret though nobody has said so: by its name, by its schema, or by its form.

use serde_json::Value;

/// A name is compared in lower case, without anything but letters and digits.
const ENDINGS: &[&str] = &[
    "password",
    "passwords",
    "passwd",
    "passphrase",
    "passcode",
    "secret",
    "secrets",
    "token",
    "apikey",
    "apikeys",
    "privatekey",
    "secretkey",
    "accesskey",
    "signingkey",
    "encryptionkey",
    "credential",
    "credentials",
    "authorization",
    "cookie",
    "connectionstring",
    "mnemonic",
    "seedphrase",
    "cardnumber",
    "securitycode",
    "密码",
    "密钥",
];
const WHOLE_NAMES: &[&str] =
    &["pwd", "pass", "pin", "otp", "totp", "cvv", "cvv2", "cvc", "ssn", "jwt", "bearer"];
/// What comes before `token` where that is a place in a list, or a currency.
const OTHER_TOKENS: &[&str] = &[
    "page",
    "next",
    "continuation",
    "cursor",
    "pagination",
    "sync",
    "progress",
    "max",
    "stop",
    "from",
    "to",
    "buy",
    "sell",
    "base",
    "quote",
    "input",
    "output",
];

/// The forms of widely used keys. `before` and `after` stay in the text.
pub(super) const KEY_PATTERNS: &[&str] = &[
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[A-Za-z0-9+/=\r\n]|\\n)*(?:-----END [A-Z ]*PRIVATE KEY-----)?",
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
    r"(?-u:\b)Bearer [A-Za-z0-9._~+/=-]{20,}",
    // The password in a URL.
    r"(?<before>://[A-Za-z0-9._~%-]*:)[!$-.0-9:-=A-Z^-~]+(?<after>@)",
];

pub(crate) fn is_secret_name(name: &str) -> bool {
    let name: String =
        name.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase()).collect();
    let is_other_token = |start: &str| {
        OTHER_TOKENS.contains(&start) || start.ends_with("page") || start.starts_with("next")
    };
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    WHOLE_NAMES.contains(&&*name)
        || ENDINGS.iter().any(|ending| stem.ends_with(ending))
            && !name.strip_suffix("token").is_some_and(is_other_token)
        || ["password", "passwd"].iter().any(|start| {
            matches!(name.strip_prefix(start), Some("confirm" | "confirmation" | "hash"))
        })
}

/// Whether the schema, or one of its alternatives or its items, is that of a secret.
pub(crate) fn is_marked(schema: &Value) -> bool {
    let branches = ["anyOf", "oneOf", "allOf"].map(|key| schema.get(key).and_then(Value::as_array));
    schema.get("writeOnly") == Some(&Value::Bool(true))
        || schema.get("format").is_some_and(|format| format == "password")
        || branches.into_iter().flatten().flatten().chain(schema.get("items")).any(is_marked)
}

/// The names of the members that a schema marks, at any depth.
pub(crate) fn marked_names(schema: &Value, names: &mut Vec<String>) {
    for (name, member) in schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    {
        if is_marked(member) && !names.contains(name) {
            names.push(name.clone());
        }
    }
    match schema {
        Value::Array(items) => items.iter().for_each(|item| marked_names(item, names)),
        Value::Object(members) => members.values().for_each(|member| marked_names(member, names)),
        _ => {}
    }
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
            "idempotency_key",
            "author",
            "password_policy",
        ] {
            assert!(!is_secret_name(name), "{name}");
        }
    }
}
