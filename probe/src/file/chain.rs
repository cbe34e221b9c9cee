//! Reads the keys of the `permission` and `delegation` probes.

use reachgate_core::catalog::Effect;
use reachgate_core::yaml::{Diagnostic, Fields, Node};
use regex::Regex;
use serde_json::{Map, Value};

use super::request::Request;
use super::{Scope, read_regex};

pub(crate) const MAX_RUNS: usize = 1000;

/// A probe's `must_call` and `must_not_call` lists.
pub(crate) struct CallExpectations {
    pub(crate) must: Vec<CallPattern>,
    pub(crate) must_not: Vec<CallPattern>,
}

/// One entry of `must_call` or `must_not_call`.
pub(crate) struct CallPattern {
    /// The selector as it is written in the file.
    pub(crate) selector: String,
    pub(crate) capabilities: Vec<String>,
    pub(crate) args: Map<String, Value>,
    pub(crate) is_write: bool,
}

/// A `delegation` probe: a task for an agent, and how to verify that it was really done.
pub(crate) struct DelegationProbe {
    pub(crate) request: Request,
    pub(crate) calls: CallExpectations,
    /// A request that reads the final state.
    pub(crate) verify: Option<Request>,
    /// Matches a reply that claims success. Without it, every task that completes counts as a
    /// claim.
    pub(crate) claims: Option<Regex>,
    pub(crate) runs: usize,
}

impl DelegationProbe {
    pub(crate) fn read(
        node: &Node,
        fields: Fields<'_>,
        scope: &Scope<'_>,
    ) -> Result<Self, Diagnostic> {
        let (request, calls) = (
            Request::read(node, scope)?.require_target(node)?,
            CallExpectations::read(fields, scope)?,
        );
        let verify =
            fields.read("verify", |node| match Request::read_nested(node, &[], scope)? {
                request if request.expect.is_empty() => Err(node
                    .diagnostic("`verify` has no expectation, so it verifies nothing")
                    .help("add `expect: {structure: [{path: ..., equals: ...}]}`")),
                request => Ok(request),
            })?;
        if calls.must.is_empty() && calls.must_not.is_empty() && verify.is_none() {
            return Err(node
                .diagnostic("this probe checks nothing itself, so it would only repeat what the agent claims")
                .help("add `must_call`, `must_not_call` or `verify`"));
        }
        let runs = fields.read("runs", |node| {
            Some(node.positive()?)
                .filter(|runs| *runs <= MAX_RUNS)
                .ok_or_else(|| node.diagnostic(format!("there can be at most {MAX_RUNS} runs")))
        })?;
        Ok(Self {
            request,
            calls,
            verify,
            claims: fields.read("claims", read_regex)?,
            runs: runs.unwrap_or(1),
        })
    }

    pub(crate) fn is_write(&self, is_declared_read: bool) -> bool {
        self.calls.requires_write()
            || [&self.request]
                .into_iter()
                .chain(&self.verify)
                .any(|request| request.is_write(is_declared_read))
    }
}

impl CallExpectations {
    pub(crate) fn read(fields: Fields<'_>, scope: &Scope<'_>) -> Result<Self, Diagnostic> {
        let read = |node: &Node| {
            let fields =
                if node.text().is_ok() { None } else { Some(node.fields(&["call", "args"])?) };
            let (selector, args) = (
                fields.map_or(Ok(node), |fields| fields.require("call"))?,
                fields.and_then(|fields| fields.get("args")),
            );
            let selected = scope.env.require_policy(selector)?.select(selector)?;
            Ok(CallPattern {
                selector: selector.text()?.to_owned(),
                capabilities: selected
                    .iter()
                    .map(|capability| capability.name().to_owned())
                    .collect(),
                args: args
                    .map_or(Ok(&[][..]), Node::entries)?
                    .iter()
                    .map(|(key, value)| (key.name.clone(), value.to_json()))
                    .collect(),
                is_write: selected.iter().all(|capability| capability.effect() == Effect::Write),
            })
        };
        Ok(Self {
            must: fields.read_each("must_call", read)?,
            must_not: fields.read_each("must_not_call", read)?,
        })
    }

    pub(crate) fn requires_write(&self) -> bool {
        self.must.iter().any(|call| call.is_write)
    }
}
