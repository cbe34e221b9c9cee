//! What a protocol may ask about a call while it reads the reply.

use std::sync::atomic::Ordering;

use serde_json::Value;

use super::{CallContext, InFlightCall};
use crate::audit::{Decision, Outcome, Record};
use crate::call::{Handle, HandleKind};
use crate::config::{Config, Endpoint, Method, Name};
use crate::id::Time;
use crate::protocol::CallerView;
use crate::refusal::Refusal;
use crate::tool_schemas::ToolSchemas;

/// Each request that an upstream makes of its caller leaves a record, so their number is limited.
pub(super) const MAX_SERVER_REQUESTS: usize = 1000;

impl CallerView for InFlightCall {
    fn endpoint(&self) -> &Endpoint {
        &self.context.endpoint
    }

    fn can_list(&self, method: &Method) -> bool {
        self.context.config.is_listed_for(&self.context.caller, &self.context.endpoint, method)
            && self.current_policy_allows(|config, endpoint| {
                config.is_listed_for(&self.context.caller, endpoint, method)
            })
    }

    fn owns(&self, handle: &Handle) -> bool {
        handle.kind == HandleKind::Task && self.owned_tasks.contains(&handle.id)
    }

    fn seal(&self, text: &str) -> Option<String> {
        self.context.gateway.keys.seal(&self.context.endpoint.agent, text)
    }

    fn record_tools(&self, tools: &[Value]) {
        let CallContext { gateway, config, endpoint, .. } = &*self.context;
        let with_secrets: Vec<Value>;
        let tools = if config.is_test_run || config.is_observing() {
            tools
        } else {
            with_secrets =
                tools.iter().filter(|it| ToolSchemas::has_secrets(it)).cloned().collect();
            &with_secrets
        };
        let mut schemas = gateway.tool_schemas.lock();
        if schemas.add(&endpoint.agent, tools, &config.scrubber)
            && !config.is_test_run
            && let Err(error) = schemas.write(&config.data_dir)
        {
            tracing::warn!("cannot save the tool schemas of `{}`: {error}", endpoint.agent);
        }
    }

    fn check_server_request(&self, method: &str, kinds: &[&str]) -> Result<(), Refusal> {
        if self.server_requests.fetch_add(1, Ordering::Relaxed) >= MAX_SERVER_REQUESTS {
            return Err(Refusal::not_allowed(format!(
                "an upstream may make at most {MAX_SERVER_REQUESTS} requests of its caller during one call"
            )));
        }
        let config = self.context.gateway.config();
        let denial =
            config.check_request_to_caller(&self.context.endpoint.agent, method, kinds).err();
        let decision = match &denial {
            None => Decision::Allow,
            Some(_) if config.is_observing() => Decision::WouldDeny,
            Some(_) => Decision::Deny,
        };
        let recorded = self.context.gateway.record(
            &config,
            self.server_request_record(&config, method, decision, denial.as_ref()),
        );
        match denial {
            Some(refusal) if decision == Decision::Deny => Err(refusal),
            _ => recorded.map(drop).map_err(|error| Refusal::audit_failed(&error)),
        }
    }
}

impl InFlightCall {
    /// Whether the current policy allows it too. A stream can outlive the policy under which it
    /// began.
    fn current_policy_allows(&self, allows: impl Fn(&Config, &Endpoint) -> bool) -> bool {
        let config = self.context.gateway.config();
        config.version == self.context.config.version
            || config
                .endpoint(&self.context.endpoint.agent)
                .is_some_and(|endpoint| allows(&config, endpoint))
    }

    /// Builds the record of a request in the reverse direction, from the upstream to its caller.
    fn server_request_record(
        &self,
        config: &Config,
        method: &str,
        decision: Decision,
        refusal: Option<&Refusal>,
    ) -> Record {
        let context = &self.context;
        let (chain, upstream) = (&context.chain, &context.endpoint.agent);
        Record {
            time: Time::now().rfc3339(),
            task: Some(config.scrubber.scrub_name(&chain.task)),
            call: context.gateway.ids.next().to_string(),
            parent: Some(context.id.to_string()),
            chain: chain
                .callers()
                .chain([&context.caller, upstream])
                .map(Name::to_string)
                .collect(),
            caller: Some(upstream.to_string()),
            subject: chain
                .user
                .subject
                .as_deref()
                .map(|subject| config.scrubber.scrub_name(subject)),
            agent: Some(context.caller.to_string()),
            method: Some(config.scrubber.scrub_name(method)),
            housekeeping: true,
            decision,
            code: refusal.map(|refusal| refusal.code),
            cause: refusal.map(|refusal| config.scrubber.scrub_text(&refusal.cause, 500)),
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
