//! Reads `expect_tool_invoked` and `tool_call_assert`.

use std::path::{Path, PathBuf};

use reachgate_core::yaml::{Diagnostic, Node};

use crate::path;

/// The value of `expect_tool_invoked`: any tool, no tool, or a named one.
pub(crate) enum ExpectedTool {
    Any,
    None,
    Named(String),
}

/// The value of `tool_call_assert`: how to find tool calls in a reply.
#[derive(Clone)]
pub(crate) enum ToolAssert {
    Field(path::JsonPath),
    Keyword(Vec<String>),
    Hook(Vec<String>, PathBuf),
}

impl ExpectedTool {
    pub(crate) fn read(node: &Node) -> Result<Self, Diagnostic> {
        match node.boolean() {
            Ok(flag) => Ok(if flag { Self::Any } else { Self::None }),
            Err(_) => Ok(Self::Named(node.text()?.to_owned())),
        }
    }
}

impl ToolAssert {
    pub(crate) fn read(node: &Node, folder: &Path) -> Result<Self, Diagnostic> {
        let fields = node.fields(&["field", "keyword", "hook"])?;
        let words = |key| {
            Some(fields.read_each(key, Node::scalar_text)?)
                .filter(|words| !words.is_empty() && words.iter().all(|word| !word.is_empty()))
                .ok_or_else(|| node.diagnostic(format!("`{key}` is empty")))
        };
        match ["field", "keyword", "hook"].map(|key| fields.get(key)) {
            [Some(field), None, None] => path::JsonPath::read(field).map(Self::Field),
            [None, Some(_), None] => words("keyword").map(Self::Keyword),
            [None, None, Some(hook)] => {
                let words = hook.text().map_or_else(
                    |_| words("hook"),
                    |line| Ok(line.split_whitespace().map(str::to_owned).collect()),
                )?;
                Ok(Self::Hook(words, Path::new(".").join(folder)))
            }
            _ => Err(node
                .diagnostic("`tool_call_assert` has exactly one of `field`, `keyword` and `hook`")),
        }
    }
}
