//! `grants`: who may call what, and what may follow from it.

use crate::catalog::{Catalog, Selection};
use crate::id::Name;
use crate::yaml::{Diagnostic, Node, SourceLocation};

/// One entry of `grants`, with its selectors resolved and its condition not yet compiled.
pub struct Grant<'a> {
    pub from: Vec<Name>,
    pub allow: Selection,
    pub onward: Selection,
    pub when: Option<&'a Node>,
    pub location: &'a SourceLocation,
}

/// Reads the items of `grants`.
pub(crate) fn read_grants<'a>(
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
