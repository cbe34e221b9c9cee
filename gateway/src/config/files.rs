//! The other files that the configuration names.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use crate::yaml::{Diagnostic, Node};

/// Finds files relative to the configuration, and remembers them so that they can be watched.
pub(super) struct Files<'a> {
    pub(super) folder: &'a Path,
    pub(super) used: RefCell<Vec<PathBuf>>,
}

impl Files<'_> {
    /// Resolves the path in `node`, checks that the file exists, and records it.
    pub(super) fn locate(&self, node: &Node) -> Result<PathBuf, Diagnostic> {
        let path = self.folder.join(node.text()?);
        if !path.is_file() {
            return Err(node
                .diagnostic(format!(
                    "there is no file {}",
                    crate::text::truncate(&path.to_string_lossy(), 200)
                ))
                .help("paths are relative to this file"));
        }
        self.used.borrow_mut().push(path.clone());
        Ok(path)
    }
}
