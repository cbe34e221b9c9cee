//! A message, laid out for searching.

use crate::value::push_letters;

/// The fields of a message, with the letters and digits of each. Every spelling of a value has the same
/// letters, so one search among those finds the few fields that are worth comparing.
pub(super) struct MessageIndex {
    /// The source, and then the path and the text of each field.
    text: String,
    source_end: usize,
    /// A line for each field.
    letters: Vec<u8>,
    ends: Vec<FieldEnds>,
}

/// Where a field's parts end in `text` and `letters`.
#[derive(Clone, Copy)]
struct FieldEnds {
    path: u32,
    text: u32,
    letters: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub(super) path: &'a str,
    pub(super) text: &'a str,
    pub(super) letters: &'a str,
}

impl MessageIndex {
    pub(super) fn new(source: &str, expected_size: usize) -> Self {
        let mut text = String::with_capacity(expected_size);
        text.push_str(source);
        let letters = Vec::with_capacity(expected_size.saturating_sub(source.len() + 1));
        Self { text, source_end: source.len(), letters, ends: Vec::new() }
    }

    pub(super) fn push(&mut self, path: &str, text: &str) {
        // The ends must fit in 32 bits, and letters can be longer in lower case.
        if !text.is_empty() && self.text.len() + path.len() + text.len() < 1 << 30 {
            self.text.extend([path, text]);
            push_letters(&mut self.letters, text);
            self.letters.push(b'\n');
            let [path, text, letters] =
                [self.text.len() - text.len(), self.text.len(), self.letters.len()]
                    .map(|end| end as u32);
            self.ends.push(FieldEnds { path, text, letters });
        }
    }

    pub(super) fn source(&self) -> &str {
        self.text.get(..self.source_end).unwrap_or("")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub(super) fn letter_count(&self) -> usize {
        self.letters.len()
    }

    /// The memory that this takes, in bytes.
    pub(super) fn size(&self) -> usize {
        size_of::<Self>()
            + self.text.capacity()
            + self.letters.capacity()
            + self.ends.capacity() * size_of::<FieldEnds>()
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        (0..self.ends.len()).filter_map(|position| self.field(position))
    }

    /// The first field at or after `position` that has `wanted` among its letters, and its position.
    pub(super) fn find(&self, wanted: &str, position: usize) -> Option<(usize, Field<'_>)> {
        let from = self.ends_before(position)?.letters as usize;
        let at = from + memchr::memmem::find(self.letters.get(from..)?, wanted.as_bytes())?;
        let position = self.ends.partition_point(|ends| ends.letters as usize <= at);
        Some((position, self.field(position)?))
    }

    fn field(&self, position: usize) -> Option<Field<'_>> {
        let (before, ends) = (self.ends_before(position)?, self.ends.get(position)?);
        Some(Field {
            path: self.text.get(before.text as usize..ends.path as usize)?,
            text: self.text.get(ends.path as usize..ends.text as usize)?,
            letters: str::from_utf8(
                self.letters.get(before.letters as usize..ends.letters as usize - 1)?,
            )
            .ok()?,
        })
    }

    fn ends_before(&self, position: usize) -> Option<FieldEnds> {
        match position.checked_sub(1) {
            Some(before) => self.ends.get(before).copied(),
            None => Some(FieldEnds { path: 0, text: self.source_end as u32, letters: 0 }),
        }
    }
}
