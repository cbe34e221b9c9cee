//! What a protocol may ask about a call while it reads the reply.

use std::sync::atomic::Ordering;

use serde_json::Value;

use super::{Flight, Passage};
use crate::audit::{Decision, Outcome, Record};
use crate::call::{Handle, HandleKind};
use crate::config::{Config, Endpoint, Method, Name};
use crate::id::Time;
use crate::protocol::View;
use crate::refusal::Refusal;
use crate::tool_schemas::ToolSchemas;

/// Each request that an upstream makes of its caller leaves a record, so their number is limited.
pub(super) const MOST_ASKS: usize = 1000;

impl View for Flight {
    fn endpoint(&self) -> &Endpoint {
        &self.passage.endpoint
    }

    fn lists(&self, method: &Method) -> bool {
        self.passage.config.lists(&self.passage.caller, &self.passage.endpoint, method)
            && self.ask_todays_policy(|config, endpoint| {
                config.lists(&self.passage.caller, endpoint, method)
            })
    }

    fn owns(&self, handle: &Handle) -> bool {
        handle.kind == HandleKind::Task && self.owned.contains(&handle.id)
    }

    fn seal(&self, text: &str) -> Option<String> {
        self.passage.gateway.keys.seal(&self.passage.endpoint.agent, text)
    }

    fn note_tools(&self, tools: &[Value]) {
        let Passage { gateway, config, endpoint, .. } = &*self.passage;
        let with_secrets: Vec<Value>;
        let tools = if config.is_trial || config.is_observing() {
            tools
        } else {
            with_secrets =
                tools.iter().filter(|it| ToolSchemas::has_secrets(it)).cloned().collect();
            &with_secrets
        };
        let mut schemas = gateway.tool_schemas.lock();
        if schemas.add(&endpoint.agent, tools, &config.scrubber)
            && !config.is_trial
            && let Err(error) = schemas.write(&config.data_dir)
        {
            tracing::warn!("cannot save the tool schemas of `{}`: {error}", endpoint.agent);
        }
    }

    fn ask(&self, method: &str, kinds: &[&str]) -> Result<(), Refusal> {
        if self.asks.fetch_add(1, Ordering::Relaxed) >= MOST_ASKS {
            return Err(Refusal::not_allowed(format!(
                "an upstream may make at most {MOST_ASKS} requests of its caller during one call"
            )));
        }
        let config = self.passage.gateway.config();
        let objection = config.check_ask(&self.passage.endpoint.agent, method, kinds).err();
        let decision = match &objection {
            None => Decision::Allow,
            Some(_) if config.is_observing() => Decision::WouldDeny,
            Some(_) => Decision::Deny,
        };
        let recorded = self
            .passage
            .gateway
            .record(&config, self.record_of_ask(&config, method, decision, objection.as_ref()));
        match objection {
            Some(refusal) if decision == Decision::Deny => Err(refusal),
            _ => recorded.map(drop).map_err(|error| Refusal::unrecorded(&error)),
        }
    }
}

impl Flight {
    /// Whether the current policy allows it too. A stream can outlive the policy under which it
    /// began.
    fn ask_todays_policy(&self, allows: impl Fn(&Config, &Endpoint) -> bool) -> bool {
        let config = self.passage.gateway.config();
        config.version == self.passage.config.version
            || config
                .endpoint(&self.passage.endpoint.agent)
                .is_some_and(|endpoint| allows(&config, endpoint))
    }

    /// Builds the record of a request in the reverse direction, from the upstream to its caller.
    fn record_of_ask(
        &self,
        config: &Config,
        method: &str,
        decision: Decision,
        refusal: Option<&Refusal>,
    ) -> Record {
        let passage = &self.passage;
        let (chain, upstream) = (&passage.chain, &passage.endpoint.agent);
        Record {
            time: Time::now().rfc3339(),
            task: Some(config.scrubber.name(&chain.task)),
            call: passage.gateway.ids.next().to_string(),
            parent: Some(passage.id.to_string()),
            chain: chain
                .callers()
                .chain([&passage.caller, upstream])
                .map(Name::to_string)
                .collect(),
            caller: Some(upstream.to_string()),
            subject: chain.user.subject.as_deref().map(|subject| config.scrubber.name(subject)),
            agent: Some(passage.caller.to_string()),
            method: Some(config.scrubber.name(method)),
            housekeeping: true,
            decision,
            code: refusal.map(|refusal| refusal.code),
            cause: refusal.map(|refusal| config.scrubber.text(&refusal.cause, 500)),
            outcome: if decision == Decision::Deny {
                Outcome::NotDispatched
            } else {
                Outcome::Succeeded
            },
            policy_version: config.version.clone(),
            ..Record::default()
        }
    }
}
