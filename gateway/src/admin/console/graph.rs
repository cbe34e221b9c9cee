//! `/api/graph`: who may call whom, who did, and what was refused.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::query::Query;
use super::{Failure, Visit};
use crate::audit::{Criteria, Cursor, Decision, Record, Start, search};
use crate::config::Config;

const MOST_CALLS: usize = 2000;
/// The limit on edges that have grants and no calls. `MAX_CALLS` already bounds the others.
const MOST_IDLE_EDGES: usize = 2000;
/// The number of capabilities that are named on one edge.
const MOST_NAMED: usize = 20;

/// The grants and calls from one agent to another.
#[derive(Default, Serialize)]
struct Edge<'a> {
    from: &'a str,
    to: &'a str,
    /// The first of the capabilities that some grant gives.
    granted: Vec<&'a str>,
    more_granted: usize,
    allowed: usize,
    held: usize,
    /// The calls that were refused, or would have been in observe mode.
    refused: usize,
}

#[derive(Default)]
struct Edges<'a>(BTreeMap<(&'a str, &'a str), Edge<'a>>);

impl Visit {
    pub(super) async fn draw_graph(&self, query: &str) -> Result<Value, Failure> {
        let since = Query::parse(query, &["since"])?.time("since")?;
        let criteria = Criteria { since, ..Criteria::default() };
        let read = self.read_log(move |config| {
            let page = search(&config.data_dir, &criteria, Start::Before(Cursor::END), MOST_CALLS)?;
            let mut edges = Edges::default();
            for found in &page.calls {
                edges.count(&found.record, config);
            }
            let has_every_grant = edges.add_grants(config);
            Ok(json!({
                "agents": agents(config),
                "edges": edges.0.values().collect::<Vec<_>>(),
                "calls": page.calls.len(),
                "oldest": page.calls.last().map(|found| &found.record.time),
                "calls_cut": page.next.is_some(),
                "grants_cut": !has_every_grant,
            }))
        });
        read.await
    }
}

fn agents(config: &Config) -> Vec<Value> {
    let agents: BTreeMap<_, _> = config.agents.iter().collect();
    agents
        .into_iter()
        .map(|(name, agent)| json!({"name": name, "starts_tasks": agent.starts_tasks}))
        .collect()
}

impl<'a> Edges<'a> {
    fn between(&mut self, from: &'a str, to: &'a str) -> &mut Edge<'a> {
        self.0.entry((from, to)).or_insert_with(|| Edge { from, to, ..Edge::default() })
    }

    /// Counts a call if both its agents are in the policy, so that no caller can add nodes to the
    /// graph.
    fn count(&mut self, record: &'a Record, config: &Config) {
        let known = |name: &'a Option<String>| {
            name.as_deref().filter(|name| config.agents.contains_key(*name))
        };
        let Some((from, to)) = known(&record.caller).zip(known(&record.agent)) else { return };
        let edge = self.between(from, to);
        match record.decision {
            Decision::Allow => edge.allowed += 1,
            Decision::Hold => edge.held += 1,
            Decision::Deny | Decision::WouldDeny => edge.refused += 1,
        }
    }

    /// Adds the granted capabilities to the edges. Returns false if some edges were left out.
    fn add_grants(&mut self, config: &'a Config) -> bool {
        let (room, mut is_whole) = (self.0.len() + MOST_IDLE_EDGES, true);
        for caller in config.catalog.callers() {
            let capabilities = config.capabilities().iter();
            for capability in capabilities.filter(|c| config.policy.could_admit(caller, &c.name)) {
                if self.0.len() >= room && !self.0.contains_key(&(&**caller, capability.agent())) {
                    is_whole = false;
                    continue;
                }
                let edge = self.between(caller, capability.agent());
                if edge.granted.len() < MOST_NAMED {
                    edge.granted.push(capability.name());
                } else {
                    edge.more_granted += 1;
                }
            }
        }
        is_whole
    }
}
