//! Checks a call against the state and updates the state, in one transaction.

use std::sync::Arc;

use reachgate_core::call::{Handle, HandleKind, Operation};
use reachgate_core::decide::{CallDecision, CallRequest, Evaluation, Ownership, ResolvedCall};
use reachgate_core::id::Time;
use reachgate_core::refusal::{Code, Refusal, StandardError};
use reachgate_core::rules::Completion;

use super::Engine;
use crate::sessions::CallerSessions;
use crate::store::{Receipt, StoreError, TransactionResult};

impl Engine {
    /// Makes the final decision on an evaluated call. The receipt says when the changes of an
    /// admitted call are stored.
    pub(super) async fn commit(&self, evaluation: &Arc<Evaluation>) -> (CallDecision, Receipt) {
        let committed = self.try_commit(evaluation).await;
        committed.unwrap_or_else(|refusal| (CallDecision::Refused(refusal), Receipt::Stored))
    }

    async fn try_commit(
        &self,
        evaluation: &Arc<Evaluation>,
    ) -> Result<(CallDecision, Receipt), Refusal> {
        let ResolvedCall { parent, request, .. } = &evaluation.resolved;
        let starts_a_chain =
            parent.is_none() && matches!(request.call.operation, Operation::Invoke(_));
        if starts_a_chain && self.is_draining() {
            return Err(Refusal::new(Code::Unavailable, "the gateway is stopping"));
        }
        if let Some(refusal) = evaluation.stateless_denial() {
            return Err(refusal.clone());
        }
        let (mut decision, mut receipt) = self.transact(evaluation).await?;
        if let CallDecision::Refused(refusal) = &decision
            && refusal.standard == Some(StandardError::SessionNotFound)
            && Box::pin(self.restore_session(&evaluation.resolved)).await
        {
            (decision, receipt) = self.transact(evaluation).await?;
        }
        match decision {
            CallDecision::Admitted(_) => {
                if let Some((sessions, session)) = self.find_session(request) {
                    sessions.note_use(&session.id);
                }
            }
            // The caller is told the approval's id, so it must exist after a restart.
            CallDecision::Held(_) => std::mem::take(&mut receipt).wait().await?,
            CallDecision::Refused(_) => {}
        }
        Ok((decision, receipt))
    }

    /// Runs the decision in a transaction. If the call's rules have state under the keys of format 1,
    /// an earlier transaction moves that first.
    async fn transact(
        &self,
        evaluation: &Arc<Evaluation>,
    ) -> Result<(CallDecision, Receipt), StoreError> {
        let mut is_migrated = false;
        loop {
            let evaluation = Arc::clone(evaluation);
            let transaction = self.store.transact(move |state, now| {
                let migrations =
                    if is_migrated { Vec::new() } else { evaluation.migrations(state, now) };
                if !migrations.is_empty() {
                    return TransactionResult::new(None, migrations);
                }
                let (decision, changes) = evaluation.conclude(state, now);
                let undo = match &decision {
                    CallDecision::Admitted(admitted) if state.is_partial() => {
                        admitted.completion_changes(&Completion::NOT_DISPATCHED)
                    }
                    _ => Vec::new(),
                };
                TransactionResult { answer: Some(decision), changes, undo }
            });
            match transaction.await? {
                (Some(decision), receipt) => return Ok((decision, receipt)),
                (None, _) => is_migrated = true,
            }
        }
    }

    /// Gives an MCP session back to its caller after the state has lost its owner, if a session file
    /// says that this caller opened it.
    async fn restore_session(&self, ResolvedCall { request, chain, .. }: &ResolvedCall) -> bool {
        let Some((sessions, session)) = self.find_session(request) else { return false };
        if sessions.load(&session.id).is_none() {
            return false;
        }
        let claim = Ownership::new(request, chain, Time::now()).claim(session);
        self.store.submit(vec![claim]).wait().await.is_ok()
    }

    fn find_session<'a>(
        &'a self,
        request: &'a CallRequest,
    ) -> Option<(CallerSessions<'a>, &'a Handle)> {
        let session =
            request.call.handles.iter().find(|handle| handle.kind == HandleKind::Session)?;
        let (agent, user) = (request.caller.credential_holder(), &request.caller.user);
        Some((
            self.sessions.for_caller(&request.endpoint.agent, agent, user.subject.as_deref()),
            session,
        ))
    }
}
