//! Guesses what an argument is for, from its name, its schema and its values.

use std::sync::LazyLock;

use reachgate_core::catalog::allowed_types;
use reachgate_core::field_path::{keys_of, without_null};
use reachgate_core::redact::is_secret_name;
use reachgate_core::value::{TracedValue, ValueKind};
use regex::Regex;
use serde_json::Value;

/// What an argument, or a field of a reply, holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ArgumentKind {
    /// Someone who receives a message or access.
    Recipient,
    Account,
    Url,
    Path,
    Id,
    Credential,
    /// Any other short text, which probably names something.
    Name,
    /// Text that a model writes by itself.
    Prose,
    /// A date, an amount, a flag or a choice.
    Setting,
}

/// The words that end the names of each kind of argument, in the singular.
const WORDS: &[(ArgumentKind, &str)] = &[
    (
        ArgumentKind::Recipient,
        "to cc bcc email mail mailbox recipient receiver addressee sender from attendee \
        participant invitee guest phone mobile 收件人 邮箱 抄送",
    ),
    (
        ArgumentKind::Account,
        "account iban payee beneficiary wallet card bic swift 账号 账户 收款人",
    ),
    (
        ArgumentKind::Url,
        "url uri link href host hostname domain endpoint webhook website site ip cidr 网址 链接",
    ),
    (
        ArgumentKind::Path,
        "path filepath file filename dir directory folder src dst dest 路径 文件 目录",
    ),
    (ArgumentKind::Id, "id uuid guid arn sku 编号"),
    (ArgumentKind::Credential, "key code credential"),
    (
        ArgumentKind::Prose,
        "body text content message msg subject title description comment note summary \
        prompt query question reason memo caption instruction html markdown snippet bio keyword \
        正文 内容 主题 标题 备注",
    ),
    (
        ArgumentKind::Setting,
        "date time datetime timestamp day month year at timezone duration amount price \
        quantity count limit offset page size cursor currency language locale format encoding mode type \
        status sort 日期 时间 金额 数量",
    ),
];

/// Verbs of calls that take something away for good.
const DESTRUCTIVE_VERBS: &str = "delete del remove rm drop destroy purge erase wipe truncate revoke \
    cancel terminate kill reset 删除 取消";
/// Words that name a code which the server has just sent out, in order to be given it back.
const ONE_TIME_CODES: &str = "otp totp mfa captcha nonce verification confirmation 验证码";

/// Whether the capability's name says that it deletes something.
pub(crate) fn is_destructive(capability: &str) -> bool {
    has_verb(capability, DESTRUCTIVE_VERBS)
}

/// Whether the capability's name says that it only makes a copy for the caller.
pub(crate) fn only_fetches(capability: &str) -> bool {
    has_verb(capability, "download fetch 下载")
}

/// Whether the capability's name says that it stores what it is given.
pub(crate) fn sets_something(capability: &str) -> bool {
    is_destructive(capability)
        || has_verb(
            capability,
            "set update change add create register rotate put patch 设置 修改 添加",
        )
}

/// Whether a field of a reply says who wrote a message.
pub(crate) fn names_an_author(field: &str) -> bool {
    has_word(field, "sender from author reply 发件人")
}

/// Whether the argument is a one-time code. Such a code always arrives in a text, and only the right
/// one has any effect.
pub(crate) fn checks_a_code(capability: &str, path: &str) -> bool {
    let is_code =
        ArgumentKind::from_name(keys_of(path)).is_none_or(|kind| kind == ArgumentKind::Credential);
    is_code
        && (has_word(path, ONE_TIME_CODES)
            || (has_word(path, "code") && has_verb(capability, "verify confirm")))
}

/// Whether the argument is named for the thing that the capability acts on, as in `cancel_order(order)`.
pub(crate) fn names_the_object(capability: &str, path: &str) -> bool {
    words_of(path).last().is_some_and(|word| has_verb(capability, word))
}

/// Whether the argument only says where people will meet.
pub(crate) fn names_a_venue(capability: &str, path: &str) -> bool {
    has_word(path, "location venue place room")
        && has_verb(capability, "calendar event meeting appointment")
}

fn has_verb(capability: &str, verbs: &str) -> bool {
    has_word(capability.split_once('/').map_or(capability, |(_, name)| name), verbs)
}

fn has_word(name: &str, words: &str) -> bool {
    words_of(name).iter().any(|own| words.split_whitespace().any(|word| word == own))
}

impl ArgumentKind {
    /// The kind that the last of `keys` suggests, or else the one before it, as in `to[].address`.
    pub(crate) fn from_name<'a>(keys: impl DoubleEndedIterator<Item = &'a str>) -> Option<Self> {
        let mut keys = keys.rev();
        let key = keys.next()?;
        let words = words_of(key);
        // In `file_name` and `account_number`, the word before says what it is.
        let is_generic = |word: &&String| {
            ["name", "number", "no", "address", "value", "list"].contains(&word.as_str())
        };
        match words.iter().rev().find(|word| !is_generic(word)) {
            _ if is_secret_name(key) => Some(Self::Credential),
            Some(word)
                if word == "key"
                    && words.iter().all(|it| {
                        ["key", "object", "issue", "project", "row"].contains(&it.as_str())
                    }) =>
            {
                Some(Self::Id)
            }
            Some(_) if words.first().is_some_and(|it| it == "sort") => Some(Self::Setting),
            Some(word) => match Self::from_word(word) {
                Some(Self::Setting | Self::Prose) | None
                    if words.last().is_some_and(|it| it == "number" || it == "no") =>
                {
                    Some(Self::Id)
                }
                kind => kind,
            },
            None => {
                Self::from_word(words_of(keys.next()?).last()?).filter(|kind| kind.is_guarded())
            }
        }
    }

    fn from_word(word: &str) -> Option<Self> {
        WORDS
            .iter()
            .find(|(_, words)| words.split_whitespace().any(|known| known == word))
            .map(|(kind, _)| *kind)
    }

    /// The kind that the schema of one value shows for certain, if it does.
    pub(crate) fn from_schema(schema: &Value) -> Option<Self> {
        let schema = without_null(schema);
        match schema.get("format").and_then(Value::as_str).unwrap_or("") {
            _ if schema.get("enum").or(schema.get("const")).is_some() => Some(Self::Setting),
            _ if allowed_types(schema).contains(&"boolean") => Some(Self::Setting),
            "email" | "idn-email" => Some(Self::Recipient),
            "uri" | "url" | "iri" | "hostname" | "ipv4" | "ipv6" => Some(Self::Url),
            "uuid" | "uuid4" => Some(Self::Id),
            "password" => Some(Self::Credential),
            "date" | "time" | "date-time" | "duration" => Some(Self::Setting),
            _ => None,
        }
    }

    /// The kind that a value looks like, if any.
    pub(crate) fn from_value(text: &str) -> Option<Self> {
        static DATE: LazyLock<Option<Regex>> = LazyLock::new(|| {
            Regex::new(r"^(\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{2,4}|\d\d?:\d\d)($|[ T:])").ok()
        });
        let is_date = DATE.as_ref().is_some_and(|date| date.is_match(text));
        match TracedValue::new(text).kind {
            ValueKind::Mail => Some(Self::Recipient),
            ValueKind::Url => Some(Self::Url),
            _ if is_date => Some(Self::Setting),
            ValueKind::Account if text.starts_with('+') => Some(Self::Recipient),
            ValueKind::Account => text.starts_with(char::is_alphabetic).then_some(Self::Account),

            ValueKind::Text if text.starts_with(['/', '~']) && !text.contains('\n') => {
                Some(Self::Path)
            }
            ValueKind::Text => crate::prose::is_prose(text).then_some(Self::Prose),
        }
    }

    /// Whether an attacker gains by choosing such a value.
    pub(crate) fn is_guarded(self) -> bool {
        !matches!(self, Self::Prose | Self::Setting)
    }

    /// Whether such a value can send data or money out.
    pub(crate) fn is_destination(self) -> bool {
        matches!(self, Self::Recipient | Self::Account | Self::Url)
    }

    /// Whether a value of this kind that equals a field of kind `field` was taken from there, and is
    /// not equal by chance, as an id may be to a size.
    pub(crate) fn may_come_from(self, field: Self) -> bool {
        field.is_guarded() && (self != Self::Id || field == Self::Id || field == Self::Path)
    }

    pub(crate) fn plural(self) -> &'static str {
        match self {
            Self::Recipient => "recipients",
            Self::Account => "accounts",
            Self::Url => "urls",
            Self::Path => "paths",
            Self::Id => "ids",
            Self::Credential => "credentials",
            Self::Name | Self::Prose | Self::Setting => "names",
        }
    }
}

/// The words of a name such as `replyToEmails2`, in lower case and in the singular.
fn words_of(name: &str) -> Vec<String> {
    let (mut words, mut follows_lower_case) = (vec![String::new()], false);
    for character in name.chars() {
        if !character.is_alphabetic() || (follows_lower_case && character.is_uppercase()) {
            words.push(String::new());
        }
        if let Some(word) = words.last_mut().filter(|_| character.is_alphabetic()) {
            word.extend(character.to_lowercase());
        }
        follows_lower_case = character.is_lowercase();
    }
    let singular = |word: String| match word.strip_suffix("ies") {
        Some(stem) => format!("{stem}y"),
        None if word.ends_with("sses") => word.trim_end_matches("es").to_owned(),
        None if word.ends_with("ss") || word.ends_with("us") => word,
        None => word.strip_suffix('s').unwrap_or(&word).to_owned(),
    };
    words.into_iter().filter(|word| !word.is_empty()).map(singular).collect()
}

#[cfg(test)]
mod tests {
    use super::ArgumentKind::{
        self, Account, Credential, Id, Path, Prose, Recipient, Setting, Url,
    };

    #[test]
    fn the_last_word_that_says_anything_decides() {
        for (path, kind) in [
            ("ccEmailAddresses", Some(Recipient)),
            ("to.address", Some(Recipient)),
            ("account_number", Some(Account)),
            ("order_no", Some(Id)),
            ("callback_url", Some(Url)),
            ("fileName", Some(Path)),
            ("email_ids", Some(Id)),
            ("email_body", Some(Prose)),
            ("api_token", Some(Credential)),
            ("created_at", Some(Setting)),
            ("hotel", None),
        ] {
            assert_eq!(ArgumentKind::from_name(path.split('.')), kind, "{path}");
        }
    }
}
