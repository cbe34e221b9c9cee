//! Lays the agents out in columns, each to the right of its callers, for report.html to draw.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use reachgate_analysis::Verdict;
use reachgate_core::policy::Policy;
use reachgate_core::text::truncate;
use serde::Serialize;

use super::Report;
use super::traffic::Edge;

/// The width of a node. All sizes are in pixels.
const NODE_WIDTH: usize = 156;
const COLUMN_GAP: usize = 64;
const HEADER_HEIGHT: usize = 30;
const ROW_HEIGHT: usize = 22;
const NODE_GAP: usize = 18;
const MARGIN: usize = 16;
const MAX_LABEL_CHARS: usize = 18;
/// Above these limits, capabilities and arrows without calls are left out of the picture.
const MAX_ROWS: usize = 8;
const MAX_ARROWS: usize = 150;

/// The laid-out diagram of agents and calls.
#[derive(Serialize)]
pub(super) struct Graph {
    width: usize,
    height: usize,
    nodes: Vec<Node>,
    arrows: Vec<Arrow>,
}

#[derive(Serialize)]
struct Node {
    name: String,
    label: String,
    is_origin: bool,
    #[serde(skip)]
    column: usize,
    x: usize,
    y: usize,
    width: usize,
    height: usize,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    label: String,
    is_forbidden: bool,
    is_breached: bool,
    /// The distance from the top of the node to the middle of the row.
    y: usize,
}

#[derive(Serialize)]
struct Arrow {
    kind: ArrowKind,
    path: String,
    #[serde(flatten)]
    edge: Edge,
}

/// The kinds of arrow, in drawing order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum ArrowKind {
    Idle,
    Passed,
    Stopped,
    Breached,
}

impl Graph {
    pub(super) fn new(report: &Report, policy: &Policy) -> Self {
        let breaches =
            || report.findings.iter().filter(|finding| finding.verdict == Verdict::Breached);
        let hops: HashSet<_> = breaches()
            .flat_map(|finding| &finding.path)
            .map(|hop| (&hop.caller, &hop.capability))
            .collect();
        let kind = |edge: &Edge| match (edge.passed, edge.stopped) {
            _ if hops.contains(&(&edge.caller, &edge.capability)) => ArrowKind::Breached,
            (0, 0) => ArrowKind::Idle,
            (0, _) => ArrowKind::Stopped,
            _ => ArrowKind::Passed,
        };
        // A worst-case search also tries calls without a grant, which would clutter the picture.
        let view = policy;
        let is_granted = |edge: &Edge| {
            view.capability(&edge.capability).is_some_and(|c| view.could_call(&edge.caller, c))
        };
        let is_relevant =
            |edge: &&Edge| report.decisions.is_none() || edge.passed > 0 || is_granted(edge);
        let mut edges: Vec<(ArrowKind, &Edge)> =
            report.calls.iter().filter(is_relevant).map(|edge| (kind(edge), edge)).collect();
        if edges.len() > MAX_ARROWS {
            edges.retain(|(kind, _)| *kind != ArrowKind::Idle);
        }
        edges.sort_by_key(|(kind, _)| *kind);

        let mut names: Vec<&str> = policy.origins().collect();
        for name in
            view.callers().chain(policy.capabilities().iter().map(|capability| capability.agent()))
        {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        let links: Vec<(&str, &str)> = edges
            .iter()
            .map(|(_, edge)| (edge.caller.as_str(), agent_of(&edge.capability)))
            .collect();
        let columns = assign_columns(&names, &links);
        let node = |name: &&str| {
            let mut rows = build_rows(name, policy, &edges);
            for row in &mut rows {
                row.is_breached = breaches().any(|finding| {
                    finding.said.is_none() && finding.capability.as_ref() == Some(&row.name)
                });
            }
            let column = columns.get(name).copied().unwrap_or(0);
            Node {
                name: (*name).to_owned(),
                label: truncate(name, MAX_LABEL_CHARS).into_owned(),
                is_origin: policy.origins().any(|origin| origin == *name),
                column,
                x: column_x(column),
                y: 0,
                width: NODE_WIDTH,
                height: HEADER_HEIGHT + ROW_HEIGHT * rows.len(),
                rows,
            }
        };
        Self::arrange(names.iter().map(node).collect(), &edges)
    }

    /// Positions the nodes and routes the arrows. An arrow that passes a column runs below its
    /// agents, so that it crosses none.
    fn arrange(mut nodes: Vec<Node>, edges: &[(ArrowKind, &Edge)]) -> Self {
        let mut heights: BTreeMap<usize, usize> = BTreeMap::new();
        let mut reserve = |column: usize, height: usize| {
            let used = heights.entry(column).or_insert(MARGIN);
            std::mem::replace(used, *used + height)
        };
        for node in &mut nodes {
            node.y = reserve(node.column, node.height + NODE_GAP);
        }
        let (mut lanes, mut arrows) = (BTreeMap::new(), Vec::new());
        for (kind, edge) in edges {
            let from = nodes.iter().find(|node| node.name == edge.caller);
            let to = nodes.iter().find_map(|node| {
                Some((node, node.rows.iter().find(|row| row.name == edge.capability)?))
            });
            let Some((from, (to, row))) = from.zip(to) else { continue };
            let mut lane = |column| {
                *lanes
                    .entry((column, &from.name, &to.name))
                    .or_insert_with(|| reserve(column, NODE_GAP / 2))
            };
            let mut builder = PathBuilder::new(from.x + NODE_WIDTH, from.y + HEADER_HEIGHT / 2);
            if to.column > from.column {
                for column in from.column + 1..to.column {
                    builder.add_segment(
                        column_x(column),
                        column_x(column) + NODE_WIDTH,
                        lane(column),
                    );
                }
            } else {
                for column in (to.column..=from.column).rev() {
                    builder.add_segment(
                        column_x(column) + NODE_WIDTH,
                        column_x(column),
                        lane(column),
                    );
                }
            }
            builder.add_segment(to.x - 8, to.x - 7, to.y + row.y);
            arrows.push(Arrow { kind: *kind, path: builder.path, edge: (*edge).clone() });
        }
        let width =
            nodes.iter().map(|node| node.x + NODE_WIDTH + COLUMN_GAP / 2).max().unwrap_or(0);
        Self { width, height: heights.into_values().max().unwrap_or(0), nodes, arrows }
    }
}

/// Draws an SVG path of level stretches, joined by curves.
struct PathBuilder {
    path: String,
    x: usize,
    y: usize,
    heads_right: bool,
}

impl PathBuilder {
    fn new(x: usize, y: usize) -> Self {
        Self { path: format!("M{x} {y}"), x, y, heads_right: true }
    }

    fn add_segment(&mut self, start: usize, end: usize, y: usize) {
        let control_x = |x: usize, to_the_right: bool| {
            if to_the_right { x + COLUMN_GAP / 2 } else { x.saturating_sub(COLUMN_GAP / 2) }
        };
        let (leaving, arriving) =
            (control_x(self.x, self.heads_right), control_x(start, end < start));
        let _ = write!(self.path, "C{leaving} {} {arriving} {y} {start} {y}H{end}", self.y);
        (self.x, self.y, self.heads_right) = (end, y, end > start);
    }
}

fn column_x(column: usize) -> usize {
    MARGIN + column * (NODE_WIDTH + COLUMN_GAP)
}

fn agent_of(capability: &str) -> &str {
    capability.split_once('/').map_or(capability, |(agent, _)| agent)
}

/// Puts each agent one column beyond its furthest caller, ignoring links that close a cycle.
fn assign_columns<'a>(names: &[&'a str], links: &[(&'a str, &'a str)]) -> BTreeMap<&'a str, usize> {
    let callees = |name: &'a str| {
        links.iter().filter(move |(caller, _)| *caller == name).map(|(_, callee)| *callee)
    };
    let (mut seen, mut finished) = (HashSet::new(), Vec::new());
    for name in names {
        let mut stack: Vec<&str> = seen.insert(*name).then_some(*name).into_iter().collect();
        while let Some(top) = stack.last() {
            match callees(top).find(|callee| seen.insert(callee)) {
                Some(callee) => stack.push(callee),
                None => finished.extend(stack.pop()),
            }
        }
    }
    let mut columns = BTreeMap::new();
    for name in finished.into_iter().rev() {
        let callers = links
            .iter()
            .filter(|(_, callee)| *callee == name)
            .filter_map(|(caller, _)| columns.get(caller));
        let column = callers.max().map_or(0, |furthest| furthest + 1);
        columns.insert(name, column);
    }
    columns
}

fn build_rows(agent: &str, policy: &Policy, edges: &[(ArrowKind, &Edge)]) -> Vec<Row> {
    let is_forbidden = |name: &str| {
        policy.assertions().iter().flat_map(|assertion| &assertion.reach).any(|c| c.name() == name)
    };
    let was_called = |name: &str| {
        edges.iter().any(|(kind, edge)| *kind != ArrowKind::Idle && edge.capability == name)
    };
    let all: Vec<&str> =
        policy.capabilities().iter().filter(|c| c.agent() == agent).map(|c| c.name()).collect();
    let shown: Vec<&str> =
        all.iter().copied().filter(|name| all.len() <= MAX_ROWS || was_called(name)).collect();
    let label = |name: &str| {
        truncate(name.split_once('/').map_or(name, |(_, short_name)| short_name), MAX_LABEL_CHARS)
            .into_owned()
    };
    let rest = (all.len() > shown.len()).then(|| ("", format!("{} more", all.len() - shown.len())));
    let row = |(position, (name, label)): (usize, (&str, String))| Row {
        name: name.to_owned(),
        label,
        is_forbidden: is_forbidden(name),
        is_breached: false,
        y: HEADER_HEIGHT + position * ROW_HEIGHT + ROW_HEIGHT / 2 - 2,
    };
    shown.iter().map(|name| (*name, label(name))).chain(rest).enumerate().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::assign_columns;

    #[test]
    fn an_agent_stands_beyond_its_furthest_caller_even_in_a_circle() {
        let links = [
            ("user", "a"),
            ("user", "tool"),
            ("a", "b"),
            ("b", "a"),
            ("b", "b"),
            ("b", "tool"),
            ("ops", "b"),
        ];
        let found = assign_columns(&["user", "ops", "a", "b", "tool"], &links);
        assert_eq!(found, [("user", 0), ("ops", 0), ("a", 1), ("b", 2), ("tool", 3)].into());
    }
}
