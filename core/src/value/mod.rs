//! A value whose source is wanted, and the spellings that count as the same value.

mod mention;
mod pattern;

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use serde_json::Value;

pub use self::pattern::ValuePattern;
use crate::destination::{
    is_host_name, mail_domain, split_authority, strip_prefix_in_any_case, strip_scheme,
};
use crate::json::to_text;

/// A bare name that ends in one of these is a file, although some are top-level domains too.
const FILE_EXTENSIONS: &str = "txt md rst pdf doc docx xls xlsx ppt pptx csv tsv json yaml yml toml \
    xml html htm css js ts py rb rs go java sh sql log ini conf cfg env bak zip tar gz png jpg jpeg \
    gif svg mov exe";
const MIN_ACCOUNT_DIGITS: usize = 8;
/// A date has fewer digits.
const PHONE_DIGITS: RangeInclusive<usize> = 9..=16;
const MAX_ACCOUNT_LEN: usize = 50;

/// What a value looks like. That decides which differences in its spelling are ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ValueKind {
    /// Case is ignored.
    Mail,
    /// A URL or a host. The scheme, `www.`, a final slash and the case of the host are ignored.
    Url,
    /// An account, card or phone number. Spaces and case are ignored, and so are a phone number's marks.
    Account,
    /// Any other text, or a number. Only space around it, and a folder's final slash, are ignored.
    Text,
}

/// A value in the one spelling in which values are compared.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TracedValue {
    pub kind: ValueKind,
    pub canonical: String,
}

impl TracedValue {
    pub fn new(text: &str) -> Self {
        let text = text.trim();
        let (kind, canonical) = if mail_domain(text).is_some() {
            (ValueKind::Mail, text.to_ascii_lowercase())
        } else if let Some(url) = canonical_url(text) {
            (ValueKind::Url, url)
        } else if let Some(number) = canonical_account(text) {
            (ValueKind::Account, number)
        } else {
            (ValueKind::Text, without_final_slash(text).to_owned())
        };
        Self { kind, canonical }
    }

    /// Whether `text` as a whole is this value.
    pub fn equals(&self, text: &str) -> bool {
        match self.kind {
            ValueKind::Text => without_final_slash(text.trim()) == self.canonical,
            // No other spelling is much longer.
            _ => text.trim().len() <= 2 * self.canonical.len() + 16 && Self::new(text) == *self,
        }
    }

    /// Whether the value stands in `text` as a whole word or phrase.
    pub fn is_mentioned_in(&self, text: &str) -> bool {
        mention::is_mentioned(self, text)
    }

    /// Whether `text` has the value's letters and digits in a row, however it is spelled.
    pub fn is_contained_in(&self, text: &str) -> bool {
        let own = letters_of(&self.canonical);
        !own.is_empty() && letters_of(text).contains(&own)
    }
}

/// Visits the values in one leaf of the arguments, with their places. An empty text has none, and a text
/// that lists mail addresses has one for each address.
pub fn for_each_value(place: &str, leaf: &Value, visit: &mut dyn FnMut(&str, &str)) {
    let text = leaf.as_str().map_or_else(|| Cow::Owned(to_text(leaf)), Cow::Borrowed);
    let parts = || {
        text.split([',', ';'])
            .map(|part| without_display_name(part.trim()))
            .filter(|part| !part.is_empty())
    };
    if text.contains('@')
        && parts().nth(1).is_some()
        && parts().all(|part| mail_domain(part).is_some())
    {
        parts().enumerate().for_each(|(index, part)| visit(&format!("{place}[{index}]"), part));
    } else if !text.trim().is_empty() {
        visit(place, without_display_name(&text));
    }
}

fn without_final_slash(text: &str) -> &str {
    text.strip_suffix('/')
        .filter(|folder| folder.starts_with('/') && !folder.ends_with('/'))
        .unwrap_or(text)
}

/// The address in `Ann Lee <ann@shop.example>`, if a server could find no other there.
fn without_display_name(text: &str) -> &str {
    let named = text.trim().strip_suffix('>').and_then(|text| text.split_once('<'));
    let is_plain = |name: &str| name.chars().all(|c| c.is_alphanumeric() || " '-".contains(c));
    named
        .filter(|(name, address)| is_plain(name) && mail_domain(address).is_some())
        .map_or(text, |(_, address)| address)
}

fn canonical_url(text: &str) -> Option<String> {
    let without_scheme = strip_scheme(text);
    let (authority, rest) = split_authority(without_scheme.unwrap_or(text));
    let host = crate::url::strip_port(authority);
    if !is_host_name(host) || text.contains(char::is_whitespace) {
        return None;
    }
    let without_www = strip_prefix_in_any_case(authority, "www.").filter(|it| it.contains('.'));
    let is_domain = |(_, last): (&str, &str)| {
        let is_extension = || FILE_EXTENSIONS.split(' ').any(|it| it.eq_ignore_ascii_case(last));
        last.len() >= 2
            && last.bytes().all(|byte| byte.is_ascii_alphabetic())
            && (without_www.is_some() || !is_extension())
    };
    if without_scheme.is_none() && !host.rsplit_once('.').is_some_and(is_domain) {
        return None;
    }
    let authority = without_www.unwrap_or(authority).to_ascii_lowercase();
    Some(authority + rest.strip_suffix('/').unwrap_or(rest))
}

fn canonical_account(text: &str) -> Option<String> {
    if text.len() > MAX_ACCOUNT_LEN {
        return None;
    }
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    if digits < MIN_ACCOUNT_DIGITS {
        return None;
    }
    let compact = text.replace(mention::GROUP_SPACES, "");
    let phone = compact.replace(mention::PHONE_MARKS, "");
    let phone_digits = phone.strip_prefix('+').unwrap_or(&phone);
    if PHONE_DIGITS.contains(&phone_digits.len())
        && phone_digits.bytes().all(|byte| byte.is_ascii_digit())
        && !text.starts_with('-')
    {
        return Some(phone);
    }
    // Only digits, or an IBAN's country and check digits first. Other ids may depend on case.
    let is_iban = matches!(compact.as_bytes(), [a, b, c, d, ..]
        if a.is_ascii_alphabetic() && b.is_ascii_alphabetic() && c.is_ascii_digit() && d.is_ascii_digit());

    let fits = if is_iban { 3 * digits >= 2 * compact.len() } else { digits == compact.len() };
    (fits && compact.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        .then(|| compact.to_ascii_uppercase())
}

/// The letters and digits of `text`, in lower case.
pub(crate) fn letters_of(text: &str) -> String {
    let mut letters = Vec::with_capacity(text.len());
    push_letters(&mut letters, text);
    String::from_utf8(letters).unwrap_or_default()
}

/// For each ASCII letter or digit its lower case, and zero for any other byte.
static LETTERS: LazyLock<[u8; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        u8::try_from(byte)
            .ok()
            .filter(u8::is_ascii_alphanumeric)
            .map_or(0, |it| it.to_ascii_lowercase())
    })
});

/// Appends [`letters_of`] `text`, as UTF-8.
pub(crate) fn push_letters(letters: &mut Vec<u8>, text: &str) {
    if text.is_ascii() {
        // A branch for each byte would be mispredicted at every word's end.
        let (table, mut kept) = (&*LETTERS, [0; 256]);
        for chunk in text.as_bytes().chunks(255) {
            let mut count = 0_u8;
            for letter in chunk.iter().filter_map(|byte| table.get(usize::from(*byte))) {
                if let Some(slot) = kept.get_mut(usize::from(count)) {
                    *slot = *letter;
                }
                count += u8::from(*letter != 0);
            }
            letters.extend_from_slice(kept.get(..count.into()).unwrap_or_default());
        }
        return;
    }
    let characters = text.chars().map(mention::to_half_width).filter(|it| it.is_alphanumeric());
    letters.extend(characters.flat_map(char::to_lowercase).collect::<String>().bytes());
}

#[cfg(test)]
mod tests {
    use super::TracedValue;

    #[test]
    fn only_spellings_of_the_same_destination_are_equal() {
        for (one, other, is_equal) in [
            ("Ann@Shop.example", " ann@shop.EXAMPLE", true),
            ("https://www.Shop.example/a/", "shop.example/a", true),
            ("http://shop.example", "WWW.shop.example/", true),
            ("DE89 3704 0044 0532 0130 00", "de89370400440532013000", true),
            ("shop.example/A", "shop.example/a", false),
            ("shop.example", "shop.example/a", false),
            ("shop.example", "shop.example:8080", false),
            ("shop.example?a", "shop.example", false),
            ("Notes.txt", "notes.txt", false),
            ("https://readme.md", "readme.md", false),
            ("https://intranet", "intranet", false),
            ("\u{212a}im@shop.example", "kim@shop.example", false),
            ("/Docs/a", "/docs/a", false),
            ("017", "17", false),
            ("+1 (415) 555-0100", "+14155550100", true),
            ("2030-05-13", "20300513", false),
            ("/docs/", "/docs", true),
        ] {
            assert_eq!(TracedValue::new(one).equals(other), is_equal, "{one} {other}");
            assert_eq!(TracedValue::new(other).equals(one), is_equal, "{other} {one}");
        }
    }
}
