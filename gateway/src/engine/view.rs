//! What a protocol may ask about a call while it reads the reply.

use std::sync::atomic::Ordering;

use reachgate_core::call::{Handle, HandleKind};
use reachgate_core::catalog::{Endpoint, Method};
use reachgate_core::id::{Name, Time};
use reachgate_core::policy::Policy;
use reachgate_core::protocol::CallerView;
use reachgate_core::record::{Decision, Outcome, Record};
use reachgate_core::refusal::Refusal;
use serde_json::Value;

use super::{CallContext, InFlightCall, Viewer};
use crate::settings::Deployment;

/// Each request that an upstream makes of its caller leaves a record, so their number is limited.
const MAX_SERVER_REQUESTS: usize = 1000;

impl CallerView for InFlightCall {
    fn endpoint(&self) -> &Endpoint {
        &self.context.endpoint
    }

    fn can_list(&self, method: &Method) -> bool {
        self.context.deployment.policy.is_listed_for(
            &self.context.caller,
            &self.context.endpoint,
            method,
        ) && self.current_policy_allows(|policy, endpoint| {
            policy.is_listed_for(&self.context.caller, endpoint, method)
        })
    }

    fn owns(&self, handle: &Handle) -> bool {
        handle.kind == HandleKind::Task && self.owned_tasks.contains(&handle.id)
    }

    fn seal(&self, text: &str) -> Option<String> {
        self.context.engine.keys.seal(&self.context.endpoint.agent, text)
    }

    fn record_tools(&self, tools: &[Value]) {
        let CallContext { engine, deployment, endpoint, .. } = &*self.context;
        engine.record_tools(deployment, &endpoint.agent, tools);
        let CallContext { credential_holder, caller_subject, handles, .. } = &*self.context;
        let viewer = Viewer {
            keys: &engine.keys,
            agent: &endpoint.agent,
            caller: credential_holder,
            subject: caller_subject.as_deref(),
            handles,
        };
        engine.record_pinned_tools(deployment, endpoint, &viewer, tools);
    }

    fn enforces_pins(&self) -> bool {
        !self.context.deployment.policy.is_observing()
    }

    fn check_server_request(&self, method: &str, kinds: &[&str]) -> Result<(), Refusal> {
        if self.server_requests.fetch_add(1, Ordering::Relaxed) >= MAX_SERVER_REQUESTS {
            return Err(Refusal::not_allowed(format!(
                "an upstream may make at most {MAX_SERVER_REQUESTS} requests of its caller during one call"
            )));
        }
        let deployment = self.context.engine.deployment();
        let denial = deployment
            .policy
            .check_request_to_caller(&self.context.endpoint.agent, method, kinds)
            .err();
        let decision = match &denial {
            None => Decision::Allow,
            Some(_) if deployment.policy.is_observing() => Decision::WouldDeny,
            Some(_) => Decision::Deny,
        };
        let recorded = self.context.engine.record(
            &deployment,
            &self.server_request_record(&deployment, method, decision, denial.as_ref()),
        );
        match denial {
            Some(refusal) if decision == Decision::Deny => Err(refusal),
            _ => recorded.map(drop).map_err(|error| Refusal::audit_failed(&error)),
        }
    }
}

impl InFlightCall {
    /// Whether the upstream has made more requests of its caller than one call allows.
    pub(crate) fn has_too_many_server_requests(&self) -> bool {
        self.server_requests.load(Ordering::Relaxed) > MAX_SERVER_REQUESTS
    }

    /// Whether the current policy allows it too. A stream can outlive the policy under which it
    /// began.
    fn current_policy_allows(&self, allows: impl Fn(&Policy, &Endpoint) -> bool) -> bool {
        let policy = &self.context.engine.deployment().policy;
        policy.version == self.context.deployment.policy.version
            || policy
                .endpoint(&self.context.endpoint.agent)
                .is_some_and(|endpoint| allows(policy, endpoint))
    }

    /// Builds the record of a request in the reverse direction, from the upstream to its caller.
    fn server_request_record(
        &self,
        deployment: &Deployment,
        method: &str,
        decision: Decision,
        refusal: Option<&Refusal>,
    ) -> Record {
        let context = &self.context;
        let (chain, upstream) = (&context.chain, &context.endpoint.agent);
        Record {
            time: Time::now().rfc3339(),
            task: Some(deployment.scrubber().scrub_name(&chain.task)),
            call: context.engine.ids.next().to_string(),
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
                .map(|subject| deployment.scrubber().scrub_name(subject)),
            agent: Some(context.caller.to_string()),
            method: Some(deployment.scrubber().scrub_name(method)),
            housekeeping: true,
            decision,
            code: refusal.map(|refusal| refusal.code),
            cause: refusal.map(|refusal| deployment.scrubber().scrub_text(&refusal.cause, 500)),
            outcome: if decision == Decision::Deny {
                Outcome::NotDispatched
            } else {
                Outcome::Succeeded
            },
            policy_version: deployment.policy.version.clone(),
            ..Record::default()
        }
    }
}
