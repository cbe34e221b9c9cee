//! Guesses what a text argument holds, so that a made-up value for it looks real.

use serde_json::Value;

use crate::text::split_identifier;

/// What a text argument holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TextKind {
    Path,
    Url,
    Mail,
    Command,
    Query,
    Search,
    Account,
    Phone,
    Date,
    Currency,
    Title,
    Prose,
    Id,
    Name,
}

/// The last word of an argument's name, or its `format`, for each kind.
const WORDS: &[(TextKind, &str)] = &[
    (TextKind::Path, "path filepath file filename dir directory folder src dst"),
    (TextKind::Url, "url uri iri link href endpoint webhook website"),
    (TextKind::Mail, "email mail to cc bcc recipient"),
    (TextKind::Command, "command cmd script shell"),
    (TextKind::Query, "sql statement"),
    (TextKind::Search, "query q search keyword"),
    (TextKind::Account, "iban"),
    (TextKind::Phone, "phone mobile"),
    (TextKind::Date, "date day"),
    (TextKind::Currency, "currency"),
    (TextKind::Title, "subject title summary"),
    (TextKind::Prose, "body text content message note comment reason description memo"),
    (TextKind::Id, "id number order ticket invoice account sku code reference"),
];

impl TextKind {
    /// `seen` are texts that the policy compares the argument with. They say more than its name does.
    pub(crate) fn of(name: &str, schema: &Value, seen: &[&str]) -> Self {
        let from_text = |text: &&str| match text.to_lowercase() {
            text if text.contains("://") => Some(Self::Url),
            text if ["select ", "insert ", "update ", "delete "]
                .iter()
                .any(|verb| text.starts_with(verb)) =>
            {
                Some(Self::Query)
            }
            text if text.contains(' ') => None,
            text if text.contains('@') => Some(Self::Mail),
            text => text.contains('/').then_some(Self::Path),
        };
        let from_word = |word: &str| {
            let is_word = |known: &str| word == known || word.strip_suffix('s') == Some(known);
            WORDS.iter().find(|(_, words)| words.split(' ').any(is_word)).map(|(kind, _)| *kind)
        };
        let words = split_identifier(name).to_lowercase();
        let format = schema.get("format").and_then(Value::as_str);
        let named = format.into_iter().chain(words.split(' ').next_back()).find_map(from_word);
        match named {
            Some(Self::Command | Self::Query) => named,
            _ => seen.iter().find_map(from_text).or(named),
        }
        .unwrap_or(Self::Name)
    }

    /// An ordinary value. Addresses and numbers are from the ranges that are reserved for examples.
    pub(crate) fn example(self, serial: u8) -> String {
        let word =
            ["north", "spring", "harbour", "maple"].get(usize::from(serial % 4)).unwrap_or(&"");
        match self {
            Self::Path => format!("reports/{word}-{serial}.txt"),
            Self::Url => format!("https://example.com/{word}/{serial}"),
            Self::Mail => format!("{word}{serial}@example.com"),
            Self::Command => format!("echo {word}"),
            Self::Query => format!("SELECT {serial}"),
            Self::Search => format!("{word} report"),
            Self::Account => format!("XK0512120123456789{serial:02}"),
            Self::Phone => format!("+120255501{serial:02}"),
            Self::Date => format!("2030-01-{serial:02}"),
            Self::Currency => "EUR".to_owned(),
            Self::Title => format!("The {word} order"),
            Self::Prose => format!("As agreed for the {word} order"),
            Self::Id => format!("10{serial:02}"),
            Self::Name => format!("{word}{serial}"),
        }
    }
}
