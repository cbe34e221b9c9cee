//! `/api/graph`: who may call whom, who did, and what was refused.

use std::collections::BTreeMap;

use reachgate_audit::{Cursor, SearchFilter, SearchStart, search};
use reachgate_core::record::{Decision, Record};
use reachgate_core::refusal::Code;
use serde::Serialize;
use serde_json::{Value, json};

use super::AdminRequest;
use super::query::Query;
use crate::engine::ActionError;
use crate::settings::Deployment;

const MAX_CALLS: usize = 2000;
/// The limit on edges that have grants and no calls. `MAX_CALLS` already bounds the others.
const MAX_IDLE_EDGES: usize = 2000;
/// The number of capabilities that are named on one edge.
const MAX_NAMES: usize = 20;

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

impl AdminRequest {
    pub(super) async fn show_graph(&self, query: &str) -> Result<Value, ActionError> {
        let since = Query::parse(query, &["since"])?.time("since")?;
        let filter = SearchFilter { since, ..SearchFilter::default() };
        let read = self.read_log(move |deployment| {
            let page = search(
                &deployment.settings.data_dir,
                &filter,
                SearchStart::Before(Cursor::END),
                MAX_CALLS,
            )?;
            let mut edges = Edges::default();
            for hit in &page.calls {
                edges.count(&hit.record, deployment);
            }
            let mut unidentified = BTreeMap::<&str, u64>::new();
            for record in page
                .calls
                .iter()
                .map(|hit| &hit.record)
                .filter(|it| it.code == Some(Code::Unauthenticated))
            {
                let callee =
                    record.agent.as_deref().filter(|it| deployment.policy.agent(it).is_some());
                *unidentified.entry(callee.unwrap_or("")).or_default() += record.count.unwrap_or(1);
            }
            let has_every_grant = edges.add_grants(deployment);
            Ok(json!({
                "agents": agents(deployment),
                "edges": edges.0.values().collect::<Vec<_>>(),
                "unidentified": unidentified,
                "calls": page.calls.iter().filter(|hit| hit.record.operator.is_none()).count(),
                "oldest": page.calls.last().map(|hit| &hit.record.time),
                "calls_cut": page.next.is_some(),
                "grants_cut": !has_every_grant,
            }))
        });
        read.await
    }
}

fn agents(deployment: &Deployment) -> Vec<Value> {
    let agents: BTreeMap<_, _> = deployment.policy.catalog.agents.iter().collect();
    agents
        .into_iter()
        .map(|(name, agent)| json!({"name": name, "starts_tasks": agent.starts_tasks}))
        .collect()
}

impl<'a> Edges<'a> {
    fn edge_mut(&mut self, from: &'a str, to: &'a str) -> &mut Edge<'a> {
        self.0.entry((from, to)).or_insert_with(|| Edge { from, to, ..Edge::default() })
    }

    /// Counts a call if both its agents are in the policy, so that no caller can add nodes to the
    /// graph.
    fn count(&mut self, record: &'a Record, deployment: &Deployment) {
        let known = |name: &'a Option<String>| {
            name.as_deref().filter(|name| deployment.policy.catalog.agents.contains_key(*name))
        };
        let Some((from, to)) = known(&record.caller).zip(known(&record.agent)) else { return };
        let edge = self.edge_mut(from, to);
        match record.decision {
            Decision::Allow => edge.allowed += 1,
            Decision::Hold => edge.held += 1,
            Decision::Deny | Decision::WouldDeny => edge.refused += 1,
        }
    }

    /// Adds the granted capabilities to the edges. Returns false if some edges were left out.
    fn add_grants(&mut self, deployment: &'a Deployment) -> bool {
        let (max_edges, mut is_complete) = (self.0.len() + MAX_IDLE_EDGES, true);
        for caller in deployment.policy.catalog.callers() {
            let capabilities = deployment.policy.capabilities().iter();
            for capability in
                capabilities.filter(|c| deployment.policy.authorizer.could_admit(caller, &c.name))
            {
                if self.0.len() >= max_edges
                    && !self.0.contains_key(&(&**caller, capability.agent()))
                {
                    is_complete = false;
                    continue;
                }
                let edge = self.edge_mut(caller, capability.agent());
                if edge.granted.len() < MAX_NAMES {
                    edge.granted.push(capability.name());
                } else {
                    edge.more_granted += 1;
                }
            }
        }
        is_complete
    }
}
