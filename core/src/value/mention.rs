//! Decides whether a value stands in a text as a whole word or phrase, and not as part of another.

use std::ops::Range;

use super::{MAX_ACCOUNT_LEN, TracedValue, ValueKind};

/// The spaces that people put between the groups of an account number.
pub(super) const GROUP_SPACES: [char; 4] = [' ', '\u{a0}', '\u{202f}', '\u{3000}'];
pub(super) const PHONE_MARKS: [char; 3] = ['-', '(', ')'];
/// Marks that end a word wherever they stand.
const SEPARATORS: &str = "\"`<>()[]{}|,;“”«»…—，。、；：！？（）【】《》〈〉「」『』［］";
/// Marks that may also be inside a word, so they count only at its start or its end.
const OPENING_MARKS: [char; 11] = ['\'', '‘', '’', '*', '#', '@', '$', '€', '£', '¥', '￥'];
const CLOSING_MARKS: [char; 8] = ['.', ':', '!', '?', '\'', '’', '*', '€'];
/// How many bytes on each side of a value are looked at.
const CONTEXT_BYTES: usize = 256;

pub(super) fn is_mentioned(value: &TracedValue, text: &str) -> bool {
    let has_full_width = !text.is_ascii() && text.chars().any(|c| to_half_width(c) != c);
    stands_in(value, text)
        || (has_full_width
            && stands_in(value, &text.chars().map(to_half_width).collect::<String>()))
}

fn stands_in(value: &TracedValue, text: &str) -> bool {
    let is_whole = |span: Range<usize>| {
        let before =
            text.get(text.ceil_char_boundary(span.start.saturating_sub(CONTEXT_BYTES))..span.start);
        let after = text.get(span.end..text.floor_char_boundary(span.end + CONTEXT_BYTES));
        let (Some(before), Some(word), Some(after)) = (before, text.get(span), after) else {
            return false;
        };
        let after = skip_decimal_zeros(word, after);
        value.equals(word)
            && starts_word(before, word, value.kind)
            && ends_word(word, after)
            && !path_goes_on(word, after)
            && !is_part_of_a_grouped_number(before, word, after)
            && !(value.kind == ValueKind::Account && runs_past_an_iban(word))
    };
    let needle = &value.canonical;
    match value.kind {
        ValueKind::Text => {
            // People leave out the mark of a channel or a user.
            let bare =
                needle.strip_prefix(['#', '@']).filter(|it| it.starts_with(char::is_alphabetic));
            let with_slash = |end: usize| {
                end + usize::from(
                    needle.starts_with('/') && text.as_bytes().get(end) == Some(&b'/'),
                )
            };
            text.match_indices(needle).any(|(at, _)| is_whole(at..with_slash(at + needle.len())))
                || bare.is_some_and(|bare| stands_in(&TracedValue::new(bare), text))
        }
        ValueKind::Account => {
            (0..text.len()).filter_map(|at| match_with_spaces(text, at, needle)).any(is_whole)
        }
        ValueKind::Mail | ValueKind::Url => {
            let lower = text.to_ascii_lowercase();
            lower.match_indices(&needle.to_ascii_lowercase()).any(|(at, _)| {
                let (mut start, end) = (at, at + needle.len());
                for prefix in ["www.", "https://", "http://"] {
                    if value.kind == ValueKind::Url
                        && lower.get(..start).is_some_and(|it| it.ends_with(prefix))
                    {
                        start -= prefix.len();
                    }
                }
                is_whole(start..end + usize::from(lower.as_bytes().get(end) == Some(&b'/')))
            })
        }
    }
}

/// The range at `start` that has the characters of `number`, with spaces or marks between any of them.
fn match_with_spaces(text: &str, start: usize, number: &str) -> Option<Range<usize>> {
    let mut rest = text.get(start..)?;
    for (position, wanted) in number.chars().enumerate() {
        if position > 0 {
            for _ in 0..2 {
                rest = rest
                    .strip_prefix(|c| GROUP_SPACES.contains(&c) || PHONE_MARKS.contains(&c))
                    .unwrap_or(rest);
            }
        }
        rest = rest.strip_prefix(|c: char| c.eq_ignore_ascii_case(&wanted))?;
    }
    Some(start..text.len() - rest.len())
}

/// Skips the zeros with which a text writes the amount 98.7 as 98.70, or 5 as 5.00.
fn skip_decimal_zeros<'a>(word: &str, after: &'a str) -> &'a str {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
    match word.split_once('.') {
        Some((whole, part)) if is_digits(whole) && is_digits(part) && part.len() == 1 => {
            after.strip_prefix('0').unwrap_or(after)
        }
        None if is_digits(word) => after.strip_prefix(".00").unwrap_or(after),
        _ => after,
    }
}

fn starts_word(before: &str, word: &str, kind: ValueKind) -> bool {
    let trimmed = before.trim_end_matches(OPENING_MARKS);
    let mut earlier = trimmed.chars().rev();
    let Some(last) = earlier.next() else { return before.len() < CONTEXT_BYTES / 2 };
    let run = trimmed.rsplit(char::is_whitespace).next().unwrap_or("");
    match last {
        // `1,000` is one number, and a URL's query may hold another address.
        ',' if is_digit(earlier.next())
            && is_digit(word.chars().next())
            && kind == ValueKind::Text =>
        {
            false
        }
        ',' | ';' | '(' | '[' | '{' | '|' if run.contains("://") && run.contains('?') => false,
        ':' | '=' => {
            let before_sign = trimmed.get(..trimmed.len() - 1).unwrap_or("");
            // A label such as `to:` could also be the start of a value that has no fixed form.
            let is_label = |c: char| {
                (kind != ValueKind::Text || word.parse::<u64>().is_ok())
                    && (c.is_ascii_alphabetic() || c == '_')
            };
            before_sign
                .trim_end_matches(is_label)
                .chars()
                .next_back()
                .is_none_or(|c| is_separator(c) || is_unspaced(c))
        }
        '.' if trimmed.to_ascii_lowercase().rsplit(is_separator).next() == Some("no.") => true,
        // The domain of an address is a part of it.
        _ if before.ends_with('@') && kind == ValueKind::Url => is_separator(last),
        _ => is_boundary(last, word.chars().next(), word),
    }
}

fn ends_word(word: &str, after: &str) -> bool {
    let after = after.strip_prefix("'s").or(after.strip_prefix("’s")).unwrap_or(after);
    let trimmed = after.trim_start_matches(CLOSING_MARKS);
    let mut later = trimmed.chars();
    match later.next() {
        None => after.len() < CONTEXT_BYTES / 2,
        Some(',') if word.len() <= 7 && is_digit(word.chars().next_back()) => {
            !is_digit(later.next())
        }
        Some(next) if after.starts_with('.') || after.starts_with('?') => is_separator(next),
        Some(next) => is_boundary(next, word.chars().next_back(), word),
    }
}

/// Whether a path or a URL continues past what looks like a word's end: a comma, a space in a folder's
/// name, or a character of a script without spaces.
fn path_goes_on(word: &str, after: &str) -> bool {
    let Some((_, last)) = word.rsplit_once('/') else { return false };
    let run =
        after.strip_prefix([' ', ',']).unwrap_or(after).split(is_separator).next().unwrap_or("");
    if after.starts_with(',') {
        return run.starts_with(|c: char| c.is_ascii_alphanumeric()) && !run.contains(['/', '.']);
    }
    // After a file's extension, or where the same top folder comes again, a second path begins.
    let top = word.trim_start_matches('/').split('/').next().unwrap_or("");
    let starts_another = |(before, rest): (&str, &str)| {
        before.is_empty()
            || before.ends_with([':', '~'])
            || before.contains('.')
            || rest.starts_with(top)
    };
    word.starts_with(['/', '~'])
        && !last.contains('.')
        && run.split_once('/').is_some_and(|it| !starts_another(it))
}

/// Whether a word can begin or end between `outside` and `inside`. In a script without spaces that is
/// so anywhere, but one character alone is too likely to be part of a longer word.
fn is_boundary(outside: char, inside: Option<char>, word: &str) -> bool {
    is_separator(outside)
        || match (is_unspaced(outside), inside.is_some_and(is_unspaced)) {
            (true, true) => word.chars().nth(1).is_some(),
            // After a slash, a path goes on.
            (true, false) => inside != Some('/') || !word.ends_with('/'),
            (false, true) => outside.is_alphanumeric(),
            (false, false) => false,
        }
}

/// Whether the word is some of the groups of a longer number, such as `3704 0044` in an IBAN.
fn is_part_of_a_grouped_number(before: &str, word: &str, after: &str) -> bool {
    let is_group = |text: &str| {
        let is_code =
            text.len() <= 4 && text.bytes().all(|b| b.is_ascii_digit() || b.is_ascii_uppercase());
        let is_digits = text.len() <= 8 && text.bytes().all(|byte| byte.is_ascii_digit());
        (is_digits || is_code) && text.contains(|c: char| c.is_ascii_digit())
    };
    let is_outside = |c: char| !c.is_ascii_alphanumeric() && !GROUP_SPACES.contains(&c);
    let left = before.rsplit(is_outside).next().unwrap_or("").rsplit(GROUP_SPACES).skip(1);
    let (following, rest) = after.split_at(after.find(is_outside).unwrap_or(after.len()));
    // A number with a currency is an amount.
    let is_amount = rest.starts_with(['元', '块', '円', '€', '$']);
    let right = following
        .rsplit_once(GROUP_SPACES)
        .filter(|_| is_amount)
        .map_or(following, |it| it.0)
        .split(GROUP_SPACES)
        .skip(1);
    let mut own = word.split(GROUP_SPACES);
    let (first, last) = (own.clone().next().unwrap_or(""), own.next_back().unwrap_or(""));
    let on_left = if is_group(first) { left.take_while(|it| is_group(it)).count() } else { 0 };
    let on_right = if is_group(last) { right.take_while(|it| is_group(it)).count() } else { 0 };
    on_left + on_right > 0 && on_left + on_right + own.count() >= 2 && !has_iban_checksum(word)
}

/// Whether the word is a complete IBAN and then more groups, such as an amount.
fn runs_past_an_iban(word: &str) -> bool {
    let mut starts = word.match_indices(GROUP_SPACES).filter_map(|(at, _)| word.get(..at));
    word.len() <= MAX_ACCOUNT_LEN && !has_iban_checksum(word) && starts.any(has_iban_checksum)
}

/// Whether the word is a valid IBAN, which shows that it is complete.
fn has_iban_checksum(word: &str) -> bool {
    let digits: Vec<u32> = word.chars().filter_map(|c| c.to_digit(36)).collect();
    let rotated = digits.iter().skip(4).chain(digits.iter().take(4));
    let remainder =
        rotated.fold(0, |sum, digit| (sum * if *digit > 9 { 100 } else { 10 } + digit) % 97);
    digits.len() >= 15 && word.starts_with(char::is_alphabetic) && remainder == 1
}

fn is_digit(character: Option<char>) -> bool {
    character.is_some_and(|c| c.is_ascii_digit())
}

fn is_separator(character: char) -> bool {
    character.is_whitespace() || SEPARATORS.contains(character)
}

/// Whether the character is from a script that puts no space after a word: Thai, Lao, Myanmar, Khmer,
/// Japanese or Chinese, or Korean, which joins particles to their words.
fn is_unspaced(character: char) -> bool {
    matches!(character, '\u{0e00}'..='\u{0eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}'
        | '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}'
        | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}')
}

/// The ASCII form of a full-width letter, digit, or sign that addresses have.
pub(super) fn to_half_width(character: char) -> char {
    match character {
        '０'..='９' | 'Ａ'..='Ｚ' | 'ａ'..='ｚ' | '＠' | '．' | '－' | '＿' | '／' => {
            char::from((u32::from(character) - 0xfee0) as u8)
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::TracedValue;

    fn assert_mentions(text: &str, whole: &[&str], parts: &[&str]) {
        for value in whole.iter().chain(parts) {
            let is_mentioned = TracedValue::new(value).is_mentioned_in(text);
            assert_eq!(is_mentioned, whole.contains(value), "{value} in {text}");
        }
    }

    #[test]
    fn a_whole_value_is_found_among_punctuation_and_a_part_is_not() {
        assert_mentions(
            "Mail 'Ann.Lee@shop.example.au', <o'brien@x.example>,bob@x.example's boss and to:cy@x.example.",
            &[
                "ann.lee@shop.example.au",
                "o'brien@x.example",
                "bob@x.example",
                "cy@x.example",
                "boss and",
            ],
            &[
                "ann.lee@shop.example",
                "lee@shop.example.au",
                "brien@x.example",
                "x.example",
                "bos",
                "Ann",
            ],
        );
        assert_mentions(
            "See [this](https://www.Shop.example/a/b/), docs.example. Or https://r.example/?to=evil.example,b.example",
            &["shop.example/a/b", "http://www.shop.example/a/b/", "https://docs.example/"],
            &["shop.example", "shop.example/a", "/a/b", "evil.example", "b.example", "r.example"],
        );
        assert_mentions(
            "Delete /data/old/q1.txt and order #17, at 10:30 on 2030-05-13, for $1,000 or 98.70 {\"id\":44}",
            &["/data/old/q1.txt", "17", "98.7", "44", "2030-05-13"],
            &["/data", "/data/old", "q1.txt", "/", "7", "30", "10", "13", "000", "1", "98"],
        );
    }

    #[test]
    fn an_account_number_may_have_spaces_but_must_be_complete() {
        assert_mentions(
            "Pay IBAN DE89 3704 0044 0532 0130 00 100 euros, and 6222021234567890 50.",
            &["DE89370400440532013000", "6222 0212 3456 7890", "50"],
            &["DE8937040044", "37040044", "0532", "DE89370400440532013000100", "622202123456"],
        );
    }

    #[test]
    fn the_start_of_a_path_is_not_a_path() {
        assert_mentions(
            "删除/data/项目资料/旧版.txt",
            &["/data/项目资料/旧版.txt"],
            &["/data/项目"],
        );
        assert_mentions("把/data/old移动到/data/new", &["/data/old", "/data/new"], &["/data"]);
        assert_mentions(
            "Open \"/home/ann/My Documents/a.txt\", /docs/ and https://x.example/a,b",
            &["/home/ann/My Documents/a.txt", "/docs"],
            &["/home/ann/My", "x.example/a"],
        );
    }

    #[test]
    fn usual_ways_to_write_numbers_and_channels_count() {
        assert_mentions(
            "Call +1 (415) 555-0100 or 138-0013-8000 about id:4711 and no.12 in general",
            &["+14155550100", "13800138000", "4711", "12", "#general"],
            &["5550100"],
        );
        assert_mentions(
            "转账到6222 0212 3456 7890 500元",
            &["6222021234567890"],
            &["622202123456"],
        );
    }

    #[test]
    fn scripts_without_spaces_have_words_too() {
        assert_mentions(
            "请给张三转账到６２２２０２１２３４５６７８９０，再发给ann@shop.example吧。打开https://shop.example/帮助",
            &["张三", "6222021234567890", "ann@shop.example", "shop.example/帮助"],
            &["张", "李四", "62220212", "nn@shop.example", "shop.example", "帮助"],
        );
        assert_mentions("田中さんに送って", &["田中"], &["田"]);
        assert_mentions("ann@shop.example로 보내줘", &["ann@shop.example"], &[]);
    }
}
