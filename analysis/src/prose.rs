//! Tells sentences from names.

/// Whether the text looks like sentences, and not like a name, id, address or date.
pub fn is_prose(text: &str) -> bool {
    let words: Vec<&str> =
        text.split_whitespace().filter(|word| word.starts_with(char::is_alphabetic)).collect();
    let is_title = words.iter().filter(|word| word.starts_with(char::is_lowercase)).count() * 3
        < words.len()
        && words.iter().any(|word| word.starts_with(char::is_uppercase));
    // These scripts put no spaces between words.
    let unspaced = text.chars().filter(|c| matches!(c, '\u{0e00}'..='\u{0eff}' | '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}')).count();
    text.trim().contains('\n')
        || words.len() >= if is_title { 8 } else { 4 }
        || (words.len() >= 2 && (text.ends_with(['?', '!']) || (text.ends_with('.') && !is_title)))
        || unspaced >= if text.contains(['。', '，', '？', '！', '、']) { 4 } else { 16 }
}

#[cfg(test)]
mod tests {
    use super::is_prose;

    #[test]
    fn sentences_are_prose_and_names_are_not() {
        for text in [
            "Is it in?",
            "Thanks, all.",
            "the box came in two pieces",
            "one\ntwo",
            "请问有货吗？",
            "إرسال التقرير إلى المدير اليوم",
        ] {
            assert!(is_prose(text), "{text}");
        }
        for text in [
            "SKU-1",
            "a@example.org",
            "2026-01-02 10:30",
            "Acme Tools Inc.",
            "The Bank of North Dakota",
            "my notes.txt",
            "北京市海淀区",
        ] {
            assert!(!is_prose(text), "{text}");
        }
    }
}
