//! Diagnostics: what is wrong with a file, and where.

use std::fmt;
use std::sync::{Arc, LazyLock};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use regex::{Captures, Regex};

use super::Source;
use crate::text::printable;

/// A longer underline would not fit beside its text.
const MAX_UNDERLINED: usize = 40;

/// A position in a file that someone wrote.
#[derive(Clone)]
pub struct SourceLocation {
    pub(super) source: Arc<Source>,
    /// Counted from 1, as is `column`, which counts characters.
    pub(super) line: usize,
    pub(super) column: usize,
    pub(super) width: usize,
}

impl SourceLocation {
    /// The number of bytes before this place in the source's text.
    pub fn offset(&self) -> usize {
        let rest = self.source.text_from_line(self.line);
        let before: usize =
            rest.chars().take(self.column.saturating_sub(1)).map(char::len_utf8).sum();
        self.source.text().len() - rest.len() + before
    }

    /// An error that points at this location.
    pub fn diagnostic(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { location: Some(self.clone()), ..Diagnostic::new(message) }
    }

    /// The line, without its credentials, with this location underlined.
    fn excerpt(&self) -> Option<String> {
        let line = self.source.text_from_line(self.line).lines().next()?;
        let line = mask_credentials(line).replace('\t', " ");
        let width = self.width.min(MAX_UNDERLINED);
        let offset = |column| printable(&line.chars().take(column).collect::<String>()).len();
        let start = self.column.saturating_sub(1);
        let marked = AnnotationKind::Primary.span(offset(start)..offset(start + width));
        let snippet = Snippet::source(printable(&line)).line_start(self.line).annotation(marked);
        Some(Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]))
    }
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.source.name(), self.line)
    }
}

impl fmt::Debug for SourceLocation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// Errors end up in CI logs, so an excerpt hides what may be a credential typed into the file.
fn mask_credentials(line: &str) -> String {
    static CREDENTIAL: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let value = r#""[^"]*"?|'[^']*'?|\[[^\]]*\]?|[^\s{][^,}]*"#;
        let maps = r#"\b(?:headers|env|operators)["']?\s*:\s*"#;
        let keys = r#"(?:token|auth|secret|password|key|notify|redis)[\w-]*["']?\s*[:=]\s*"#;
        let pattern = format!(
            r"(?i)({maps})(\{{.*)|({keys})({value})|(://)([^/\s@]*@)|(://[^\s?]*\?)([^\s,}}]*)"
        );
        Regex::new(&pattern).ok()
    });
    let Some(credential) = CREDENTIAL.as_ref() else { return String::new() };
    let masked = credential.replace_all(line, |found: &Captures<'_>| {
        let mut groups = found.iter().skip(1).flatten().map(|group| group.as_str());
        let (key, value) = (groups.next().unwrap_or(""), groups.next().unwrap_or(""));
        if value.trim_start_matches(['"', '\'']).starts_with("${") {
            format!("{key}{value}")
        } else {
            format!("{key}{}", "*".repeat(value.chars().count()))
        }
    });
    masked.into_owned()
}

/// A mistake in a file, shown with its line and, where one is known, the likely fix.
#[derive(Debug, Clone)]
pub struct Diagnostic {
    message: String,
    location: Option<SourceLocation>,
    help: Option<String>,
    show_excerpt: bool,
}

impl Diagnostic {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), location: None, help: None, show_excerpt: true }
    }

    /// Adds a suggestion for fixing the error.
    #[must_use]
    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn at(self, location: &SourceLocation) -> Self {
        Self { location: Some(location.clone()), ..self }
    }

    /// Omits the source line, for errors on lines that may hold a credential.
    #[must_use]
    pub fn without_excerpt(self) -> Self {
        Self { show_excerpt: false, ..self }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&printable(&self.message))?;
        if let Some(location) = &self.location {
            write!(out, "\n  --> {location}:{}", location.column)?;
            if self.show_excerpt
                && let Some(excerpt) = location.excerpt()
            {
                write!(out, "\n{excerpt}")?;
            }
        }
        match &self.help {
            Some(help) => write!(out, "\n  help: {}", printable(help)),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Diagnostic {}
