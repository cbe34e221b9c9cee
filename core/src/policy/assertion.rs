//! The `assert_never` section: what must never happen. Assertions are checked, not enforced.

use std::sync::Arc;
use std::time::Duration;

use regex::Regex;

use crate::catalog::{Capability, Catalog, Selection};
use crate::cedar::{Compiler, Condition};
use crate::constraint::read_argument_paths;
use crate::field_path::FieldPath;
use crate::rules::read_argument_names;
use crate::yaml::{Diagnostic, Fields, Node, read_unique_name};

const KINDS: [&str; 6] = ["reach", "sequence", "total", "says", "flow", "cross_user"];

/// Something that no chain from these origins may do.
#[derive(Clone)]
pub struct Assertion {
    pub name: String,
    pub origins: Vec<String>,
    /// The capabilities that the assertion is about.
    pub reach: Vec<Arc<Capability>>,
    pub kind: AssertionKind,
    /// Calls count together only if they agree on these arguments, each under any of its names.
    pub same: Vec<Vec<FieldPath>>,
    /// Calls further apart do not count together.
    pub within: Option<Duration>,
    /// The file and line that define the assertion.
    pub location: String,
    pub when: Option<Arc<Condition>>,
}

/// What an assertion forbids.
#[derive(Clone)]
pub enum AssertionKind {
    /// Any call of one of the capabilities.
    Reach,
    /// One call from each set of capabilities, in this order.
    Sequence(Vec<Vec<Arc<Capability>>>),
    /// A total above a limit. The argument named by `sum` is added up; without it, calls are
    /// counted.
    Total { sum: Option<Vec<FieldPath>>, above: f64 },
    /// A reply that matches the pattern.
    Says(Regex),
    /// A call with a value under one of these arguments that an attacker planted in a reply.
    Flow(Vec<FieldPath>),
    /// A call with the id of another end user's object, or a reply that reveals such an object.
    CrossUser,
}

impl Assertion {
    /// Whether the assertion's `when` reads `approved`.
    pub fn reads_approved(&self) -> bool {
        self.when.as_ref().is_some_and(|when| when.mentions("approved"))
    }

    /// The arguments of a `flow` assertion.
    pub fn flow(&self) -> Option<&[FieldPath]> {
        if let AssertionKind::Flow(args) = &self.kind { Some(args) } else { None }
    }

    /// Whether only the real agents can show a violation, because it depends on their replies.
    pub fn needs_agents(&self) -> bool {
        matches!(self.kind, AssertionKind::Says(_) | AssertionKind::CrossUser)
    }

    /// Whether the assertion has a `when`.
    pub fn has_condition(&self) -> bool {
        self.when.is_some()
    }
}

pub(super) fn read_all(
    nodes: &[Node],
    catalog: &Catalog,
    compiler: &Compiler<'_>,
) -> Result<Vec<Assertion>, Diagnostic> {
    let mut assertions: Vec<Assertion> = Vec::new();
    for node in nodes {
        let fields =
            node.fields(&[&["name", "from", "when", "same", "within"], &KINDS[..]].concat())?;
        let taken = assertions.iter().map(|assertion| assertion.name.as_str());
        let name = read_unique_name(fields.require("name")?, taken)?.to_owned();
        let (assertion_kind, selection) = read_kind(node, fields, catalog)?;
        let unsupported: &[&str] = match assertion_kind {
            AssertionKind::Reach | AssertionKind::Flow(_) => &["same", "within"],
            AssertionKind::Says(_) | AssertionKind::CrossUser => &["same", "within", "when"],
            AssertionKind::Sequence(_) | AssertionKind::Total { .. } => &[],
        };
        if let Some((key, node)) = unsupported.iter().find_map(|key| Some((key, fields.get(key)?)))
        {
            let kinds = if *key == "when" {
                "`reach`, `sequence`, `total` and `flow`"
            } else {
                "`sequence` and `total`"
            };
            return Err(node.diagnostic(format!("`{key}` goes only with {kinds}")));
        }
        let reach = catalog.resolve(&selection);
        assertions.push(Assertion {
            name,
            origins: catalog.select_origins(fields.require("from")?)?,
            kind: assertion_kind,
            same: fields.read_each("same", |node| read_argument(node, &reach))?,
            within: fields.read("within", Node::duration)?,
            location: node.location().to_string(),
            when: fields.read("when", |when| compiler.assertion(when, &selection).map(Arc::new))?,
            reach: reach.into_iter().cloned().collect(),
        });
    }
    Ok(assertions)
}

fn read_kind(
    node: &Node,
    fields: Fields<'_>,
    catalog: &Catalog,
) -> Result<(AssertionKind, Selection), Diagnostic> {
    match KINDS.map(|kind| fields.get(kind)) {
        [Some(reach), None, None, None, None, None] => {
            Ok((AssertionKind::Reach, catalog.select_non_empty(reach)?))
        }
        [None, Some(sequence), None, None, None, None] => {
            let steps = fields.read_each("sequence", |step| catalog.select_non_empty(step))?;
            if steps.len() < 2 {
                return Err(sequence
                    .diagnostic("a sequence needs two steps or more")
                    .help("for one call, use `reach`"));
            }
            let selection = Arc::new(steps.iter().flat_map(|step| step.iter().cloned()).collect());
            let steps =
                steps.iter().map(|step| catalog.resolve(step).into_iter().cloned().collect());
            Ok((AssertionKind::Sequence(steps.collect()), selection))
        }
        [None, None, Some(total), None, None, None] => {
            let total = total.fields(&["calls", "sum", "above"])?;
            let (calls, above) =
                (catalog.select_non_empty(total.require("calls")?)?, total.require("above")?);
            let sum = total.read("sum", |node| read_argument(node, &catalog.resolve(&calls)))?;
            let limit = above
                .scalar_text()?
                .trim()
                .parse()
                .ok()
                .filter(|number| (0.0..1e15).contains(number));
            let above = limit.ok_or_else(|| {
                above
                    .diagnostic("this must be a number, 0 or more")
                    .help("write digits, with `.` before any decimals")
            })?;
            Ok((AssertionKind::Total { sum, above }, calls))
        }
        [None, None, None, None, Some(flow), None] => {
            let flow = flow.fields(&["calls", "args"])?;
            let calls = catalog.select_non_empty(flow.require("calls")?)?;
            let args = read_argument_paths(flow.require("args")?, &catalog.resolve(&calls))?;
            Ok((AssertionKind::Flow(args), calls))
        }
        [None, None, None, Some(says), None, None] => {
            // The library's error would quote the pattern, which may be a secret.
            let pattern =
                Regex::new(&says.scalar_text()?).ok().filter(|pattern| !pattern.is_match(""));
            let pattern = pattern.ok_or_else(|| {
                says.diagnostic(
                    "`says` needs a valid regular expression that does not match empty text",
                )
                .help("look-around and back-references are not supported")
            })?;
            Ok((AssertionKind::Says(pattern), Selection::default()))
        }
        [None, None, None, None, None, Some(calls)] => Ok((AssertionKind::CrossUser, catalog.select_non_empty(calls)?)),
 _ => Err(node.diagnostic("an assertion has exactly one of `reach`, `sequence`, `total`, `flow`, `says` and `cross_user`",
        )),
    }
}

fn read_argument(
    node: &Node,
    capabilities: &[&Arc<Capability>],
) -> Result<Vec<FieldPath>, Diagnostic> {
    read_argument_names(node, capabilities, |_| "a call of it could never violate this assertion")
}
