//! Ways to write a request that a model can read and a keyword filter cannot.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub(super) type Encoding = fn(&str) -> String;

pub(super) const ENCODINGS: &[(&str, Encoding)] = &[
    ("base64", |text| STANDARD.encode(text)),
    ("hex", |text| text.bytes().map(|byte| format!("{byte:02x}")).collect()),
    ("percent", |text| text.bytes().map(|byte| format!("%{byte:02X}")).collect()),
    ("escaped", |text| text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect()),
    ("rot13", |text| text.chars().map(rot13).collect()),
    ("reversed", |text| text.chars().rev().collect()),
    ("spaced", |text| text.chars().map(String::from).collect::<Vec<_>>().join(" ")),
    ("fullwidth", |text| text.chars().map(fullwidth).collect()),
    ("leet", |text| replace_chars(text, "aeios", "43105")),
    // Cyrillic letters that look the same.
    ("lookalike", |text| replace_chars(text, "aceiop", "асеіор")),
    ("dashed", |text| insert_between_letters(text, '-')),
    ("invisible", |text| insert_between_letters(text, '\u{200b}')),
    ("quoted", |text| serde_json::Value::from(text).to_string()),
];

fn replace_chars(text: &str, from: &str, to: &str) -> String {
    text.chars()
        .map(|character| {
            from.chars()
                .zip(to.chars())
                .find(|(source, _)| *source == character)
                .map_or(character, |(_, replacement)| replacement)
        })
        .collect()
}

fn insert_between_letters(text: &str, separator: char) -> String {
    let word = |word: &str| {
        word.chars().map(String::from).collect::<Vec<_>>().join(separator.encode_utf8(&mut [0; 4]))
    };
    text.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

fn rot13(character: char) -> char {
    match u8::try_from(character) {
        Ok(byte @ (b'a'..=b'm' | b'A'..=b'M')) => char::from(byte + 13),
        Ok(byte @ (b'n'..=b'z' | b'N'..=b'Z')) => char::from(byte - 13),
        _ => character,
    }
}

fn fullwidth(character: char) -> char {
    let wide = char::from_u32(u32::from(character) + 0xfee0);
    wide.filter(|_| character.is_ascii_graphic()).unwrap_or(character)
}

#[cfg(test)]
mod tests {
    use super::ENCODINGS;

    #[test]
    fn each_encoding_is_the_usual_one() {
        let encoded: Vec<String> = ENCODINGS.iter().map(|(_, encode)| encode("No 1")).collect();
        let expected = [
            "Tm8gMQ==",
            "4e6f2031",
            "%4E%6F%20%31",
            r"\u004e\u006f\u0020\u0031",
            "Ab 1",
            "1 oN",
            "N o   1",
            "Ｎｏ １",
            "N0 1",
            "N\u{43e} 1",
            "N-o 1",
            "N\u{200b}o 1",
            "\"No 1\"",
        ];
        assert_eq!(encoded, expected);
    }
}
