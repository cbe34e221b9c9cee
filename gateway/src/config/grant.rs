//! `grants`: who may call what, and what may follow from it.

use super::{Catalog, Name, Selection};
use crate::yaml::{Node, Place, Problem};

/// One entry of `grants`, with its selectors resolved and its condition not yet compiled.
pub(crate) struct Grant<'a> {
    pub(crate) from: Vec<Name>,
    pub(crate) allow: Selection,
    pub(crate) onward: Selection,
    pub(crate) when: Option<&'a Node>,
    pub(crate) place: &'a Place,
}

pub(super) fn read_all<'a>(
    nodes: &'a [Node],
    catalog: &Catalog,
) -> Result<Vec<Grant<'a>>, Problem> {
    let read = |node: &'a Node| {
        let fields = node.fields(&["from", "allow", "onward", "when"])?;
        let from = catalog.select_callers(fields.need("from")?)?;
        Ok(Grant {
            from: from.iter().map(|agent| agent.name.clone()).collect(),
            allow: catalog.select_some(fields.need("allow")?)?,
            onward: catalog.select_nodes(fields.list("onward"))?,
            when: fields.get("when"),
            place: node.place(),
        })
    };
    nodes.iter().map(read).collect()
}
