//! Tasks and contexts belong to the chain that opened them, and a session to its caller.

use std::sync::Arc;

use http::StatusCode;

use super::Case;
use crate::call::{Handle, HandleKind};
use crate::chain::Chain;
use crate::config::Name;
use crate::keys::{Digest, Keys};
use crate::refusal::Refusal;
use crate::state::{Change, Owner, State};

/// Who a call is, for the purpose of owning things at one agent.
#[derive(Clone)]
pub(crate) struct Ownership {
    keys: Arc<Keys>,
    agent: Name,
    caller: Name,
    chain: Chain,
    room: usize,
}

impl Ownership {
    pub(super) fn of(case: &Case<'_>, chain: &Chain) -> Self {
        Self {
            keys: Arc::clone(case.keys),
            agent: case.endpoint.agent.clone(),
            caller: case.caller.agent.clone(),
            chain: chain.clone(),
            room: case.config.limits.state_per_origin,
        }
    }

    pub(crate) fn key(&self, handle: &Handle) -> Digest {
        self.keys.digest([handle.kind.as_str(), &self.agent, &handle.id])
    }

    pub(crate) fn claim(&self, handle: &Handle) -> Change {
        let origin = match handle.kind {
            HandleKind::Session => self.caller.clone(),
            HandleKind::Task | HandleKind::Context => self.chain.origin.clone(),
        };
        let task = self.chain.task.clone();
        let owner = Owner { identity: self.identity(handle.kind), origin, task };
        Change::Own { handle: self.key(handle), owner, room: self.room }
    }

    pub(crate) fn owns(&self, handle: &Handle, state: &State) -> bool {
        self.record(handle, state).is_some()
    }

    pub(super) fn check(&self, handle: &Handle, state: &State) -> Result<Change, Refusal> {
        let unclaimed = || state.owners.of(self.key(handle)).is_none();
        match handle.kind {
            _ if self.owns(handle, state) => Ok(self.claim(handle)),
            HandleKind::Context if unclaimed() => Ok(self.claim(handle)),
            // 404 tells an MCP client to open a new session, as it must after a restart.
            HandleKind::Session if unclaimed() => {
                Err(Refusal::bad_request("the session has ended, so open a new one")
                    .with_status(StatusCode::NOT_FOUND))
            }
            // One answer for "not yours" and "never seen", so that task ids cannot be probed.
            kind => {
                let (kind, caller) = (kind.as_str(), &self.caller);
                Err(Refusal::not_allowed(format!(
                    "that {kind} was not opened by this chain of `{caller}`"
                )))
            }
        }
    }

    /// The gateway's task in which the conversation began.
    pub(super) fn task_of(&self, handles: &[Handle], state: &State) -> Option<Name> {
        let handle = handles.iter().find(|handle| handle.kind != HandleKind::Session)?;
        self.record(handle, state).map(|owner| owner.task.clone())
    }

    fn record<'s>(&self, handle: &Handle, state: &'s State) -> Option<&'s Owner> {
        let owner = state.owners.of(self.key(handle))?;
        (owner.identity == self.identity(handle.kind)).then_some(owner)
    }

    fn identity(&self, kind: HandleKind) -> Digest {
        match kind {
            HandleKind::Session => self.keys.digest([&self.caller]),
            HandleKind::Task | HandleKind::Context => {
                let subject = self.chain.subject.as_deref().unwrap_or("");
                let callers = self.chain.callers().chain([&self.caller]).map(|name| &**name);
                self.keys.digest(std::iter::once(subject).chain(callers))
            }
        }
    }
}
