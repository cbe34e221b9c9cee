//! The requests that use no capability: handshakes, lists, and what a server asks of its caller.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::LEARNT;
use crate::audit::Record;
use crate::call::{ABOUT, Ask};
use crate::config::{Config, Endpoint, Method, Protocol};
use crate::json::Object;
use crate::protocol::{kinds_of_ask, recall};
use crate::refusal::Code;
use crate::workshop::PolicyFile;
use crate::yaml::Draft;

/// A caller can name any number of resources, and a server any number of methods.
const MOST_REASONS: usize = 100;

/// What those of a log need of a policy.
#[derive(Default)]
pub(super) struct Needs {
    /// By server.
    asks: BTreeMap<String, BTreeSet<&'static str>>,
    /// By the agent that was called.
    callers: BTreeMap<String, BTreeSet<String>>,
}

/// How a policy decides those of a log.
#[derive(Default)]
pub struct Housekeeping {
    pub requests: usize,
    /// How many are refused, by reason.
    pub refused: BTreeMap<String, usize>,
}

enum Request<'a> {
    Ask { server: &'a str, method: &'a str },
    Access { caller: &'a str, endpoint: &'a Endpoint },
}

impl<'a> Request<'a> {
    /// `None` unless the record is of one that passed in real use.
    fn of(config: &'a Config, record: &'a Record) -> Option<Self> {
        if !record.housekeeping
            || record.fuzzing
            || record.decision.stops()
            || record.operator.is_some()
        {
            return None;
        }
        let (caller, method) = (record.caller.as_deref()?, record.method.as_deref()?);
        let is_server = config.endpoint(caller).is_some_and(|own| own.protocol == Protocol::Mcp);
        // An ask goes back up the chain, and is not timed.
        let goes_back = record.chain.iter().rev().nth(1) == record.agent.as_ref();
        if is_server && goes_back && record.result.is_none() {
            return Some(Self::Ask { server: caller, method });
        }
        config.agents.get(caller).filter(|agent| agent.can_call)?;
        Some(Self::Access { caller, endpoint: config.endpoint(record.agent.as_deref()?)? })
    }
}

impl Needs {
    pub(super) fn add(&mut self, config: &Config, record: &Record) {
        match Request::of(config, record) {
            Some(Request::Ask { server, method }) => {
                if let [kind] = kinds_of_ask(method) {
                    self.asks.entry(server.to_owned()).or_default().insert(kind);
                }
            }
            Some(Request::Access { caller, endpoint }) => {
                self.callers
                    .entry(endpoint.agent.to_string())
                    .or_default()
                    .insert(caller.to_owned());
            }
            None => {}
        }
    }

    /// `granted` is the file with the new grants. A list that the operator wrote stays as it is.
    pub(super) fn write(&self, granted: &PolicyFile, draft: &mut Draft) {
        let mut write = |agent: &str, key: &str, names: Vec<&str>, comment: &str| {
            let is_written =
                granted.root.get("agents").and_then(|all| all.get(agent)?.get(key)).is_some();
            if !is_written && !names.is_empty() {
                let value =
                    draft.entry("agents").entry(agent).set(key, Draft::literal(&names.into()));
                value.comment(format!("{LEARNT}{comment}"));
            }
        };
        for (server, kinds) in &self.asks {
            write(
                server,
                "allow_asks",
                kinds.iter().copied().collect(),
                "it asked its callers for these.",
            );
        }
        for (agent, callers) in &self.callers {
            let Some(endpoint) = granted.config.endpoint(agent) else { continue };
            let callers = callers.iter().map(String::as_str);
            let idle = callers.filter(|caller| !granted.config.may_discover(caller, endpoint));
            write(agent, "allow_discovery", idle.collect(), "these connected, and used nothing.");
        }
    }
}

impl Housekeeping {
    pub(super) fn decide(&mut self, config: &Config, record: &Record) {
        let Some(request) = Request::of(config, record) else { return };
        self.requests += 1;
        let reason = match request {
            Request::Ask { server, method } => {
                config.check_ask(server, method, kinds_of_ask(method)).err().map(|it| it.cause)
            }
            Request::Access { .. } if record.code == Some(Code::BadChain) => record.cause.clone(),
            Request::Access { caller, endpoint } => {
                let refusal =
                    config.check_access(caller, endpoint, &topics(endpoint, record)).err();
                refusal.map(|refusal| refusal.cause)
            }
        };
        let Some(reason) = reason else { return };
        let mut reason = format!("`{}`: {reason}", record.method.as_deref().unwrap_or(""));
        if self.refused.len() >= MOST_REASONS && !self.refused.contains_key(&reason) {
            "for other reasons".clone_into(&mut reason);
        }
        *self.refused.entry(reason).or_default() += 1;
    }
}

/// The prompts and resources that a completion or a subscription was about.
fn topics(endpoint: &Endpoint, record: &Record) -> Vec<Method> {
    let labels = record.args.get(ABOUT).and_then(Value::as_array).into_iter().flatten();
    let calls = labels.map(|label| recall::call(endpoint, label.as_str()?, Object::new()));
    let method = |call: Option<crate::call::Call>| match call.map(|call| call.ask) {
        Some(Ask::Invoke(method)) => method,
        _ => Method::Rest,
    };
    calls.map(method).collect()
}
