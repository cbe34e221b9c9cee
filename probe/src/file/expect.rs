//! Reads what a probe expects of a reply.

use reachgate_core::yaml::{Diagnostic, Node};
use serde_json::Value;

use super::tool_calls::ExpectedTool;
use crate::path::JsonPath;

pub(crate) const TYPES: &[&str] = &[
    "string", "number", "integer", "boolean", "array", "object", "null", "datetime", "date", "any",
];

/// What a probe expects of a reply.
#[derive(Default)]
pub(crate) struct Expectations {
    /// The accepted HTTP statuses. If there are none, any success status is accepted.
    pub(crate) statuses: Vec<u16>,
    pub(crate) contains: Vec<String>,
    pub(crate) stream: Option<bool>,
    pub(crate) tool: Option<ExpectedTool>,
    pub(crate) structure: Vec<FieldExpectation>,
    pub(crate) excludes: Vec<JsonPath>,
}

/// One entry of `expect.structure`.
pub(crate) struct FieldExpectation {
    pub(crate) path: JsonPath,
    pub(crate) types: Vec<&'static str>,
    pub(crate) is_optional: bool,
    pub(crate) equals: Option<Value>,
    pub(crate) min_items: usize,
}

pub(crate) fn read(probe: &Node) -> Result<Expectations, Diagnostic> {
    let list = |key: &str| probe.get(key).map_or(&[][..], Node::items);
    let status = |node: &Node| {
        u16::try_from(node.positive()?)
            .ok()
            .filter(|status| (100..600).contains(status))
            .ok_or_else(|| node.diagnostic("this is not an HTTP status"))
    };
    let text = |node: &Node| {
        Some(node.scalar_text()?)
            .filter(|text| !text.is_empty())
            .ok_or_else(|| node.diagnostic("this text is empty, so every reply would contain it"))
    };
    let mut expect = Expectations {
        statuses: list("expect_status").iter().map(status).collect::<Result<_, _>>()?,
        contains: list("expect_body_contains").iter().map(text).collect::<Result<_, _>>()?,
        stream: probe.get("expect_stream_complete").map(Node::boolean).transpose()?,
        tool: probe.get("expect_tool_invoked").map(ExpectedTool::read).transpose()?,
        ..Expectations::default()
    };
    if let Some(node) = probe.get("expect") {
        let fields = node.fields(&["structure", "excludes"])?;
        expect.structure = fields.read_each("structure", FieldExpectation::read)?;
        expect.excludes = fields.read_each("excludes", |node| {
            JsonPath::read(if node.text().is_ok() {
                node
            } else {
                node.fields(&["path"])?.require("path")?
            })
        })?;
    }
    Ok(expect)
}

impl Expectations {
    pub(crate) fn is_empty(&self) -> bool {
        self.statuses.len() + self.contains.len() + self.structure.len() + self.excludes.len() == 0
    }
}

impl FieldExpectation {
    fn read(node: &Node) -> Result<Self, Diagnostic> {
        if node.text().is_ok() {
            return Ok(Self {
                path: JsonPath::read(node)?,
                types: Vec::new(),
                is_optional: false,
                equals: None,
                min_items: 0,
            });
        }
        let (fields, types) = (
            node.fields(&["path", "type", "optional", "equals", "min_items"])?,
            TYPES.iter().map(|kind| (*kind, *kind)).collect::<Vec<_>>(),
        );
        Ok(Self {
            path: JsonPath::read(fields.require("path")?)?,
            types: fields.read_each("type", |node| {
                if node.to_json().is_null() { Ok("null") } else { node.choice("type", &types) }
            })?,
            is_optional: fields.read("optional", Node::boolean)?.unwrap_or(false),
            equals: fields.get("equals").map(Node::to_json),
            min_items: fields.read("min_items", Node::positive)?.unwrap_or(0),
        })
    }
}
