//! Reads a text file, whatever its line endings and byte order mark.

use std::path::Path;
use std::sync::Arc;

use super::{Diagnostic, SourceLocation};

/// The text of a file, with LF line ends and no byte order mark.
pub struct Source {
    name: String,
    text: String,
    /// The offset at which each line starts.
    line_starts: Vec<usize>,
}

impl Source {
    /// Reads UTF-8, or UTF-16 with a byte order mark, which is what PowerShell writes.
    pub fn read(path: &Path) -> Result<Arc<Self>, Diagnostic> {
        let name = path.display().to_string();
        let bytes = std::fs::read(path)
            .map_err(|error| Diagnostic::new(format!("cannot read {name}: {error}")))?;
        let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed || text.contains('\0') {
            let line = text.lines().take_while(|line| !line.contains(['\u{fffd}', '\0'])).count();
            return Err(Diagnostic::new(format!(
                "{name}:{} is not {} text",
                line + 1,
                encoding.name()
            ))
            .help("save the file as UTF-8"));
        }
        Ok(Self::new(&name, &text))
    }

    pub fn new(name: &str, text: &str) -> Arc<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let line_starts =
            [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Arc::new(Self { name: name.to_owned(), text, line_starts })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The text from the start of a line, counted from 1, to the end of the file.
    pub(super) fn text_from_line(&self, line: usize) -> &str {
        let start = self.line_starts.get(line.saturating_sub(1));
        start.and_then(|start| self.text.get(*start..)).unwrap_or("")
    }

    /// The place of a range of bytes.
    pub fn location(self: &Arc<Self>, offset: usize, length: usize) -> SourceLocation {
        let line = self.line_starts.partition_point(|start| *start <= offset);
        let rest = self.text_from_line(line);
        let before = rest.get(..offset - (self.text.len() - rest.len())).unwrap_or(rest);
        let marked = self.text.get(offset..offset.saturating_add(length)).unwrap_or("");
        SourceLocation {
            source: Arc::clone(self),
            line,
            column: before.chars().count() + 1,
            width: marked.chars().count(),
        }
    }
}
