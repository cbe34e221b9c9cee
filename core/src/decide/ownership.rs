//! Checks who owns a handle. Tasks and contexts belong to the chain that opened them, and a session
//! belongs to its caller.

use std::sync::{Arc, OnceLock};

use http::StatusCode;

use super::CallRequest;
use crate::call::{Handle, HandleKind};
use crate::chain::Chain;
use crate::id::{Name, Time};
use crate::keys::{Digest, Keys};
use crate::refusal::{Refusal, StandardError};
use crate::state::{Change, ContextHistory, Owner, State, user_account};

/// The identity under which a call owns tasks, contexts and sessions at one agent.
#[derive(Clone)]
pub struct Ownership {
    pub(super) keys: Arc<Keys>,
    agent: Name,
    caller: Name,
    credential_holder: Name,
    /// The caller's own end user. Users of one origin share its name, and must not share its
    /// sessions.
    caller_subject: Option<Name>,
    chain: Chain,
    quota: usize,
    /// The cached digest of the chain's identity, which one reply may need several times.
    identity: OnceLock<Digest>,
    /// When the call was admitted. For a later round of a call, when its first round was.
    pub(super) since: Time,
}

impl Ownership {
    pub fn new(request: &CallRequest, chain: &Chain, since: Time) -> Self {
        Self {
            keys: Arc::clone(&request.keys),
            agent: request.endpoint.agent.clone(),
            caller: request.caller.agent.clone(),
            credential_holder: request.caller.credential_holder().clone(),
            caller_subject: request.caller.user.subject.clone(),
            chain: chain.clone(),
            since,
            identity: OnceLock::new(),
            quota: request.policy.limits.state_per_origin,
        }
    }

    /// The digest under which the handle's owner is stored.
    pub fn key(&self, handle: &Handle) -> Digest {
        let name = [handle.kind.as_str(), &self.agent, &handle.id];
        match handle.kind {
            HandleKind::Task | HandleKind::Context | HandleKind::Session => self.keys.digest(name),
            // Two owners may each have a handle of this kind with the same id.
            kind => self.keys.digest(name.into_iter().chain(self.owner_names(kind))),
        }
    }

    /// The change that records this identity as the handle's owner.
    pub fn claim(&self, handle: &Handle) -> Change {
        self.claim_key(self.key(handle), handle.kind)
    }

    pub fn claim_key(&self, key: Digest, kind: HandleKind) -> Change {
        let account = if kind.belongs_to_caller() {
            user_account(&self.credential_holder, self.caller_subject.as_ref(), &self.keys)
        } else {
            user_account(&self.chain.origin, self.chain.user.subject.as_ref(), &self.keys)
        };
        let owner = Owner::new(self.identity(kind), self.chain.task.clone(), self.since);
        Change::own(key, kind, owner, &account, self.quota)
    }

    pub fn owns(&self, handle: &Handle, state: &State, now: Time) -> bool {
        self.owner_record(handle, state, now).is_some()
    }

    /// Checks that the call may use the handle, and returns the change that using it makes.
    pub(super) fn check(
        &self,
        handle: &Handle,
        state: &State,
        now: Time,
    ) -> Result<Change, Refusal> {
        let unclaimed = || state.owner_of(self.key(handle), now).is_none();
        let history = || state.context_history(self.key(handle), self.identity(handle.kind), now);
        match (handle.kind, self.owns(handle, state, now)) {
            // A round that was never offered is simply a new call.
            (HandleKind::Round, _) | (HandleKind::Question, true) => {
                Ok(Change::disown(self.key(handle)))
            }
            (HandleKind::Question, false) => {
                Err(Refusal::not_allowed("this response matches no open request from the server"))
            }
            (_, true) => Ok(self.claim(handle)),
            (HandleKind::Context, _) if unclaimed() && history() == ContextHistory::Own => {
                Ok(self.claim(handle))
            }
            (HandleKind::Context, _) if unclaimed() && history() == ContextHistory::Unseen => {
                state.check_not_lost(now).map(|()| self.claim(handle))
            }
            // A 404 tells an MCP client to open a new session.
            (HandleKind::Session, _) if unclaimed() => {
                Err(Refusal::bad_request("the session has ended, so open a new one")
                    .with_status(StatusCode::NOT_FOUND)
                    .with_standard(StandardError::SessionNotFound))
            }
            // One answer for "not yours" and "never seen", so that task ids cannot be probed.
            (kind, _) => {
                let (noun, caller) = (kind.as_str(), &self.caller);
                let cause = format!(
                    "that {noun} was not found among those opened by this chain of `{caller}`"
                );
                let standard = (kind == HandleKind::Task).then_some(StandardError::TaskNotFound);
                Err(Refusal { standard, ..Refusal::not_allowed(cause) })
            }
        }
    }

    /// If the call is a later round of an earlier call, the time when the first round was admitted.
    pub(super) fn first_round_time(
        &self,
        handles: &[Handle],
        state: &State,
        now: Time,
    ) -> Option<Time> {
        let round = handles.iter().find(|handle| handle.kind == HandleKind::Round)?;
        self.owner_record(round, state, now).map(|owner| owner.since)
    }

    /// The gateway's task in which the conversation began.
    pub(super) fn original_task(
        &self,
        handles: &[Handle],
        state: &State,
        now: Time,
    ) -> Option<Name> {
        let handle = handles.iter().find(|handle| !handle.kind.belongs_to_caller())?;
        self.owner_record(handle, state, now).map(|owner| owner.task.clone())
    }

    fn owner_record<'s>(&self, handle: &Handle, state: &'s State, now: Time) -> Option<&'s Owner> {
        let owner = state.owner_of(self.key(handle), now)?;
        (owner.identity == self.identity(handle.kind)).then_some(owner)
    }

    /// The digest of the owner: the caller and its user for a caller's own handles, and otherwise
    /// the subject and every caller in the chain.
    pub fn identity(&self, kind: HandleKind) -> Digest {
        let digest = || self.keys.digest(self.owner_names(kind));
        if kind.belongs_to_caller() { digest() } else { *self.identity.get_or_init(digest) }
    }

    fn owner_names(&self, kind: HandleKind) -> Vec<&str> {
        if kind.belongs_to_caller() {
            return vec![&self.credential_holder, self.caller_subject.as_deref().unwrap_or("")];
        }
        let callers = self.chain.callers().chain([&self.caller]).map(|name| &**name);
        std::iter::once(self.chain.user.subject.as_deref().unwrap_or("")).chain(callers).collect()
    }
}
