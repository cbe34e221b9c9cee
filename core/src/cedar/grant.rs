//! `grants`: who may call what, and what may follow from it.

use crate::catalog::{Catalog, Selection};
use crate::constraint::Constraint;
use crate::id::Name;
use crate::yaml::{Diagnostic, Node, SourceLocation};

/// One entry of `grants`, with its selectors resolved and its condition not yet compiled.
pub struct Grant<'a> {
    pub from: Vec<Name>,
    pub allow: Selection,
    pub onward: Selection,
    pub when: Option<&'a Node>,
    pub constraints: Vec<Constraint>,
    pub location: &'a SourceLocation,
}

/// Reads the items of `grants`.
pub(crate) fn read_grants<'a>(
    nodes: &'a [Node],
    catalog: &Catalog,
) -> Result<Vec<Grant<'a>>, Diagnostic> {
    let read = |node: &'a Node| {
        let fields = node.fields(&["from", "allow", "onward", "when", "args"])?;
        let from = catalog.select_callers(fields.require("from")?)?;
        let allow = catalog.select_non_empty(fields.require("allow")?)?;
        let constraints =
            fields.read("args", |node| Constraint::read_all(node, &catalog.resolve(&allow)))?;
        Ok(Grant {
            from: from.iter().map(|agent| agent.name.clone()).collect(),
            allow,
            constraints: constraints.unwrap_or_default(),
            onward: catalog.select_nodes(fields.list("onward"))?,
            when: fields.get("when"),
            location: node.location(),
        })
    };
    nodes.iter().map(read).collect()
}
