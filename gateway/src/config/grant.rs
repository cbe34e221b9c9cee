//! `grants`: who may call what, and what may follow from it.

use super::{Catalog, Name, Selection};
use crate::yaml::{Diagnostic, Node, SourceLocation};

/// One entry of `grants`, with its selectors resolved and its condition not yet compiled.
pub(crate) struct Grant<'a> {
    pub(crate) from: Vec<Name>,
    pub(crate) allow: Selection,
    pub(crate) onward: Selection,
    pub(crate) when: Option<&'a Node>,
    pub(crate) location: &'a SourceLocation,
}

pub(super) fn read_all<'a>(
    nodes: &'a [Node],
    catalog: &Catalog,
) -> Result<Vec<Grant<'a>>, Diagnostic> {
    let read = |node: &'a Node| {
        let fields = node.fields(&["from", "allow", "onward", "when"])?;
        let from = catalog.select_callers(fields.require("from")?)?;
        Ok(Grant {
            from: from.iter().map(|agent| agent.name.clone()).collect(),
            allow: catalog.select_non_empty(fields.require("allow")?)?,
            onward: catalog.select_nodes(fields.list("onward"))?,
            when: fields.get("when"),
            location: node.location(),
        })
    };
    nodes.iter().map(read).collect()
}
