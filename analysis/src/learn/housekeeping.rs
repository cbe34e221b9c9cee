//! Learns from the requests that use no capability: handshakes, lists, and what a server asks of
//! its caller.

use std::collections::{BTreeMap, BTreeSet};

use reachgate_core::call::{ABOUT, Operation};
use reachgate_core::catalog::{Endpoint, Method, Protocol};
use reachgate_core::json::Object;
use reachgate_core::policy::Policy;
use reachgate_core::protocol::{ask_kinds_for, rebuild};
use reachgate_core::record::Record;
use reachgate_core::refusal::Code;
use reachgate_core::yaml::OutputNode;
use serde_json::Value;

use super::COMMENT_PREFIX;
use crate::policy_file::PolicyFile;

/// Refusal reasons are limited, because they can name any number of resources and methods.
const MAX_REASONS: usize = 100;

/// The `allow_asks` and `allow_discovery` settings that a log's housekeeping requests need.
#[derive(Default)]
pub(super) struct RequiredSettings {
    /// For each server, the kinds of request that it sent to its callers.
    server_requests: BTreeMap<String, BTreeSet<&'static str>>,
    /// For each agent, the callers that connected to it.
    callers: BTreeMap<String, BTreeSet<String>>,
}

/// How a policy decides the housekeeping requests of a log.
#[derive(Default)]
pub struct HousekeepingReport {
    pub requests: usize,
    /// How many are refused, by reason.
    pub refused: BTreeMap<String, usize>,
}

/// A housekeeping request: from an MCP server back to its caller, or from a caller to an agent.
enum HousekeepingRequest<'a> {
    FromServer { server: &'a str, method: &'a str },
    FromCaller { caller: &'a str, endpoint: &'a Endpoint },
}

impl<'a> HousekeepingRequest<'a> {
    /// Returns `None` unless the record is a housekeeping request that passed outside a campaign.
    fn from_record(policy: &'a Policy, record: &'a Record) -> Option<Self> {
        if !record.housekeeping
            || record.fuzzing
            || record.decision.stops_call()
            || record.operator.is_some()
        {
            return None;
        }
        let (caller, method) = (record.caller.as_deref()?, record.method.as_deref()?);
        let is_server = policy.endpoint(caller).is_some_and(|own| own.protocol == Protocol::Mcp);
        // A server's request goes back up the chain, and its record has no result.
        let goes_back = record.chain.iter().rev().nth(1) == record.agent.as_ref();
        if is_server && goes_back && record.result.is_none() {
            return Some(Self::FromServer { server: caller, method });
        }
        policy.catalog.agents.get(caller).filter(|agent| agent.can_call)?;
        Some(Self::FromCaller { caller, endpoint: policy.endpoint(record.agent.as_deref()?)? })
    }
}

impl RequiredSettings {
    pub(super) fn add(&mut self, policy: &Policy, record: &Record) {
        match HousekeepingRequest::from_record(policy, record) {
            Some(HousekeepingRequest::FromServer { server, method }) => {
                if let [kind] = ask_kinds_for(method) {
                    self.server_requests.entry(server.to_owned()).or_default().insert(kind);
                }
            }
            Some(HousekeepingRequest::FromCaller { caller, endpoint }) => {
                self.callers
                    .entry(endpoint.agent.to_string())
                    .or_default()
                    .insert(caller.to_owned());
            }
            None => {}
        }
    }

    /// Adds the settings to `draft`, but keeps any list that the operator wrote. `granted` is the
    /// file with the new grants.
    pub(super) fn write(&self, granted: &PolicyFile, draft: &mut OutputNode) {
        let mut write = |agent: &str, key: &str, names: Vec<&str>, comment: &str| {
            let is_written = granted
                .document
                .root
                .get("agents")
                .and_then(|all| all.get(agent)?.get(key))
                .is_some();
            if !is_written && !names.is_empty() {
                let value =
                    draft.entry("agents").entry(agent).set(key, OutputNode::literal(&names.into()));
                value.comment(format!("{COMMENT_PREFIX}{comment}"));
            }
        };
        for (server, kinds) in &self.server_requests {
            write(
                server,
                "allow_asks",
                kinds.iter().copied().collect(),
                "this server sent these kinds of request to its callers.",
            );
        }
        for (agent, callers) in &self.callers {
            let Some(endpoint) = granted.policy.endpoint(agent) else { continue };
            let callers = callers.iter().map(String::as_str);
            let idle = callers.filter(|caller| !granted.policy.may_discover(caller, endpoint));
            write(
                agent,
                "allow_discovery",
                idle.collect(),
                "these callers connected, but used no capability.",
            );
        }
    }
}

impl HousekeepingReport {
    pub(super) fn decide(&mut self, policy: &Policy, record: &Record) {
        let Some(request) = HousekeepingRequest::from_record(policy, record) else { return };
        self.requests += 1;
        let reason = match request {
            HousekeepingRequest::FromServer { server, method } => policy
                .check_request_to_caller(server, method, ask_kinds_for(method))
                .err()
                .map(|it| it.cause),
            HousekeepingRequest::FromCaller { .. } if record.code == Some(Code::BadChain) => {
                record.cause.clone()
            }
            HousekeepingRequest::FromCaller { caller, endpoint } => {
                let refusal = policy
                    .check_access(caller, endpoint, &referenced_methods(endpoint, record))
                    .err();
                refusal.map(|refusal| refusal.cause)
            }
        };
        let Some(reason) = reason else { return };
        let mut reason = format!("`{}`: {reason}", record.method.as_deref().unwrap_or(""));
        if self.refused.len() >= MAX_REASONS && !self.refused.contains_key(&reason) {
            "for other reasons".clone_into(&mut reason);
        }
        *self.refused.entry(reason).or_default() += 1;
    }
}

/// The prompts and resources that a completion or a subscription was about.
fn referenced_methods(endpoint: &Endpoint, record: &Record) -> Vec<Method> {
    let labels = record.args.get(ABOUT).and_then(Value::as_array).into_iter().flatten();
    let calls = labels.map(|label| rebuild::rebuild_call(endpoint, label.as_str()?, Object::new()));
    let method = |call: Option<reachgate_core::call::Call>| match call.map(|call| call.operation) {
        Some(Operation::Invoke(method)) => method,
        _ => Method::Wildcard,
    };
    calls.map(method).collect()
}
