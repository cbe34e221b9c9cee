//! A message, laid out for searching.

use std::sync::Arc;

use crate::value::push_letters;

/// Three numbers: where a field's path, text and letters end, or the lengths of three sections.
type Offsets = [u8; 12];

/// The fields of a message, with the letters and digits of each. Every spelling of a value has the same
/// letters, so one search among those finds the few fields that are worth comparing.
///
/// It is one block, in the order in which a search reads it, because a task's messages have usually left
/// the CPU's cache between calls. The lengths of the first three [`Sections`] come first.
#[derive(Clone)]
pub(super) struct MessageIndex(Arc<[u8]>);

struct Sections<'a> {
    source: &'a [u8],
    ends: &'a [Offsets],
    /// A line for each field.
    letters: &'a [u8],
    /// The path and the text of each field.
    text: &'a [u8],
}

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub(super) path: &'a str,
    pub(super) text: &'a str,
    pub(super) letters: &'a str,
}

pub(super) struct IndexBuilder {
    ends: Vec<Offsets>,
    letters: Vec<u8>,
    text: String,
}

impl IndexBuilder {
    pub(super) fn with_capacity(size: usize) -> Self {
        Self {
            ends: Vec::new(),
            letters: Vec::with_capacity(size),
            text: String::with_capacity(size),
        }
    }

    pub(super) fn push(&mut self, path: &str, text: &str) {
        // The ends must fit in 32 bits, and letters can be longer in lower case.
        if !text.is_empty() && self.size() + path.len() + text.len() < 1 << 30 {
            self.text.extend([path, text]);
            push_letters(&mut self.letters, text);
            self.letters.push(b'\n');
            self.ends.push(pack([
                self.text.len() - text.len(),
                self.text.len(),
                self.letters.len(),
            ]));
        }
    }

    pub(super) fn size(&self) -> usize {
        self.ends.as_flattened().len() + self.letters.len() + self.text.len()
    }

    pub(super) fn build(self, source: &str) -> MessageIndex {
        let ends = self.ends.as_flattened();
        let lengths = pack([source.len(), ends.len(), self.letters.len()]);
        let sections = [&lengths, source.as_bytes(), ends, &self.letters, self.text.as_bytes()];
        MessageIndex(sections.concat().into())
    }
}

impl MessageIndex {
    pub(super) fn source(&self) -> &str {
        self.sections().and_then(|it| str::from_utf8(it.source).ok()).unwrap_or("")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.letter_count() == 0
    }

    pub(super) fn letter_count(&self) -> usize {
        self.sections().map_or(0, |it| it.letters.len())
    }

    /// The memory that this takes, in bytes.
    pub(super) fn size(&self) -> usize {
        self.0.len()
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        (0..).map_while(|position| self.sections()?.field(position))
    }

    /// The first field at or after `position` that has `wanted` among its letters, and its position.
    pub(super) fn find(&self, wanted: &str, position: usize) -> Option<(usize, Field<'_>)> {
        let sections = self.sections()?;
        let [.., from] = sections.ends_before(position)?;
        let at = from + memchr::memmem::find(sections.letters.get(from..)?, wanted.as_bytes())?;
        let position = sections.ends.partition_point(|ends| unpack(ends)[2] <= at);
        Some((position, sections.field(position)?))
    }

    fn sections(&self) -> Option<Sections<'_>> {
        let (lengths, mut text) = self.0.split_first_chunk()?;
        let [source, ends, letters] = unpack(lengths).map(|length| text.split_off(..length));
        Some(Sections { source: source?, ends: ends?.as_chunks().0, letters: letters?, text })
    }
}

impl<'a> Sections<'a> {
    fn field(&self, position: usize) -> Option<Field<'a>> {
        let [_, start, letters_start] = self.ends_before(position)?;
        let [path_end, end, letters_end] = unpack(self.ends.get(position)?);
        Some(Field {
            path: str::from_utf8(self.text.get(start..path_end)?).ok()?,
            text: str::from_utf8(self.text.get(path_end..end)?).ok()?,
            letters: str::from_utf8(self.letters.get(letters_start..letters_end - 1)?).ok()?,
        })
    }

    fn ends_before(&self, position: usize) -> Option<[usize; 3]> {
        position.checked_sub(1).map_or(Some([0; 3]), |before| self.ends.get(before).map(unpack))
    }
}

fn pack(offsets: [usize; 3]) -> Offsets {
    let [[a, b, c, d], [e, f, g, h], [i, j, k, l]] = offsets.map(|it| (it as u32).to_le_bytes());
    [a, b, c, d, e, f, g, h, i, j, k, l]
}

fn unpack(&[a, b, c, d, e, f, g, h, i, j, k, l]: &Offsets) -> [usize; 3] {
    [[a, b, c, d], [e, f, g, h], [i, j, k, l]].map(|it| u32::from_le_bytes(it) as usize)
}
