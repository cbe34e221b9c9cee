//! Loads policies for unit tests.

use std::path::Path;

use super::Policy;
use crate::document::{Document, Variables};
use crate::yaml::{Diagnostic, Source};

pub(crate) fn load(text: &str) -> Result<Policy, Diagnostic> {
    load_in(text, Path::new(""))
}

/// Loads `text` as if it were a file in `folder`.
pub(crate) fn load_in(text: &str, folder: &Path) -> Result<Policy, Diagnostic> {
    let source = Source::new("reachgate.yaml", text);
    Policy::read(&Document::parse(source, &folder.join("reachgate.yaml"), Variables::default())?)
}
