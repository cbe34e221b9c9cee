//! Reads a text file, whatever its line endings and byte order mark.

use std::path::Path;
use std::sync::Arc;

use super::{Diagnostic, SourceLocation};

/// The text of a file, with LF line ends and no byte order mark.
pub struct Source {
    name: String,
    text: String,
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
        Arc::new(Self { name: name.to_owned(), text })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The place of a range of bytes.
    pub fn location(self: &Arc<Self>, offset: usize, length: usize) -> SourceLocation {
        let before = self.text.get(..offset).unwrap_or(&self.text);
        let marked = self.text.get(offset..offset.saturating_add(length)).unwrap_or("");
        SourceLocation {
            source: Arc::clone(self),
            line: before.matches('\n').count() + 1,
            column: before.chars().rev().take_while(|character| *character != '\n').count() + 1,
            width: marked.chars().count(),
        }
    }
}
