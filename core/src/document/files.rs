//! The other files that the configuration names.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use crate::yaml::{Diagnostic, Node};

/// Finds files relative to the configuration, and remembers them so that they can be watched.
pub struct Files<'a> {
    pub folder: &'a Path,
    pub used: RefCell<Vec<PathBuf>>,
}

impl<'a> Files<'a> {
    pub fn new(folder: &'a Path) -> Self {
        Self { folder, used: RefCell::default() }
    }

    /// Resolves the path in `node`, checks that the file exists, and records it.
    pub fn locate(&self, node: &Node) -> Result<PathBuf, Diagnostic> {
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
