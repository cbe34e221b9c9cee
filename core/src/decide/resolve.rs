//! Step one of a decision: finds the chain that the call belongs to.

use std::sync::Arc;

use super::{CallRequest, Ownership, Tracer};
use crate::call::{HandleKind, Operation};
use crate::chain::headers::is_task_name;
use crate::chain::{Chain, token};
use crate::id::{CallId, Name, Time};
use crate::policy::Policy;
use crate::refusal::{Code, Refusal};
use crate::state::{OpenCall, State};

/// A call together with the chain that it belongs to.
pub struct ResolvedCall {
    pub request: Box<CallRequest>,
    pub parent: Option<CallId>,
    /// The call's chain. After a chain error, this is a new chain that starts at the caller, so
    /// that the audit record has one.
    pub chain: Chain,
    pub(super) chain_error: Option<ChainError>,
    /// The policies that admitted the chain's hops, where they differ from the current one. Whoever
    /// keeps old policies must set this before the call is evaluated. Without them, it is refused.
    pub earlier_policies: Vec<Arc<Policy>>,
    /// Set if the sources of values are traced.
    pub tracer: Option<Box<Tracer>>,
}

/// The result of looking up a call's chain.
pub struct ChainLookup {
    parent: Option<CallId>,
    chain: Chain,
    chain_error: Option<ChainError>,
    /// The hosted agent that the token was issued to, if its host presented it.
    hosted_caller: Option<Name>,
}

/// Why a call has no valid chain.
pub(super) enum ChainError {
    /// The caller sent no token and is not an origin. Observe mode lets this pass, because agents
    /// are updated to copy the token one at a time.
    Missing(Refusal),
    /// The token is invalid, or the chain is too deep. The call is refused in every mode.
    Invalid(Refusal),
}

impl CallRequest {
    pub fn into_resolved(
        mut self: Box<Self>,
        ChainLookup { parent, chain, chain_error, hosted_caller }: ChainLookup,
    ) -> ResolvedCall {
        if let Some(hosted) = hosted_caller {
            self.caller.host = Some(std::mem::replace(&mut self.caller.agent, hosted));
        }
        ResolvedCall {
            request: self,
            parent,
            chain,
            chain_error,
            earlier_policies: Vec::new(),
            tracer: None,
        }
    }

    /// Finds the chain that the call's token names, or starts a new one.
    pub fn look_up_chain(&self, state: &State, now: Time) -> ChainLookup {
        self.look_up_verified(self.verify_token(), state, now)
    }

    /// The same, given the result of [`CallRequest::verify_token`], which needs no state.
    pub fn look_up_verified(
        &self,
        token: Result<Option<CallId>, String>,
        state: &State,
        now: Time,
    ) -> ChainLookup {
        let (parent, inherited) = match token {
            Ok(None) => (None, Ok(None)),
            Ok(Some(id)) => (Some(id), self.find_parent(id, state, now).map(Some)),
            Err(cause) => (None, Err(cause)),
        };
        let caller = &self.caller.agent;
        let callee = inherited.as_ref().ok().and_then(|open| Some(&open.as_ref()?.callee));
        let hosted_caller = callee.filter(|callee| *callee != caller).cloned();
        let starts_tasks = self.policy.is_origin(caller);
        let bad_chain = |cause| Refusal::new(Code::BadChain, cause);
        let (mut chain, chain_error) = match inherited {
            Ok(Some(open)) => (open.chain.clone(), None),
            Ok(None) if starts_tasks => (self.start_chain(state, now), None),
            Ok(None) => {
                let cause = format!("`{caller}` sent no chain token, and may not start a chain");
                (self.start_chain(state, now), Some(ChainError::Missing(bad_chain(cause))))
            }
            Err(cause) => {
                (self.start_chain(state, now), Some(ChainError::Invalid(bad_chain(cause))))
            }
        };
        chain.read_only |= self.chain_headers.read_only;
        // A handshake needs no token. A valid one only links its audit record to the task.
        let is_handshake =
            self.call.operation == Operation::Discover && self.call.implied_reads.is_empty();
        let chain_error = if is_handshake { None } else { chain_error };
        ChainLookup { parent, chain, chain_error, hosted_caller }
    }

    /// The call that the presented token names.
    pub fn verify_token(&self) -> Result<Option<CallId>, String> {
        let mut tokens = self.chain_headers.tokens.iter().chain(&self.call.tokens);
        let Some(first) = tokens.next() else { return Ok(None) };
        if tokens.any(|other| other != first) {
            return Err("the request carries different chain tokens".to_owned());
        }
        let id = token::verify(&self.keys.chain, first);
        id.map(Some).ok_or_else(|| "the chain token was not issued by this gateway".to_owned())
    }

    fn find_parent<'s>(
        &self,
        id: CallId,
        state: &'s State,
        now: Time,
    ) -> Result<&'s OpenCall, String> {
        let open = state.open_call(id, now).ok_or("the chain token's call has ended or expired")?;
        // The policy may have changed, or be in observe mode and not know the callee.
        let is_still_hosted =
            self.policy.agent(&open.callee).is_none_or(|it| it.host() == open.host.as_ref());
        let is_host = open.host.as_ref() == Some(&self.caller.agent) && is_still_hosted;
        let is_callee = open.callee == self.caller.agent && open.host == self.caller.host;
        if !is_callee && !is_host {
            return Err(format!("the chain token was not issued to `{}`", self.caller.agent));
        }
        let limit = self.policy.limits.chain_depth;
        if open.chain.depth() > limit {
            return Err(format!("the chain would be more than {limit} calls deep"));
        }
        Ok(open)
    }

    fn start_chain(&self, state: &State, now: Time) -> Chain {
        let (origin, user) = (self.caller.agent.clone(), self.caller.user.clone());
        let agent = self.policy.catalog.agents.get(&origin);
        let deadline = now + agent.map_or(self.policy.limits.chain_ttl, |agent| agent.chain_ttl);
        let mut chain = Chain::start(origin, user, self.id.new_task_id().into(), deadline);
        if let Some(task) = &self.chain_headers.task {
            chain.task = task.as_str().into();
            return chain;
        }
        // If the caller names no task, all calls of one conversation share a task.
        let earlier =
            Ownership::new(self, &chain, now).original_task(&self.call.handles, state, now);
        let context = self.call.handles.iter().find(|handle| handle.kind == HandleKind::Context);
        let context = context.filter(|handle| is_task_name(&handle.id));
        if let Some(task) = earlier.or_else(|| Some(context?.id.as_str().into())) {
            chain.task = task;
        }
        chain
    }
}
