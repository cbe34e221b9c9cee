//! The `audit` section: how much of the log is kept.

use std::time::Duration;

use reachgate_core::yaml::{Diagnostic, Node};

/// When the audit log begins a new file, and when it drops an old one.
#[derive(Debug, Clone, Copy)]
pub struct Retention {
    pub rotate_size: u64,
    pub keep_for: Option<Duration>,
    pub keep_size: Option<u64>,
}

impl Default for Retention {
    fn default() -> Self {
        Self { rotate_size: 64 << 20, keep_for: None, keep_size: None }
    }
}

impl Retention {
    /// Reads the `audit` section.
    pub fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = node.fields(&["rotate_size", "keep_for", "keep_size"])?;
        let size = |key| fields.read(key, |node| Ok(node.size()? as u64));
        let keep_size = size("keep_size")?;
        // Files are deleted whole, so each should be a small part of what is kept.
        let default_size =
            Self::default().rotate_size.min(keep_size.map_or(u64::MAX, |size| size / 8));
        let rotate_size = size("rotate_size")?.unwrap_or(default_size);
        if keep_size.is_some_and(|size| size < rotate_size.saturating_mul(2)) {
            return Err(fields
                .require("keep_size")?
                .diagnostic("`keep_size` must be at least twice `rotate_size`"));
        }
        Ok(Self { rotate_size, keep_for: fields.read("keep_for", Node::duration)?, keep_size })
    }
}
