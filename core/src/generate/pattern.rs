//! Generates text that matches a regular expression and looks like something a person would type.

use arbitrary::{Error, Result, Unstructured};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};

/// How far an open repetition such as `+` usually goes beyond its minimum.
const MAX_EXTRA_REPEATS: u32 = 4;
const MAX_LENGTH: usize = 4000;

/// Tried in order, so that `\d` and `.` give plain characters and not the far ends of Unicode.
const PREFERRED: &[&[(char, char)]] = &[&[('0', '9'), ('A', 'Z'), ('a', 'z')], &[(' ', '~')]];

/// Generates a match for `regex`. Repetitions may stretch to reach `at_least` characters, but the
/// caller has to check the length.
pub(super) fn sample(regex: &str, at_least: u32, entropy: &mut Unstructured<'_>) -> Result<String> {
    let tree = regex_syntax::parse(regex).map_err(|_| Error::IncorrectFormat)?;
    let stretch =
        if entropy.arbitrary()? { at_least } else { entropy.int_in_range(0..=at_least)? };
    let mut text = String::new();
    write(&tree, stretch, &mut text, entropy)?;
    Ok(text)
}

fn write(
    tree: &Hir,
    stretch: u32,
    text: &mut String,
    entropy: &mut Unstructured<'_>,
) -> Result<()> {
    if text.len() > MAX_LENGTH {
        return Err(Error::IncorrectFormat);
    }
    match tree.kind() {
        HirKind::Empty | HirKind::Look(_) => {}
        HirKind::Literal(literal) => text.push_str(&String::from_utf8_lossy(&literal.0)),
        HirKind::Class(Class::Unicode(class)) => text.push(sample_char(class, entropy)?),
        HirKind::Class(Class::Bytes(class)) => {
            text.push(sample_char(
                &class.to_unicode_class().ok_or(Error::IncorrectFormat)?,
                entropy,
            )?);
        }
        HirKind::Capture(capture) => write(&capture.sub, stretch, text, entropy)?,
        HirKind::Alternation(branches) => write(entropy.choose(branches)?, stretch, text, entropy)?,
        HirKind::Concat(parts) => {
            parts.iter().try_for_each(|part| write(part, stretch, text, entropy))?;
        }
        HirKind::Repetition(repetition) => {
            let extra = entropy.int_in_range(0..=MAX_EXTRA_REPEATS)?;
            let count = repetition.min.max(stretch).saturating_add(extra);
            for _ in 0..count.min(repetition.max.unwrap_or(u32::MAX)) {
                write(&repetition.sub, 0, text, entropy)?;
            }
        }
    }
    Ok(())
}

fn sample_char(class: &ClassUnicode, entropy: &mut Unstructured<'_>) -> Result<char> {
    let narrowed = PREFERRED.iter().map(|ranges| {
        let mut plain =
            ClassUnicode::new(ranges.iter().map(|(a, b)| ClassUnicodeRange::new(*a, *b)));
        plain.intersect(class);
        plain
    });
    let class = narrowed.into_iter().find(|c| !c.ranges().is_empty()).unwrap_or(class.clone());
    let range = entropy.choose(class.ranges())?;
    let code = entropy.int_in_range(u32::from(range.start())..=u32::from(range.end()))?;
    Ok(char::from_u32(code).unwrap_or(range.start()))
}
